"""Probes a suspected host, and fences it if policy/recovery/fencing.py still agrees.

Each step is marked before it is taken, and does no harm when a successor repeats it.
"""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Sequence

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import (
    FenceCount,
    Marks,
    MarkStore,
    Order,
    Rack,
    RecoveryRecord,
    RecoveryStage,
)
from nova_uniserver.cloud.service import Service
from nova_uniserver.conf.fencing import FencingSettings
from nova_uniserver.exception import Deposed, Refused
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import fencing, probes
from nova_uniserver.policy.recovery.fencing import (
    FenceCase,
    FenceLevels,
    FenceStep,
    Shutdown,
)
from nova_uniserver.policy.recovery.probes import Sign
from nova_uniserver.recovery import WHO
from nova_uniserver.recovery.detection import probe
from nova_uniserver.recovery.detection.crash_kernels import CrashKernelListener
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.detection.nodes import Nodes
from nova_uniserver.recovery.detection.storage import StorageMonitor
from nova_uniserver.recovery.fencing import agents, trust
from nova_uniserver.recovery.fencing.devices import Devices, Level
from nova_uniserver.recovery.fencing.verification import PowerVerifier
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.reporting.outage import Outage


class FenceTry:
    """One try to fence one host, with what was known when it began."""

    def __init__(
        self,
        case: FenceCase,
        service: Service,
        record: RecoveryRecord | None,
        witnesses: Sequence[str],
        last: "FenceTry | None",
    ) -> None:
        self.case, self.service, self.witnesses = case, service, witnesses
        self.host = host = service.host
        #: The level that has shown the host to be dead, if it is fenced early.
        self.level: Level | None = None
        #: It is no retry.
        self.first = not last or case.has_order
        new = Outage(WHO, f"fence host {host}", host=host, reason="fence")
        self.outage: Outage = last.outage if last else new
        self.began, self.ended = clock.monotonic(), math.inf
        record = record or RecoveryRecord(service.id, round(clock.now(), 1))
        self.record = dataclasses.replace(
            record,
            stage=RecoveryStage.FENCING,
            # The guards go on counting an ordered host, but not a whole zone.
            ordered=case.ordered and not case.zone,
            zone=case.zone,
        )

    @property
    def running(self) -> bool:
        return self.ended == math.inf


class _CalledOff(Exception):
    """What the fence rested on does not hold any more. The next poll decides anew."""


