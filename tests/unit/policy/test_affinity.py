import dataclasses

import pytest

from nova_uniserver import conf
from nova_uniserver.policy.capabilities import Obstacle
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.recovery import drain
from nova_uniserver.policy.recovery.drain import DrainAction, DrainServer
from nova_uniserver.policy.scheduling import affinity
from nova_uniserver.policy.scheduling.affinity import GroupHost, Member
from nova_uniserver.policy.scheduling.placement import HostStatus, Purpose

OPTIONS = conf.load()
SETTINGS = affinity.GroupSettings(conf.placement.settings(OPTIONS), False, False, False)
HIGH, LOW = Rank(3, True), Rank(0, False)
MOVE, STRAND = DrainAction.LIVE_MIGRATE, DrainAction.STRAND
STOPPED = {"live_obstacle": Obstacle.STOPPED, "runs": False}


def host(name, state=State.RELIABLE, store="nfs", dead=False):
    return GroupHost(name, name, HostStatus(state, store=store), dead)


def plan(member, purpose):
    found = affinity.plan([member], "a", HIGH, purpose, SETTINGS)
    return [each.name for each in found.hosts], bool(found.followers)


@pytest.mark.parametrize(
    ("where", "purpose", "expected"),
    [
        (host("a", dead=True), Purpose.EVACUATION, ([], True)),
        (host("a", store="", dead=True), Purpose.EVACUATION, ([], False)),
        (host("b"), Purpose.EVACUATION, (["b"], False)),
        (host("b", dead=True), Purpose.EVACUATION, ([], True)),
        (host("b", State.UNRELIABLE), Purpose.EVACUATION, (["b"], False)),
        (host("b", State.UNRELIABLE), Purpose.DRAIN, ([], True)),
        (host("a", State.UNRELIABLE, store=""), Purpose.DRAIN, ([], True)),
    ],
)
def test_a_running_member_is_joined_or_comes_along(where, purpose, expected):
    assert plan(Member("m", LOW, "active", where), purpose) == expected


@pytest.mark.parametrize(("came_from", "anchors"), [(None, []), ("a", ["b"])])
def test_a_stopped_member_binds_only_if_it_went_ahead(came_from, anchors):
    member = Member("m", LOW, "stopped", host("b"), came_from)
    assert plan(member, Purpose.EVACUATION) == (anchors, False)


def steps(first, second, state=State.UNRELIABLE, **changes):
    settings = dataclasses.replace(conf.drain.settings(OPTIONS), **changes)
    servers = [
        DrainServer("high", "", HIGH, 1, group="g", **first),
        DrainServer("low", "", LOW, 1, group="g", **second),
        DrainServer("bystander", "", LOW, 1),
    ]
    source = drain.DrainingHost("a", state, servers, {}, state_confirmed=True)
    return {s.server.id: s.action for s in drain.plan(source, 0, settings)}


def test_a_member_of_low_priority_leaves_with_its_group_and_is_not_deleted():
    assert steps({}, {}, delete_when_unavailable=True) == {"high": MOVE, "low": MOVE}


def test_a_running_member_that_cannot_move_keeps_its_group_together():
    assert steps({}, {"live_obstacle": Obstacle.PASSTHROUGH}) == {
        "high": STRAND,
        "low": STRAND,
    }


def test_a_stopped_member_stays_behind():
    assert steps({}, STOPPED) == {"high": MOVE, "low": STRAND}


def test_a_member_that_stays_takes_nobody_along():
    assert steps(STOPPED, {}) == {"high": STRAND}


def test_a_group_that_has_set_out_leaves_even_a_host_that_has_healed():
    stuck = {"follows": True, "live_obstacle": Obstacle.PASSTHROUGH}
    found = steps(stuck, {"follows": True}, State.RELIABLE)
    assert found == {"high": STRAND, "low": MOVE}
