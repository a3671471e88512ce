"""The polls for the hosts' states slow down for an API that is always slow."""

from unittest import mock

import pytest

from nova_uniserver import clock
from nova_uniserver.recovery.moves.published_states import PublishedStates


@pytest.mark.parametrize(
    ("durations", "interval"),
    [
        ([0.01, 0.01, 0.01], 0.5),
        ([0.01, 0.01, 30], 0.5),
        ([8, 6, 7], 30),
        ([25, 25, 25], 60),
        ([8, 6, 7, 0.01], 0.5),
    ],
    ids=["quick", "slow once", "always slow", "very slow", "quick again"],
)
def test_the_interval_follows_the_quickest_of_the_last_polls(
    monkeypatch, durations, interval
):
    now, left = [0.0], list(durations)

    def traits(*args, **more):
        now[0] += left.pop(0)
        return set()

    monkeypatch.setattr(clock, "monotonic", lambda: now[0])
    compute = mock.Mock(departures=list)
    states = PublishedStates(compute, mock.Mock(traits=traits), watch_interval=2)
    for _ in durations:
        states.read([], now[0])
        now[0] += states.interval
    assert not left
    assert states.interval == pytest.approx(interval)
