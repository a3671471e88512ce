"""Keeps restored victims out of the room that the servers of dead hosts wait for.

It reads those servers itself. The thread that evacuates does not know them before their
host is fenced, while it is paused, or just after a start of the service.
"""

import contextlib
import time
from collections.abc import Sequence

from nova_uniserver.cloud.marks.aggregate import RecoveryRecord, RecoveryStage
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused
from nova_uniserver.policy.recovery import evacuation, restore
from nova_uniserver.policy.recovery.evacuation import EvacuationNeed
from nova_uniserver.policy.recovery.restore import Demand
from nova_uniserver.recovery.moves.evacuations import Evacuations
from nova_uniserver.status.evacuees import Evacuee, EvacueeReader
from nova_uniserver.status.room import Room

_WITHOUT_ROOM = (
    EvacuationNeed.EVACUATE,
    EvacuationNeed.CONFIRM,
    EvacuationNeed.SCHEDULING,
)


class ReservedRoom:
    def __init__(self, evacuating: Evacuations) -> None:
        self._evacuating, self._heartbeat_monitor = (
            evacuating,
            evacuating.power_verifier.heartbeat_monitor,
        )
        self._evacuees = EvacueeReader.read_only(
            evacuating.compute,
            evacuating.evacuees.priorities,
            None,
            evacuating.evacuees.environment,
        )
        self._started = time.time()

    def down_hosts(self) -> list[str]:
        """Return the hosts that can take no server, or are late with a heartbeat."""
        sight = self._heartbeat_monitor.sight
        return [
            host
            for host, service in (sight.services if sight else {}).items()
            if service.forced_down
            or not service.up
            or self._heartbeat_monitor.late(host)
        ]

    def waiting(self) -> list[Evacuee] | None:
        """Return the servers that need a new host, or None if that cannot be known."""
        sight = self._heartbeat_monitor.sight
        if not sight or (sight.trouble and sight.trouble.stops_evacuations):
            return None
        records, hosts = sight.marks.records, {}
        for host in self.down_hosts():
            service, record = sight.services[host], records.get(host)
            if host in self._heartbeat_monitor.responsive and not service.forced_down:
                # Its guests still run, and nobody will evacuate them.
                continue
            if record and record.stage != RecoveryStage.RETURNING:
                hosts[host] = record
            elif not (sight.hosts[host].disabled or service.forced_down):
                hosts[host] = RecoveryRecord(service.id, self._started)
        self._evacuees.keep_only(hosts)
        servers, settings = list[Evacuee](), self._evacuating.settings
        for host, record in hosts.items():
            # The servers of a lost cell take no room in the others.
            with contextlib.suppress(Refused):
                servers += self._evacuees.of(host, record)
        return [
            each
            for each in servers
            if each.server.id not in self._evacuating.unmovable
            and (
                each.unreadable
                or evacuation.judge(each.case, hosts, time.time(), settings).need
                in _WITHOUT_ROOM
            )
        ]

    def rival(
        self, victim: Server, waiting: Sequence[Evacuee], room: Room
    ) -> Evacuee | None:
        """Return one of these servers whose room the victim's restore could take."""
        hosts = room.hosts(victim)
        demands = [(each, self._demand(each, hosts, room)) for each in waiting]
        fitting = [each.server for each, demand in demands if demand.ready]
        roomy = room.hosts(victim, *fitting)
        return next(
            (
                each
                for each, demand in demands
                if restore.takes_room_of(demand, hosts, roomy, len(fitting))
            ),
            None,
        )

    def _demand(self, each: Evacuee, among: frozenset[str], room: Room) -> Demand:
        ready = room.hosts(each.server)
        if not ready:
            return Demand(ready, room.large_enough(each.server, among))
        if evacuation.refused(each.case):
            # The scheduler has turned these down for another reason than room.
            ready -= self._evacuating.tried.get(each.server.id, frozenset())
        return Demand(ready)
