"""Offers the planner the evicted server that is next to be restored.

A restore must not take room that an evacuation or a drain of higher priority waits for.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from nova_uniserver import clock
from nova_uniserver.cloud import times
from nova_uniserver.cloud.marks.aggregate import RecoveryRecord, RecoveryStage
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import evacuation, restore
from nova_uniserver.policy.recovery.moves import PLACING_TIME, Move, Urgency
from nova_uniserver.policy.recovery.restore import RecoverySettings, RoomDemand, Victim
from nova_uniserver.policy.scheduling import preemption
from nova_uniserver.policy.scheduling.preemption import PreemptionSettings
from nova_uniserver.policy.scheduling.victims import evictable
from nova_uniserver.recovery.moves.fenced_hosts import FencedHosts
from nova_uniserver.recovery.moves.offers import Offer, Request
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.status.evacuees import EvacueeReader
from nova_uniserver.status.room import Room

# Seconds between two polls of a restore that is being scheduled.
_POLL_INTERVAL = 0.5


@dataclasses.dataclass(frozen=True)
class Evicted:
    server: Server
    case: restore.VictimCase
    #: When the reading of its case began.
    read: float


class Restores:
    def __init__(
        self,
        fenced_hosts: FencedHosts,
        settings: RecoverySettings,
        preemption_settings: PreemptionSettings,
        wake_victims: Callable[[], None],
    ) -> None:
        self._fenced_hosts, self._evacuations = fenced_hosts, fenced_hosts.evacuations
        self._compute, self._executor = fenced_hosts.compute, fenced_hosts.executor
        self._settings, self._preemption = settings, preemption_settings
        self._wake_victims = wake_victims
        own = fenced_hosts.evacuations.evacuees
        self._priorities = own.priorities
        self._evacuees = EvacueeReader(own.compute, own.priorities, own.environment)
        self._started, self._due = clock.now(), -math.inf
        self._closed = frozenset[str]()
        #: The victims' loop replaces these two as a whole.
        self._evicted: Sequence[Evicted] = ()
        self._placed: Mapping[str, Server] = {}
        #: How many servers await their restore. None until they have been listed.
        self.waiting: int | None = None
        #: By server, the hosts that have shown room ever since its last try.
        self._tried: dict[str, frozenset[str]] = {}
        #: By server, when its last request ended. A case that was read before is stale.
        self.requested: dict[str, float] = {}
        #: Nova keeps no record of a request that it refuses, or of a dry run.
        self._not_before: dict[str, float] = {}
        #: The restore that has not claimed its room yet, and when it was requested.
        self._placing: tuple[Request, float] | None = None

    def victims(self) -> list[Server]:
        """Return the servers that wait for a restore."""
        return [each.server for each in self._evicted]

    def update(self, changed: Iterable[Server], evicted: Sequence[Evicted]) -> None:
        """Record the servers that have changed, and all that wait for a restore."""
        placed = dict(self._placed)
        for each in changed:
            placed.pop(each.id, None)
            on_host = each.node and each.launched and each.state != "deleted"
            if on_host and each.rank(self._priorities).marked:
                placed[each.id] = each
        self._placed, self._evicted, self._due = placed, evicted, -math.inf
        self.waiting = len(evicted)

    def observe(
        self, draining: Sequence[Request], now: float, closed: Sequence[str] = ()
    ) -> Offer:
        """Return the restore that is under way, or else the next one, if it is due.

        The closed hosts are in maintenance.
        """
        if self._closed.difference(closed):
            self._due = -math.inf
        self._closed = frozenset(closed)
        if self._placing and self._is_being_placed(*self._placing, now):
            return Offer(_POLL_INTERVAL, under_way=[self._placing[0]])
        offer = Offer(math.inf)
        if now >= self._due:
            self._due = math.inf
            if request := self._next(draining, now, closed):
                self._due, offer.ready = now, [request]
        return offer

    def _is_being_placed(self, request: Request, since: float, now: float) -> bool:
        server = request.server.id
        found = self._compute.server(server) if now - since < PLACING_TIME else None
        if found and found.task == "unshelving":
            return True
        self.requested[server], self._placing = clock.now(), None
        self._due = now
        return False

    def _next(
        self, draining: Sequence[Request], now: float, closed: Sequence[str]
    ) -> Request | None:
        evicted = {each.server.id: each for each in self._evicted}
        for memory in (self._tried, self._not_before, self.requested):
            for gone in memory.keys() - evicted.keys():
                del memory[gone]
        if any(ended >= evicted[s].read for s, ended in self.requested.items()):
            self._wake_victims()
            return None
        down = self._fenced_hosts.down_hosts()
        room = Room(self._evacuations.placement, [*down, *closed])
        victims = [self._victim(each, room, now) for each in evicted.values()]
        due = restore.in_order(filter(None, victims), now, self._settings)
        # Read only when a restore is due, and then once.
        read_evacuees = functools.cache(self._waiting_evacuees)
        for victim, why in due:
            server = evicted[victim.id].server
            if (evacuees := read_evacuees(now)) is None:
                return None
            ahead = [
                each
                for each in (*evacuees, *draining)
                if each.move.priority > victim.priority
            ]
            if rival := _rival(server, ahead, room):
                self._executor.report_once(
                    Kind.WAITING,
                    f"waits to restore {_label(server)}, because {_label(rival)} of "
                    f"host {rival.host} has a higher priority and needs the room",
                    server.id,
                    reason="room_reserved",
                )
            else:
                move = Move(victim.id, victim.priority, Urgency.RESTORE)
                start = functools.partial(self._restore, server, victim, why)
                return Request(move, server, start)
        return None

    def _victim(self, each: Evicted, room: Room, now: float) -> Victim | None:
        """Return the victim with its room, or None if its restore is far off."""
        server, settings = each.server, self._settings
        if not restore.is_near(each.case, now, settings):
            return None
        free = room.hosts(server)
        hosts = free | room.hosts_without(server, self._later_arrivals(each))
        tried = self._tried[server.id] = self._tried.get(server.id, hosts) & hosts
        return Victim(
            server.id,
            server.rank(self._priorities).priority,
            each.case,
            hosts,
            has_free_room=bool(free),
            has_new_room=hosts != tried,
            not_before=self._not_before.get(server.id, 0),
        )

    def _later_arrivals(self, victim: Evicted) -> Mapping[str, list[Server]]:
        """Return by node the servers that took room since, and may have to give it up.

        The scheduler decides that. This only tells when a request is worth it.
        """
        rank = victim.server.rank(self._priorities)
        found = collections.defaultdict(list)
        if not preemption.may_reclaim(rank, self._preemption):
            return {}
        since = restore.evicted_at(victim.case)
        for each in self._placed.values():
            if times.seconds(each.launched) >= since and evictable(
                each.resident(self._priorities), rank, self._preemption
            ):
                found[each.node or ""].append(each)
        return found

    def _waiting_evacuees(self, now: float) -> list[Request] | None:
        """Return the servers that need a new host, or None if that cannot be known.

        They are read here, since no evacuation knows a paused or unfenced host.
        """
        monitor, evacuations = self._fenced_hosts.heartbeat_monitor, self._evacuations
        snapshot = monitor.snapshot
        if not snapshot or (snapshot.trouble and snapshot.trouble.stops_evacuations):
            return None
        hosts = {}
        for host in snapshot.services.keys() & self._fenced_hosts.down_hosts():
            service, record = snapshot.services[host], snapshot.marks.records.get(host)
            if record and record.stage == RecoveryStage.RETURNING:
                record = None
            if evacuation.will_be_evacuated(
                recovering=bool(record),
                forced_down=service.forced_down,
                responsive=host in monitor.responsive,
                left_alone=snapshot.hosts[host].disabled,
            ):
                hosts[host] = record or RecoveryRecord(service.id, self._started)
        self._evacuees.keep_only(hosts)
        servers = []
        for host, record in hosts.items():
            # The servers of a lost cell take no room in the others.
            with contextlib.suppress(Refused):
                servers += self._evacuees.of(host, record)
        judge = functools.partial(
            evacuation.judge, dead=hosts, now=now, settings=evacuations.settings
        )
        return [
            evacuations.request(each)
            for each in servers
            if each.server.id not in evacuations.unmovable
            and (each.unreadable or judge(each.case).need.wants_room)
        ]

    def _restore(self, server: Server, victim: Victim, why: Reason) -> None:
        now, label = clock.now(), _label(server)
        try:
            started = self._executor.run(
                lambda: self._compute.unshelve(server.id),
                Kind.RESTORING,
                "unshelve",
                f"{label} of priority {victim.priority}, because {why}",
                server.id,
                reason=why.code,
            )
        except (Refused, Unreachable) as error:
            self._not_before[server.id] = clock.now() + self._settings.restore_delay
            predicate = f"cannot restore {label}: {error}"
            if isinstance(error, Refused):
                kind, code = Kind.STRANDED, "nova_refused"
            else:
                kind, code = Kind.WAITING, "api_unreachable"
            self._executor.report_once(kind, predicate, server.id, reason=code)
            return
        self._tried[server.id] = victim.hosts
        if started:
            move = Move(server.id, victim.priority, Urgency.RESTORE, placing=True)
            self._placing = Request(move, server), now
        else:
            self._not_before[server.id] = now + self._settings.max_restore_delay


def _rival(victim: Server, waiting: Sequence[Request], room: Room) -> Server | None:
    """Return one of the waiting servers whose room the victim's restore could take."""
    hosts, demands = room.hosts(victim), {}
    servers = {each.server.id: each.server for each in waiting}
    for each in waiting:
        ready = room.hosts(each.server)
        # A server that still runs keeps no victim waiting for room that may never come.
        saves_up = not ready and each.move.urgency is Urgency.EVACUATION
        too_full = room.large_enough(each.server, hosts) if saves_up else frozenset()
        demands[each.server.id] = RoomDemand(ready - each.turned_down, too_full)
    fitting = (servers[server] for server, each in demands.items() if each.ready)
    rival = restore.rival(demands, hosts, room.hosts(victim, *fitting))
    return servers[rival] if rival else None


def _label(server: Server) -> str:
    return events.server_label(server.name, server.id)
