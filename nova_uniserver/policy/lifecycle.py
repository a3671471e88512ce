"""The states of a host, and the table of the transitions between them."""

import enum
from typing import NamedTuple


class State(enum.StrEnum):
    RELIABLE = "reliable"
    UNRELIABLE = "unreliable"
    UNAVAILABLE = "unavailable"


class Cause(enum.StrEnum):
    FIRST_START = "first_start"
    CLEAN_REBOOT = "clean_reboot"
    CRASH = "crash"
    FENCE = "fence"
    SUSPECT_REBOOT = "suspect_reboot"
    STATE_LOST = "state_lost"
    RISK = "risk"
    UNCORRECTED = "uncorrected"
    STORM = "storm"
    SECOND_UNCORRECTED = "second_uncorrected"
    PAGE_IN_USE = "page_in_use"
    CONDITION = "condition"
    PROBATION = "probation"
    REPAIR = "repair"
    RESET = "reset"


class Transition(NamedTuple):
    #: None stands for the start of the service, which leaves Unavailable as it is.
    sources: tuple[State | None, ...]
    target: State
    cause: Cause
    when: str


_START = (None,)
_GOOD, _RISKY, _BAD = State.RELIABLE, State.UNRELIABLE, State.UNAVAILABLE

# Where several rows apply, the first one counts.
TRANSITIONS = (
    Transition(_START, _RISKY, Cause.FENCE, "it was fenced"),
    Transition(_START, _RISKY, Cause.STATE_LOST, "its state file was unreadable"),
    Transition(_START, _RISKY, Cause.CRASH, "it crashed"),
    Transition(
        _START, _RISKY, Cause.SUSPECT_REBOOT, "it was rebooted while Unreliable"
    ),
    Transition(_START, _GOOD, Cause.CLEAN_REBOOT, "it was rebooted cleanly"),
    Transition(_START, _GOOD, Cause.FIRST_START, "this is its first start"),
    Transition(
        (_GOOD, _RISKY),
        _BAD,
        Cause.SECOND_UNCORRECTED,
        "it had a second uncorrected error",
    ),
    Transition(
        (_GOOD, _RISKY),
        _BAD,
        Cause.STORM,
        "its risk reached unavailable_threshold and the errors go on",
    ),
    Transition((_GOOD,), _RISKY, Cause.UNCORRECTED, "it had an uncorrected error"),
    Transition((_GOOD,), _RISKY, Cause.RISK, "its risk reached unreliable_threshold"),
    Transition((_GOOD,), _RISKY, Cause.PAGE_IN_USE, "a faulty page stays in use"),
    Transition((_GOOD,), _RISKY, Cause.CONDITION, "a part is failing"),
    Transition(
        (_BAD,),
        _RISKY,
        Cause.PROBATION,
        "a whole probation passed below unavailable_threshold",
    ),
    Transition(
        (_RISKY,),
        _GOOD,
        Cause.PROBATION,
        "a whole probation passed below unreliable_threshold",
    ),
    Transition((_RISKY, _BAD), _GOOD, Cause.REPAIR, "its faulty parts were replaced"),
    Transition((_GOOD, _RISKY, _BAD), _GOOD, Cause.RESET, "an operator reset it"),
)


def transition(source: State | None, *causes: Cause) -> Transition | None:
    """Return the first transition out of a state for any of these causes."""
    for row in TRANSITIONS:
        if row.cause in causes and source in row.sources:
            return row
    return None
