"""Evictions keep the safety rules, after whichever step the scheduler is killed.

The decision and the holds are the real ones. Placement and the hosts are a model.
"""

import collections
import contextlib
import dataclasses
import itertools
import types

import hypothesis
import pytest
from hypothesis import strategies as st

from nova_uniserver import conf
from nova_uniserver.cloud.marks import HoldNote, holds
from nova_uniserver.cloud.placement import Claim
from nova_uniserver.exception import Conflict
from nova_uniserver.policy.capabilities import Obstacle
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import (
    eviction_decision,
    eviction_plan,
    preemption,
)
from nova_uniserver.policy.scheduling.eviction_decision import (
    Evict,
    HostSnapshot,
    KnownHosts,
    Newcomer,
    PastEvictions,
    Situation,
)
from nova_uniserver.policy.scheduling.eviction_plan import Demand, Inventory
from nova_uniserver.policy.scheduling.placement import HostStatus, Purpose
from nova_uniserver.policy.scheduling.preemption import EvictionAction, SpecialNeeds
from nova_uniserver.policy.scheduling.victims import Resident

OPTIONS = conf.load()
RULE, DEFAULTS = conf.placement.settings(OPTIONS), conf.preemption.settings(OPTIONS)
DELETING = dataclasses.replace(DEFAULTS, action=EvictionAction.DELETE)
CAPACITY = {"VCPU": 6, "MEMORY_MB": 6}
ONE = dict.fromkeys(CAPACITY, 1)

SIZE = st.fixed_dictionaries(dict.fromkeys(CAPACITY, st.integers(1, 3)))
SERVER = st.tuples(
    st.integers(0, 2), SIZE, st.sampled_from([None, None, None, Obstacle.VTPM])
)
HOSTS = st.lists(st.lists(SERVER, min_size=3, max_size=6), min_size=1, max_size=3)
NEWCOMER = st.builds(
    lambda *fields: Newcomer(Rank(3, True), *fields),
    st.sampled_from([Purpose.BOOT, Purpose.DRAIN, Purpose.EVACUATION]),
    st.builds(Demand, SIZE, st.integers(1, 2)),
    st.sampled_from("xy"),
)


def uuid(number):
    return f"00000000-0000-4000-8000-{number:012d}"


