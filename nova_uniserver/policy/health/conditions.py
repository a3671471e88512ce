"""Keeps a host from being Reliable while a part is failing, and sees its repair."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from nova_uniserver.policy.errors import Component, Condition
from nova_uniserver.policy.health import cells, judgement, suspects
from nova_uniserver.policy.health.model import Health, HealthSettings, ProbationPart
from nova_uniserver.policy.lifecycle import Cause

# The conditions that a firmware derives from a mere count of corrected errors.
_BY_COUNT = ("logging_limit", "error_threshold")
# A cell is stuck with so many errors, for so many seconds after the latest one.
_STUCK_ERRORS, _STUCK_PERIOD = 10, 86400


def identity(condition: Condition) -> tuple[Component, str, str]:
    """Return what stays the same for as long as a condition holds."""
    return condition.component, condition.code, condition.part


def explain(
    health: Health,
    conditions: Iterable[Condition],
    serials: Mapping[str, str],
    now: float,
) -> Health:
    """Note the conditions that a stuck cell explains, since it passes any threshold.

    Sources name a DIMM differently, so a cell may be in any DIMM that the serial
    numbers do not rule out. But the cells of one DIMM explain only one DIMM.
    """
    found = {identity(e): e for e in conditions if e.failing and e.code in _BY_COUNT}
    if not (found or health.explained):
        return health
    stuck = {
        each.part
        for each in health.faults.cells
        if each.errors >= _STUCK_ERRORS and now - each.last < _STUCK_PERIOD
    }
    # It stays explained when the cell falls quiet, as it does in a retired page.
    explained = [e for e in health.explained if found.pop(identity(e), None)]
    for each in sorted(found.values(), key=lambda each: each.part not in stuck):
        own = serials.get(each.part)
        possible = [part for part in stuck if not own or serials.get(part, own) == own]
        others = {other.part for other in explained} - {each.part}
        if each.part in stuck or len(possible) > len(others):
            explained.append(each)
    return dataclasses.replace(health, explained=tuple(explained))


def as_judged(health: Health, conditions: Iterable[Condition]) -> tuple[Condition, ...]:
    """Return the conditions, of which those that a stuck cell explains are warnings."""
    explained = set(map(identity, health.explained))
    return tuple(
        dataclasses.replace(e, failing=False) if identity(e) in explained else e
        for e in conditions
    )


def observe(
    health: Health,
    conditions: Iterable[Condition],
    replaced: Collection[str],
    now: float,
    settings: HealthSettings,
) -> Health:
    """Return the health, given all conditions that hold now and the replaced parts.

    Only failing conditions change the state, and only a replacement is a repair.
    """
    if named := set(replaced) - {""}:
        health = dataclasses.replace(
            health,
            suspect_parts=tuple(e for e in health.suspect_parts if e.part not in named),
            faults=cells.without_parts(health.faults, named),
        )
    found = {identity(e): e for e in as_judged(health, conditions) if e.failing}
    # A condition keeps its first detail, because that can change at every poll.
    kept = [each for each in health.failing if identity(each) in found]
    known = set(map(identity, kept))
    failing = (*kept, *(each for key, each in found.items() if key not in known))
    ended = [each for each in _parts(health.failing) if each not in _parts(failing)]
    gone = {each for each in (*ended, *health.on_probation) if each.part in replaced}
    if failing == health.failing and not gone:
        return health
    health = _forget_replaced(dataclasses.replace(health, failing=failing), gone)
    for part in ended:
        if part not in gone:
            health = _put_on_probation(health, part, now + settings.probation)
    if health.on_probation:
        return health
    if failing:
        return judgement.held_by_condition(health, now)
    return judgement.improve(health, Cause.REPAIR, now, settings)


def locate(health: Health, serials: Mapping[str, str]) -> Health:
    """Return the health, given the serial numbers by slot.

    A suspect part that has been moved takes its suspicion and its probation along.
    """
    if not (serials and health.suspect_parts):
        return health
    moves = {
        each.part: suspects.slot_of(each, serials) for each in health.suspect_parts
    }
    moved = (e._replace(part=moves.get(e.part, e.part)) for e in health.on_probation)
    return dataclasses.replace(
        health,
        suspect_parts=suspects.locate(health.suspect_parts, serials),
        on_probation=tuple(dict.fromkeys(moved)),
        part=moves.get(health.part, health.part),
    )


def _parts(conditions: Iterable[Condition]) -> list[ProbationPart]:
    return [ProbationPart(each.component, each.part) for each in conditions]


def _put_on_probation(health: Health, part: ProbationPart, ends: float) -> Health:
    """Begin the probation of a part that was failing, and is still there."""
    if health.cause is Cause.CONDITION:
        reason = f"a part was failing ({part.component} {part.part!r})"
        health = dataclasses.replace(health, reason=reason, part=part.part)
    ends = max(health.probation_ends, ends)
    return judgement.add_to_probation(health, part).with_probation_end(ends)


def _forget_replaced(health: Health, replaced: Collection[ProbationPart]) -> Health:
    """Forget the errors of parts that have been replaced."""
    left = tuple(each for each in health.on_probation if each not in replaced)
    cleared = {each.component for each in replaced} - {s.component for s in left}
    return dataclasses.replace(
        health,
        histories={c: h for c, h in health.histories.items() if c not in cleared},
        part="" if any(each.part == health.part for each in replaced) else health.part,
        on_probation=left,
    )
