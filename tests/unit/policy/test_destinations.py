import pytest

from nova_uniserver.policy.scheduling import placement
from nova_uniserver.policy.scheduling.placement import HeartbeatTimes, Timeliness

SOUND = [991, 995, 1000]


@pytest.mark.parametrize("skew", [-3600, 0, 3600])
def test_the_schedulers_clock_decides_nothing(skew):
    heartbeats = HeartbeatTimes.among([*SOUND, 960], 1000 + skew)
    assert heartbeats.judge(960, 10) is Timeliness.OVERDUE
    assert Timeliness.OVERDUE not in {heartbeats.judge(each, 10) for each in SOUND}


def test_a_host_is_judged_by_its_own_interval():
    heartbeats = HeartbeatTimes.among([*SOUND, 970], 1000)
    verdicts = [heartbeats.judge(970, interval) for interval in (30, 15, 10)]
    assert verdicts == [Timeliness.ON_TIME, Timeliness.LATE, Timeliness.OVERDUE]


def test_one_heartbeat_from_the_future_makes_no_host_overdue():
    assert (
        HeartbeatTimes.among([*SOUND, 9000], 1000).judge(991, 10) is Timeliness.ON_TIME
    )


@pytest.mark.parametrize(
    ("faults", "host"),
    [({}, None), ({"b": 1}, None), ({"b": 2}, "b"), ({"b": 2, "c": 1}, None)],
)
def test_a_host_is_broken_if_it_alone_keeps_failing(faults, host):
    assert placement.broken_host(faults) == host
