import pytest

from nova_uniserver.policy.lifecycle import Cause, State, transition

RELIABLE, UNRELIABLE, UNAVAILABLE = State.RELIABLE, State.UNRELIABLE, State.UNAVAILABLE

WAYS_OUT: dict[State | None, dict[Cause, State]] = {
    None: {
        Cause.FIRST_START: RELIABLE,
        Cause.CLEAN_REBOOT: RELIABLE,
        Cause.CRASH: UNRELIABLE,
        Cause.FENCE: UNRELIABLE,
        Cause.SUSPECT_REBOOT: UNRELIABLE,
        Cause.STATE_LOST: UNRELIABLE,
    },
    RELIABLE: {
        Cause.RISK: UNRELIABLE,
        Cause.PAGE_IN_USE: UNRELIABLE,
        Cause.CONDITION: UNRELIABLE,
        Cause.UNCORRECTED: UNRELIABLE,
        Cause.STORM: UNAVAILABLE,
        Cause.SECOND_UNCORRECTED: UNAVAILABLE,
        Cause.RESET: RELIABLE,
    },
    UNRELIABLE: {
        Cause.STORM: UNAVAILABLE,
        Cause.SECOND_UNCORRECTED: UNAVAILABLE,
        Cause.PROBATION: RELIABLE,
        Cause.REPAIR: RELIABLE,
        Cause.RESET: RELIABLE,
    },
    UNAVAILABLE: {
        Cause.PROBATION: UNRELIABLE,
        Cause.REPAIR: RELIABLE,
        Cause.RESET: RELIABLE,
    },
}


@pytest.mark.parametrize("source", WAYS_OUT)
def test_a_state_has_these_ways_out_and_no_others(source: State | None) -> None:
    ways = {cause: row.target for cause in Cause if (row := transition(source, cause))}
    assert ways == WAYS_OUT[source]


@pytest.mark.parametrize(
    ("source", "mild", "grave"),
    [
        (None, Cause.CLEAN_REBOOT, Cause.CRASH),
        (None, Cause.FIRST_START, Cause.STATE_LOST),
        (None, Cause.FIRST_START, Cause.FENCE),
        (RELIABLE, Cause.RISK, Cause.STORM),
        (RELIABLE, Cause.UNCORRECTED, Cause.SECOND_UNCORRECTED),
    ],
)
def test_of_two_causes_at_once_the_graver_counts(
    source: State | None, mild: Cause, grave: Cause
) -> None:
    assert transition(source, mild, grave) == transition(source, grave)
