"""Where the servers of a dead host would go, by the scheduler's own rules.

Among the hosts that will do, it ranks as our weigher and Nova's default ones do.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence

from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import (
    affinity,
    eviction_decision,
    eviction_plan,
    placement,
)
from nova_uniserver.policy.scheduling.eviction_decision import (
    Evict,
    HostSnapshot,
    KnownHosts,
    Newcomer,
    PastEvictions,
    Situation,
)
from nova_uniserver.policy.scheduling.eviction_plan import NoPlan, Resources
from nova_uniserver.policy.scheduling.placement import PlacementSettings, Purpose
from nova_uniserver.policy.scheduling.preemption import PreemptionSettings, SpecialNeeds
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


@dataclasses.dataclass(frozen=True)
class SchedulerRules:
    placement: PlacementSettings
    preemption: PreemptionSettings
    weight_multiplier: float


def predict(
    servers: Iterable[MovingServer],
    destinations: Iterable[HostSnapshot],
    rules: SchedulerRules,
    past: PastEvictions,
) -> dict[str, Outcome]:
    """Return each server's outcome, given the hosts that are up and enabled."""
    hosts = {each.name: each for each in destinations}
    outcomes: dict[str, Outcome] = {}
    used = collections.Counter(past.used)
    past = dataclasses.replace(past, used=used)
    queue = sorted(servers, key=lambda each: (-each.rank.priority, each.id))
    for first in queue:
        if first.id in outcomes:
            continue
        together, allowed = _with_group(first, queue, hosts.values())
        situation = Situation(
            _newcomer(together), rules.placement, rules.preemption, past=past
        )
        outcome = _place(together, allowed, situation, rules)
        outcomes |= {s.id: dataclasses.replace(outcome, victims=()) for s in together}
        outcomes[first.id] = outcome
        if outcome.destination:
            host, gone = hosts[outcome.destination], {v.id for v in outcome.victims}
            left = {k: v for k, v in host.usage.consumers.items() if k not in gone}
            arrived = {each.id: each.resources for each in together}
            usage = host.usage._replace(consumers=left | arrived)
            residents = [each for each in host.residents if each.id not in gone]
            hosts[host.name] = dataclasses.replace(
                host, usage=usage, residents=residents
            )
            used[situation.newcomer.account] += len(gone)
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
        eviction_plan.Request(eviction_plan.total(s.resources for s in together)),
        first.project,
        Peers(group.members, group.most or math.inf) if group else Peers(),
        first.needs,
        with_group=bool(group and group.most is None),
    )


def _place(
    together: list[MovingServer],
    hosts: list[HostSnapshot],
    situation: Situation,
    rules: SchedulerRules,
) -> Outcome:
    """Return the best host with free room, or else the scheduler's eviction."""
    first, newcomer = together[0], situation.newcomer
    tiers = {
        host.name: tier
        for host in hosts
        if newcomer.peers.slots(host.usage.consumers)
        and (
            tier := placement.tier(
                host.status, first.rank, newcomer.purpose, situation.rule
            )
        )
        is not None
    }
    if not tiers:
        why = "no other host has its storage, zone and traits, and may take it"
        return Outcome(None, reason=why, lacks_room=True)
    if free := [h for h in hosts if h.name in tiers and _has_room(h, newcomer)]:
        names = (each.name for each in _ranked(first, free, rules))
        return Outcome(min(names, key=lambda h: (h in first.unproven, tiers[h])))
    why = "no host has room for " + (
        "its whole affinity group" if together[1:] else "it"
    )
    if not first.free_room_only:
        match eviction_decision.decide(
            situation, KnownHosts(_ranked(first, hosts, rules))
        ):
            case Evict() as chosen:
                victims = [victim for _, victim in chosen.victims]
                return Outcome(chosen.plan.parts[0].host, victims)
            case NoPlan(reason) if reason.code == "eviction_cap":
                why += " within max_evictions_per_hour"
    return Outcome(None, reason=why, lacks_room=True)


def _has_room(host: HostSnapshot, newcomer: Newcomer) -> bool:
    used = eviction_plan.total(host.usage.consumers.values())
    as_it_is = eviction_plan.CandidateHost(host.name, host.usage.inventories, used)
    return not isinstance(eviction_plan.plan([as_it_is], newcomer.request), NoPlan)


def _ranked(
    server: MovingServer, hosts: list[HostSnapshot], rules: SchedulerRules
) -> list[HostSnapshot]:
    weights = {
        each.name: rules.weight_multiplier
        * placement.weight(each.status, server.rank, rules.placement, each.quarantined)
        for each in hosts
    }
    for resource in ("VCPU", "MEMORY_MB", "DISK_GB"):
        spare = {each.name: max(_spare(each, resource), 0) for each in hosts}
        most = max(spare.values())
        for name, amount in spare.items():
            weights[name] += amount / most if most else 0
    return sorted(hosts, key=lambda each: -weights[each.name])


def _spare(host: HostSnapshot, resource: str) -> float:
    """Return what is free to Nova's weighers, which overcommit processors alone."""
    if not (inventory := host.usage.inventories.get(resource)):
        return 0
    used = sum(each.get(resource, 0) for each in host.usage.consumers.values())
    ratio = inventory.allocation_ratio if resource == "VCPU" else 1
    return inventory.total * ratio - inventory.reserved - used
