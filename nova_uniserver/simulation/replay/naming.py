"""Names the host of a log that does not name it."""

import os
import re
from collections.abc import Collection
from pathlib import Path

# Words that say what a file holds, not whose it is.
_CONTENT = (
    r"ras-mc_event|rasdaemon|ras|kernel|kern|syslog|messages|dmesg|journalctl|journal"
    r"|edac|mcelog|mce|ipmitool|ipmi|sel|elist|redfish|bmc|lclog|iml|log_?entries"
    r"|entries|event_?log|events|errors|export|dump|output|logs?"
)
_EXTENSION = r"log|txt|text|out|db|sqlite3?|jsonl?|ndjson|old|bak"
_ROTATION = r"\.\d{1,3}|[-_.](?:\d{8,10}|\d{4}-\d\d-\d\d)|[-_.]page[-_]?\d+"
_SUFFIX = re.compile(
    rf"(?:\.gz|(?:\.(?:{_EXTENSION})|(?:^|[-_. ])(?:{_CONTENT}))(?:{_ROTATION})?)$",
    re.IGNORECASE,
)
# The number of a rotated file, but not the end of an IP address.
_NUMBERED = re.compile(r"(?<!\.\d)(?<!\.\d\d)(?<!\.\d{3})\.\d{1,3}(?:\.gz)?$")
_PREFIX = re.compile(rf"^(?:(?:{_CONTENT})[-_. ])+(?=.*[a-z])", re.IGNORECASE)
_SYSTEM_FOLDER = re.compile(rf"var|lib|sos_commands|{_CONTENT}", re.IGNORECASE)
#: What a host calls itself before it has a name.
NAMELESS = ("", "localhost", "localhost.localdomain")


def from_file(path: Path) -> str:
    """Return the host in a name like node1-sel.txt, or "" for one like kern.log.2."""
    name = _NUMBERED.sub("", path.name)
    while (shorter := _SUFFIX.sub("", name)) != name:
        name = shorter
    return _PREFIX.sub("", name)


def folder_of(path: Path) -> Path:
    """Return the folder of the file's host: node1 for node1/var/log/kern.log."""
    # Unlike resolve(), this keeps the name that the operator has given to a link.
    folders = Path(os.path.abspath(path)).parents  # noqa: PTH100
    return next(each for each in folders if not _SYSTEM_FOLDER.fullmatch(each.name))


def full_names(hosts: Collection[str]) -> dict[str, str]:
    """Return for each short name the only fully qualified name that begins with it."""
    longer: dict[str, list[str]] = {}
    for host in hosts:
        if "." in host:
            longer.setdefault(host.partition(".")[0], []).append(host)
    return {short: found[0] for short, found in longer.items() if len(found) == 1}
