import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nova_uniserver.policy.scheduling import eviction_plan
from nova_uniserver.policy.scheduling.eviction_plan import (
    CandidateHost,
    Demand,
    Evictable,
    Inventory,
    NoPlan,
    Plan,
)

CLASSES = ("VCPU", "MEMORY_MB", "CUSTOM_SEAT")


def cloud(seed):
    """Nearly full, so that most requests need victims and many get them."""
    draw = random.Random(seed)

    def amounts():
        names = CLASSES[: draw.choice([1, 2, 2, 3])]
        return {name: draw.randint(1, 4) for name in names}

    hosts = []
    for number in range(draw.randint(1, 3)):
        victims = [
            Evictable(f"{number}-{index}", draw.randint(0, 2), amounts())
            for index in range(draw.randint(0, 5))
        ]
        used, inventories = {}, {}
        for name in CLASSES[: draw.choice([2, 3, 3, 3])]:
            used[name] = draw.randint(0, 2) + sum(
                each.resources.get(name, 0) for each in victims
            )
            ratio, reserved = draw.choice([0.5, 1, 1, 1.5, 2]), draw.randint(0, 2)
            capacity = used[name] + draw.randint(-1, 3)
            inventories[name] = Inventory(
                max(1, int(capacity / ratio)) + reserved,
                reserved,
                ratio,
                min_unit=draw.choice([1] * 19 + [2]),
                max_unit=draw.choice([99] * 9 + [3]),
                step_size=draw.choice([1] * 19 + [2]),
            )
        slots = draw.choice([9, 9, 9, 9, 1, 1, 0])
        hosts.append(CandidateHost(str(number), inventories, used, victims, slots))
    return hosts, Demand(amounts(), draw.choice([1, 1, 2, 3]), draw.random() < 0.2)


def fits(host, request, servers, gone):
    """As placement would decide it."""
    if servers == 0:
        return True
    for name, amount in request.resources.items():
        have = host.inventories.get(name)
        if not have or amount % have.step_size:
            return False
        used = host.used[name] - sum(each.resources.get(name, 0) for each in gone)
        capacity = (have.total - have.reserved) * have.allocation_ratio
        if not have.min_unit <= amount <= have.max_unit:
            return False
        if used + servers * amount > capacity:
            return False
    return servers <= host.slots


def cost(victims):
    priorities = [each.priority for each in victims]
    return max(priorities, default=-1), len(priorities), sum(priorities)


def brute_force(hosts, request):
    """The cost of the best of all plans, if there is any."""
    costs = []
    for counts in itertools.product(range(request.count + 1), repeat=len(hosts)):
        if sum(counts) != request.count:
            continue
        if request.together and request.count not in counts:
            continue
        ways = [
            [
                gone
                for size in range(len(host.victims) + 1 if count else 1)
                for gone in itertools.combinations(host.victims, size)
                if fits(host, request, count, gone)
            ]
            for host, count in zip(hosts, counts, strict=True)
        ]
        costs += [cost(sum(way, ())) for way in itertools.product(*ways)]
    return min(costs, default=None)


def assert_sound(plan, hosts, request):
    by_id = {host.id: host for host in hosts}
    assert sum(part.servers for part in plan.parts) == request.count
    assert len({part.host for part in plan.parts}) == len(plan.parts)
    assert len({victim.id for victim in plan.victims}) == len(plan.victims)
    assert len(plan.parts) == 1 or not request.together
    for part in plan.parts:
        host = by_id[part.host]
        assert all(victim in host.victims for victim in part.victims)
        assert fits(host, request, part.servers, part.victims)
        for spared in part.victims:
            others = [each for each in part.victims if each is not spared]
            assert not fits(host, request, part.servers, others)


@settings(max_examples=1500)
@given(st.integers(0, 2**32))
def test_it_finds_the_best_plan_whenever_there_is_one(seed):
    hosts, request = cloud(seed)
    plan, best = eviction_plan.plan(hosts, request), brute_force(hosts, request)
    if best is None:
        assert isinstance(plan, NoPlan)
    else:
        assert_sound(plan, hosts, request)
        assert cost(plan.victims) == best


def test_the_generated_clouds_cover_every_outcome():
    plans = [eviction_plan.plan(*cloud(seed)) for seed in range(500)]
    found = [plan for plan in plans if isinstance(plan, Plan)]
    assert sum(len(plan.victims) > 1 for plan in found) > 50
    assert sum(len(plan.parts) > 1 for plan in found) > 10
    assert any(not plan.victims for plan in found)
    assert len({plan.reason for plan in plans if isinstance(plan, NoPlan)}) == 3


