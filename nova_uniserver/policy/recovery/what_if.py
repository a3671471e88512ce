"""Where the servers of a dead host would go, by the scheduler's own rules.

Among the hosts that will do, it ranks as our weigher and Nova's default ones do.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import affinity, eviction_plan, placement
from nova_uniserver.policy.scheduling import eviction_decision as decision
from nova_uniserver.policy.scheduling.eviction_decision import HostSnapshot, Newcomer
from nova_uniserver.policy.scheduling.eviction_plan import NoPlan, Resources
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.policy.scheduling.preemption import SpecialNeeds
from nova_uniserver.policy.scheduling.victims import Peers, Resident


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


@dataclasses.dataclass(frozen=True)
class Outcome:
    destination: str | None
    victims: Sequence[Resident] = ()
    #: Why it has no destination.
    reason: str = ""
    #: Whether another host or more room would give it one.
    lacks_room: bool = False


def predict(
    servers: Iterable[MovingServer],
    destinations: Iterable[HostSnapshot],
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
        now = situation(_newcomer(together))
        used = collections.Counter({now.newcomer.account: evicted})
        used.update(now.past.used)
        now = now._replace(past=now.past._replace(used=used))
        outcome = _place(together, allowed, now, weight_multiplier)
        outcomes |= {s.id: dataclasses.replace(outcome, victims=()) for s in together}
        outcomes[first.id] = outcome
        if outcome.destination:
            host, gone = hosts[outcome.destination], {v.id for v in outcome.victims}
            left = {k: v for k, v in host.usage.consumers.items() if k not in gone}
            arrived = {each.id: each.resources for each in together}
            hosts[host.name] = host._replace(
                usage=host.usage._replace(consumers=left | arrived),
                residents=[each for each in host.residents if each.id not in gone],
            )
            evicted += len(gone)
    return outcomes


def _with_group(
    first: MovingServer, queue: list[MovingServer], hosts: Collection[HostSnapshot]
) -> tuple[list[MovingServer], list[HostSnapshot]]:
    """Return the servers that need one host with this one, and the hosts for them."""
    together, group = [first], first.group
    if group and group.most is None:
        joined = [
            host
            for host in hosts
            if host.status.state is not State.UNAVAILABLE
            and (group.members - group.stopped) & host.usage.consumers.keys()
        ]
        if joined:
            hosts = joined
        else:
            together = [each for each in queue if each.id in group.members]
    return together, [h for h in hosts if all(h.name in s.hosts for s in together)]


def _newcomer(together: list[MovingServer]) -> Newcomer:
    first, group = together[0], together[0].group
    return Newcomer(
        affinity.lowest(each.rank for each in together),
        Purpose.EVACUATION,
        eviction_plan.Demand(eviction_plan.total(s.resources for s in together)),
        first.project,
        Peers(group.members, group.most or math.inf) if group else Peers(),
        first.needs,
        with_group=bool(group and group.most is None),
    )


def _place(
    together: list[MovingServer],
    hosts: list[HostSnapshot],
    situation: decision.Situation,
    weight_multiplier: float,
) -> Outcome:
    """Return the best host with free room, or else the scheduler's eviction."""
    first, newcomer, rule = together[0], situation.newcomer, situation.rule

    def ranked(hosts: list[HostSnapshot]) -> list[HostSnapshot]:
        weights = {
            h.name: weight_multiplier
            * placement.weight(h.status, first.rank, rule, h.quarantined)
            for h in hosts
        }
        for resource in ("VCPU", "MEMORY_MB", "DISK_GB"):
            spare = {each.name: max(_spare(each, resource), 0) for each in hosts}
            most = max(spare.values())
            for name, amount in spare.items():
                weights[name] += amount / most if most else 0
        return sorted(hosts, key=lambda each: -weights[each.name])

    own = newcomer._replace(rank=first.rank)
    tiers = {each.name: own.tier(each.status, rule) for each in hosts}
    hosts = [each for each in hosts if tiers[each.name] is not None]
    if not (able := [h for h in hosts if newcomer.peers.slots(h.usage.consumers)]):
        why = "no other host has its storage, zone and traits, and may take it"
        return Outcome(None, reason=why, lacks_room=True)
    if free := [each for each in able if _has_room(each, newcomer)]:
        names = (each.name for each in ranked(free))
        return Outcome(min(names, key=lambda h: (h in first.unproven, tiers[h] or 0)))
    why = f"no host has room for {'its whole affinity group' if together[1:] else 'it'}"
    if not first.free_room_only:
        found = decision.decide(situation, decision.KnownHosts(ranked(hosts)))
        if isinstance(found, decision.Evict):
            return Outcome(found.plan.parts[0].host, [v for _, v in found.victims])
        if isinstance(found, NoPlan) and found.reason.code == "eviction_cap":
            why += " within max_evictions_per_hour"
    return Outcome(None, reason=why, lacks_room=True)


def _has_room(host: HostSnapshot, newcomer: Newcomer) -> bool:
    used = eviction_plan.total(host.usage.consumers.values())
    as_it_is = eviction_plan.CandidateHost(host.name, host.usage.inventories, used)
    return not isinstance(eviction_plan.plan([as_it_is], newcomer.request), NoPlan)


def _spare(host: HostSnapshot, resource: str) -> float:
    """Return what is free to Nova's weighers, which overcommit processors alone."""
    if not (inventory := host.usage.inventories.get(resource)):
        return 0
    used = sum(each.get(resource, 0) for each in host.usage.consumers.values())
    ratio = inventory.allocation_ratio if resource == "VCPU" else 1
    return inventory.total * ratio - inventory.reserved - used
