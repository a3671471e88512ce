"""Finds the kernel's last words, which systemd-pstore has archived at boot.

Only root may enter /sys/fs/pstore, and systemd empties it before any service starts.
Everyone may list systemd's archive, but its files are root's unless an operator has
shared them. A record that cannot be read is therefore named by its folder.
"""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.policy.errors import ErrorCount
from nova_uniserver.sources.base import Cursor, Reading, SourceError

ARCHIVE = "var/lib/systemd/pstore"
_MAX_RECORDS, _MAX_BYTES = 1024, 2**20
_PANIC = re.compile(rb"Kernel panic - not syncing: ([ -~]+?)(?: \]---)?\r?$", re.M)
# The kernel heads each record with why it was written. Only a panic ends the host.
_NO_PANIC = re.compile(rb"(?:Oops|Emergency|Shutdown|Restart|Halt|Poweroff)#\d")


class _Record(NamedTuple):
    time: float
    path: Path


class PstoreSource:
    name = "pstore"
    survives_reboot = explains_crashes = reads_files = optional = True
    #: It counts no errors, so it keeps no host from being blind.
    components = ()

    def __init__(self, settings: SourceSettings) -> None:
        self._archive = settings.sysfs_root.parent / ARCHIVE
        self._records: dict[str, _Record] | None = None
        self._listed = 0.0

    def totals(self) -> Sequence[ErrorCount]:
        return ()

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        # The archive grows only at boot.
        if self._records is None:
            self._records, self._listed = self._list(), now
        # systemd keeps a record's date, and may archive it many boots later. The kernel
        # dates it in whole seconds.
        new = [
            each.path
            for key, each in self._records.items()
            if cursor and key not in cursor["seen"]
            if each.time >= int(cursor["listed"])
        ]
        found = {"seen": sorted(self._records), "listed": self._listed}
        return Reading((), found, watches=(), crash_causes=_causes(new))

    def _list(self) -> dict[str, _Record]:
        """Return the records by their identity, oldest first. Names are used again."""
        try:
            paths = self._archive.rglob("dmesg-*")
            dated = sorted(_Record(each.stat().st_mtime, each) for each in paths)
        except OSError as error:
            raise SourceError(f"cannot list {self._archive}: {error}") from None
        return {
            hashlib.sha256(b"%d %s" % (each.time, bytes(each.path))).hexdigest()[
                :12
            ]: each
            for each in dated[-_MAX_RECORDS:]
        }


def _causes(records: Sequence[Path]) -> list[str]:
    """Return the last panic's message, or else where the last dump is."""
    panics, dumps = [], []
    for path in records:
        try:
            with path.open("rb") as file:
                text = file.read(_MAX_BYTES)
        except OSError:
            text = b""
        if not _NO_PANIC.match(text):
            panics += [f"a kernel panic: {e.decode()}" for e in _PANIC.findall(text)]
            dumps.append(f"a dump of the kernel's log, in {path.parent}")
    return (panics or dumps)[-1:]
