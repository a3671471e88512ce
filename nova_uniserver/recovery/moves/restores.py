"""Unshelves our victims by priority when there is room for them."""

import dataclasses
import functools
import time
from collections.abc import Iterable

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused
from nova_uniserver.policy.recovery import restore
from nova_uniserver.policy.recovery.restore import RecoverySettings, VictimCase
from nova_uniserver.policy.scheduling.preemption import PreemptionSettings
from nova_uniserver.recovery.moves.evacuations import Evacuations
from nova_uniserver.recovery.moves.later_arrivals import LaterArrivals
from nova_uniserver.recovery.moves.reserved_room import ReservedRoom
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status.evacuees import Evacuee
from nova_uniserver.status.room import Room


@dataclasses.dataclass(frozen=True)
class Evicted:
    server: Server
    priority: int
    case: VictimCase


@dataclasses.dataclass
class Restores:
    placement: PlacementApi
    compute: ComputeApi
    executor: Executor
    settings: RecoverySettings
    #: The servers of dead hosts have a claim on room too.
    evacuating: Evacuations
    preemption: PreemptionSettings

    def __post_init__(self) -> None:
        priorities = self.evacuating.evacuees.priorities
        self.later_arrivals = LaterArrivals(priorities, self.preemption)
        self._reserved = ReservedRoom(self.evacuating)
        #: By server, the hosts that have shown room ever since its last try.
        self._tried: dict[str, frozenset[str]] = {}
        #: Nova keeps no record of a request that it refuses.
        self._refused: dict[str, float] = {}

    def next(self, waiting: Iterable[Evicted]) -> str | None:
        """Ask for one restore at most, and return that server's id."""
        queue = sorted(
            waiting, key=lambda each: (-each.priority, restore.evicted_at(each.case))
        )
        for memory in (self._tried, self._refused):
            for gone in memory.keys() - {each.server.id for each in queue}:
                del memory[gone]
        room, now = Room(self.placement, self._reserved.down_hosts()), time.time()
        # Read only when a restore is due, and then once.
        read_evacuees = functools.cache(self._reserved.waiting)
        floor = 0
        for each in queue:
            due = restore.restore_due(each.case, self.settings)
            if each.priority < floor or due - now > self.settings.restore_delay:
                continue
            later = self.later_arrivals.of(each.server, restore.evicted_at(each.case))
            free = room.hosts(each.server)
            hosts = free | room.hosts_without(each.server, later)
            if due > now:
                # The room is kept for it from those of lower priority.
                floor = each.priority if hosts else floor
            elif self._worth_a_try(each, hosts, now):
                if (evacuees := read_evacuees()) is None:
                    break
                ahead = [c for c in evacuees if c.case.rank.priority > each.priority]
                if first := self._reserved.rival(each.server, ahead, room):
                    self._report_wait(each, first)
                elif self._restore(each, hosts, free):
                    return each.server.id
        return None

    def _worth_a_try(self, each: Evicted, hosts: frozenset[str], now: float) -> bool:
        """Only the scheduler knows whether room will do, so a try may fail."""
        server = each.server.id
        if now < self._refused.get(server, 0):
            return False
        self._tried[server] = self._tried.get(server, hosts) & hosts
        return hosts != self._tried[server] or now >= restore.try_due(
            each.case, bool(hosts), self.settings
        )

    def _report_wait(self, each: Evicted, first: Evacuee) -> None:
        label = events.server_label(each.server.name, each.server.id)
        predicate = (
            f"waits to restore {label}, because {first.label} of host "
            f"{first.case.host} has a higher priority and needs the room"
        )
        self.executor.report_once(Kind.WAITING, predicate, each.server.id)

    def _restore(
        self, each: Evicted, hosts: frozenset[str], free: frozenset[str]
    ) -> bool:
        server = each.server
        label = events.server_label(server.name, server.id)
        why = (
            "servers of lower priority have its room" if hosts else "it has waited long"
        )
        why = "there is room again" if free else why
        try:
            self.executor.run(
                lambda: self.compute.unshelve(server.id),
                Kind.RESTORING,
                "unshelve",
                f"{label} of priority {each.priority}, because {why}",
                server.id,
            )
        except Refused as error:
            self._refused[server.id] = time.time() + self.settings.restore_delay
            self.executor.report_once(
                Kind.STRANDED, f"cannot restore {label}: {error}", server.id
            )
            return False
        self._tried[server.id] = hosts
        return not self.executor.dry_run
