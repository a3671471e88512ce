"""Finds what oslo.config would ignore or misread in the files of a configuration.

oslo.config looks only for the names that it knows, each in its own group. It joins an
indented line to the value before it, and keeps a comment that follows a value.
"""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from oslo_config import cfg, types

from nova_uniserver.conf import auth, name_lists
from nova_uniserver.exception import BadInput
from nova_uniserver.policy import spelling

#: Our options, by group and name.
Known = Mapping[str, Mapping[str, cfg.Opt]]

# The groups of Nova and its libraries. Any other group may be a plug-in's.
_NOVA_GROUP = re.compile(
    r"default|(api_|placement_)?database|(barbican_)?service_user|os(lo)?_\w+|api"
    r"|barbican|cache|cinder|compute|conductor|console(auth)?|cors|cyborg|devices"
    r"|ephemeral_storage_encryption|(filter_)?scheduler|glance|guestfs|healthcheck"
    r"|image_cache|ironic|key_manager|keystone(_authtoken)?|libvirt|manila|metrics|mks"
    r"|neutron|notifications|pci|placement|privsep|profiler|quota|serial_console|spice"
    r"|upgrade_levels|vault|vendordata_dynamic_auth|vmware|vnc|workarounds|wsgi|zvm"
)
# The names that Nova uses too, with the groups in which one of its releases may.
_SHARED = {
    "enabled": r"(?!default$).*",
    "driver": r"(?!default$).*",
    "timeout": r"(?!default$).*",
    "retry_interval": r".*database",
    "max_attempts": "scheduler",
    "weight_multiplier": "metrics",
}
# The options that keep servers from harm, and that no plug-in may have.
_SAFETY = re.compile(r"dry_run|exempt_\w+|\w*priorit\w+|preempt_on|\w*evict\w+")
_LONGEST_MESSAGE = 600
_SECRET = re.compile("password|passcode|secret|token")
_ASSIGNMENT = re.compile(r"([\w.-]+)\s*([=:])\s*(.*)")
_COMMENT = re.compile(r"(^|\s)[#;]")
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")
_NAME_LISTS = (name_lists.ProjectIds, name_lists.FlavorNames, name_lists.FlavorNumbers)


@dataclasses.dataclass(frozen=True)
class Assignment:
    path: Path
    #: As it is written.
    section: str
    name: str
    value: str

    @property
    def group(self) -> str:
        return self.section.lower()

    def refusal(self, cause: str) -> BadInput:
        return BadInput(f"{self.path}: [{self.section}] {self.name}: {cause}")


def assignments(conf: cfg.ConfigOpts) -> list[Assignment]:
    """Return every assignment in the configuration's files, in their order."""
    paths = [Path(name).expanduser() for name in conf.config_file or ()]
    for directory in conf.config_dirs:
        paths += sorted(Path(directory).glob("*.conf"))
    return [each for path in dict.fromkeys(paths) for each in _parse(path)]


def check_places(
    conf: cfg.ConfigOpts, written: Sequence[Assignment], known: Known
) -> None:
    """Refuse an option of ours that stands where oslo.config would not find it."""
    index = _OptionGroups(known)
    logins = {each.value.lower() for each in written if each.name == "auth_section"}
    for each in written:
        _check_indentation(each, index)
        place = index.find(each.name, each.group)
        if each.group in known:
            _check_own_group(each, known, place)
        elif spelling.mentions_uniserver(each.group) and each.group not in logins:
            hint = _hint(each.group, known) or f"; ours begin with {spelling.NAME}"
            raise BadInput(f"{each.path}: [{each.section}]: no such group{hint}")
        elif place and not _registered(conf, each):
            raise each.refusal(f"has no effect in this group; write {place}")


def check_values(written: Sequence[Assignment], known: Known) -> None:
    """Refuse a value of ours that holds more, or counts for less, than was meant."""
    lists: dict[tuple[Path, str, str], str] = {}
    for each in (each for each in written if each.group in known):
        opt = known[each.group].get(each.name)
        kind = opt.type if opt else None
        if isinstance(kind, types.List | types.Dict):
            first = lists.setdefault((each.path, each.group, each.name), each.value)
            if first != each.value:
                raise each.refusal(
                    "is set twice, and only the last would count; join the two lists"
                )
        if isinstance(kind, name_lists.FlavorNames):
            _check_unambiguous(each)
        if isinstance(kind, _NAME_LISTS) or (not opt and _SECRET.search(each.name)):
            continue
        command = each.name.endswith("_command")
        if _COMMENT.search(_QUOTED.sub("x", each.value) if command else each.value):
            raise each.refusal(
                "a comment would become part of the value; give the comment a line of "
                "its own, without indentation"
            )
        if "\n" in each.value and not (command or isinstance(kind, types.List)):
            raise each.refusal("the indented line below it would join its value")


