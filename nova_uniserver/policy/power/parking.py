"""Decides which hosts to park and which to wake.

Each pool must have enough room in sum, and for each high-priority server on a single
host. The same two checks wake hosts and allow parking. Parking asks for a little more,
so that it never undoes a wake.
"""

import collections
import dataclasses
import enum
import itertools
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.power import demand
from nova_uniserver.policy.power.demand import Demand
from nova_uniserver.policy.power.hosts import Host as Host
from nova_uniserver.policy.power.hosts import Server as Server
from nova_uniserver.policy.power.hosts import Shortage as Shortage
from nova_uniserver.policy.power.packing import Room, could_take, units
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.scheduling import placement
from nova_uniserver.policy.scheduling.eviction_plan import Resources, total
from nova_uniserver.policy.scheduling.placement import PlacementSettings, Purpose
from nova_uniserver.policy.scheduling.preemption import PreemptionSettings

#: The seconds over which a host's power cycles are counted.
CYCLE_WINDOW = 86400.0
# The most sets of several hosts whose loss is tried, the fullest first.
_MOST_LOSSES = 200
# The most hosts of a pool that one decision tries in vain against all losses.
_MOST_TRIES = 8
# The share of a pool that may be parked on probation, which each boot begins anew. The
# others stay on to finish it, or the pool would run out of Reliable hosts.
_ON_PROBATION = 0.1
# The headroom that is added once max_evictions_per_hour is used up. Evictions show that
# the free room is in pieces too small, and at the cap high priority would be refused.
_EVICTION_HEADROOM = 0.3
# Idle power within this share of the pool's median counts as equal.
_WATTS_STEP = 0.1

_DEMAND_ROSE = Reason("demand_rose", "the demand needs another host")
_RESERVE = Reason("reserve_short", "the pool would not survive a covered failure")
_HOST_LOST = Reason("host_lost", "a host has failed or is being drained")
_NO_ROOM = Reason("request_refused", "a request has found no room")
_VICTIM = Reason("victim_waits", "a shelved server waits for room")
_MIN_HOSTS = Reason("min_hosts", "fewer than min_hosts are on")
_TEST = Reason("wake_test", "it must prove that it can wake")
_NOT_WOKEN = Reason("wake_timeout", "it has not come up within wake_timeout")
_EMPTY = Reason("host_empty", "it is empty, and its room is not needed")


@dataclasses.dataclass(frozen=True)
class Fleet:
    now: float
    hosts: Sequence[Host]
    #: By pool, from the last Plan. Empty after a start.
    demand: Mapping[str, Demand] = dataclasses.field(default_factory=dict)
    shortages: Sequence[Shortage] = ()
    #: Trouble looks fleet-wide, or an operator has paused recovery.
    in_trouble: bool = False
    paused: bool = False
    #: How many servers were evicted within the last hour.
    evictions: int = 0


class Step(enum.StrEnum):
    #: Begin to empty a host that is on.
    EMPTY = "empty"
    #: Shut an emptied host down.
    SHUT_DOWN = "shut_down"
    #: Return an emptying host to service.
    CALL_OFF = "call_off"
    #: Switch a parked host on.
    WAKE = "wake"
    #: A waking host has not come up: raise the alert, set wake_failed, mark it parked.
    GIVE_UP = "give_up"


class Action(NamedTuple):
    step: Step
    host: str
    reason: Reason


class Plan(NamedTuple):
    actions: Sequence[Action]
    #: For the next Fleet.
    demand: Mapping[str, Demand]


@dataclasses.dataclass(frozen=True)
class ParkingSettings:
    placement: PlacementSettings
    preemption: PreemptionSettings
    host_failures: int
    rack_failure: bool
    headroom: float
    smoothing_time: float
    tolerance: float
    min_hosts: int
    min_on_time: float
    max_emptying: int
    max_cycles_per_day: int
    empty_timeout: float
    wake_timeout: float
    retry_interval: float
    wake_test_interval: float
    wake_priority: int


