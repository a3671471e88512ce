"""Where the servers of a dead host would go, by the scheduler's own rules.

Among the hosts that will do, it ranks as our weigher and Nova's default ones do.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import (
    affinity,
    eviction_plan,
    placement,
    refusals,
)
from nova_uniserver.policy.scheduling import eviction_decision as decision
from nova_uniserver.policy.scheduling.eviction_decision import HostSnapshot, Newcomer
from nova_uniserver.policy.scheduling.eviction_plan import NoPlan, Resources
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.policy.scheduling.preemption import SpecialNeeds
from nova_uniserver.policy.scheduling.victims import Peers, Resident

_WEIGHED = ("VCPU", "MEMORY_MB", "DISK_GB")


@dataclasses.dataclass(frozen=True)
class ServerGroup:
    members: frozenset[str]
    #: How many members one host may have. None if they must all share one.
    most: int | None
    stopped: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class MovingServer:
    id: str
    rank: Rank
    resources: Resources
    #: The hosts that have its storage, zone and traits.
    hosts: Collection[str]
    group: ServerGroup | None = None
    needs: SpecialNeeds = dataclasses.field(default_factory=SpecialNeeds)
    #: It is evacuated only into room that is free.
    free_room_only: bool = False
    #: Those of the hosts that are only assumed to have its storage.
    unproven: Collection[str] = ()
    project: str = ""
    purpose: Purpose = Purpose.EVACUATION


@dataclasses.dataclass(frozen=True)
class Outcome:
    destination: str | None
    victims: Sequence[Resident] = ()
    #: Why it has no destination.
    reason: str = ""
    #: Whether another host or more room would give it one.
    lacks_room: bool = False
    #: Whether only max_evictions_per_hour stands in its way.
    capped: bool = False


class Destination:
    """A host that may take servers. It keeps its sums, for plans that share it."""

    def __init__(self, snapshot: HostSnapshot) -> None:
        self.snapshot, self.name, self.status = snapshot, snapshot.name, snapshot.status
        self.consumers = snapshot.usage.consumers
        self._used = eviction_plan.total(self.consumers.values())
        #: What is free to Nova's weighers, of each class that they weigh.
        self.spare = [max(self._spare(each), 0) for each in _WEIGHED]
        self._fits: dict[object, bool] = {}

    def has_room(self, resources: Resources, without: Iterable[str] = ()) -> bool:
        """Return whether this much is free, once these servers have gone."""
        if without:
            gone = (self.consumers.get(each, {}) for each in without)
            return self._takes(resources, eviction_plan.excess(self._used, *gone))
        if (key := tuple(resources.items())) not in self._fits:
            self._fits[key] = self._takes(resources, self._used)
        return self._fits[key]

    def after(
        self, arrived: Iterable[MovingServer], gone: Collection[str]
    ) -> "Destination":
        """Return the host as it is when some servers have come and others have gone."""
        host = self.snapshot
        left = {k: v for k, v in self.consumers.items() if k not in gone}
        usage = host.usage._replace(
            consumers=left | {each.id: each.resources for each in arrived}
        )
        residents = [each for each in host.residents if each.id not in gone]
        return Destination(host._replace(usage=usage, residents=residents))

    def _takes(self, resources: Resources, used: Resources) -> bool:
        inventories = self.snapshot.usage.inventories
        host = eviction_plan.CandidateHost(self.name, inventories, used)
        found = eviction_plan.plan([host], eviction_plan.Demand(resources))
        return not isinstance(found, NoPlan)

    def _spare(self, resource: str) -> float:
        if not (inventory := self.snapshot.usage.inventories.get(resource)):
            return 0
        # The weighers overcommit processors alone.
        ratio = inventory.allocation_ratio if resource == "VCPU" else 1
        used = self._used.get(resource, 0)
        return inventory.total * ratio - inventory.reserved - used


def predict(
    servers: Iterable[MovingServer],
    destinations: Iterable[Destination],
    situation: Callable[[Newcomer], decision.Situation],
    weight_multiplier: float,
) -> dict[str, Outcome]:
    """Return each server's outcome, given the hosts that are up and enabled."""
    hosts, outcomes = {each.name: each for each in destinations}, dict[str, Outcome]()
    queue, evicted = sorted(servers, key=lambda s: (-s.rank.priority, s.id)), 0
    for first in queue:
        if first.id in outcomes:
            continue
        together, allowed = _with_group(first, queue, hosts.values())
        now = situation(newcomer_of(together))
        used = collections.Counter({now.newcomer.account: evicted})
        used.update(now.past.used)
        now = now._replace(past=now.past._replace(used=used))
        outcome = _place(together, allowed, now, weight_multiplier)
        outcomes |= {s.id: dataclasses.replace(outcome, victims=()) for s in together}
        outcomes[first.id] = outcome
        if outcome.destination:
            host, gone = hosts[outcome.destination], {v.id for v in outcome.victims}
            hosts[host.name] = host.after(together, gone)
            evicted += len(gone)
    return outcomes


