"""Finds the mistakes through which a server gets a wrong priority or no exemption."""

import collections
import dataclasses
import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from nova_uniserver.policy import notices, priority, spelling
from nova_uniserver.policy.names import some
from nova_uniserver.policy.priority import EXTRA_SPEC, HIGHEST, LOWEST, PrioritySettings

_WORD = "priority"
# In these of Nova's namespaces the operator chooses the names, and may use ours.
_FREE_NAMESPACE = re.compile(
    r"(aggregate_instance_extra_specs|capabilities|(trait|resources)[\w-]*):"
)
_MOST_NAMED = 5


@dataclasses.dataclass(frozen=True)
class Flavor:
    name: str
    extra_specs: Mapping[str, str]
    id: str = ""


@dataclasses.dataclass(frozen=True)
class Finding:
    #: It stays the same while the mistake does.
    key: tuple[str, ...]
    cause: str = dataclasses.field(compare=False)
    remedy: str = dataclasses.field(compare=False)


def bad_flavors(
    flavors: Iterable[Flavor], settings: PrioritySettings
) -> Iterator[Finding]:
    """Yield each extra spec that was meant to set a priority, and does not."""
    for flavor in flavors:
        for key, value in _bad_specs(flavor, settings):
            yield Finding(
                ("flavor", flavor.name, key, value),
                f"flavor {flavor.name!r} has the extra spec {f'{key}={value}'!r}, "
                "which sets no priority",
                f"Replace it with {EXTRA_SPEC} and a number from {LOWEST} to "
                f"{HIGHEST}, and name the flavor in flavor_priorities if it has "
                "servers already",
            )


def bad_copies(
    copies: Iterable[Flavor], settings: PrioritySettings
) -> Iterator[Finding]:
    """Yield each flavor whose servers are unmarked through their copy of a mistake."""
    counts = collections.Counter(
        each.name
        for each in copies
        if not _marked(each, settings) and any(_bad_specs(each, settings))
    )
    for name, count in sorted(counts.items()):
        yield Finding(
            ("copy", name),
            f"{count} of the servers of flavor {name!r} keep an extra spec that sets "
            "no priority, and count as unmarked",
            "Name the flavor in flavor_priorities",
        )


def named_flavors(settings: PrioritySettings) -> dict[str, str]:
    """Return each flavor's name in the rules, with an option that has it."""
    return {
        **dict.fromkeys(settings.by_flavor, "flavor_priorities"),
        **dict.fromkeys(settings.exempt_flavors, "exempt_flavors"),
    }


def unknown_flavors(
    flavors: Sequence[Flavor], in_use: Collection[str], settings: PrioritySettings
) -> Iterator[Finding]:
    """Yield each name in the rules that no flavor has, and no server's deleted one."""
    names = {each.name for each in flavors}.union(in_use)
    spellings = {name.lower(): name for name in sorted(names)}
    by_id = {each.id: each.name for each in flavors}
    for name, option in sorted(named_flavors(settings).items()):
        if name not in names:
            close = difflib.get_close_matches(name.lower(), spellings, n=1)
            meant = by_id.get(name) or (spellings[close[0]] if close else None)
            yield Finding(
                (option, name),
                f"{option} names {name!r}, but no flavor and no server's flavor has "
                "that name",
                f"Write {meant!r}, if you mean that" if meant else "Correct the name",
            )


def unknown_project(project: str, same_name: Sequence[str]) -> Finding:
    """Return the finding for an ID of no project, given the projects of that name."""
    return Finding(
        ("exempt_projects", project),
        f"exempt_projects names {project!r}, but no project with that ID can be found",
        f"Write the ID of the project with that name: {' or '.join(same_name)}"
        if same_name
        else "Write the ID that 'openstack project list' shows, not the name",
    )


def differences(services: Mapping[str, Mapping[str, str]]) -> Iterator[Finding]:
    """Yield each option that two services have with different values."""
    holders: dict[str, dict[str, list[str]]] = {}
    for service, options in services.items():
        for option, value in options.items():
            holders.setdefault(option, {}).setdefault(value, []).append(service)
    for option, values in sorted(holders.items()):
        if len(values) > 1:
            sides = (
                f"{value} for {some(who, _MOST_NAMED)}" for value, who in values.items()
            )
            yield Finding(
                (option, *sorted(values)),
                f"the services differ in {option}: it is {', but '.join(sides)}",
                "Give them the same value, and restart them",
            )


def _marked(flavor: Flavor, settings: PrioritySettings) -> bool:
    return priority.rank(flavor.name, flavor.extra_specs, "", settings).marked


def _bad_specs(flavor: Flavor, settings: PrioritySettings) -> Iterator[tuple[str, str]]:
    for key, value in sorted(flavor.extra_specs.items()):
        if key == EXTRA_SPEC:
            bad = priority.parse(value) is None
        elif ":" not in key and _resembles_priority(key):
            # Beside a priority, it may be there to match an aggregate's metadata.
            bad = not _marked(flavor, settings)
        else:
            bad = _meant_for_us(key, value)
        if bad:
            yield key, value


def _meant_for_us(key: str, value: str) -> bool:
    if key in (notices.OPT_IN, notices.SECONDS) or _FREE_NAMESPACE.match(key):
        return False
    namespace, colon, _ = key.partition(":")
    if colon and spelling.resembles(namespace, spelling.NAME):
        return True
    text = f"{key} {value}"
    ranks = "prio" in text.lower() or any(
        map(_resembles_priority, re.split(r"[\W_]", text))
    )
    return ranks and spelling.mentions_uniserver(key)


def _resembles_priority(text: str) -> bool:
    """Return whether the text is "priority", perhaps mistyped, but no longer word."""
    return abs(len(text) - len(_WORD)) <= 1 and spelling.resembles(text, _WORD)