def decide(fleet: Fleet, settings: ParkingSettings) -> Plan:
    """Return the steps to take now, at most one for each host."""
    members = collections.defaultdict(list)
    for host in sorted(fleet.hosts, key=lambda each: each.name):
        members[host.pool].append(host)
    pools = {name: _Pool(name, each, fleet, settings) for name, each in members.items()}
    for pool in pools.values():
        pool.wake_as_needed()
    for shortage in sorted(fleet.shortages, key=lambda each: -each.rank.priority):
        if not shortage.victim or shortage.rank.priority >= settings.wake_priority:
            names = pools if shortage.pools is None else sorted(shortage.pools)
            _relieve(shortage, [pools[name] for name in names if name in pools])
    if not (fleet.in_trouble or fleet.paused):
        for pool in pools.values():
            pool.shut_down_the_empty()
            pool.empty_the_needless()
            pool.test_a_wake()
    return Plan(
        [action for pool in pools.values() for action in pool.actions.values()],
        {name: pool.demand for name, pool in pools.items()},
    )


def _relieve(shortage: Shortage, pools: Sequence["_Pool"]) -> None:
    """Wake one host for a shortage, unless there is room for it or will be soon.

    A refusal may have causes that we do not see. So only a host that has woken since
    then, or is waking, answers it.
    """
    server, at = Server("", shortage.resources, shortage.rank), shortage.at
    pools = [each for each in pools if each.could_take(server, Purpose.BOOT)]
    if at is not None:
        # To park another host would undo the wake.
        for pool in pools:
            pool.short = True
        if any(each.last_wake >= at for each in pools):
            return
    for pool in pools:
        among = None if at is None else pool.coming
        if pool.room.place(server._replace(hosts=among), Purpose.BOOT):
            return
    reason = _VICTIM if shortage.victim else _NO_ROOM
    for pool in pools:
        pool.short = True
    for spares, pool in itertools.product((False, True), pools):
        if pool.add_host_for(server, Purpose.BOOT, reason, spares=spares):
            pool.room.place(server, Purpose.BOOT)
            return


class _Lack(NamedTuple):
    """A server that would find no host."""

    server: Server
    purpose: Purpose
    reason: Reason
    #: The hosts that would be lost.
    lost: Collection[str] = ()


class _Deficit(NamedTuple):
    """Too little room in sum."""

    reason: Reason
    resource: str = ""
    #: The rack whose loss would cause it.
    rack: str | None = None


