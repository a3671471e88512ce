"""The guards that concern the whole fleet."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nova_uniserver.policy.recovery import guards, heartbeats
from nova_uniserver.policy.recovery.guards import (
    FleetCondition,
    GuardSettings,
    WatchedHost,
)

SETTINGS = GuardSettings(
    30, 120, max_silent=3, max_silent_share=0.5, max_fences_per_hour=2
)
CONTROLLERS = dict.fromkeys(guards.CONTROLLERS, 0)
UNCHECKED = {"disabled": True, "unchecked": True}


def hosts(count, quiet=0, **more):
    return [WatchedHost(f"{quiet}-{more}-{n}", quiet, **more) for n in range(count)]


@pytest.mark.parametrize(
    ("silent", "sound", "limit"),
    [
        (hosts(1, 30), 1, None),
        (hosts(1, 30), 0, "max_silent_share"),
        (hosts(2, 30), 1, "max_silent_share"),
        (hosts(3, 30), 50, None),
        (hosts(4, 30), 50, "max_silent (3)"),
        (hosts(1, 30) + hosts(3, 15), 50, "max_silent (3)"),
        (hosts(40, 30, rack="r1"), 5, None),
        (hosts(40, 30, rack="r1"), 0, "max_silent_share"),
        (hosts(9, 30, down=True) + hosts(9, 30, disabled=True), 1, None),
        (hosts(9, 30, paused=True) + hosts(1, 30), 1, None),
        (hosts(3, 30, down=True, ordered=True) + hosts(1, 30), 50, "max_silent (3)"),
        (hosts(1, 30) + hosts(3, 20, **UNCHECKED), 50, "max_silent (3)"),
        (hosts(1, 30, down=True, ordered=True) + hosts(9, 20, **UNCHECKED), 50, None),
        (hosts(1, 20) + hosts(9, 30, **UNCHECKED), 50, None),
        (hosts(1, 30) + hosts(9, 30, paused=True, **UNCHECKED), 50, None),
    ],
)
def test_how_many_are_too_many(silent, sound, limit):
    trouble = guards.find_trouble(silent, len(silent) + sound, CONTROLLERS, SETTINGS)
    assert limit in trouble.details if limit else trouble is None


@pytest.mark.parametrize("binary", guards.CONTROLLERS)
def test_a_silent_or_absent_controller_is_trouble(binary):
    others = {name: 0 for name in CONTROLLERS if name != binary}
    for controllers in (others, others | {binary: 30}):
        assert binary in guards.find_trouble([], 3, controllers, SETTINGS).details


def test_each_host_that_returns_from_an_outage_starts_settle_time_anew():
    def assess(before, late, now, gap=False):
        return guards.assess_fleet(before, late, None, now, SETTINGS, gap=gap)

    silent = hosts(3, 30)
    fleet = assess(FleetCondition(), silent, 0, gap=True)
    fleet = assess(fleet, silent[1:], 100)
    assert assess(fleet, silent[1:], 219).unstable
    fleet = assess(fleet, silent[1:], 220)
    assert not (fleet.unstable or assess(fleet, silent[2:], 221).unstable)


@given(st.integers(1, 60), st.integers(1, 10), st.floats(0, 1))
def test_hosts_that_stop_together_are_all_late_before_one_is_silent(beat, watch, lag):
    silence = heartbeats.shortest_silence(beat, watch)
    # The last to stop was seen up to one heartbeat and one poll after the first.
    assert heartbeats.late(silence - lag * (beat + watch), silence)
    assert not heartbeats.late(lag * (beat + watch) * 0.999, silence)


def test_an_edit_is_no_heartbeat_and_one_beat_is_no_return():
    pulse = heartbeats.Pulse("a", 0, changes=99)
    pulse = heartbeats.observe(pulse, "b", True, 40, 30)
    assert pulse.quiet(40) == 40
    pulse = heartbeats.observe(pulse, "c", False, 50, 30)
    assert not pulse.beating(50, 30)
    assert heartbeats.observe(pulse, "d", False, 51, 30).beating(51, 30)


@pytest.mark.parametrize(
    ("rack", "recent", "over"),
    [
        (None, ["host a"], False),
        (None, ["host a", "host a"], True),
        (None, ["rack r1"] * 9, False),
        (None, ["rack r1", "host a"], True),
        ("r1", ["rack r1", "host a"], False),
        ("r2", ["rack r1", "host a"], True),
    ],
)
def test_a_rack_counts_once_against_the_hourly_limit(rack, recent, over):
    assert guards.over_limit(WatchedHost("a", 30, rack), recent, 2) is over
