"""Decides whether the high-priority servers survive the loss of hosts.

what_if.py plans each loss. A plan over all hosts of a large cloud is slow, and there
are thousands of losses. So two shortcuts come first:

- If each server has more hosts with free room than the loss and the other servers can
  take from it, nothing needs to be planned.
- Otherwise the plan is made on the hosts that suit best, and on more if that fails.
"""

import collections
import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import what_if
from nova_uniserver.policy.recovery.what_if import Destination, MovingServer
from nova_uniserver.policy.scheduling import eviction_plan
from nova_uniserver.policy.scheduling.eviction_decision import Newcomer, Situation
from nova_uniserver.policy.scheduling.victims import Peers, Resident

#: The most sets of several hosts that are planned. 1,000 hosts have 499,500 pairs.
MOST_CASES = 2000
# Up to this many hosts, every plan is made on all of them.
_SMALL = 24
# A shortlist begins with this many hosts for each kind of server, and grows by it.
_SHORTLIST = 4


class Verdict(enum.StrEnum):
    YES = "yes"
    NO = "no"
    #: No loss that was checked fails, but something has not been checked.
    UNPROVEN = "unproven"


class HostLoad(NamedTuple):
    """The high-priority servers of one host that are meant to run."""

    #: With the other members of their affinity groups, which go along.
    moving: Sequence[MovingServer] = ()
    #: By server, why it could not be evacuated whatever the room.
    stuck: Mapping[str, Reason] = {}


class Damage(NamedTuple):
    """What one loss costs. Only servers of high priority count as down."""

    #: By server, why it stays down.
    down: Mapping[str, Reason] = {}
    victims: Sequence[Resident] = ()
    #: The size of those that stay down for lack of room.
    missing: Mapping[str, int] = {}


@dataclasses.dataclass(frozen=True)
class Survey:
    """The result for all losses of one kind."""

    cases: int
    checked: int
    #: By name, the losses that cost anything.
    damages: Mapping[str, Damage]
    #: Whether any plan was made on only some of the hosts.
    shortlisted: bool = False

    @property
    def failing(self) -> list[str]:
        """The losses that leave a server down, the worst first."""
        down = {name: len(d.down) for name, d in self.damages.items() if d.down}
        return sorted(down, key=lambda name: -down[name])

    @property
    def worst(self) -> str | None:
        """The loss that leaves most servers down, or else evicts most."""
        costs = {n: (len(d.down), len(d.victims)) for n, d in self.damages.items()}
        return max(costs, key=lambda name: costs[name], default=None)

    @property
    def down(self) -> Mapping[str, Reason]:
        """By server, why it stays down after the worst loss."""
        return self.damages[worst].down if (worst := self.worst) else {}

    @property
    def evicted(self) -> dict[int, int]:
        """By priority, the victims of the loss that evicts most."""
        most = max((d.victims for d in self.damages.values()), key=len, default=())
        return dict(sorted(collections.Counter(v.rank.priority for v in most).items()))

    @property
    def missing(self) -> dict[str, int]:
        """Of each resource class, the most that any loss lacks."""
        most = collections.Counter[str]()
        for each in self.damages.values():
            most |= collections.Counter(each.missing)
        return dict(sorted(most.items()))

    def verdict(self, *, doubted: bool) -> Verdict:
        if self.failing:
            return Verdict.NO
        complete = self.checked == self.cases and not doubted
        return Verdict.YES if complete else Verdict.UNPROVEN


class _Pool(NamedTuple):
    """The hosts that could take one kind of server, the best first."""

    free: Sequence[str]
    after_evictions: Sequence[str]


class _Demand(NamedTuple):
    """What some servers need of the other hosts."""

    pools: Collection[_Pool]
    #: The most hosts that they and their groups can use up or rule out.
    spoils: int
    #: The hosts of their affinity groups. These leave them no choice.
    ties: Collection[str]


