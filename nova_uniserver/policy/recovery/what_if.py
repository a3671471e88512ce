"""Where the servers of a dead host would go, by the scheduler's own rules.

Among the hosts that will do, it ranks as our weigher and Nova's default ones do.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import (
    affinity,
    eviction_plan,
    peers,
    placement,
    preemption,
)
from nova_uniserver.policy.scheduling.budget import Account, EvictionCause
from nova_uniserver.policy.scheduling.eviction_plan import Inventory, Resources
from nova_uniserver.policy.scheduling.placement import (
    HostStatus,
    PlacementSettings,
    Purpose,
)
from nova_uniserver.policy.scheduling.preemption import PreemptionSettings
from nova_uniserver.policy.scheduling.victims import Resident, evictable

_EVACUATION, _ACCOUNT = Purpose.EVACUATION, Account(EvictionCause.EVACUATION)


@dataclasses.dataclass(frozen=True)
class Destination:
    """A host that is up and enabled."""

    name: str
    status: HostStatus
    inventories: Mapping[str, Inventory]
    consumers: Mapping[str, Resources]
    residents: Sequence[Resident] = ()
    quarantined: bool = False
    paused: bool = False


@dataclasses.dataclass(frozen=True)
class Group:
    members: frozenset[str]
    #: Of its members on one host. None if they must all share one.
    most: int | None
    stopped: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class MovingServer:
    id: str
    rank: Rank
    resources: Resources
    #: The hosts that have its storage, zone and traits.
    hosts: Collection[str]
    group: Group | None = None
    #: False if the scheduler could not be sure that it fits, and so evicts nobody.
    plain: bool = True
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
class Rules:
    placement: PlacementSettings
    preemption: PreemptionSettings
    weight_multiplier: float


@dataclasses.dataclass(frozen=True)
class PastEvictions:
    """The evictions so far."""

    #: In the last hour.
    used: Mapping[Account, int] = dataclasses.field(default_factory=dict)
    #: By server.
    last_evicted: Mapping[str, float] = dataclasses.field(default_factory=dict)


def rehearse(
    movers: Iterable[MovingServer],
    destinations: Iterable[Destination],
    rules: Rules,
    past: PastEvictions | None = None,
) -> dict[str, Outcome]:
    """By server, in the order of the evacuations."""
    hosts = {each.name: each for each in destinations}
    fates: dict[str, Outcome] = {}
    past = past or PastEvictions()
    used = collections.Counter(past.used)
    queue = sorted(movers, key=lambda each: (-each.rank.priority, each.id))
    for first in queue:
        if first.id in fates:
            continue
        party = _party(first, queue, hosts.values())
        fate = _place(
            party, list(hosts.values()), rules, dataclasses.replace(past, used=used)
        )
        fates |= {each.id: dataclasses.replace(fate, victims=()) for each in party}
        fates[first.id] = fate
        if fate.destination:
            host, gone = hosts[fate.destination], {each.id for each in fate.victims}
            left = {k: v for k, v in host.consumers.items() if k not in gone}
            arrived = {each.id: each.resources for each in party}
            hosts[host.name] = dataclasses.replace(host, consumers=left | arrived)
            used[_ACCOUNT] += len(gone)
    return fates


def _party(
    first: MovingServer, queue: list[MovingServer], hosts: Iterable[Destination]
) -> list[MovingServer]:
    """Return the servers that need one host together. The first of them chooses it."""
    group = first.group
    if group is None or group.most is not None or _anchors(group, hosts):
        return [first]
    return [each for each in queue if each.id in group.members]


def _anchors(group: Group, hosts: Iterable[Destination]) -> set[str]:
    """Return the hosts on which an affinity group must be joined."""
    return {
        host.name
        for host in hosts
        if host.status.state is not State.UNAVAILABLE
        and (group.members - group.stopped) & host.consumers.keys()
    }


def _place(
    party: list[MovingServer],
    hosts: list[Destination],
    rules: Rules,
    past: PastEvictions,
) -> Outcome:
    mover = dataclasses.replace(
        party[0],
        resources=eviction_plan.total(each.resources for each in party),
        hosts=set.intersection(*(set(each.hosts) for each in party)),
    )
    tiers = {
        each.name: preemption.tier(
            each.status, mover.rank, _EVACUATION, rules.placement
        )
        for each in _allowed(mover, hosts)
    }
    admitted = [each for each in hosts if tiers.get(each.name) is not None]
    hosts = [each for each in admitted if _slots(mover, each.consumers)]
    if not hosts:
        why = "no other host has its storage, zone and traits, and may take it"
        return Outcome(None, reason=why, lacks_room=True)
    request = eviction_plan.Request(mover.resources)
    free = [
        h
        for h in hosts
        if isinstance(eviction_plan.plan([_books(h)], request), eviction_plan.Plan)
    ]
    if free:
        return Outcome(
            min(
                _ranked(mover, free, rules),
                key=lambda h: (h.name in mover.unproven, tiers[h.name] or 0),
            ).name
        )
    reason = "no host has room for " + (
        "its whole affinity group" if party[1:] else "it"
    )
    mover = dataclasses.replace(mover, rank=affinity.lowest(m.rank for m in party))
    if mover.plain and preemption.may_preempt(
        mover.rank, _EVACUATION, rules.preemption
    ):
        ranked = _ranked(mover, admitted, rules)
        by_tier = [[h for h in ranked if tiers[h.name] == tier] for tier in (0, 1)]
        if fate := _evict(mover, by_tier, rules, past):
            if len(fate.victims) <= rules.preemption.per_hour.left(_ACCOUNT, past.used):
                return fate
            reason += " within max_evictions_per_hour"
    return Outcome(None, reason=reason, lacks_room=True)


def _evict(
    mover: MovingServer,
    tiers: list[list[Destination]],
    rules: Rules,
    past: PastEvictions,
) -> Outcome | None:
    """Return the best plan. A member of the group goes only for another project."""

    def best(spared: Collection[str]) -> Outcome | None:
        for hosts in tiers:
            books = [_offer(mover, each, spared, rules, past) for each in hosts]
            plan = eviction_plan.plan(books, eviction_plan.Request(mover.resources))
            if isinstance(plan, eviction_plan.Plan):
                (host,) = (each for each in hosts if each.name == plan.shares[0].host)
                ids = {each.id for each in plan.victims}
                return Outcome(host.name, [r for r in host.residents if r.id in ids])
        return None

    group = mover.group
    fate = best(group.members if group else ())
    # An affinity group moves as a whole, and evicts none of its members.
    if fate and group and group.most and not peers.spared(mover.project, fate.victims):
        return best(())
    return fate


def _allowed(mover: MovingServer, hosts: list[Destination]) -> list[Destination]:
    fitting = [each for each in hosts if each.name in mover.hosts]
    if (group := mover.group) is None or group.most is not None:
        return fitting
    anchors = _anchors(group, hosts)
    return [each for each in fitting if not anchors or each.name in anchors]


def _peers(mover: MovingServer) -> peers.Peers:
    group = mover.group
    return (
        peers.Peers(group.members, group.most or math.inf) if group else peers.Peers()
    )


def _slots(mover: MovingServer, present: Iterable[str]) -> float:
    """Return how many members of its group may join these servers on one host."""
    own = _peers(mover)
    return max(0, own.most - len(own.members.intersection(present)))


def _offer(
    mover: MovingServer,
    host: Destination,
    spared: Collection[str],
    rules: Rules,
    past: PastEvictions,
) -> eviction_plan.CandidateHost:
    able = {
        each.id: each
        for each in ([] if host.paused else host.residents)
        if each.id in host.consumers
        and each.id not in spared
        and evictable(each, mover.rank, rules.preemption)
    }
    required = _peers(mover).judge(host.consumers, able).required
    victims = [
        eviction_plan.Victim(
            server,
            each.rank.priority,
            host.consumers[server],
            past.last_evicted.get(server, 0),
            server in required,
        )
        for server, each in able.items()
    ]
    slots = _slots(mover, host.consumers.keys() - required)
    return dataclasses.replace(_books(host), victims=victims, slots=slots)


def _books(host: Destination) -> eviction_plan.CandidateHost:
    used = eviction_plan.total(host.consumers.values())
    return eviction_plan.CandidateHost(host.name, host.inventories, used)


def _ranked(
    mover: MovingServer, hosts: list[Destination], rules: Rules
) -> list[Destination]:
    weights = {
        each.name: rules.weight_multiplier
        * placement.weight(each.status, mover.rank, rules.placement, each.quarantined)
        for each in hosts
    }
    for resource in ("VCPU", "MEMORY_MB", "DISK_GB"):
        spare = {each.name: max(_spare(each, resource), 0) for each in hosts}
        most = max(spare.values())
        for name, amount in spare.items():
            weights[name] += amount / most if most else 0
    return sorted(hosts, key=lambda each: -weights[each.name])


def _spare(host: Destination, resource: str) -> float:
    """Nova's weighers apply the allocation ratio to processors alone."""
    if not (inventory := host.inventories.get(resource)):
        return 0
    used = sum(each.get(resource, 0) for each in host.consumers.values())
    ratio = inventory.allocation_ratio if resource == "VCPU" else 1
    return inventory.total * ratio - inventory.reserved - used