class _Pool:
    """One decision on hosts that can take each other's servers."""

    def __init__(
        self, name: str, hosts: Sequence[Host], fleet: Fleet, settings: ParkingSettings
    ) -> None:
        self._hosts, self._now, self._settings = hosts, fleet.now, settings
        cap = settings.preemption.max_per_hour
        pressure = min(fleet.evictions / cap, 1) if cap else 0
        self._headroom = settings.headroom + _EVICTION_HEADROOM * pressure
        self._used = total(each.used for each in hosts)
        self.demand = demand.observe(
            fleet.demand.get(name),
            self._used,
            fleet.now,
            settings.smoothing_time,
            settings.tolerance,
        )
        # No number of hosts lets a pool survive the loss of its only rack.
        self._covers_racks = settings.rack_failure and len({*map(_rack, hosts)}) > 1
        self._excess_watts = _excess_watts(hosts)
        self.actions: dict[str, Action] = {}
        #: Whether it lacks room or has just regained a host. It then empties none.
        self.short = False
        #: The hosts whose room is new, or is about to come.
        self.coming: set[str] = set()
        self.last_wake = max(
            (h.since for h in hosts if h.stage is ParkingStage.ON), default=0
        )
        self.room = Room(settings.placement, settings.preemption)
        self._failing: list[Host] = []
        self._emptying: list[Host] = []
        self._parked: list[Host] = []
        for host in hosts:
            self._sort_in(host, fleet)

    def _sort_in(self, host: Host, fleet: Fleet) -> None:
        settings, serves = self._settings, _serves(host)
        if host.stage is ParkingStage.PARKED:
            if not self._within(host.wake_failed, settings.retry_interval):
                self._parked += [host] if serves and not host.hot else []
        elif host.stage is ParkingStage.WAKING:
            if self._within(host.since, settings.wake_timeout):
                self.coming.add(host.name)
                self.room.add(host)
            else:
                self._act(Step.GIVE_UP, host, _NOT_WOKEN)
        elif host.stage is not ParkingStage.SHUTTING_DOWN:
            if host.stage is ParkingStage.EMPTYING:
                if not (reason := self._why_call_off(host, fleet)):
                    self._emptying.append(host)
                    return
                self._act(Step.CALL_OFF, host, reason)
                self.short = True
            if serves:
                self.room.add(host)
            else:
                self._failing.append(host)

    def _why_call_off(self, host: Host, fleet: Fleet) -> Reason | None:
        if fleet.paused:
            return Reason("parking_paused", "recovery is paused")
        if fleet.in_trouble:
            return Reason("parking_trouble", "trouble looks fleet-wide")
        if not (host.can_park and _serves(host)):
            return Reason("cannot_park", "it can no longer be parked")
        late = not self._within(host.since, self._settings.empty_timeout)
        if any(late or not each.movable for each in host.servers):
            return Reason("emptying_stuck", "a server does not leave it")
        return None

    def could_take(self, server: Server, purpose: Purpose) -> bool:
        rule = self._settings.placement
        return any(could_take(each, server, purpose, rule) for each in self._hosts)

    def wake_as_needed(self) -> None:
        """Find room for the servers that must move, the demand and the reserve."""
        moving = Purpose.MAINTENANCE
        lost = [each for host in self._failing for each in host.servers if each.movable]
        for server in units(lost):
            if self.room.place(server, moving):
                continue
            self.short |= self.could_take(server, moving)
            if self.add_host_for(server, moving, _HOST_LOST, spares=True):
                self.room.place(server, moving)
        for host in list(self._emptying):
            if host not in self._emptying:
                continue
            if room := self.room.after_emptying(host):
                self.room = room
            else:
                self._add(host, Reason("no_room_left", "its servers no longer fit"))
        wanted = self._wanted(parking=False)
        while lack := self._lack_in_sum(self.room.hosts.values(), wanted):
            self.short = True
            able = [
                each
                for each in self._reserves(spares=False)
                if not each.hot and each.capacity.get(lack.resource, not lack.resource)
            ]
            if not able:
                break
            best = next((each for each in able if _rack(each) != lack.rack), able[0])
            self._add(best, _HOST_LOST if lost else lack.reason)
        while self._reserves(spares=False) and any(
            self.add_host_for(*each, spares=False) for each in self._lacks(self.room)
        ):
            pass

    def add_host_for(
        self,
        server: Server,
        purpose: Purpose,
        reason: Reason,
        lost: Collection[str] = (),
        *,
        spares: bool,
    ) -> bool:
        """Bring back the best host that could take the server, if there is one."""
        rule = self._settings.placement
        for host in self._reserves(spares=spares):
            if host.name not in lost and could_take(host, server, purpose, rule):
                self._add(host, reason)
                return True
        return False

    def _reserves(self, *, spares: bool) -> list[Host]:
        """Return the hosts that could be brought back, the best first."""
        return sorted(
            (h for h in (*self._emptying, *self._parked) if spares or not h.spare),
            key=lambda each: (
                each.spare,
                each.wake_failed is not None,
                self._flaws(each),
                each.stage is ParkingStage.PARKED,
                self._cycles(each),
                each.since,
            ),
        )

    def _add(self, host: Host, reason: Reason) -> None:
        parked = host.stage is ParkingStage.PARKED
        (self._parked if parked else self._emptying).remove(host)
        self._act(Step.WAKE if parked else Step.CALL_OFF, host, reason)
        self.room.add(host)
        self.coming.add(host.name)
        self.short = True

    def _wanted(self, *, parking: bool) -> dict[str, float]:
        """Return the room that must be left after a covered failure, used or free."""
        settings, wanted = self._settings, {}
        for name, estimate in self.demand.estimate.items():
            used, factor = self._used.get(name, 0), 1 + self._headroom
            if parking:
                wanted[name] = max(estimate, used) * (factor + settings.tolerance)
            else:
                wanted[name] = max(estimate * factor, used)
        return wanted

    def _lack_in_sum(
        self, hosts: Collection[Host], wanted: Mapping[str, float]
    ) -> _Deficit | None:
        """Return a resource class of which the hosts have too little, and why."""
        settings = self._settings
        for name, amount in sorted(wanted.items()):
            sizes = [_supply(each).get(name, 0) for each in hosts]
            loss = sum(sorted(sizes, reverse=True)[: settings.host_failures])
            if sum(sizes) - loss < amount:
                return _Deficit(_DEMAND_ROSE if sum(sizes) < amount else _RESERVE, name)
            if self._covers_racks:
                racks = collections.Counter[str]()
                for host, size in zip(hosts, sizes, strict=True):
                    racks[_rack(host)] += size
                for rack, loss in racks.most_common(1):
                    if sum(sizes) - loss < amount:
                        return _Deficit(_RESERVE, name, rack)
        return _Deficit(_MIN_HOSTS) if len(hosts) < settings.min_hosts else None

    def _lacks(self, room: Room) -> Iterator[_Lack]:
        """Yield the high-priority servers that a failure or new demand would strand."""
        high = {
            name: [each for each in servers if each.rank.high and not each.rank.exempt]
            for name, servers in room.servers.items()
        }
        kinds = collections.defaultdict(list)
        for each in itertools.chain(*high.values()):
            kinds[each.rank, *each.resources.items()].append(each)
        for kind in kinds.values():
            count = int(len(kind) * self._settings.headroom)
            new = [Server("", each.resources, each.rank) for each in kind[:count]]
            if server := room.first_stranded(new, Purpose.BOOT):
                yield _Lack(server, Purpose.BOOT, _DEMAND_ROSE)
        for lost in self._losses(room):
            servers = units(s for name in lost for s in high.get(name, ()))
            while server := room.first_stranded(servers, Purpose.EVACUATION, lost):
                rule, others = self._settings.placement, self._hosts
                # No host that stays on helps a server that has nowhere else to go.
                if any(
                    h.name not in lost
                    and could_take(h, server, Purpose.EVACUATION, rule)
                    for h in others
                ):
                    yield _Lack(server, Purpose.EVACUATION, _RESERVE, lost)
                    break
                servers.remove(server)

    def _losses(self, room: Room) -> Iterator[Collection[str]]:
        """Yield the sets of hosts whose loss is to be survived."""
        count = min(self._settings.host_failures, len(room.hosts))
        if count:
            yield from ((name,) for name in room.hosts)
        if count > 1:
            fullest = sorted(room.hosts, key=room.high_load, reverse=True)
            yield from itertools.islice(
                itertools.combinations(fullest, count), _MOST_LOSSES
            )
        if self._covers_racks:
            racks = collections.defaultdict(set)
            for host in self._hosts:
                racks[_rack(host)].add(host.name)
            yield from racks.values()

    def shut_down_the_empty(self) -> None:
        for host in self._emptying:
            if not host.servers:
                self._act(Step.SHUT_DOWN, host, _EMPTY)

    def empty_the_needless(self) -> None:
        """Begin to empty the least useful hosts, as long as the rest are enough."""
        settings, wanted = self._settings, self._wanted(parking=True)
        if self.short or self.coming:
            return
        # What a host was woken for may not have reached the smoothed demand yet.
        since = max(self.demand.since, self.last_wake)
        settled = not self._within(since, settings.smoothing_time)
        able = [
            each
            for each in self.room.hosts.values()
            if (settled or each.spare) and self._may_park(each)
        ]
        able.sort(key=lambda h: (h.spare, self._flaws(h), -_load(h)), reverse=True)
        places, tries = settings.max_emptying - len(self._emptying), _MOST_TRIES
        away = sum(map(_on_probation, self._hosts)) - sum(
            map(_on_probation, (*self.room.hosts.values(), *self._failing))
        )
        too_large = set[object]()
        for host in able:
            if places <= 0 or tries <= 0:
                return
            if _on_probation(host) and away >= _ON_PROBATION * len(self._hosts):
                continue
            # Equal hosts leave an equal sum, so one of them answers for all.
            kind = self._covers_racks and _rack(host), *_supply(host).items()
            rest = (each for each in self.room.hosts.values() if each is not host)
            if not host.spare and (
                kind in too_large or self._lack_in_sum(list(rest), wanted)
            ):
                too_large.add(kind)
                continue
            if not (room := self.room.after_emptying(host)):
                continue
            if not host.spare and any(self._lacks(room)):
                tries -= 1
                continue
            self.room, places, away = room, places - 1, away + _on_probation(host)
            self._act(Step.EMPTY, host, self._why_this(host))

    def _may_park(self, host: Host) -> bool:
        settings = self._settings
        return (
            host.can_park
            and host.name not in self.actions
            and self._cycles(host) < settings.max_cycles_per_day
            and not self._within(host.since or None, settings.min_on_time)
            and not self._within(host.called_off, settings.retry_interval)
            and all(each.movable for each in host.servers)
        )

    def _why_this(self, host: Host) -> Reason:
        suspect, hot, watts = self._flaws(host)
        if host.spare:
            return Reason("named_spare", "an operator has named it as a spare")
        if suspect:
            return Reason("surplus_suspect", "it is not needed, and is suspect")
        if hot:
            return Reason("surplus_hot", "it is not needed, and is hot")
        if watts > 0:
            return Reason("surplus_inefficient", "it is not needed, and draws much")
        return Reason("surplus", "the other hosts are enough for the demand")

    def test_a_wake(self) -> None:
        """Wake the host that has been parked for longest, if its test is due."""
        interval = self._settings.wake_test_interval
        oldest = min(self._parked, key=lambda each: each.since, default=None)
        due = interval and oldest and not self._within(oldest.since, interval)
        if oldest and due and not self.coming:
            self._act(Step.WAKE, oldest, _TEST)

    def _flaws(self, host: Host) -> tuple[bool, bool, int]:
        """Return a key by which the hosts that are best left off are largest."""
        suspect = host.status.suspect or host.status.state is not State.RELIABLE
        return suspect, host.hot, self._excess_watts.get(host.name, 0)

    def _cycles(self, host: Host) -> int:
        return sum(self._within(each, CYCLE_WINDOW) for each in host.cycles)

    def _within(self, time: float | None, seconds: float) -> bool:
        return time is not None and self._now - time < seconds

    def _act(self, step: Step, host: Host, reason: Reason) -> None:
        self.actions[host.name] = Action(step, host.name, reason)


