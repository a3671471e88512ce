"""Places and evicts by the scheduler's own rules, deciding once for equal hosts."""

import collections
import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import eviction_decision as decision
from nova_uniserver.policy.scheduling import eviction_plan, placement
from nova_uniserver.policy.scheduling.eviction_decision import Evict, Situation
from nova_uniserver.policy.scheduling.placement import Census, HostStatus, Purpose
from nova_uniserver.policy.scheduling.victims import Resident
from nova_uniserver.simulation.experiment.draws import CORES, PRIORITIES, SIZES
from nova_uniserver.simulation.experiment.model import SimulatedHost, SimulatedServer
from nova_uniserver.simulation.experiment.settings import Settings

# All that the filter and the weigher can tell apart: state, margins and quarantine.
_KINDS = {
    kind: number
    for number, kind in enumerate(itertools.product(State, Margins, (False, True)))
}


class _Shape(NamedTuple):
    kind: int
    free: int
    #: By priority, how many of its servers run and are not moving.
    idle: tuple[int, ...]


class _Offer(NamedTuple):
    """A host's best plan. The lowest is the best of all hosts."""

    tier: int
    cost: tuple[float, ...]
    minus_weight: float
    #: Their priorities.
    victims: tuple[int, ...]


# A set whose oldest member is quick to find.
_Hosts = collections.OrderedDict[SimulatedHost, None]


class Scheduler:
    def __init__(self, hosts: list[SimulatedHost], settings: Settings) -> None:
        self._settings, self._count = settings, len(hosts)
        self.ranks = [Rank(n, n >= settings.high_threshold) for n in PRIORITIES]
        self._by_room = [[_Hosts() for _ in range(CORES + 1)] for _ in _KINDS]
        self._by_shape: dict[_Shape, _Hosts] = {}
        self._shapes: dict[SimulatedHost, _Shape] = {}
        self._not_reliable: set[SimulatedHost] = set()
        self._merits = functools.cache(self._weigh)
        self._offers: dict[tuple[int, Purpose], dict[_Shape, _Offer | None]]
        self._offers = collections.defaultdict(dict)
        for host in hosts:
            self.note(host)

    @property
    def in_trouble(self) -> bool:
        census = Census(len(self._not_reliable), self._count)
        return placement.in_trouble(census, self._settings.placement)

    def note(self, host: SimulatedHost) -> None:
        """Index the host anew, after any change to it."""
        if old := self._shapes.pop(host, None):
            del self._by_room[old.kind][old.free][host], self._by_shape[old][host]
            if not self._by_shape[old]:
                del self._by_shape[old]
        if host.state is State.RELIABLE:
            self._not_reliable.discard(host)
        else:
            self._not_reliable.add(host)
        if host.up and not host.closed:
            idle = [0] * len(SIZES)
            for server in host.servers.values():
                idle[server.rank.priority] += not server.journey
            kind = _KINDS[host.state, host.margins, host.quarantined]
            new = self._shapes[host] = _Shape(kind, host.free, tuple(idle))
            self._by_room[kind][host.free][host] = None
            self._by_shape.setdefault(new, _Hosts())[host] = None

    def find(self, priority: int, purpose: Purpose) -> SimulatedHost | None:
        """Return the best host with room. Nova's own weighers prefer the emptiest."""
        best, chosen = None, None
        for kind, suits, weight in self._merits(priority, purpose, self.in_trouble):
            for free in range(CORES, SIZES[priority] - 1, -1):
                if hosts := self._by_room[kind][free]:
                    merit = suits, weight + free / CORES
                    if best is None or merit > best:
                        best, chosen = merit, next(iter(hosts))
                    break
        return chosen

    def plan(
        self, priority: int, purpose: Purpose
    ) -> tuple[SimulatedHost, list[SimulatedServer]] | None:
        """Return where to make room and whom to evict, without regard to the cap."""
        rank, settings = self.ranks[priority], self._settings
        newcomer = decision.Newcomer(rank, purpose, eviction_plan.Demand(_cores(rank)))
        situation = Situation(newcomer, settings.placement, settings.preemption)
        if decision.why_not(situation._replace(fleet_in_trouble=self.in_trouble)):
            return None
        offers = self._offers[priority, purpose]
        for shape in self._by_shape.keys() - offers.keys():
            offers[shape] = self._offer(shape, situation)
        found = [(offer, s) for s in self._by_shape if (offer := offers[s])]
        if not found:
            return None
        _, shape = min(found)
        host = next(iter(self._by_shape[shape]))
        idle = [each for each in host.servers.values() if not each.journey]
        # Its shape does not tell which of its equal servers have been evicted before.
        last = {each.id: each.evictions[0].time for each in idle if each.evictions}
        situation = situation._replace(past=decision.PastEvictions(last_evicted=last))
        chosen = _best_plan(shape, {each.id: each.rank for each in idle}, situation)
        assert isinstance(chosen, Evict)
        return host, [host.servers[each.id] for each in chosen.plan.victims]

    def _weigh(
        self, priority: int, purpose: Purpose, in_trouble: bool
    ) -> list[tuple[int, bool, float]]:
        """Return each admitted kind, with whether it suits and with its weight."""
        rank, rule = self.ranks[priority], self._settings.placement
        merits = []
        for (state, margins, quarantined), kind in _KINDS.items():
            status = HostStatus(state, margins)
            if placement.admits(status, rank, purpose, in_trouble, rule):
                weight = placement.weight(status, rank, rule, quarantined)
                weight *= self._settings.weight_multiplier
                merits.append((kind, placement.suits(status, rank, rule), weight))
        return merits

    def _offer(self, shape: _Shape, situation: Situation) -> _Offer | None:
        idle = {
            f"{rank.priority}-{number}": rank
            for rank, count in zip(self.ranks, shape.idle, strict=True)
            for number in range(count)
        }
        if not isinstance(chosen := _best_plan(shape, idle, situation), Evict):
            return None
        newcomer = situation.newcomer
        merits = self._merits(newcomer.rank.priority, newcomer.purpose, False)
        weight = next(weight for kind, _, weight in merits if kind == shape.kind)
        return _Offer(
            chosen.hosts[""].tier,
            eviction_plan.order(chosen.plan, {"VCPU": CORES}),
            -(weight + shape.free / CORES),
            tuple(each.priority for each in chosen.plan.victims),
        )


def _best_plan(
    shape: _Shape, idle: Mapping[str, Rank], situation: Situation
) -> decision.Decision:
    """Return the scheduler's plan for a host of this shape with these idle servers."""
    state, margins, _ = list(_KINDS)[shape.kind]
    consumers = {server: _cores(rank) for server, rank in idle.items()}
    moving = CORES - shape.free - sum(SIZES[each.priority] for each in idle.values())
    consumers["moving"] = {"VCPU": moving}
    usage = decision.HostUsage({"VCPU": eviction_plan.Inventory(CORES)}, consumers)
    residents = [Resident(server, "", rank) for server, rank in idle.items()]
    host = decision.HostSnapshot("", HostStatus(state, margins), usage, residents)
    return decision.best_plan(situation, decision.KnownHosts([host]))


def _cores(rank: Rank) -> dict[str, int]:
    return {"VCPU": SIZES[rank.priority]}
