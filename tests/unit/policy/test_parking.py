"""Which hosts are parked and woken."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nova_uniserver import conf
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.power import demand, parking
from nova_uniserver.policy.power.parking import Fleet, Host, Server, Shortage
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.recovery.what_if import ServerGroup
from nova_uniserver.policy.scheduling.placement import HostStatus

NOW = 1e6
DEFAULTS = conf.power.settings(conf.load())
LOW, HIGH = Rank(0, high=False), Rank(2, high=True)
SUSPECT, UNRELIABLE = HostStatus(suspect=True), HostStatus(State.UNRELIABLE)


def host(name, *sizes, rank=LOW, cores=12, pool="", server=None, **more):
    servers = [
        Server(f"{name}{n}", {"VCPU": size}, rank, **(server or {}))
        for n, size in enumerate(sizes)
    ]
    return Host(name, pool, {"VCPU": cores}, servers, **more)


def parked(name, **more):
    return host(name, **{"stage": ParkingStage.PARKED, "since": NOW - 100} | more)


def emptying(name, *sizes, **more):
    return host(
        name, *sizes, **{"stage": ParkingStage.EMPTYING, "since": NOW - 100} | more
    )


def steps(*hosts, options=None, **more):
    """Return each host's step and code, once the demand has been steady for long."""
    rules = dataclasses.replace(DEFAULTS, **(options or {}))
    first = parking.decide(Fleet(NOW, hosts), rules).demand
    past = {pool: dataclasses.replace(each, since=0) for pool, each in first.items()}
    plan = parking.decide(Fleet(NOW, hosts, **{"demand": past} | more), rules)
    assert len({each.host for each in plan.actions}) == len(plan.actions)
    return {each.host: f"{each.step} {each.reason.code}" for each in plan.actions}


TWO = host("a", 4), host("b", 4)
FULL = host("a", 12), host("b", 12)
NO_RESERVE = {"host_failures": 0, "headroom": 0, "tolerance": 0, "min_hosts": 1}


@pytest.mark.parametrize(
    ("more", "code"),
    [
        ({"status": SUSPECT}, "surplus_suspect"),
        ({"status": UNRELIABLE}, "surplus_suspect"),
        ({"hot": True}, "surplus_hot"),
        ({"idle_watts": 200}, "surplus_inefficient"),
        ({"spare": True}, "named_spare"),
    ],
)
def test_a_flawed_host_is_parked_before_the_emptiest(more, code):
    others = host("a", 2, idle_watts=100), host("b", 1, idle_watts=100)
    assert steps(*others, host("c", 4, **more)) == {"c": f"empty {code}"}
    assert steps(*others, host("c", 4)) == {"b": "empty surplus"}


def test_a_large_host_is_not_inefficient_for_drawing_more():
    others = host("a", 2, idle_watts=100), host("b", 1, idle_watts=100)
    assert set(steps(*others, host("c", 6, cores=24, idle_watts=200))) == {"b"}


@pytest.mark.parametrize(
    "more",
    [
        {"can_park": False},
        {"since": NOW - 1000},
        {"called_off": NOW - 60},
        {"cycles": [NOW - 80_000, NOW - 9000, NOW - 5000]},
        {"server": {"movable": False}},
        {"server": {"hosts": {"c"}}},
        {"server": {"group": ServerGroup(frozenset({"a0", "b0", "c0"}), 1)}},
    ],
)
def test_the_next_host_is_parked_if_the_emptiest_cannot_be(more):
    assert set(steps(host("a", 3), host("b", 2), host("c", 1, **more))) == {"b"}


def test_an_affinity_group_needs_room_on_one_host():
    others = host("a", 8, can_park=False), host("b", 8, can_park=False)
    group = {"group": ServerGroup(frozenset({"c0", "c1"}), None)}
    assert set(steps(*others, host("c", 3, 3), options=NO_RESERVE)) == {"c"}
    assert not steps(*others, host("c", 3, 3, server=group), options=NO_RESERVE)


def test_the_reserve_must_hold_a_large_server_in_one_piece():
    def fleet(size):
        others = [host(n, size, rank=HIGH, can_park=False) for n in "bcd"]
        return host("a", 8, rank=HIGH, can_park=False), *others, host("e")

    assert set(steps(*fleet(4))) == {"e"}
    assert not steps(*fleet(5))


def test_the_reserve_is_for_the_largest_host():
    hosts = host("a", 12, 8, cores=48), host("b"), parked("c"), parked("d")
    assert steps(*hosts) == {"c": "wake reserve_short"}


