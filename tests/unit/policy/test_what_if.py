import dataclasses

import pytest

from nova_uniserver import conf
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.recovery import what_if
from nova_uniserver.policy.recovery.what_if import MovingServer, ServerGroup
from nova_uniserver.policy.scheduling.budget import Account, EvictionCause
from nova_uniserver.policy.scheduling.eviction_decision import (
    HostSnapshot,
    HostUsage,
    PastEvictions,
    Situation,
)
from nova_uniserver.policy.scheduling.eviction_plan import Inventory
from nova_uniserver.policy.scheduling.placement import HostStatus
from nova_uniserver.policy.scheduling.preemption import SpecialNeeds
from nova_uniserver.policy.scheduling.victims import Resident

OPTIONS = conf.load()
RULE, SETTINGS = conf.placement.settings(OPTIONS), conf.preemption.settings(OPTIONS)
ONE = {"VCPU": 1}


def host(name, size, *priorities, state=State.RELIABLE, **more):
    residents = [
        Resident(f"{name}{n}", "", Rank(p, p >= 2)) for n, p in enumerate(priorities)
    ]
    consumers = {each.id: ONE for each in residents}
    return HostSnapshot(
        name,
        HostStatus(state),
        HostUsage({"VCPU": Inventory(size)}, consumers),
        residents,
        **more,
    )


def outcomes(priorities, hosts, settings=SETTINGS, past=None, paused=(), **more):
    movers = [
        MovingServer(f"s{n}", Rank(p, p >= 2), ONE, "abc", **more)
        for n, p in enumerate(priorities)
    ]

    def situation(newcomer):
        facts = {"past": past or PastEvictions(), "paused_hosts": paused}
        return Situation(newcomer, RULE, settings, **facts)

    found = what_if.predict(movers, map(what_if.Destination, hosts), situation, 100)
    return [
        (found[m.id].destination, *(v.id for v in found[m.id].victims)) for m in movers
    ]


def test_room_goes_by_priority_then_the_least_valuable_are_evicted():
    hosts = [host("a", 2, 1), host("b", 1, 0)]
    assert outcomes([1, 2, 3], hosts) == [(None,), ("b", "b0"), ("a",)]


def test_an_unreliable_host_comes_after_a_sound_one_but_before_an_eviction():
    hosts = [
        host("a", 8, state=State.UNRELIABLE),
        host("b", 2, 0),
        host("c", 8, state=State.UNAVAILABLE),
    ]
    assert outcomes([3, 3, 0], hosts) == [("b",), ("a",), ("a",)]


def test_the_emptiest_host_comes_first_unless_it_is_quarantined():
    assert outcomes([3], [host("a", 2), host("b", 8)]) == [("b",)]
    assert outcomes([3], [host("a", 2), host("b", 8, quarantined=True)]) == [("a",)]


@pytest.mark.parametrize(("most", "expected"), [(1, ["a", "b"]), (None, ["a", "a"])])
def test_groups(most, expected):
    group = ServerGroup(frozenset({"s0", "s1"}), most)
    found = outcomes([3, 3], [host("a", 8), host("b", 2)], group=group)
    assert [each[0] for each in found] == expected


def test_nobody_is_evicted_on_a_paused_host_past_the_cap_or_in_doubt():
    assert outcomes([3], [host("a", 1, 0)], paused={"a"}) == [(None,)]
    assert outcomes([3], [host("a", 1, 0)], free_room_only=True) == [(None,)]
    assert outcomes([3], [host("a", 1, 0)], needs=SpecialNeeds(True)) == [(None,)]
    capped = dataclasses.replace(SETTINGS, max_per_hour=1)
    assert outcomes([3, 3], [host("a", 2, 0, 1)], capped) == [("a", "a0"), (None,)]


@pytest.mark.parametrize(
    ("cause", "outcome"),
    [
        (EvictionCause.REQUEST, ("a", "a0")),
        (EvictionCause.DRAIN, (None,)),
        (EvictionCause.EVACUATION, (None,)),
    ],
)
def test_only_earlier_rescues_use_up_the_cap(cause, outcome):
    past = PastEvictions({Account(cause): SETTINGS.max_per_hour})
    assert outcomes([3], [host("a", 1, 0)], past=past) == [outcome]


def test_equal_servers_take_turns():
    past = PastEvictions(last_evicted={"a0": 30, "b0": 20, "b1": 10})
    assert outcomes([3], [host("a", 1, 0), host("b", 2, 0, 0)], past=past) == [
        ("b", "b1")
    ]


@pytest.mark.parametrize(
    ("project", "outcome"), [("", ("b", "b0")), ("x", ("a", "a0"))]
)
def test_a_member_of_the_group_is_spared_only_at_its_own_projects_cost(
    project, outcome
):
    group, hosts = (
        ServerGroup(frozenset({"s0", "a0"}), 1),
        [host("a", 1, 0), host("b", 1, 1)],
    )
    assert outcomes([3], hosts, group=group, project=project) == [outcome]
