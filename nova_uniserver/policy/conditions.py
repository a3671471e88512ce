"""Keeps a host from being Reliable while a part is failing, and sees its repair."""

import dataclasses
from collections.abc import Collection, Iterable

from nova_uniserver.policy import lifecycle
from nova_uniserver.policy.errors import Component, Condition
from nova_uniserver.policy.health import Health, Suspect, held_by_condition
from nova_uniserver.policy.lifecycle import Cause, State


def identity(condition: Condition) -> tuple[Component, str, str]:
    """Return what stays the same for as long as a condition holds."""
    return condition.component, condition.code, condition.part


def observe(health: Health, conditions: Iterable[Condition], now: float) -> Health:
    """Take in all the conditions that hold now. Only failing ones change the state."""
    found = {identity(each): each for each in conditions if each.failing}
    # The first words are kept, since a detail can change at every poll.
    kept = [each for each in health.failing if identity(each) in found]
    known = set(map(identity, kept))
    failing = (*kept, *(each for key, each in found.items() if key not in known))
    if failing == health.failing:
        return health
    replaced = _parts(health.failing) - _parts(failing)
    health = _acquit(dataclasses.replace(health, failing=failing), replaced)
    if failing:
        alone = health.state is State.RELIABLE or health.cause is Cause.CONDITION
        return held_by_condition(health, now) if alone else health
    if health.suspects:
        return health
    row = lifecycle.transition(health.state, Cause.REPAIR)
    assert row is not None
    histories = {
        component: dataclasses.replace(history, first_uncorrected=None)
        for component, history in health.histories.items()
    }
    return Health(row.target, now, row.cause, row.when, histories=histories)


def _parts(conditions: Iterable[Condition]) -> set[Suspect]:
    return {Suspect(each.component, each.part) for each in conditions}


def _acquit(health: Health, replaced: Collection[Suspect]) -> Health:
    """Forget the errors of parts that have been replaced."""
    suspects = tuple(each for each in health.suspects if each not in replaced)
    cleared = {each.component for each in replaced} - {s.component for s in suspects}
    return dataclasses.replace(
        health,
        histories={c: h for c, h in health.histories.items() if c not in cleared},
        part="" if any(each.part == health.part for each in replaced) else health.part,
        suspects=suspects,
    )