def test_the_reserve_for_a_rack_is_in_another_rack():
    on = host("a", 4, rack="1"), host("b", 4, rack="1")
    rule = {"rack_failure": True}
    off = parked("c", rack="1"), parked("d", rack="2")
    assert steps(*on, *off, options=rule) == {"d": "wake reserve_short"}
    assert not steps(*on, off[0], options=rule)


def test_room_in_another_pool_does_not_count():
    other = [host(n, pool="other", can_park=False) for n in "xyz"]
    hosts = host("a", 8), host("b", 8), parked("c"), parked("d", pool="other")
    assert steps(*hosts, *other) == {"c": "wake reserve_short"}


def test_only_spares_are_parked_just_after_a_start():
    assert not steps(*TWO, host("c"), demand={})
    assert set(steps(*TWO, host("c", spare=True), demand={})) == {"c"}


def test_no_host_is_emptied_into_one_that_has_just_woken():
    assert not steps(*TWO, host("c", since=NOW - 60))
    assert steps(*TWO, host("c", since=NOW - 1000))


def test_most_hosts_on_probation_stay_on_to_finish_it():
    hosts = *TWO, parked("c", status=UNRELIABLE), host("d", status=UNRELIABLE)
    assert "d" not in steps(*hosts)


def test_evictions_keep_more_hosts_on():
    hosts = host("a", 5), host("b", 5), parked("c")
    assert not steps(*hosts)
    assert set(steps(*hosts, evictions=100)) == {"c"}


@pytest.mark.parametrize(
    "worse",
    [{"status": SUSPECT}, {"hot": True}, {"wake_failed": 1.0}, {"spare": True}],
)
def test_the_best_host_is_woken(worse):
    assert set(
        steps(host("a", 8), host("b", 8), parked("c", **worse), parked("d"))
    ) == {"d"}


def test_a_spare_wakes_only_for_a_failure_or_a_lack_of_room():
    spare, refusal = parked("s", spare=True), Shortage({"VCPU": 2}, LOW, at=NOW - 1)
    assert not steps(*FULL, spare)
    assert steps(*FULL, spare, shortages=[refusal]) == {"s": "wake request_refused"}
    failed = host("c", 4, usable=False)
    assert steps(*FULL, failed, spare) == {"s": "wake host_lost"}
    assert not steps(*TWO, failed, spare)


def test_a_victim_below_wake_priority_stays_shelved():
    hosts, victims = (
        (*FULL, parked("s", spare=True)),
        [Shortage({"VCPU": 2}, LOW, victim=True)],
    )
    assert steps(*hosts, shortages=victims * 6) == {"s": "wake victim_waits"}
    assert not steps(*hosts, shortages=victims, options={"wake_priority": 1})


def test_a_refusal_wakes_one_host_once_and_only_if_that_helps():
    off, refusal = (parked("c"), parked("d")), Shortage({"VCPU": 2}, LOW, at=NOW - 50)
    assert set(steps(*TWO, *off, shortages=[refusal] * 3)) == {"c"}
    assert not steps(*TWO, host("c", since=NOW - 1), off[1], shortages=[refusal])
    assert not steps(*TWO, *off, shortages=[refusal._replace(resources={"VCPU": 13})])
    assert not steps(*TWO, *off, shortages=[refusal._replace(pools=["other"])])


def test_the_next_host_is_tried_when_one_does_not_wake():
    on = host("a", 8), host("b", 8)
    assert not steps(*on, parked("c", stage=ParkingStage.WAKING), parked("d"))
    late = parked("c", stage=ParkingStage.WAKING, since=NOW - 1000)
    assert steps(*on, late, parked("d")) == {
        "c": "give_up wake_timeout",
        "d": "wake reserve_short",
    }
    assert not steps(*on, parked("c", wake_failed=NOW - 10))
    assert set(steps(*on, parked("c", wake_failed=NOW - 4000))) == {"c"}


def test_one_host_at_a_time_proves_that_it_can_wake():
    hosts = *TWO, parked("c", since=2), parked("d", since=1, spare=True)
    assert steps(*hosts) == {"d": "wake wake_test"}
    assert not steps(*hosts, paused=True)
    assert not steps(*hosts, options={"wake_test_interval": 0})


@pytest.mark.parametrize(
    ("hosts", "step"),
    [
        ((*TWO, emptying("c", 1)), None),
        ((*TWO, emptying("c")), "shut_down host_empty"),
        ((*TWO, emptying("c", 1, since=NOW - 4000)), "call_off emptying_stuck"),
        (
            (*TWO, emptying("c", 1, server={"movable": False})),
            "call_off emptying_stuck",
        ),
        ((*TWO, emptying("c", can_park=False)), "call_off cannot_park"),
        ((*TWO, emptying("c", 9), parked("d", spare=True)), "call_off no_room_left"),
        (
            (host("a", 8), host("b", 8), emptying("c"), parked("d")),
            "call_off reserve_short",
        ),
    ],
)
def test_how_an_emptying_ends(hosts, step):
    assert steps(*hosts) == ({"c": step} if step else {})


