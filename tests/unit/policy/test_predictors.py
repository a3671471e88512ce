"""The predictors beside trend, and what the lifecycle does with any of them."""

import pytest

from nova_uniserver import conf
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.policy.health import judgement
from nova_uniserver.policy.health.predictors import FlipFlop
from nova_uniserver.policy.lifecycle import State

HOUR = 3600
NAMES = ("spread", "trend", "bucket", "flipflop")


def after(predictor, polls, component=Component.MEMORY):
    settings = conf.health.settings(conf.load(), predictor)
    host = judgement.start(None, 0, settings)
    for now, count, *part in polls:
        errors = [ErrorCount(component, Severity.CORRECTED, count, *part)]
        host = judgement.observe(host, errors, now, settings)
    return host


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("polls", "state"),
    [
        ([(0, 1), (60, 1)], State.RELIABLE),
        ([(0, 100)], State.UNRELIABLE),
        ([(0, 10**9)], State.UNRELIABLE),
        ([(n * 8640, 1) for n in range(20)], State.UNRELIABLE),
        ([(n * 600, 600) for n in range(18)], State.UNAVAILABLE),
    ],
    ids=["strays", "a burst", "a huge burst", "ten a day", "a storm"],
)
def test_each_predictor_keeps_the_promises_of_the_defaults(name, polls, state):
    assert after(name, polls).state is state


@pytest.mark.parametrize(
    ("last", "state"), [(24 * HOUR - 1, State.UNRELIABLE), (24 * HOUR, State.RELIABLE)]
)
def test_the_bucket_fills_with_the_tenth_error_within_a_day(last, state):
    polls = [(n * HOUR, 1) for n in range(9)]
    assert after("bucket", polls).state is State.RELIABLE
    assert after("bucket", [*polls, (last, 1)]).state is state


def test_flipflop_holds_within_its_tolerance_and_follows_beyond():
    estimate = FlipFlop(24, HOUR, 0.5, 0.25, 6, 100).estimate
    assert estimate([100, 100]) == (75, False)
    assert estimate([100, 100, 90, 60, 93]) == (75, True)
    assert estimate([100, 100, 90, 200]) == (141.25, False)


@pytest.mark.parametrize("name", NAMES)
def test_pcie_and_disks_have_thresholds_of_their_own(name):
    def state(component, each_hour, hours):
        return after(
            name, [(n * HOUR, each_hour) for n in range(hours)], component
        ).state

    assert state(Component.PCIE, HOUR // 3, 72) is State.RELIABLE
    assert state(Component.PCIE, HOUR * 100, 1) is State.UNRELIABLE
    assert state(Component.DISK, 4, 1) is State.RELIABLE
    assert state(Component.DISK, 24, 1) is State.UNRELIABLE


def test_the_reason_names_the_part_with_the_most_recent_errors():
    trickle = [(n * 20 * HOUR, 1, "old") for n in range(150)]
    host = after("trend", [*trickle, (3000 * HOUR, 100, "DIMM_A1")])
    assert host.part == "DIMM_A1"
    assert "memory 'DIMM_A1': rising" in host.reason
    assert after("trend", [(0, 1, "stray"), (1, 500)]).part == ""


def test_a_host_that_has_crashed_names_the_part_that_errs_afterwards():
    settings = conf.health.settings(conf.load())
    host = judgement.start(None, 0, settings, rebooted=True, stopped_cleanly=False)
    parts = []
    for severity, part in ((Severity.CORRECTED, "A1"), (Severity.UNCORRECTED, "B2")):
        host = judgement.observe(
            host, [ErrorCount(Component.MEMORY, severity, 50, part)], 1, settings
        )
        parts.append(host.part)
    assert (host.reason, parts) == ("it crashed", ["A1", "B2"])
