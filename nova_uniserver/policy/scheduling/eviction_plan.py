"""Chooses the servers that must go so that a request fits.

The best plan has the lowest highest victim priority, then the fewest victims,
then the lowest sum of priorities, then the smallest victims, then those that were
evicted longest ago. Among equals the earlier host wins.
"""

import bisect
import dataclasses
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nova_uniserver.policy.reasons import Reason

#: Amounts by resource class.
Resources = Mapping[str, int]

# Steps of search for each host. When they run out, a plan may have more victims
# than the best, but still none that could be spared.
SEARCH_STEPS = 20_000
_NOBODY = -1


@dataclasses.dataclass(frozen=True, slots=True)
class Inventory:
    """One resource class of a host, as placement records it."""

    total: int
    reserved: int = 0
    allocation_ratio: float = 1.0
    min_unit: int = 1
    max_unit: int = 2**31 - 1
    step_size: int = 1

    @property
    def capacity(self) -> int:
        return int((self.total - self.reserved) * self.allocation_ratio)

    def allows(self, amount: int) -> bool:
        return self.min_unit <= amount <= self.max_unit and not amount % self.step_size


@dataclasses.dataclass(frozen=True, slots=True)
class Evictable:
    id: str
    priority: int
    resources: Resources
    #: When it was last evicted, or 0.
    last_evicted: float = 0.0
    #: The request cannot use the host while this server is there.
    required: bool = False


@dataclasses.dataclass(frozen=True, slots=True)
class CandidateHost:
    id: str
    inventories: Mapping[str, Inventory]
    used: Resources
    #: Those of its servers that may be evicted for this request.
    victims: Sequence[Evictable] = ()
    #: How many of the request's servers it may take, resources aside.
    slots: float = math.inf


@dataclasses.dataclass(frozen=True, slots=True)
class Demand:
    """The room that a request needs."""

    #: Of one server.
    resources: Resources
    count: int = 1
    #: All of them on one host.
    together: bool = False


@dataclasses.dataclass(frozen=True, slots=True)
class PlanPart:
    """One host's part in a plan."""

    host: str
    servers: int
    victims: tuple[Evictable, ...]


class Disruption(NamedTuple):
    """The first two criteria by which plans are compared. The lower is the better."""

    highest_priority: int
    victims: int


#: Below and above the disruption of any plan.
UNKNOWN, IMPOSSIBLE = Disruption(-sys.maxsize, 0), Disruption(sys.maxsize, 0)


@dataclasses.dataclass(frozen=True, slots=True)
class Plan:
    parts: tuple[PlanPart, ...]

    @property
    def victims(self) -> list[Evictable]:
        return [victim for part in self.parts for victim in part.victims]

    @property
    def disruption(self) -> Disruption:
        priorities = [victim.priority for victim in self.victims]
        return Disruption(max(priorities, default=_NOBODY), len(priorities))


@dataclasses.dataclass(frozen=True, slots=True)
class NoPlan:
    reason: Reason
    disruption = IMPOSSIBLE


class _Cost(NamedTuple):
    victims: int = 0
    priorities: int = 0
    size: float = 0.0
    last_evicted: float = 0.0

    def plus(self, other: "_Cost") -> "_Cost":
        size = round(self[2] + other[2], 9)
        return _Cost(self[0] + other[0], self[1] + other[1], size, self[3] + other[3])


def plan(hosts: Iterable[CandidateHost], request: Demand) -> Plan | NoPlan:
    """Return the best plan with which the whole request fits, or why there is none."""
    able = [host for host in hosts if host.slots and _could_hold(host, request)]
    if not able:
        return NoPlan(
            Reason("too_large", "no host could take it even if it were empty")
        )
    priorities = {victim.priority for host in able for victim in host.victims}
    # One scale for all hosts, so that servers of one flavor are equal everywhere.
    scale: dict[str, int] = {}
    for host in able:
        for name, inventory in host.inventories.items():
            scale[name] = max(scale.get(name, 0), inventory.total)
    for ceiling in sorted({_NOBODY, *priorities}):
        if parts := _spread(able, request, ceiling, scale):
            return Plan(parts)
    if not priorities:
        text = "no server may be evicted from the hosts that could take it"
        return NoPlan(Reason("no_victims", text))
    text = "it would not fit even if all that may be evicted were gone"
    return NoPlan(Reason("too_few_victims", text))


def order(plan: Plan, scale: Resources) -> tuple[float, ...]:
    """Return a key that sorts plans from the best, given a host's total resources."""
    return plan.disruption.highest_priority, *_cost(scale, plan.victims)


def least_disruption(victims: Sequence[Evictable], lack: Resources) -> Disruption:
    """Return a quick lower bound on the disruption of freeing this much."""
    for ceiling in sorted({victim.priority for victim in victims}):
        allowed = [victim for victim in victims if victim.priority <= ceiling]
        counts = [1]
        for name, amount in lack.items():
            sizes = sorted((v.resources.get(name, 0) for v in allowed), reverse=True)
            sums = list(itertools.accumulate(sizes))
            counts.append(bisect.bisect_left(sums, amount) + 1)
        if max(counts) <= len(allowed):
            return Disruption(ceiling, max(counts))
    return IMPOSSIBLE