class Cloud:
    """Stands for placement and the compute API, and knows what really runs where."""

    def __init__(self, hosts, settings=DEFAULTS):
        self.names, self.settings = [f"host{n}" for n in range(len(hosts))], settings
        self.ids, self.claims, self.running = map(uuid, itertools.count()), {}, {}
        self.residents, self.used = {}, collections.Counter()
        #: The newcomer and the action for each server that was evicted.
        self.evicted = {}
        for host, servers in zip(self.names, hosts, strict=True):
            for priority, size, obstacle in servers:
                if self.fits(host, size):
                    server, rank = next(self.ids), Rank(priority, priority >= 2)
                    self.residents[server] = Resident(
                        server, "", rank, obstacle=obstacle
                    )
                    self.running[server] = host, size
                    self.claims[server] = Claim({host: size}, "", "")

    def fits(self, host, *sizes, without=()):
        there = [
            s for id, (h, s) in self.running.items() if h == host and id not in without
        ]
        return not eviction_plan.excess(eviction_plan.total([*there, *sizes]), CAPACITY)

    def claim(self, consumer):
        return self.claims.get(consumer)

    def write(self, claims):
        self.claims = {k: c for k, c in (self.claims | claims).items() if c.resources}

    def consumers(self, host):
        return {
            k: c.resources[host] for k, c in self.claims.items() if host in c.resources
        }

    def inventories(self, host):
        return {name: Inventory(total) for name, total in CAPACITY.items()}

    def overcommitted(self, host, classes=()):
        used = eviction_plan.total(self.consumers(host).values())
        return bool(eviction_plan.excess(used, CAPACITY))

    def server(self, id):
        host, _ = self.running.get(id, (None, None))
        return types.SimpleNamespace(
            id=id, node=host, state="", task=None, project="", user=""
        )

    def observe(self, newcomer, **more):
        hosts = KnownHosts(
            HostSnapshot(
                host,
                HostStatus(),
                holds.host_usage(self, host),
                [r for id, r in self.residents.items() if self.server(id).node == host],
            )
            for host in self.names
        )
        past = PastEvictions(self.used)
        return Situation(newcomer, RULE, self.settings, past=past, **more), hosts

    def steps(self, newcomer):
        """Make room as the preemptor does, and pause after each step."""
        chosen = eviction_decision.decide(*self.observe(newcomer))
        if not isinstance(chosen, Evict):
            return
        size, hold = newcomer.request.resources, holds.Hold(self, self)
        hosts = [part.host for part in chosen.plan.parts for _ in range(part.servers)]
        servers = {next(self.ids): host for host in hosts}
        assert len(servers) == newcomer.request.count
        hold.take(chosen.plan, size, HoldNote(0, 100, next(iter(servers))))
        yield
        if (
            eviction_decision.confirm(*self.observe(newcomer), chosen, hold.consumers)
            is not True
        ):
            hold.release()
            return
        self.used[newcomer.account] += len(chosen.victims)
        yield
        victims = {each.id for _, each in chosen.victims}
        for victim in sorted(victims):
            for part in chosen.plan.parts:
                assert self.fits(part.host, *[size] * part.servers, without=victims)
            del self.running[victim]
            self.claims.pop(victim, None)
            self.evicted[victim] = newcomer, chosen.action
            yield
        with contextlib.suppress(Conflict):
            hold.hand_over({id: Claim({h: size}, "", "") for id, h in servers.items()})
            self.running |= {id: (host, size) for id, host in servers.items()}
        assert servers.keys() <= self.running.keys(), (
            "the newcomer did not get the room"
        )
        yield

    def run(self, newcomer, most=None):
        """Take at most this many steps, check after each, and return their number."""
        return len([self.check() for _ in itertools.islice(self.steps(newcomer), most)])

    def expire_holds(self):
        for consumer in reversed(list(self.claims)):
            holds.release(self, self, consumer)
        held = {id: claim.resources for id, claim in self.claims.items()}
        assert held == {id: {host: size} for id, (host, size) in self.running.items()}

    def check(self):
        for host in self.names:
            assert self.fits(host)
            assert not self.overcommitted(host)
        budgets = collections.Counter(
            n.purpose is Purpose.BOOT for n, _ in self.evicted.values()
        )
        assert max(budgets.values(), default=0) <= self.settings.max_per_hour
        for victim, (newcomer, action) in self.evicted.items():
            assert self.residents[victim].rank.priority <= 1
            assert not self.residents[victim].obstacle
            if (
                self.settings.action is DEFAULTS.action
                or newcomer.purpose is Purpose.DRAIN
            ):
                assert action is EvictionAction.SHELVE


@pytest.mark.parametrize("settings", [DEFAULTS, DELETING], ids=["default", "delete"])
def test_a_plan_that_is_interrupted_after_any_step_breaks_no_rule(settings):
    replanned = []

    @hypothesis.given(
        HOSTS,
        NEWCOMER,
        st.lists(NEWCOMER, max_size=2),
        st.integers(1, 6),
        st.booleans(),
    )
    def interrupt_and_replan(hosts, first, others, cap, expires):
        capped = dataclasses.replace(settings, max_per_hour=cap)
        for step in range(1, Cloud(hosts, capped).run(first) + 1):
            cloud = Cloud(hosts, capped)
            cloud.run(first, step)
            before = len(cloud.evicted)
            if expires:
                cloud.expire_holds()
            for newcomer in (first, *others):
                cloud.run(newcomer)
            cloud.expire_holds()
            replanned.append(0 < before < len(cloud.evicted))

    interrupt_and_replan()
    assert sum(replanned) >= 5, "too few of the generated clouds needed two plans"


def decide(purpose, settings=DEFAULTS, needs=None, unused=(), **situation):
    newcomer = Newcomer(
        Rank(3, True),
        purpose,
        Demand(ONE),
        needs=needs or SpecialNeeds(),
        unused_room=unused,
    )
    cloud = Cloud([[(0, CAPACITY, None)]], settings)
    return eviction_decision.decide(*cloud.observe(newcomer, **situation))


