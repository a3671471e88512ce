"""The shortcuts for large clouds give the answers of the full plan."""

import dataclasses
import itertools
import random

import pytest

from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import capacity, what_if
from nova_uniserver.policy.recovery.capacity import HostLoad, LossPlanner, Verdict
from nova_uniserver.policy.recovery.what_if import (
    Destination,
    MovingServer,
    ServerGroup,
)
from nova_uniserver.policy.scheduling.eviction_decision import Situation
from tests.unit.policy.test_what_if import ONE, RULE, SETTINGS, host


def planner(hosts, groups=(), settings=SETTINGS, **more):
    names = frozenset(each.name for each in hosts)
    group_of = {member: each for each in groups for member in each.members}
    loads = {
        each.name: HostLoad(
            [
                MovingServer(
                    s.id, s.rank, each.usage.consumers[s.id], names, group_of.get(s.id)
                )
                for s in each.residents
                if s.rank.high
            ]
        )
        for each in hosts
    }
    return LossPlanner(
        loads,
        {each.name: Destination(each) for each in hosts},
        lambda newcomer: Situation(newcomer, RULE, settings),
        100,
        **more,
    )


def verdict(survey):
    return survey.verdict(doubted=False)


def test_room_for_one_host_is_not_room_for_two_or_for_a_rack():
    hosts = [host("a", 2, 3, 3), host("b", 2, 3, 3), host("c", 3, 0, 1)]
    losses = planner(hosts, racks={"a": "r1", "b": "r1"})
    one, two, rack = losses.any_hosts(1), losses.any_hosts(2), losses.any_rack()
    assert (verdict(one), one.evicted, one.missing) == (Verdict.YES, {0: 1}, {})
    assert (verdict(two), two.cases, two.missing) == (Verdict.NO, 3, {"VCPU": 2})
    assert (rack.failing, rack.evicted, len(rack.down)) == (["r1"], {0: 1, 1: 1}, 1)
    assert one.verdict(doubted=True) is Verdict.UNPROVEN


def test_the_servers_of_a_dead_host_need_the_room_too():
    hosts = [host("a", 1, 2), host("b", 1)]
    waiting = [MovingServer("w", Rank(3, True), ONE, "ab")]
    assert verdict(planner(hosts).any_hosts(1)) is Verdict.YES
    assert planner(hosts, waiting=waiting).any_hosts(1).failing == ["a"]


def test_the_cap_and_a_server_that_cannot_move_have_their_own_codes():
    capped = dataclasses.replace(SETTINGS, max_per_hour=1)
    losses = planner([host("a", 2, 3, 3), host("b", 2, 0, 0)], settings=capped)
    assert [why.code for why in losses.any_hosts(1).down.values()] == ["eviction_cap"]
    losses = planner([host(name, 9) for name in "abc"])
    losses.loads["a"] = HostLoad(stuck={"s": Reason("local_disk", "")})
    assert losses.any_hosts(2).failing == ["a, b", "a, c"]


def test_what_has_not_been_planned_is_unproven(monkeypatch):
    hosts = [host(name, 2, 3, 0) for name in "abcd"]
    late = planner(hosts, in_time=lambda: False).any_hosts(1)
    assert (verdict(late), late.checked) == (Verdict.UNPROVEN, 0)
    monkeypatch.setattr(capacity, "MOST_CASES", 5)
    most = planner(hosts).any_hosts(2)
    assert (verdict(most), most.checked, most.cases) == (Verdict.UNPROVEN, 5, 6)


def test_ample_room_in_a_large_cloud_needs_no_plan():
    hosts = [host(f"h{n}-", 12, *[3] * 10) for n in range(1000)]
    found = planner(hosts, in_time=lambda: False).any_hosts(3)
    assert (verdict(found), found.checked) == (Verdict.YES, 166_167_000)


@pytest.mark.parametrize("seed", range(12))
def test_shortlists_leave_as_many_servers_down_as_a_plan_on_all_hosts(seed):
    draw = random.Random(seed)
    free, low = draw.choice([0, 0.05, 0.6]), draw.choice([0, 0.02, 0.3])
    hosts = [
        host(
            f"h{n}-",
            6 + (draw.random() < free),
            *(0 if draw.random() < low else 3 for _ in range(6)),
            state=draw.choices(list(State), [20, 1, 1])[0],
        )
        for n in range(30)
    ]
    high = [s.id for each in hosts for s in each.residents[:1] if s.rank.high]
    losses = planner(hosts, [ServerGroup(frozenset(draw.sample(high, 12)), 1)])
    pairs = list(itertools.combinations(losses.loads, 2))
    for lost in [*([name] for name in losses.loads), *draw.sample(pairs, 5)]:
        servers = [s for name in lost for s in losses.loads[name].moving]
        others = [d for name, d in losses.destinations.items() if name not in lost]
        full = what_if.predict(servers, others, losses.situation, 100).values()
        assert len(losses.lose(lost).down) == sum(not e.destination for e in full)