def total(amounts: Iterable[Resources]) -> dict[str, int]:
    sums: dict[str, int] = {}
    for each in amounts:
        for name, amount in each.items():
            sums[name] = sums.get(name, 0) + amount
    return sums


def excess(have: Resources, *less: Resources) -> dict[str, int]:
    """Return what remains of `have`, without the classes that are used up."""
    taken = total(less)
    left = {name: amount - taken.get(name, 0) for name, amount in have.items()}
    return {name: amount for name, amount in left.items() if amount > 0}


def _could_hold(host: CandidateHost, request: Demand) -> bool:
    return all(
        (inventory := host.inventories.get(name))
        and inventory.allows(amount)
        and amount <= inventory.capacity
        for name, amount in request.resources.items()
    )


def _spread(
    hosts: list[CandidateHost], request: Demand, ceiling: int, scale: Resources
) -> tuple[PlanPart, ...]:
    """Return the cheapest way to place all the servers, or nothing."""
    best: dict[int, tuple[_Cost, tuple[PlanPart, ...]]] = {0: (_Cost(), ())}
    for host in hosts:
        offers = [
            (_cost(scale, part.victims), part)
            for part in _offers(host, request, ceiling, scale)
        ]
        for placed, (cost, parts) in list(best.items()):
            for more, part in offers:
                count, both = placed + part.servers, cost.plus(more)
                if count <= request.count and (
                    count not in best or both < best[count][0]
                ):
                    best[count] = both, (*parts, part)
    return best[request.count][1] if request.count in best else ()


def _offers(
    host: CandidateHost, request: Demand, ceiling: int, scale: Resources
) -> Iterator[PlanPart]:
    """Yield the host's cheapest victims for one server, for two, and so on."""
    required = tuple(victim for victim in host.victims if victim.required)
    if any(victim.priority > ceiling for victim in required):
        return
    victims = [v for v in host.victims if v.priority <= ceiling and not v.required]
    used = excess(host.used, *(victim.resources for victim in required))
    free = {
        name: host.inventories[name].capacity - used.get(name, 0)
        for name in request.resources
    }
    for count in range(request.count if request.together else 1, request.count + 1):
        need = {name: amount * count for name, amount in request.resources.items()}
        lack = excess(need, free)
        if count > host.slots or not _covers(victims, lack):
            return
        yield PlanPart(host.id, count, required + _cheapest(scale, victims, lack))


def _covers(victims: Iterable[Evictable], lack: Resources) -> bool:
    return not excess(lack, *(victim.resources for victim in victims))


def _cost(scale: Resources, victims: Sequence[Evictable]) -> _Cost:
    size = sum(
        amount / scale[name]
        for victim in victims
        for name, amount in victim.resources.items()
        if name in scale
    )
    return _Cost(
        len(victims),
        sum(each.priority for each in victims),
        round(size, 9),
        sum(each.last_evicted for each in victims),
    )


def _cheapest(
    scale: Resources, victims: list[Evictable], lack: Resources
) -> tuple[Evictable, ...]:
    """Find the cheapest victims by branch and bound. Equal ones count as one kind."""
    if not lack:
        return ()

    def kind(victim: Evictable) -> tuple[float, list[int], int]:
        gives = [min(victim.resources.get(n, 0), lack[n]) for n in lack]
        share = sum(a / b for a, b in zip(gives, lack.values(), strict=True))
        return -share, gives, victim.priority

    ranked = sorted(victims, key=lambda each: (kind(each), _cost(scale, [each])))
    kinds = [list(alike) for _, alike in itertools.groupby(ranked, kind)]
    # The most that one victim gives, from each kind on.
    most = [dict.fromkeys(lack, 0)]
    for first, *_ in reversed(kinds):
        most.append({n: max(most[-1][n], first.resources.get(n, 0)) for n in lack})
    most.reverse()

    best = _without_spares(ranked, lack)
    stack: list[tuple[int, Resources, list[Evictable]]] = [(0, lack, [])]
    for _ in range(SEARCH_STEPS):
        if not stack:
            break
        index, left, chosen = stack.pop()
        allowed = len(best) - len(chosen)
        if not left:
            if _cost(scale, chosen) < _cost(scale, best):
                best = _without_spares(chosen, lack)
        elif all(left[name] <= allowed * most[index][name] for name in left):
            for count in range(min(len(kinds[index]), allowed) + 1):
                taken = kinds[index][:count]
                still = excess(left, *(victim.resources for victim in taken))
                stack.append((index + 1, still, chosen + taken))
    return tuple(best)


def _without_spares(victims: list[Evictable], lack: Resources) -> list[Evictable]:
    """Return the victims without those that can be spared, the later ones first."""
    freed, kept = total(victim.resources for victim in victims), []
    for victim in reversed(victims):
        rest = excess(freed, victim.resources)
        if excess(lack, rest):
            kept.append(victim)
        else:
            freed = rest
    return kept[::-1]
