"""Looks after the hosts that have been fenced, until each is back.

One thread both evacuates and releases, so the two never meet on a server.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import MarkStore, RecoveryStage
from nova_uniserver.cloud.service import COMPUTE
from nova_uniserver.exception import Deposed, Refused, Unreachable
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.fencing.release import Release
from nova_uniserver.recovery.moves.evacuations import Evacuations
from nova_uniserver.recovery.repair.allocations import AllocationRepair
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status.evacuees import EvacueeReader

# Seconds between two rounds while servers await their turn, and while some move.
_QUEUED, _MOVING = 0.5, 3.0
_OUTAGE = "an outage that stops evacuations"


@dataclasses.dataclass
class FencedHosts:
    compute: ComputeApi
    board: MarkStore
    heartbeat_monitor: HeartbeatMonitor
    evacuees: EvacueeReader
    evacuating: Evacuations
    release: Release
    allocations: AllocationRepair
    executor: Executor
    more_expected: Callable[[], bool]
    interval: float

    def __post_init__(self) -> None:
        #: By host, the servers that were on it when its books were last closed.
        self._closed: dict[str, set[str]] = {}

    def run(self) -> float | None:
        """One round. Returns the seconds until the next, or None when idle."""
        # Asked first: a fence that ends later is not in the marks below.
        expected = self.more_expected()
        marks = self.board.read()
        found = self.compute.services() if marks.records else []
        services = {each.host: each for each in found if each.binary == COMPUTE}
        records = {
            host: record
            for host, record in marks.records.items()
            if record.stage != RecoveryStage.FENCING
            and host in services
            and services[host].id == record.service
        }
        back = set(filter(self.heartbeat_monitor.beating, records))
        dead = {
            host: record
            for host, record in records.items()
            if record.stage == RecoveryStage.OFF
            and services[host].forced_down
            and host not in back
        }
        for host in back:
            self._closed.pop(host, None)
            with self._about(host):
                self.release.step(services[host], records[host], dead)
        if dead and self._outage():
            return min(self.interval, _MOVING)
        self.executor.clear_alerts(_OUTAGE)
        if dead and expected:
            return min(self.interval, _QUEUED)
        servers = {}
        for host, record in dead.items():
            if marks.paused(host):
                self.executor.report_once(
                    Kind.WAITING,
                    f"waits to evacuate host {host}, because it is paused",
                    host=host,
                )
            else:
                with self._about(host):
                    servers[host] = self.evacuees.of(host, record)
        down = [
            host
            for host, each in services.items()
            if each.forced_down or not each.up or self.heartbeat_monitor.late(host)
        ]
        silent = [
            h for h in services if h not in dead and self.heartbeat_monitor.silent(h)
        ]
        # The lists above can take long enough for the last look to expire.
        if dead and self._outage():
            return min(self.interval, _MOVING)
        progress = self.evacuating.run(
            [s for each in servers.values() for s in each], dead, down, silent
        )
        if progress.queued or progress.moving:
            self._closed.clear()
            return min(self.interval, _QUEUED if progress.queued else _MOVING)
        for host, remaining in servers.items():
            ids = {each.server.id for each in remaining}
            with self._about(host):
                if self._closed.get(host) != ids and self.allocations.close(host, ids):
                    self._closed[host] = ids
        # A host whose cell is missing from this list of services may be in the next.
        return self.interval if marks.records else None

    @contextlib.contextmanager
    def _about(self, host: str) -> Iterator[None]:
        """Report a fault that concerns one host, and go on with the others."""
        try:
            yield
        except Deposed:
            raise
        except Exception as error:
            if not isinstance(error, Refused | Unreachable):
                events.LOG.exception("Traceback of the fault below:")
            predicate = f"cannot look after host {host}: {error}"
            self.executor.report_once(Kind.FAULT, predicate, host=host)

    def _outage(self) -> bool:
        sight = self.heartbeat_monitor.sight
        if not (sight and sight.trouble and sight.trouble.stops_evacuations):
            return sight is None
        predicate = f"waits to evacuate, because {sight.trouble.details}"
        self.executor.report_once(Kind.WAITING, predicate, topic=_OUTAGE)
        return True
