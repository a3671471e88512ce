"""Tells the commands and Prometheus that the active service works, or what does not."""

import contextlib
import dataclasses
import socket
from collections.abc import Callable, Iterator, Mapping

from nova_uniserver import clock
from nova_uniserver.cloud import codec
from nova_uniserver.cloud.marks import FORMAT
from nova_uniserver.cloud.marks.aggregate import FLEET, MarkStore, RecoveryReport
from nova_uniserver.exception import Deposed
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.reporting.gauges import Gauge, GaugeStore
from nova_uniserver.status.summary import REPORT_INTERVAL, REPORT_LIFETIME, VITAL_LOOPS

_GROUP = "service"
# The characters of a value in an aggregate's metadata, and of a host's name in it.
_LONGEST, _LONGEST_HOST = 255, 64


@dataclasses.dataclass
class Reporter:
    mark_store: MarkStore
    heartbeat_monitor: HeartbeatMonitor
    executor: Executor
    gauges: GaugeStore
    is_active: Callable[[], bool]
    #: Returns for each loop whether it fails or hangs.
    stalled: Callable[[], Mapping[str, bool]]
    evicted: Callable[[], int | None]
    has_devices: bool
    interval: float

    def __post_init__(self) -> None:
        self._written: RecoveryReport | None = None

    def run(self) -> float:
        """Write the report if it has changed or is due. Return the seconds to wait."""
        if not self.is_active():
            self.gauges.withdraw(_GROUP)
            self._written = None
            return min(self.interval, REPORT_INTERVAL)
        trouble, loops, evicted = self._trouble(), self.stalled(), self.evicted()
        self.gauges.publish(_GROUP, _gauges(trouble, loops, evicted), REPORT_LIFETIME)
        stalled = sorted(filter(loops.get, loops), key=lambda n: n not in VITAL_LOOPS)
        if not self.has_devices:
            trouble = "it has no fence devices"
        now, host = int(clock.now()), socket.gethostname()[:_LONGEST_HOST]
        report = _fitted(RecoveryReport(now, host, trouble, tuple(stalled), evicted))
        last = self._written
        same = last and dataclasses.replace(last, time=now) == report
        if not (last and same and 0 <= now - last.time < REPORT_INTERVAL):
            change = RecoveryReport, FLEET, report
            with contextlib.suppress(Deposed):
                self.executor.write(lambda: self.mark_store.write(change))
                self._written = report
        return min(self.interval, REPORT_INTERVAL / 3)

    def _trouble(self) -> str:
        if not (snapshot := self.heartbeat_monitor.snapshot):
            return "it cannot read the heartbeats"
        return snapshot.trouble.reason.text if snapshot.trouble else ""


def _fitted(report: RecoveryReport) -> RecoveryReport:
    """Return the report with as many of its loops as Nova can store."""
    while report.stalled[1:] and len(codec.encode(report, format=FORMAT)) > _LONGEST:
        report = dataclasses.replace(report, stalled=report.stalled[:-1])
    return report


def _gauges(
    trouble: str, stalled: Mapping[str, bool], evicted: int | None
) -> Iterator[Gauge]:
    text = "1 while trouble that looks fleet-wide stops all fencing."
    yield Gauge.single("fencing_stopped", text, bool(trouble))
    yield Gauge(
        "recovery_loop_stalled",
        "1 while a loop of the recovery service fails or hangs.",
        ["loop"],
        {(name,): value for name, value in stalled.items()},
    )
    if evicted is not None:
        text = "Evicted servers that await their restore."
        yield Gauge.single("servers_evicted", text, evicted)