def _with_group(
    first: MovingServer, queue: list[MovingServer], hosts: Collection[Destination]
) -> tuple[list[MovingServer], list[Destination]]:
    """Return the servers that need one host with this one, and the hosts for them."""
    together, group = [first], first.group
    if group and group.most is None:
        joined = [
            host
            for host in hosts
            if host.status.state is not State.UNAVAILABLE
            and (group.members - group.stopped) & host.consumers.keys()
        ]
        if joined:
            hosts = joined
        else:
            together = [each for each in queue if each.id in group.members]
    for server in together:
        hosts = [each for each in hosts if each.name in server.hosts]
    return together, list(hosts)


def newcomer_of(together: Sequence[MovingServer]) -> Newcomer:
    """Return the request for one host that takes all these servers."""
    first, group = together[0], together[0].group
    return Newcomer(
        affinity.lowest(each.rank for each in together),
        first.purpose,
        eviction_plan.Demand(eviction_plan.total(s.resources for s in together)),
        first.project,
        Peers(group.members, group.most or math.inf) if group else Peers(),
        first.needs,
        with_group=bool(group and group.most is None),
    )


def _place(
    together: list[MovingServer],
    hosts: list[Destination],
    situation: decision.Situation,
    weight_multiplier: float,
) -> Outcome:
    """Return the best host with free room, or else the scheduler's eviction."""
    first, newcomer, rule = together[0], situation.newcomer, situation.rule

    def ranked(hosts: list[Destination]) -> list[Destination]:
        weights = {
            h.name: weight_multiplier
            * placement.weight(h.status, first.rank, rule, h.snapshot.quarantined)
            for h in hosts
        }
        for index in range(len(_WEIGHED)):
            if most := max(each.spare[index] for each in hosts):
                for each in hosts:
                    weights[each.name] += each.spare[index] / most
        return sorted(hosts, key=lambda each: -weights[each.name])

    def last_resort(host: Destination) -> tuple[int, ...]:
        return host.name in first.unproven, tiers[host.name] or 0, host.snapshot.heat

    own = newcomer._replace(rank=first.rank)
    tiers = {each.name: own.tier(each.status, rule) for each in hosts}
    hosts = [each for each in hosts if tiers[each.name] is not None]
    if not (able := [h for h in hosts if newcomer.peers.slots(h.consumers)]):
        why = "no other host has its storage, zone and traits, and may take it"
        return Outcome(None, reason=why, lacks_room=True)
    roomy = [each for each in able if each.has_room(newcomer.request.resources)]
    if free := [h for h in roomy if not h.snapshot.heat.refuses(first.purpose)]:
        return Outcome(min(ranked(free), key=last_resort).name)
    why = f"no host has room for {'its whole affinity group' if together[1:] else 'it'}"
    why = refusals.HEAT if roomy else why
    hosts = [h for h in hosts if not h.snapshot.heat.refuses(first.purpose)]
    if hosts and not first.free_room_only:
        known = decision.KnownHosts(each.snapshot for each in ranked(hosts))
        found = decision.decide(situation, known)
        if isinstance(found, decision.Evict):
            return Outcome(found.plan.parts[0].host, [v for _, v in found.victims])
        if isinstance(found, NoPlan) and found.reason.code == "eviction_cap":
            why += " within max_evictions_per_hour"
            return Outcome(None, reason=why, lacks_room=True, capped=True)
    return Outcome(None, reason=why, lacks_room=True)