@dataclasses.dataclass(frozen=True)
class Fence:
    compute: ComputeApi
    mark_store: MarkStore
    heartbeat_monitor: HeartbeatMonitor
    devices: Devices
    nodes: Nodes
    power_verifier: PowerVerifier
    crash_kernels: CrashKernelListener
    storage: StorageMonitor
    executor: Executor
    settings: FencingSettings
    #: Called when the probe reaches no sound host either.
    on_cut_off: Callable[[], None]

    def start(self, job: FenceTry, on_end: Callable[[], None]) -> None:
        """Run a try in a thread of its own, so that a hung BMC holds up no other."""

        def run() -> None:
            try:
                with contextlib.suppress(_CalledOff):
                    if job.case.dead or job.case.storage_lost:
                        self._run_on_evidence(job)
                    else:
                        self._run(job)
                job.outage.worked()
            except Deposed:
                pass
            except Exception as error:
                job.outage.failed(error)
            finally:
                job.ended = clock.monotonic()
                on_end()

        name = f"uniserver-fence-{job.host}"
        threading.Thread(target=run, name=name, daemon=True).start()

    def trusted_levels(self, host: str, marks: Marks) -> list[Level]:
        """Return the host's levels whose word counts."""
        levels = self.devices.levels(host)
        # A dry run stores no trust. It reports each device that would not earn it.
        if self.executor.dry_run:
            return levels
        return [each for each in levels if trust.trusted(each, host, marks)]

    def _run_on_evidence(self, job: FenceTry) -> None:
        # While all hosts have a heartbeat, the poll's marks can be half a minute old.
        host, levels = job.host, self.trusted_levels(job.host, self.mark_store.read())
        if job.level:
            levels = [each for each in levels if each == job.level]
        else:
            # A host that runs must lose its power, or its guests keep their addresses.
            levels = [each for each in levels if each.switches_power]
        found = FenceLevels(bool(self.devices.switches(host)), bool(levels))
        alive = bool(job.case.storage_lost)
        for step, reason in fencing.plan_without_probe(job.case, found):
            if step is FenceStep.REFUSE:
                self._refuse(job, reason)
                continue
            self._report(
                Kind.SILENT,
                f"suspects host {host}, because {reason}",
                host,
                reason.code,
            )
            self._act(lambda: self._cut_power(job, levels, alive=alive), host, reason)

    def _run(self, job: FenceTry) -> None:
        host, case, grace = job.host, job.case, self.settings.shutdown_grace
        shutdown = Shutdown.UNKNOWN if case.ordered else self.nodes.shutdown(host)
        disabled = job.service.disabled_by_operator
        method = fencing.choose_method(case, shutdown, grace, disabled=disabled)
        if method is None:
            return
        reads_off = None
        if method.step is FenceStep.READ_POWER:
            waits = f"gives host {host} {grace:g} s to return, because {method.reason}"
            self._report(Kind.WAITING, waits, host, method.reason.code)
            try:
                reads_off = agents.level_that_is_off(
                    self._trusted_levels(host), self.settings.agent_timeout
                )
            except agents.AgentFailed:
                return

        sign = self._probe(job)
        cuts = method.step is FenceStep.CUT_POWER
        levels = self._trusted_levels(host) if cuts else []
        kdump = [each for each in levels if each.hears_crash_kernel]
        found = FenceLevels(bool(self.devices.levels(host)), bool(levels), bool(kdump))
        alive = sign in (Sign.PROGRAM, Sign.SECOND_ADDRESS, Sign.KERNEL)
        for step, reason in fencing.plan_after_probe(case, method, sign, found):
            if step is FenceStep.REFUSE:
                self._refuse(job, reason)
            elif step is FenceStep.AWAIT_CRASH_KERNEL:
                self.executor.write(lambda: self._try_levels(job, kdump, alive=False))
            elif cuts:
                self._act(
                    lambda: self._cut_power(job, levels, alive=alive), host, reason
                )
            else:
                self._act(
                    lambda: self._accept_as_off(job, reads_off, method.reason),
                    host,
                    reason,
                )

    def _refuse(self, job: FenceTry, reason: Reason) -> None:
        refusal = f"does not fence host {job.host}, because {reason}"
        self._report(Kind.UNFENCED, refusal, job.host, reason.code)
        self._drop_order(job)

    def _act(self, fence: Callable[[], None], host: str, reason: Reason) -> None:
        if not self.executor.write(fence):
            would = f"would fence host {host}, and then evacuate it"
            self._report(Kind.DRY_RUN, would, host, reason.code)

    def _trusted_levels(self, host: str) -> list[Level]:
        if not (snapshot := self.heartbeat_monitor.snapshot):
            raise _CalledOff
        return self.trusted_levels(host, snapshot.marks)

    def _probe(self, job: FenceTry) -> Sign | None:
        if not self.settings.probe_command:
            return None
        own, *witnesses = probe.replies([job.host, *job.witnesses], self.settings)
        sign = probes.sign_of_life(own, witnesses)
        if sign is Sign.CUT_OFF:
            self.on_cut_off()
        if probes.responds(own) and sign:
            self.heartbeat_monitor.responsive.add(job.host)
        else:
            self.heartbeat_monitor.responsive.discard(job.host)
        return sign

    def _accept_as_off(self, job: FenceTry, level: Level | None, why: Reason) -> None:
        """Force a host down by a level's reading, or else on an operator's word."""
        service, marks = self._recheck(job)
        if level:
            # A planned shutdown is no fence, and says nothing about its rack.
            self._force_down(job, service, None, _confirmed(level), vouched=False)
        else:
            # Nor does the loss of a whole zone.
            rack = None if job.case.zone else marks.racks.get(job.host)
            self._force_down(job, service, rack, why, vouched=True)
        self._drop_order(job)

    def _cut_power(self, job: FenceTry, levels: list[Level], *, alive: bool) -> None:
        if causes := "; ".join(self._try_levels(job, levels, alive=alive)):
            failure = f"cannot fence host {job.host}, and moves none of its servers"
            failure += f": {causes}"
            self._report(Kind.FENCE_FAILED, failure, job.host, reason="device_failed")

    def _try_levels(
        self, job: FenceTry, levels: list[Level], *, alive: bool
    ) -> list[str]:
        """Return why each level has failed, or nothing once one has worked.

        A host that was alive must also stop responding to the probe.
        """
        if job.case.has_order or not job.case.fence_unfinished:
            self._mark(job)
        causes = []
        for level in levels:
            service, marks = self._recheck(job)
            try:
                self._switch_off(job, level, alive=alive)
            except agents.AgentFailed as cause:
                causes.append(f"{level.label}: {cause}")
                continue
            if alive and probe.responds(job.host, self.settings):
                causes.append(
                    f"{level.label}: it reads off, but the host still responds"
                )
                continue
            if job.case.storage_lost and not self.heartbeat_monitor.await_late(
                job.host
            ):
                causes.append(f"{level.label}: it reads off, but heartbeats go on")
                continue
            rack, vouched = marks.racks.get(job.host), level.hears_crash_kernel
            proof, blocked = _confirmed(level), level.blocklists
            self._force_down(
                job, service, rack, proof, vouched=vouched, blocked=blocked
            )
            return []
        return causes

    def _switch_off(self, job: FenceTry, level: Level, *, alive: bool) -> None:
        if level.blocklists:
            if alive:
                raise agents.AgentFailed("a host that responds is not blocklisted")
            blocklist = self.power_verifier.blocklist
            blocklist.add(job.service, level.devices[0], lambda: self._recheck(job))
            return
        if not level.hears_crash_kernel:
            agents.switch_off(level, self.settings.agent_timeout)
            return
        last_heartbeat = job.began - job.case.host.quiet
        if not self.crash_kernels.has_called(
            level.devices[0], last_heartbeat, wait=True
        ):
            raise agents.AgentFailed("no crash kernel has called")

    def _mark(self, job: FenceTry) -> None:
        """Record that the fence has begun, count it, and use up its order."""
        count = FenceCount(round(clock.now()), job.case.host.failure_domain)
        self._write(
            (RecoveryRecord, job.host, job.record),
            (FenceCount, count_name(job.host, job.record), count),
            *([(Order, job.host, None)] if job.case.has_order else []),
        )

    def _recheck(self, job: FenceTry) -> tuple[Service, Marks]:
        """Return the service and the marks as they are, or call the fence off."""
        marks, monitor = self.mark_store.read(), self.heartbeat_monitor
        if job.case.zone:
            # Nothing is switched, and each host's own list of services takes too long.
            service = (
                last.services.get(job.host) if (last := monitor.snapshot) else None
            )
        else:
            service = monitor.read_service(job.service)
        if not service:
            raise _CalledOff
        if job.case.storage_lost:
            changed = service.forced_down or not self.storage.still_lost(job.host)
        else:
            # Any edit or heartbeat moves the stamp.
            changed = service.stamp != job.service.stamp
        snapshot = self.heartbeat_monitor.snapshot
        if reason := fencing.recheck(
            job.case,
            snapshot.fleet if snapshot else None,
            changed=changed,
            paused=marks.paused(job.host),
            in_maintenance=job.host in marks.maintenance,
        ):
            events.LOG.debug("The fence of %s is called off: %s.", job.host, reason)
            raise _CalledOff
        self.executor.verify()
        return service, marks

    def _force_down(
        self,
        job: FenceTry,
        service: Service,
        rack: Rack | None,
        proof: Reason,
        *,
        vouched: bool,
        blocked: bool = False,
    ) -> None:
        host, forced = job.host, job.record.forced or not service.forced_down
        # A host without storage was read off before the wait for its last heartbeat.
        if not (blocked or job.case.storage_lost):
            self.power_verifier.record_power_off(host)
        self.heartbeat_monitor.record_power_off(host)
        failure = "it has lost its storage" if job.case.storage_lost else "it is silent"
        predicate = f"forces host {host} down, because {failure} and {proof}"
        self._report(Kind.FENCED, predicate, host, proof.code)
        if rack and self.settings.quarantine_time:
            self._quarantine(rack, host)
        record = dataclasses.replace(
            job.record,
            stage=RecoveryStage.OFF,
            vouched=vouched,
            forced=forced,
            blocked=blocked,
        )
        self._write((RecoveryRecord, host, record))
        if not service.forced_down:
            self.executor.write(lambda: self.compute.force_down_by_host(service, True))
        self.heartbeat_monitor.record_forced_down(host)

    def _quarantine(self, rack: Rack, host: str) -> None:
        """Quarantine the rack. A refusal must not hold up the evacuations."""
        seconds, name = self.settings.quarantine_time, f"rack {rack.name!r}"
        until = round(clock.now() + seconds, 1)
        try:
            self.executor.run(
                lambda: self.mark_store.quarantine(rack, until),
                Kind.QUARANTINED,
                "quarantine",
                f"{name} for {seconds:g} s, because host {host} has died in it",
                host=host,
                reason="host_died",
            )
        except Refused as error:
            failure = f"cannot quarantine {name}: {error}"
            self._report(Kind.FAULT, failure, host, reason="quarantine_refused")

    def _drop_order(self, job: FenceTry) -> None:
        if job.case.has_order:
            self._write((Order, job.host, None))

    def _write(self, *changes: tuple[type, str, object]) -> None:
        self.executor.write(lambda: self.mark_store.write(*changes))

    def _report(self, kind: Kind, predicate: str, host: str, reason: str) -> None:
        self.executor.report_once(kind, predicate, host=host, reason=reason)


def _confirmed(level: Level) -> Reason:
    if level.hears_crash_kernel:
        return Reason("crash_kernel_called", "it is writing a crash dump")
    if level.blocklists:
        return Reason("blocklisted", f"{level.label} has blocklisted it in Ceph")
    return Reason("power_off", f"{level.label} confirms that it is off")


def count_name(host: str, record: RecoveryRecord) -> str:
    """Return the name of the mark that counts this recovery against the limit."""
    return f"{host}:{record.since:.0f}"