def explain(error: Exception) -> str:
    """Return one short line for an error that oslo.config has raised."""
    text = " ".join(str(error).split())
    if len(text) > _LONGEST_MESSAGE:
        text = f"{text[:_LONGEST_MESSAGE]}..."
    if isinstance(error, UnicodeError):
        return f"{text}; save the configuration as UTF-8, and use a UTF-8 locale"
    if "Unexpected continuation line" in text:
        return f"{text}; remove the spaces before it"
    return text


class _OptionGroups:
    """Tells in which of our groups a name belongs, however it is spelt."""

    def __init__(self, known: Known) -> None:
        self._index: dict[str, tuple[str, list[str]]] = {}
        for group, names in known.items():
            # Those of the login are keystoneauth's, and many groups have them.
            for name in names if group != auth.GROUP else ():
                entry = self._index.setdefault(spelling.letters(name), (name, []))
                entry[1].append(group)

    def find(self, typed: str, group: str) -> str | None:
        """Return how and where to write the option, if it is ours in this group."""
        letters = spelling.letters(typed)
        found = self._index.get(letters.removeprefix(spelling.NAME))
        if not found:
            return None
        name, groups = found
        ours = group.startswith(spelling.NAME) or letters.startswith(spelling.NAME)
        if not ours and _may_be_anothers(name, group):
            return None
        return f"{name} under {' or '.join(f'[{each}]' for each in groups)}"


def _may_be_anothers(name: str, group: str) -> bool:
    novas = _NOVA_GROUP.fullmatch(group)
    if name in _SHARED:
        return not novas or bool(re.fullmatch(_SHARED[name], group))
    # A plug-in may well have a "window" or a "poll_interval" of its own.
    return not novas and not _SAFETY.fullmatch(name)


def _registered(conf: cfg.ConfigOpts, each: Assignment) -> bool:
    """Return whether this program has an option of that name in that group."""
    if each.section == "DEFAULT":
        return each.name in conf and not isinstance(conf[each.name], conf.GroupAttr)
    if each.group not in conf or not isinstance(conf[each.group], conf.GroupAttr):
        return False
    return each.name in conf[each.group]


def _check_own_group(each: Assignment, known: Known, place: str | None) -> None:
    names = known[each.group]
    if each.name in names:
        return
    if place and f"[{each.group}]" not in place:
        raise each.refusal(f"has no effect in this group; write {place}")
    # Each auth plug-in brings options of its own, and says which it misses.
    if each.group != auth.GROUP:
        raise each.refusal(f"no such option{_hint(each.name, names)}")


def _check_unambiguous(each: Assignment) -> None:
    if not (entry := name_lists.ambiguous_flavor(each.value)):
        return
    # oslo.config has removed any quotes around the whole value.
    quoted = rf"^{each.name}\s*[=:]\s*([\"']){re.escape(entry)}\1"
    if not re.search(quoted, each.path.read_text(encoding="utf-8"), re.M):
        raise each.refusal(
            f"{entry!r} may be one flavor or several; put commas between names, or "
            "quotes around a name that contains spaces"
        )


def _check_indentation(each: Assignment, index: _OptionGroups) -> None:
    for line in each.value.split("\n")[1:]:
        found = _ASSIGNMENT.match(line)
        # A flavor may have the name of an option.
        pair = found and found[2] == ":" and each.name == "flavor_priorities"
        if found and not pair and index.find(found[1], each.group):
            swallowed = found[1]
        elif re.fullmatch(r"\[[\w -]+\]", line) and spelling.mentions_uniserver(line):
            swallowed = line
        else:
            continue
        raise each.refusal(
            f"{swallowed} is indented, and so would join this option's value and have "
            "no effect; remove the spaces before it"
        )


def _parse(path: Path) -> Iterator[Assignment]:
    sections: dict[str, dict[str, list[str]]] = {}
    cfg.ConfigParser(str(path), sections).parse()
    for section, options in sections.items():
        for name, values in options.items():
            for value in values:
                yield Assignment(path, section, name, value)


def _hint(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f"; did you mean {close[0]}?" if close else ""
