"""Places and preempts by the services' own rules, asking once for hosts alike."""

import collections
import functools
import itertools
from typing import NamedTuple

from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import eviction_plan, placement, preemption
from nova_uniserver.policy.scheduling.placement import Census, HostStatus, Purpose
from nova_uniserver.policy.scheduling.victims import Resident, evictable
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
    """Ordered as the planner orders hosts, with the weighers' order last."""

    tier: int
    harm: eviction_plan.Harm
    priorities: int
    cores: int
    unpopularity: float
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
        """After any change to it."""
        if old := self._shapes.pop(host, None):
            del self._by_room[old.kind][old.free][host], self._by_shape[old][host]
            if not self._by_shape[old]:
                del self._by_shape[old]
        if host.state is State.RELIABLE:
            self._not_reliable.discard(host)
        else:
            self._not_reliable.add(host)
        if host.up:
            idle = [0] * len(SIZES)
            for server in host.servers.values():
                idle[server.rank.priority] += not server.journey
            kind = _KINDS[host.state, host.margins, host.quarantined]
            new = self._shapes[host] = _Shape(kind, host.free, tuple(idle))
            self._by_room[kind][host.free][host] = None
            self._by_shape.setdefault(new, _Hosts())[host] = None

    def find(self, priority: int, purpose: Purpose) -> SimulatedHost | None:
        """Nova's own weighers prefer the emptiest host."""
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
        """Where to make room, and whom to evict."""
        rank, settings = self.ranks[priority], self._settings.preemption
        if not preemption.may_preempt(rank, purpose, settings) or (
            purpose is Purpose.DRAIN and self.in_trouble
        ):
            return None
        offers = self._offers[priority, purpose]
        for shape in self._by_shape.keys() - offers.keys():
            offers[shape] = self._offer(shape, rank, purpose)
        found = [(offer, s) for s in self._by_shape if (offer := offers[s])]
        if not found:
            return None
        offer, shape = min(found)
        host, victims = next(iter(self._by_shape[shape])), list[SimulatedServer]()
        for wanted, count in collections.Counter(offer.victims).items():
            idle = sorted(
                (each for each in host.servers.values() if not each.journey),
                key=lambda each: each.evictions[0].time if each.evictions else -1,
            )
            victims += [each for each in idle if each.rank.priority == wanted][:count]
        return host, victims

    def _weigh(
        self, priority: int, purpose: Purpose, in_trouble: bool
    ) -> list[tuple[int, bool, float]]:
        """Each kind that is admitted, whether it is more than a last resort, and its
        weight.
        """
        rank, rule = self.ranks[priority], self._settings.placement
        merits = []
        for (state, margins, quarantined), kind in _KINDS.items():
            status = HostStatus(state, margins)
            if placement.admits(status, rank, purpose, in_trouble, rule):
                weight = placement.weight(status, rank, rule, quarantined)
                weight *= self._settings.weight_multiplier
                merits.append((kind, placement.suits(status, rank, rule), weight))
        return merits

    def _offer(self, shape: _Shape, rank: Rank, purpose: Purpose) -> _Offer | None:
        settings = self._settings
        state, margins, quarantined = list(_KINDS)[shape.kind]
        status = HostStatus(state, margins)
        if (tier := preemption.tier(status, rank, purpose, settings.placement)) is None:
            return None
        victims = [
            eviction_plan.Victim(f"{each.priority}-{n}", each.priority, _cores(each))
            for each, count in zip(self.ranks, shape.idle, strict=True)
            if evictable(Resident("", "", each), rank, settings.preemption)
            for n in range(count)
        ]
        books = {"VCPU": eviction_plan.Inventory(CORES)}, {"VCPU": CORES - shape.free}
        host = eviction_plan.CandidateHost("", *books, victims)
        plan = eviction_plan.plan([host], eviction_plan.Request(_cores(rank)))
        if isinstance(plan, eviction_plan.NoPlan):
            return None
        chosen = tuple(each.priority for each in plan.victims)
        weight = placement.weight(status, rank, settings.placement, quarantined)
        merit = settings.weight_multiplier * weight + shape.free / CORES
        cores = sum(SIZES[each] for each in chosen)
        return _Offer(tier, plan.harm, sum(chosen), cores, -merit, chosen)


def _cores(rank: Rank) -> dict[str, int]:
    return {"VCPU": SIZES[rank.priority]}