@dataclasses.dataclass
class LossPlanner:
    #: The hosts that can be lost.
    loads: Mapping[str, HostLoad]
    #: The hosts that may take servers. To ask for fewer hosts, leave some out.
    destinations: Mapping[str, Destination]
    situation: Callable[[Newcomer], Situation]
    weight_multiplier: float
    racks: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: The servers of hosts that are dead already. They compete for the same room.
    waiting: Sequence[MovingServer] = ()
    #: Tells whether there is time for another plan.
    in_time: Callable[[], bool] = lambda: True

    def __post_init__(self) -> None:
        self._pools: dict[object, _Pool] = {}
        self._shortlisted = False
        self._places = {
            server: name
            for name, host in self.destinations.items()
            for server in host.consumers
        }

    def any_hosts(self, count: int) -> Survey:
        """Return the result of losing any this many hosts at once."""
        names = sorted(self.loads, key=lambda name: self._weight([name]), reverse=True)
        count = min(count, len(names))
        cases = math.comb(len(names), count)
        if count > 1 and self._has_room_for_any(count):
            return Survey(cases, cases, {})
        sets = itertools.combinations(names, count)
        chosen = sets if count == 1 else itertools.islice(sets, MOST_CASES)
        return self._survey(((", ".join(sorted(s)), s) for s in chosen), cases)

    def any_rack(self) -> Survey:
        """Return the result of losing any rack. A host without one is lost alone."""
        racks = collections.defaultdict(list)
        for host in self.loads:
            racks[self.racks.get(host) or f"host {host}"].append(host)
        order = sorted(racks.items(), key=lambda r: self._weight(r[1]), reverse=True)
        return self._survey(order, len(racks))

    def lose(self, hosts: Collection[str]) -> Damage | None:
        """Return what the loss of these hosts costs, or None if time has run out."""
        loads = [self.loads[name] for name in hosts]
        down = {server: why for each in loads for server, why in each.stuck.items()}
        own = [server for each in loads for server in each.moving]
        servers = [*own, *self.waiting]
        if not own or _is_ample(demand := self._demand(servers, hosts), len(hosts)):
            return Damage(down)
        if (outcomes := self._plan(servers, demand, hosts)) is None:
            return None
        left = [s for s in own if s.rank.high and not outcomes[s.id].destination]
        for each in left:
            outcome = outcomes[each.id]
            code = "eviction_cap" if outcome.capped else "no_valid_host"
            down[each.id] = Reason(code, outcome.reason)
        victims = [victim for each in own for victim in outcomes[each.id].victims]
        return Damage(down, victims, eviction_plan.total(s.resources for s in left))

    def _survey(
        self, losses: Iterable[tuple[str, Collection[str]]], cases: int
    ) -> Survey:
        checked, damages, self._shortlisted = 0, {}, False
        for name, hosts in losses:
            if (damage := self.lose(hosts)) is not None:
                checked += 1
                if damage.down or damage.victims:
                    damages[name] = damage
        return Survey(cases, checked, damages, self._shortlisted)

    def _weight(self, hosts: Iterable[str]) -> tuple[int, int]:
        """Return a key by which the losses that are likeliest to fail are largest."""
        loads = [self.loads[name] for name in hosts]
        memory = (s.resources.get("MEMORY_MB", 0) for e in loads for s in e.moving)
        return sum(len(each.stuck) for each in loads), sum(memory)

    def _has_room_for_any(self, count: int) -> bool:
        """Return whether free room is ample, whichever this many hosts are lost."""
        if any(each.stuck for each in self.loads.values()):
            return False
        demands = [self._demand(e.moving, [name]) for name, e in self.loads.items()]
        waiting = self._demand(self.waiting, ())
        spoils = waiting.spoils + sum(sorted(each.spoils for each in demands)[-count:])
        return all(_is_ample(each._replace(spoils=spoils), count) for each in demands)

    def _plan(
        self, servers: Sequence[MovingServer], demand: _Demand, lost: Collection[str]
    ) -> Mapping[str, what_if.Outcome] | None:
        """Plan on a shortlist, and on longer ones while that could do better."""
        racks = {self.racks[name] for name in lost if name in self.racks}

        def destination(name: str) -> Destination:
            host = self.destinations[name]
            if self.racks.get(name) in racks:
                return Destination(host.snapshot._replace(quarantined=True))
            return host

        small, size = len(self.destinations) <= _SMALL, _SHORTLIST * len(lost)
        while self.in_time():
            names = {*(self.destinations if small else demand.ties)}
            for pool in demand.pools:
                both = itertools.chain(pool.free, pool.after_evictions)
                names.update(itertools.islice((n for n in both if n not in lost), size))
            hosts = map(destination, sorted(names.difference(lost)))
            found = what_if.predict(
                servers, hosts, self.situation, self.weight_multiplier
            )
            outcomes = found.values()
            no_room = any(not (each.destination or each.capped) for each in outcomes)
            evicts = any(each.victims or each.capped for each in outcomes)
            longest = max(
                len(each.free) + no_room * len(each.after_evictions)
                for each in demand.pools
            )
            # With more hosts than it can spoil, each server has had an untouched one.
            if small or not (no_room or evicts) or size >= min(longest, demand.spoils):
                self._shortlisted |= not small
                return found
            size *= _SHORTLIST
        return None

    def _demand(
        self, servers: Sequence[MovingServer], lost: Collection[str]
    ) -> _Demand:
        spoils, ties = len(servers), set[str]()
        for group in {each.group for each in servers if each.group}:
            hosts = {self._places[m] for m in group.members if m in self._places}
            if group.most is None:
                ties.update(hosts.difference(lost))
            else:
                spoils += len(hosts)
        pools = {id(pool): pool for pool in map(self._pool, _units(servers))}
        return _Demand(pools.values(), spoils, ties)

    def _pool(self, unit: Sequence[MovingServer]) -> _Pool:
        first = unit[0]
        # Servers of one flavor share their set of hosts, which is slow to compare.
        key = (
            first.needs,
            first.free_room_only,
            *((s.rank, id(s.hosts), *s.resources.items()) for s in unit),
        )
        if key not in self._pools:
            self._pools[key] = self._find_pool(unit)
        return self._pools[key]

    def _find_pool(self, unit: Sequence[MovingServer]) -> _Pool:
        newcomer = what_if.newcomer_of(unit)
        situation, size = self.situation(newcomer), newcomer.request.resources
        own = newcomer._replace(rank=unit[0].rank)
        free, others = [], []
        for name, host in self.destinations.items():
            tier = own.tier(host.status, situation.rule)
            if tier is None or not all(name in each.hosts for each in unit):
                continue
            if host.has_room(size):
                free.append((tier, -host.spare[1], name))
            elif not unit[0].free_room_only:
                alone = situation._replace(newcomer=newcomer._replace(peers=Peers()))
                able = alone.candidate(
                    name, name, tier, host.snapshot.residents
                ).victims
                if able and host.has_room(size, without=able):
                    lowest = min(each.rank.priority for each in able.values())
                    others.append((tier, lowest, -len(able), name))
        return _Pool([e[-1] for e in sorted(free)], [e[-1] for e in sorted(others)])


def _is_ample(demand: _Demand, lost: int) -> bool:
    """Return whether each server is sure to find a host that still has free room."""
    enough = (len(each.free) >= lost + demand.spoils for each in demand.pools)
    return not demand.ties and all(enough)


def _units(servers: Iterable[MovingServer]) -> Iterator[list[MovingServer]]:
    """Yield the servers one by one, but those of an affinity group together."""
    groups = collections.defaultdict(list)
    for each in sorted(servers, key=lambda s: (-s.rank.priority, s.id)):
        if each.group and each.group.most is None:
            groups[each.group].append(each)
        else:
            yield [each]
    yield from groups.values()