@pytest.mark.parametrize("steps", [0, 3])
def test_a_search_that_is_cut_short_still_gives_a_sound_plan(monkeypatch, steps):
    monkeypatch.setattr(eviction_plan, "SEARCH_STEPS", steps)
    for hosts, request in map(cloud, range(300)):
        plan = eviction_plan.plan(hosts, request)
        assert isinstance(plan, Plan) == (brute_force(hosts, request) is not None)
        if isinstance(plan, Plan):
            assert_sound(plan, hosts, request)


def full(name, *victims):
    servers = [
        Evictable(f"{name}{index}", priority, {"VCPU": vcpus})
        for index, (priority, vcpus) in enumerate(victims)
    ]
    used = sum(vcpus for _, vcpus in victims)
    return CandidateHost(name, {"VCPU": Inventory(used)}, {"VCPU": used}, servers)


@pytest.mark.parametrize(
    ("hosts", "victims"),
    [
        ([full("a", (1, 2)), full("b", (0, 1), (0, 1))], ["b0", "b1"]),
        ([full("a", (0, 1), (0, 1)), full("b", (0, 2))], ["b0"]),
        ([full("a", (0, 8), (0, 2))], ["a1"]),
        ([full("b", (0, 2)), full("a", (0, 2))], ["b0"]),
    ],
    ids=["priority", "then count", "then size", "then the order of the hosts"],
)
def test_preferences(hosts, victims):
    plan = eviction_plan.plan(hosts, Demand({"VCPU": 2}))
    assert sorted(victim.id for victim in plan.victims) == victims


def test_of_equal_servers_on_unequal_hosts_the_one_evicted_longest_ago_goes():
    def host(name, size, *times):
        victims = [Evictable(f"{name}{t}", 0, {"VCPU": 1}, t) for t in times]
        return CandidateHost(name, {"VCPU": Inventory(size)}, {"VCPU": size}, victims)

    hosts = [host("a", 64, 30, 20), host("b", 8, 40, 10)]
    assert [v.id for v in eviction_plan.plan(hosts, Demand({"VCPU": 1})).victims] == [
        "b10"
    ]


def test_a_recent_eviction_does_not_outweigh_priority_or_size():
    victims = [
        Evictable("again", 0, {"VCPU": 1}, 99),
        Evictable("higher", 1, {"VCPU": 1}),
        Evictable("larger", 0, {"VCPU": 2}),
    ]
    host = CandidateHost("a", {"VCPU": Inventory(4)}, {"VCPU": 4}, victims)
    assert eviction_plan.plan([host], Demand({"VCPU": 1})).victims == victims[:1]


@pytest.mark.parametrize(("priority", "gone"), [(0, ["peer"]), (2, ["b0"])])
def test_a_required_victim_goes_with_its_host_and_counts_as_disruption(priority, gone):
    victims = [
        Evictable("peer", priority, {"VCPU": 2}, required=True),
        Evictable("other", 0, {"VCPU": 1}),
    ]
    hosts = [
        CandidateHost("a", {"VCPU": Inventory(3)}, {"VCPU": 3}, victims),
        full("b", (1, 1)),
    ]
    assert [
        v.id for v in eviction_plan.plan(hosts, Demand({"VCPU": 1})).victims
    ] == gone


def test_a_host_with_hundreds_of_unlike_servers():
    draw = random.Random(1)
    victims = [
        Evictable(str(n), 0, {name: draw.randint(1, 50) for name in CLASSES})
        for n in range(400)
    ]
    used = eviction_plan.total(each.resources for each in victims)
    hosts = [
        CandidateHost("a", {n: Inventory(used[n]) for n in CLASSES}, used, victims)
    ]
    request = Demand(dict.fromkeys(CLASSES, 2000))
    assert_sound(eviction_plan.plan(hosts, request), hosts, request)


@settings(max_examples=500)
@given(st.integers(0, 2**32))
def test_no_plan_beats_the_quick_bound(seed):
    (host, *_), request = cloud(seed)
    request = Demand(request.resources)
    free = {n: each.capacity - host.used[n] for n, each in host.inventories.items()}
    best, lack = (
        brute_force([host], request),
        eviction_plan.excess(request.resources, free),
    )
    if best and lack:
        assert eviction_plan.least_disruption(host.victims, lack) <= best[:2]


def test_the_quick_bound_counts_the_largest_of_the_lowest_priority_that_suffices():
    sizes = ((0, 1), (0, 2), (0, 1), (1, 5))
    victims = [Evictable("", priority, {"VCPU": size}) for priority, size in sizes]
    bounds = [
        eviction_plan.least_disruption(victims, {"VCPU": lack})
        for lack in (2, 4, 5, 10)
    ]
    assert bounds == [(0, 1), (0, 3), (1, 1), eviction_plan.IMPOSSIBLE]