@pytest.mark.parametrize(
    ("purpose", "action"),
    [
        (Purpose.DRAIN, "shelve"),
        (Purpose.BOOT, "delete"),
        (Purpose.EVACUATION, "delete"),
    ],
)
def test_only_a_drain_shelves_where_the_operator_has_chosen_deletion(purpose, action):
    assert decide(purpose, DELETING).action == action


@pytest.mark.parametrize(
    ("purpose", "facts", "code"),
    [
        (Purpose.MOVE, {}, "may_not_evict"),
        (Purpose.BOOT, {"unused": [(0, "host0")], "now": 899}, "room_unused"),
        (Purpose.BOOT, {"needs": SpecialNeeds(numa_or_pci=True)}, "numa_or_pci"),
        (Purpose.BOOT, {"deadline": 4, "plan_time": 10}, "out_of_time"),
        (Purpose.BOOT, {"fleet_paused": True}, "fleet_paused"),
        (Purpose.DRAIN, {"fleet_in_trouble": True}, "fleet_trouble"),
        (Purpose.DRAIN, {"fleet_in_trouble": None}, "fleet_trouble"),
        (
            Purpose.BOOT,
            {"settings": dataclasses.replace(DEFAULTS, max_per_hour=0)},
            "eviction_cap",
        ),
    ],
)
def test_why_nobody_is_evicted(purpose, facts, code):
    assert decide(purpose, **facts).reason.code == code


def test_a_pause_of_the_fleet_stops_a_plan_that_holds_its_room():
    cloud = Cloud([[(0, CAPACITY, None)]])
    situation, hosts = cloud.observe(
        Newcomer(Rank(3, True), Purpose.BOOT, Demand(ONE, 1))
    )
    chosen = eviction_decision.decide(situation, hosts)
    assert eviction_decision.confirm(situation, hosts, chosen, ()) is True
    paused = situation._replace(fleet_paused=True)
    verdict = eviction_decision.confirm(paused, hosts, chosen, ())
    assert verdict.reason.code == "fleet_paused"


@pytest.mark.parametrize(
    ("failures", "conflicts", "code"),
    [(2, 19, None), (3, 0, "plans_failed"), (0, 20, "conflicts")],
)
def test_when_a_request_gives_up(failures, conflicts, code):
    reason = preemption.give_up(failures, conflicts, "")
    assert (reason and reason.code) == code


@pytest.mark.parametrize(
    ("specs", "code"),
    [
        (
            {"resources:VCPU": "1", "trait:X": "required", "hw:cpu_policy": "shared"},
            None,
        ),
        ({"hw:cpu_policy": "dedicated"}, "numa_or_pci"),
        ({"pci_passthrough:alias": "card:1"}, "numa_or_pci"),
        ({"resources1:VCPU": "1"}, "resource_groups"),
        ({"accel:device_profile": "fpga"}, "resource_groups"),
    ],
)
def test_which_flavors_cannot_be_held_for(specs, code):
    reason = SpecialNeeds.of_flavor(specs).obstacle
    assert (reason and reason.code) == code


@pytest.mark.parametrize(
    ("purpose", "notice", "hurried"),
    [
        (Purpose.EVACUATION, 300, ["host0"]),
        (Purpose.EVACUATION, 0, []),
        (Purpose.BOOT, 300, []),
    ],
)
def test_only_an_evacuee_ends_the_notice_that_it_would_wait_for(
    purpose, notice, hurried
):
    cloud = Cloud([[(0, CAPACITY, None)]])
    first, second = (
        Newcomer(Rank(3, True), each, Demand(ONE)) for each in (Purpose.BOOT, purpose)
    )
    plan = eviction_decision.decide(*cloud.observe(first)).plan
    note = HoldNote(0, preemption.hold_time(100 + notice), uuid(99))
    holds.Hold(cloud, cloud).take(plan, ONE, note)
    wait = eviction_decision.decide(*cloud.observe(second, plan_time=100))
    assert wait.hurried == hurried
