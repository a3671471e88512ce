"""Follows the conditions that a log's entries begin and end."""

from collections.abc import Iterable, Sequence

from nova_uniserver.policy.errors import Component, Condition
from nova_uniserver.sources.bmc.entries import Entry, Event

LOGGING_LIMIT, THRESHOLD = "logging_limit", "error_threshold"
LOGGING_DISABLED = "logging_disabled"
POWER, COOLING = "power_redundancy", "cooling_redundancy"
NO_COOLING, PASSTHROUGH = "cooling_insufficient", "passthrough_errors"
#: The firmware counts and logs afresh after a reboot.
UNTIL_REBOOT = (LOGGING_LIMIT, THRESHOLD, LOGGING_DISABLED, PASSTHROUGH)
_MAX_CONDITIONS = 64

# Power and cooling are no components, so their conditions are filed under the CPU. One
# feed serves many hosts, so its loss must not drain them.
KINDS = {
    LOGGING_LIMIT: (
        Component.MEMORY,
        True,
        "it has had so many corrected errors that the firmware logs no more",
    ),
    THRESHOLD: (
        Component.MEMORY,
        True,
        "its corrected errors have passed the firmware's threshold",
    ),
    LOGGING_DISABLED: (Component.MEMORY, False, "the BMC has stopped all logging"),
    POWER: (Component.CPU, False, "the power supplies are not redundant"),
    COOLING: (Component.CPU, False, "the fans are not redundant"),
    NO_COOLING: (Component.CPU, True, "too few fans work to cool the host"),
    PASSTHROUGH: (Component.PCIE, False, "it has errors that a guest may have caused"),
}
_BEGINS = {
    Event.LOGGING_LIMIT: LOGGING_LIMIT,
    Event.MEMORY_THRESHOLD: THRESHOLD,
    Event.LOGGING_DISABLED: LOGGING_DISABLED,
    Event.POWER_NOT_REDUNDANT: POWER,
    Event.COOLING_NOT_REDUNDANT: COOLING,
    Event.COOLING_SUFFICIENT: COOLING,
    Event.COOLING_INSUFFICIENT: NO_COOLING,
}
_ENDS = {
    Event.POWER_REDUNDANT: (POWER,),
    Event.COOLING_REDUNDANT: (COOLING, NO_COOLING),
    Event.COOLING_SUFFICIENT: (NO_COOLING,),
}


def condition(code: str, part: str, *, may_fail: bool = True) -> Condition:
    component, failing, detail = KINDS[code]
    return Condition(component, code, part or "BMC", failing and may_fail, detail)


def follow(
    holding: Iterable[Condition], entries: Iterable[Entry], *, are_new: bool
) -> list[Condition]:
    """Return the conditions after these entries. An old entry only raises an alert."""
    found = {(each.code, each.part): each for each in holding}
    for entry in entries:
        if not entry.event:
            continue
        for ended in _ENDS.get(entry.event, ()) if entry.asserted else ():
            found.pop((ended, condition(ended, entry.part).part), None)
        if code := _BEGINS.get(entry.event):
            begun = condition(code, entry.part, may_fail=are_new)
            found.pop((code, begun.part), None)
            if entry.asserted:
                found[code, begun.part] = begun
    return bounded(found.values())


def bounded(conditions: Iterable[Condition]) -> list[Condition]:
    """Return each condition once, and no more than a cursor should hold."""
    unique = dict.fromkeys(conditions)
    return sorted(unique, key=lambda each: each.failing)[-_MAX_CONDITIONS:]


def since_boot(entries: Sequence[Entry], booted: float) -> list[Entry]:
    """Return the old entries without those whose condition a reboot has ended.

    An undated entry is from this boot, unless a later entry is dated before the boot.
    """
    kept, ended = [], False
    for entry in reversed(entries):
        old = ended if entry.time is None else entry.time < booted
        ended |= old
        if not (old and entry.event and _BEGINS.get(entry.event) in UNTIL_REBOOT):
            kept.append(entry)
    return kept[::-1]
