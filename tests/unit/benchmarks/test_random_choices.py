"""The benchmarks' random choices cover what the manual promises."""

import random

import pytest

from tools.benchmarks import chaos, moments


@pytest.mark.parametrize("deck", [chaos.DECK, chaos.CEPH_DECK])
@pytest.mark.parametrize("seed", range(5))
def test_a_default_run_of_chaos_has_every_kind_of_fault(deck, seed):
    assert set(chaos.draw(deck, chaos.FAULTS, random.Random(seed))) == set(deck)


@pytest.mark.parametrize("count", [1, 3, 20])
def test_the_moments_cover_the_time_between_two_heartbeats(count):
    shares = moments.draw(random.Random(1), count)
    assert sorted(int(each * count) for each in shares) == list(range(count))