def _serves(host: Host) -> bool:
    status = host.status
    failing = status.state is State.UNAVAILABLE and not status.dry_run
    return host.usable and not (failing or placement.has_lost_storage(status))


def _supply(host: Host) -> Resources:
    """Return the room that the host adds to its pool. A hot one gets no new servers."""
    return host.used if host.hot else host.capacity


def _on_probation(host: Host) -> bool:
    """Return whether only its time in service can make the host Reliable again."""
    unreliable = host.status.state is State.UNRELIABLE
    return unreliable and not (host.status.suspect or host.spare)


def _excess_watts(hosts: Sequence[Host]) -> dict[str, int]:
    """Return by how many steps each host's idle power per vCPU exceeds the median."""
    watts = {
        each.name: each.idle_watts / (each.capacity.get("VCPU") or 1)
        for each in hosts
        if each.idle_watts
    }
    usual = statistics.median(watts.values()) if watts else 1
    return {name: int((each / usual - 1) / _WATTS_STEP) for name, each in watts.items()}


def _rack(host: Host) -> str:
    return host.rack or f"host {host.name}"


def _load(host: Host) -> float:
    """Return the share in use of the resource class that is fullest."""
    shares = (host.used.get(k, 0) / size for k, size in host.capacity.items() if size)
    return max(shares, default=0)