def test_noise_leaves_the_estimate_and_a_lasting_change_moves_it():
    def after(state, values):
        for value in values:
            state = demand.observe(state, {"VCPU": value}, state.at + 60, 900, 0.03)
        return state

    start = demand.observe(None, {"VCPU": 100}, 0, 900, 0.03)
    assert after(start, [98, 102] * 50).estimate["VCPU"] == 100
    assert after(start, [50]).estimate["VCPU"] > 95
    assert after(start, [50] * 90).estimate["VCPU"] == pytest.approx(50, rel=0.04)
    assert demand.observe(start, {"VCPU": 5}, -10, 900, 0.03).since == -10


def test_each_eviction_counts_once_and_for_an_hour():
    counter = demand.EvictionCounter()
    looks = [({"a"}, 0), ({"a", "b"}, 10), (set(), 20), ({"a"}, 30), ({"a"}, 3615)]
    assert [counter.count(*each) for each in looks] == [1, 2, 2, 3, 1]


@st.composite
def fleets(draw, stages=tuple(ParkingStage)):
    hosts = []
    for name in "abcdefgh"[: draw(st.integers(1, 8))]:
        stage = draw(st.sampled_from((ParkingStage.ON, ParkingStage.ON, *stages)))
        on = stage in (ParkingStage.ON, ParkingStage.EMPTYING)
        each = host(
            name,
            *draw(st.lists(st.sampled_from((1, 2, 4)), max_size=3 * on)),
            rank=draw(st.sampled_from((LOW, HIGH))),
            cores=draw(st.sampled_from((12, 16, 24))),
            pool=draw(st.sampled_from("ppq")),
            stage=stage,
            since=0 if stage is ParkingStage.ON else NOW - 100,
            can_park=draw(st.sampled_from((True, True, False))),
            cycles=[NOW - 5000] * draw(st.integers(0, 4)),
        )
        hosts.append(each)
    return hosts


def cores(hosts, pool):
    return sorted(each.capacity["VCPU"] for each in hosts if each.pool == pool)


@settings(max_examples=150)
@given(fleets(), st.integers(0, 2))
def test_the_hosts_left_on_survive_the_covered_failures(hosts, failures):
    found = steps(*hosts, options={"host_failures": failures})
    step = {each.name: found.get(each.name, "").partition(" ")[0] for each in hosts}
    serving = (ParkingStage.ON, ParkingStage.WAKING)
    left = [
        each
        for each in hosts
        if step[each.name] in ("wake", "call_off")
        or (each.stage in serving and not step[each.name])
    ]
    for each in hosts:
        if step[each.name] in ("empty", "shut_down"):
            assert each.can_park
        if step[each.name] == "empty":
            assert len(each.cycles) < DEFAULTS.max_cycles_per_day
        if step[each.name] == "shut_down":
            assert (each.stage, each.servers) == (ParkingStage.EMPTYING, [])
        if step[each.name] == "wake":
            assert each.stage is ParkingStage.PARKED
        # Whatever its cycles, a host is off only if its pool has enough without it.
        off = each.stage is not ParkingStage.SHUTTING_DOWN and each not in left
        if off:
            sizes = cores(left, each.pool)
            used = sum(h.used.get("VCPU", 0) for h in hosts if h.pool == each.pool)
            assert len(sizes) >= DEFAULTS.min_hosts
            assert sum(sizes[: len(sizes) - failures]) >= used


@settings(max_examples=60)
@given(fleets(), st.sampled_from(("paused", "in_trouble")))
def test_nothing_is_parked_in_a_pause_or_in_trouble(hosts, why):
    found = steps(*hosts, **{why: True})
    assert {each.split()[0] for each in found.values()} <= {"wake", "call_off"}
    assert all(
        each.name in found for each in hosts if each.stage is ParkingStage.EMPTYING
    )


@settings(max_examples=100)
@given(fleets(stages=(ParkingStage.PARKED,)))
def test_a_steady_demand_wakes_all_that_it_needs_at_once(hosts):
    woken = {name for name, step in steps(*hosts).items() if step.startswith("wake")}
    after = [
        dataclasses.replace(each, stage=ParkingStage.ON) if each.name in woken else each
        for each in hosts
    ]
    assert not any(each.startswith("wake") for each in steps(*after).values())
