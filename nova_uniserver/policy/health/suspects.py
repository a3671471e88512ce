"""Remembers the parts that have had an uncorrected error.

Such a part often fails again, and mostly after more than a week. So it stays suspect
after its host's probation, until it is replaced or an operator resets the host.
"""

import dataclasses
from collections.abc import Iterable, Mapping

from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.policy.health.history import MAX_PARTS

# So many errors are counted at most, which every reader can decode.
_MOST = 10**9


@dataclasses.dataclass(frozen=True, slots=True)
class Suspect:
    component: Component
    #: Empty if the source has named no part. Then only a reset clears it.
    part: str
    #: The time of its first uncorrected error.
    since: float
    uncorrected: int = 1
    #: Empty if no source has told it.
    serial: str = ""


def observe(
    suspects: tuple[Suspect, ...], errors: Iterable[ErrorCount], now: float
) -> tuple[Suspect, ...]:
    """Add the uncorrected errors. Beyond MAX_PARTS, only the component is kept."""
    found = {(each.component, each.part): each for each in suspects}
    for error in errors:
        if error.severity is Severity.UNCORRECTED:
            key = error.component, error.part
            if key not in found and len(found) >= MAX_PARTS:
                key = error.component, ""
            before = found.get(key, Suspect(*key, now, 0))
            count = min(before.uncorrected + error.count, _MOST)
            found[key] = dataclasses.replace(before, uncorrected=count)
    return tuple(found.values())


def locate(
    suspects: Iterable[Suspect], serials: Mapping[str, str]
) -> tuple[Suspect, ...]:
    """Give each suspect its serial number, and follow one that has changed its slot."""
    found: dict[tuple[Component, str], Suspect] = {}
    for each in suspects:
        serial = each.serial or serials.get(each.part, "")
        part = slot_of(each, serials)
        each = dataclasses.replace(each, part=part, serial=serial)
        if other := found.get((each.component, part)):
            count = min(each.uncorrected + other.uncorrected, _MOST)
            since = min(each.since, other.since)
            # Of two parts in one slot, the one that is there now keeps its number.
            each = other if other.serial == serials.get(part) else each
            each = dataclasses.replace(each, since=since, uncorrected=count)
        found[each.component, part] = each
    return tuple(found.values())


def slot_of(suspect: Suspect, serials: Mapping[str, str]) -> str:
    """Return where the suspect is now, given the serial numbers by slot."""
    slots = [name for name, serial in serials.items() if serial == suspect.serial]
    return slots[0] if slots and suspect.part not in slots else suspect.part
