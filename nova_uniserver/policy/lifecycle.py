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
_GOOD, _SUSPECT, _BAD = State.RELIABLE, State.UNRELIABLE, State.UNAVAILABLE

# Where several rows apply, the first one counts.
TRANSITIONS = (
    Transition(_START, _SUSPECT, Cause.FENCE, "it was fenced"),
    Transition(_START, _SUSPECT, Cause.STATE_LOST, "its state file was unreadable"),
    Transition(_START, _SUSPECT, Cause.CRASH, "it crashed"),
    Transition(
        _START, _SUSPECT, Cause.SUSPECT_REBOOT, "it was rebooted while Unreliable"
    ),
    Transition(_START, _GOOD, Cause.CLEAN_REBOOT, "it was rebooted cleanly"),
    Transition(_START, _GOOD, Cause.FIRST_START, "this is its first start"),
    Transition(
        (_GOOD, _SUSPECT),
        _BAD,
        Cause.SECOND_UNCORRECTED,
        "it had a second uncorrected error",
    ),
    Transition(
        (_GOOD, _SUSPECT),
        _BAD,
        Cause.STORM,
        "its risk reached unavailable_threshold and the errors go on",
    ),
    Transition((_GOOD,), _SUSPECT, Cause.UNCORRECTED, "it had an uncorrected error"),
    Transition((_GOOD,), _SUSPECT, Cause.RISK, "its risk reached unreliable_threshold"),
    Transition((_GOOD,), _SUSPECT, Cause.CONDITION, "a part is failing"),
    Transition(
        (_BAD,),
        _SUSPECT,
        Cause.PROBATION,
        "a whole probation passed below unavailable_threshold",
    ),
    Transition(
        (_SUSPECT,),
        _GOOD,
        Cause.PROBATION,
        "a whole probation passed below unreliable_threshold",
    ),
    Transition(
        (_SUSPECT, _BAD), _GOOD, Cause.REPAIR, "its suspect parts were replaced"
    ),
    Transition((_GOOD, _SUSPECT, _BAD), _GOOD, Cause.RESET, "an operator reset it"),
)


def transition(source: State | None, *causes: Cause) -> Transition | None:
    """Return the first transition out of a state for any of these causes."""
    for row in TRANSITIONS:
        if row.cause in causes and source in row.sources:
            return row
    return None
