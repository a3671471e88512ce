"""Evacuates the hosts that have been fenced, and releases each when it is back.

One thread both evacuates and releases, so the two never meet on a server.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import (
    MarkStore,
    RecoveryRecord,
    RecoveryStage,
)
from nova_uniserver.cloud.service import Service
from nova_uniserver.policy.recovery.evacuation import (
    HostNeed,
    host_obstacle,
    judge_host,
)
from nova_uniserver.recovery.detection.heartbeats import FleetSnapshot, HeartbeatMonitor
from nova_uniserver.recovery.fencing.release import Release
from nova_uniserver.recovery.moves.evacuations import POLL_INTERVAL, Evacuations
from nova_uniserver.recovery.moves.lost_zones import LostZones
from nova_uniserver.recovery.moves.offers import Offer
from nova_uniserver.recovery.repair.allocations import AllocationRepair
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status.evacuees import EvacueeReader

# Seconds between two rounds while another host is about to be fenced.
_EXPECTING = 0.5
_OUTAGE = "an outage that stops evacuations"


@dataclasses.dataclass
class FencedHosts:
    compute: ComputeApi
    mark_store: MarkStore
    heartbeat_monitor: HeartbeatMonitor
    evacuees: EvacueeReader
    evacuations: Evacuations
    release: Release
    allocations: AllocationRepair
    executor: Executor
    more_expected: Callable[[], bool]
    interval: float

    def __post_init__(self) -> None:
        #: By host, the servers that were on it at its last repair of allocations.
        self._repaired: dict[str, set[str]] = {}
        self._due = -math.inf
        self._zones = LostZones(
            self.evacuees, self.mark_store, self.heartbeat_monitor, self.executor
        )

    def wake(self) -> None:
        """Have the next round read the fenced hosts."""
        self._due = -math.inf

    def down_hosts(self) -> list[str]:
        """Return the hosts that can take no server, or are late with a heartbeat."""
        if not (snapshot := self.heartbeat_monitor.snapshot):
            return []
        return [
            host
            for host, each in snapshot.services.items()
            if each.forced_down or not each.up or self.heartbeat_monitor.late(host)
        ]

    def observe(self, now: float, *, at_once: bool) -> Offer:
        """Return the evacuations, if a reading is due or other moves want to start."""
        if now < self._due and not at_once:
            return Offer(self._due - now)
        self._due = math.inf
        try:
            offer = self._observe()
        except BaseException:
            self.wake()
            raise
        # A call of wake() in the meantime stands.
        self._due = min(self._due, now if offer.ready else clock.now() + offer.pause)
        return offer

    def _observe(self) -> Offer:
        # Read first: a fence that ends later is not in the marks below.
        expected = self.more_expected()
        marks, monitor = self.mark_store.read(), self.heartbeat_monitor
        # Nova's own list of services takes the longer, the more hosts there are.
        if not (snapshot := monitor.snapshot) and marks.records:
            return Offer(min(self.interval, POLL_INTERVAL))
        records = marks.records
        services, needs = self._judge(records, snapshot) if snapshot else ({}, {})
        dead = {h: records[h] for h, need in needs.items() if need is HostNeed.EVACUATE}
        for host in (h for h, need in needs.items() if need is HostNeed.RELEASE):
            self._repaired.pop(host, None)
            with self.executor.isolating(host):
                self.release.step(services[host], records[host], dead)
        if dead and self._outage():
            return Offer(min(self.interval, POLL_INTERVAL))
        self.executor.clear_alerts(_OUTAGE)
        if dead and expected:
            return Offer(min(self.interval, _EXPECTING), incomplete=True)
        servers = {}
        unpaused = {host: dead[host] for host in dead if not marks.paused(host)}
        unchanged = self._zones.unchanged(unpaused)
        for host, record in dead.items():
            if why := host_obstacle(fenced=True, paused=bool(marks.paused(host))):
                text = f"waits to evacuate each server of host {host}, because {why}"
                self.executor.report_once(
                    Kind.WAITING, text, host=host, reason=why.code
                )
            elif host in unchanged:
                servers[host] = self.evacuees.last(host)
            else:
                with self.executor.isolating(host):
                    servers[host] = self._zones.read(host, record)
        self._zones.end_losses(dead)
        down = sorted({*self.down_hosts(), *dead}) if marks.records else []
        silent = [host for host in down if host not in dead and monitor.silent(host)]
        # The lists above can take long enough for the last poll to expire.
        if dead and self._outage():
            return Offer(min(self.interval, POLL_INTERVAL))
        evacuees = [each for found in servers.values() for each in found]
        closed = [*down, *marks.maintenance]
        offer = self.evacuations.offer(evacuees, dead, closed, silent)
        if offer.ready or offer.under_way:
            self._repaired.clear()
            return dataclasses.replace(offer, pause=min(self.interval, offer.pause))
        for host, remaining in servers.items():
            ids = {each.server.id for each in remaining}
            with self.executor.isolating(host):
                changed = self._repaired.get(host) != ids
                if changed and self.allocations.repair_evacuated(host, ids):
                    self._repaired[host] = ids
        # A host whose cell is missing from this list of services may be in the next.
        pause = self.interval if marks.records else math.inf
        return dataclasses.replace(offer, pause=pause)

    def _judge(
        self, records: Mapping[str, RecoveryRecord], snapshot: FleetSnapshot
    ) -> tuple[dict[str, Service], dict[str, HostNeed]]:
        """Return the service of each host that has a record, and what it needs."""
        monitor, services, needs = self.heartbeat_monitor, {}, {}
        for host in filter(snapshot.services.__contains__, records):
            service, record = monitor.service(host, snapshot), records[host]
            if service.id == record.service:
                polled = snapshot.marks.records.get(host)
                # Until a poll has seen the fence, the heartbeats may predate it.
                seen = polled is not None and polled.stage != RecoveryStage.FENCING
                services[host] = service
                needs[host] = judge_host(
                    record.stage,
                    forced_down=service.forced_down,
                    beating=seen and monitor.beating(host),
                )
        return services, needs

    def _outage(self) -> bool:
        """Return whether an evacuation could get lost in an outage."""
        snapshot = self.heartbeat_monitor.snapshot
        if not (snapshot and snapshot.trouble and snapshot.trouble.stops_evacuations):
            return snapshot is None
        text = f"waits to evacuate, because {snapshot.trouble.details}"
        self.executor.report_once(
            Kind.WAITING, text, topic=_OUTAGE, reason="control_plane_down"
        )
        return True
