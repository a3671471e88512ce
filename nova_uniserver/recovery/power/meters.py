"""Records the hosts' meters, which hosts are hot, and the energy saved."""

from collections.abc import Callable, Mapping

from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.power import PowerRecord, PowerStore
from nova_uniserver.policy.power import meters, savings
from nova_uniserver.policy.power.meters import HotHosts, Meter, Sample
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.fencing.devices import Devices
from nova_uniserver.recovery.power.bmcs import BmcPoller
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.sources.base import SourceError
from nova_uniserver.status import hosts, power

# The seconds that a round has for its readings, however short the interval is.
_LEAST_TIME = 10.0


def wanted(options: cfg.ConfigOpts) -> bool:
    """Return whether the operator has turned on anything that saves or reads power."""
    groups = (conf.power.GROUP, conf.governor.GROUP)
    metered = conf.meters.settings(options).enabled
    return metered or any(options[each].enabled for each in groups)


class MeterRecorder:
    def __init__(
        self,
        compute: ComputeApi,
        monitor: HeartbeatMonitor,
        devices: Devices,
        executor: Executor,
        is_active: Callable[[], bool],
        options: cfg.ConfigOpts,
    ) -> None:
        self._compute, self._monitor, self._executor = compute, monitor, executor
        self._settings = conf.meters.settings(options)
        self._model, self._store = conf.power.model(options), PowerStore(compute)
        self._poller, self._is_active = BmcPoller(devices, self._may_read), is_active
        #: What a dry run would have stored.
        self._unstored: PowerRecord | None = None

    def run(self) -> float:
        """Read the meters and replace the record. Return the seconds to the next."""
        settings, began = self._settings, clock.now()
        if not (snapshot := self._monitor.snapshot):
            return min(settings.interval, 1.0)
        fleet = hosts.hosts(self._compute, snapshot.marks)
        loads = power.loads(self._compute, fleet)
        seconds = max(settings.interval / 2, _LEAST_TIME)
        answers = self._poller.poll(fleet if settings.enabled else (), seconds)
        # Each round adds to the stored totals, so a successor goes on from them.
        before, now = self._unstored or self._store.read(), clock.now()
        found = {h: each.at(now) for h, each in before.meters.items() if h in fleet}
        for host, answer in answers.items():
            if isinstance(answer, Sample):
                stage = snapshot.marks.parking_stage(host)
                # A host that boots or shuts down is not idle.
                idle = not (loads[host] or stage.may_be_off) and fleet[host].alive
                meter, until = found.get(host, Meter()), began + settings.lifetime
                found[host] = meter.after(answer, until, empty=idle)
        # How long a host has been at extended margins is known only this far back.
        since = began - settings.lifetime
        saving = power.savings_of(fleet, loads, found, self._model, since)
        record = PowerRecord(
            found,
            meters.hot_hosts(found, before.hot, now, settings),
            savings.add(before.saved, saving.values(), began),
        )
        if not self._executor.write(lambda: self._store.write(record)):
            self._unstored = record
        self._report_heat(before.hot, record)
        self._report_faults(answers)
        return settings.interval

    def _may_read(self, host: str) -> bool:
        """Return whether no fence and no wake-up can need the host's BMC soon."""
        if not (self._is_active() and (snapshot := self._monitor.snapshot)):
            return False
        marks = snapshot.marks
        if host in marks.records or host in marks.orders:
            return False
        if (stage := marks.parking_stage(host)).may_be_off:
            return stage is ParkingStage.PARKED
        return not self._monitor.late(host)

    def _report_heat(self, before: HotHosts, record: PowerRecord) -> None:
        hot, report = record.hot, self._executor.report
        kind = Kind.DRY_RUN if self._executor.dry_run else Kind.CONDITION
        limit = self._settings.max_inlet_temperature
        for host in sorted(hot.until.keys() - before.until.keys()):
            inlet = record.meters[host].inlet
            words = f"its inlet is at {inlet:g} C, and the limit is {limit:g} C"
            report(kind, f"finds host {host} hot: {words}", host=host, reason="hot")
        for host in sorted(before.until.keys() - hot.until.keys()):
            inlet = record.meters.get(host, Meter()).inlet
            why = f"its inlet is at {inlet:g} C" if inlet else "it has no reading"
            words = f"no longer counts host {host} as hot: {why}"
            report(kind, words, host=host, reason="not_hot")
        if hot.widespread and not before.widespread:
            report(
                Kind.FLEET_TROUBLE,
                f"finds {len(hot.until)} hosts hot, which is more than max_hot_share, "
                "so they take new servers after all other hosts; check the cooling",
                reason="widespread_heat",
            )

    def _report_faults(self, answers: Mapping[str, Sample | SourceError]) -> None:
        for host, answer in answers.items():
            topic = f"meter of {host}"
            if isinstance(answer, Sample):
                self._executor.clear_alerts(topic)
            elif self._executor.is_new(topic):
                self._executor.report(
                    Kind.SOURCE_FAULT,
                    f"cannot read the power and temperature of host {host}: {answer}",
                    host=host,
                    reason="meter_unreadable",
                )
