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
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.detection.nodes import Nodes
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
        #: It is no retry.
        self.first = not last or case.has_order
        new = Outage(WHO, f"fence host {host}", host=host, reason="fence")
        self.outage: Outage = last.outage if last else new
        self.began, self.ended = clock.monotonic(), math.inf
        record = record or RecoveryRecord(service.id, round(clock.now(), 1))
        self.record = dataclasses.replace(
            record, stage=RecoveryStage.FENCING, ordered=case.ordered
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
    executor: Executor
    settings: FencingSettings
    #: Called when the probe reaches no sound host either.
    on_cut_off: Callable[[], None]

    def start(self, job: FenceTry, on_end: Callable[[], None]) -> None:
        """Run a try in a thread of its own, so that a hung BMC holds up no other."""

        def run() -> None:
            try:
                with contextlib.suppress(_CalledOff):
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
            trusted, timeout = self._trusted_levels(host), self.settings.agent_timeout
            try:
                reads_off = agents.level_that_is_off(trusted, timeout)
            except agents.AgentFailed:
                return

        sign = self._probe(job)
        cuts = method.step is FenceStep.CUT_POWER
        levels = self._trusted_levels(host) if cuts else []
        kdump = [each for each in levels if not each.switches_power]
        found = FenceLevels(bool(self.devices.levels(host)), bool(levels), bool(kdump))
        for step, reason in fencing.plan_after_probe(case, method, sign, found):
            if step is FenceStep.REFUSE:
                refusal = f"does not fence host {host}, because {reason}"
                self._report(Kind.UNFENCED, refusal, host, reason.code)
                self._drop_order(job)
            elif step is FenceStep.AWAIT_CRASH_KERNEL:
                self.executor.write(lambda: self._try_levels(job, kdump, alive=False))
            elif not self.executor.write(
                lambda: (
                    self._cut_power(job, levels, sign)
                    if cuts
                    else self._accept_as_off(job, reads_off, method.reason)
                )
            ):
                would = f"would fence host {host}, and then evacuate it"
                self._report(Kind.DRY_RUN, would, host, reason.code)

    def _trusted_levels(self, host: str) -> list[Level]:
        if not (snapshot := self.heartbeat_monitor.snapshot):
            raise _CalledOff
        levels = self.devices.levels(host)
        # A dry run stores no trust. It reports each device that would not earn it.
        if self.executor.dry_run:
            return levels
        return [each for each in levels if trust.trusted(each, host, snapshot.marks)]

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
            self._force_down(job, service, marks.racks.get(job.host), why, vouched=True)
        self._drop_order(job)

    def _cut_power(self, job: FenceTry, levels: list[Level], sign: Sign | None) -> None:
        alive = sign in (Sign.PROGRAM, Sign.KERNEL)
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
                agents.switch_off(level, self.settings.agent_timeout)
            except agents.AgentFailed as cause:
                causes.append(f"{level.label}: {cause}")
                continue
            if alive and probe.responds(job.host, self.settings):
                causes.append(
                    f"{level.label}: it reads off, but the host still responds"
                )
                continue
            rack, vouched = marks.racks.get(job.host), not level.switches_power
            self._force_down(job, service, rack, _confirmed(level), vouched=vouched)
            return []
        return causes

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
        marks = self.mark_store.read()
        found = {each.id: each for each in self.compute.services()}
        service, snapshot = found.get(job.service.id), self.heartbeat_monitor.snapshot
        if reason := fencing.recheck(
            job.case,
            snapshot.fleet if snapshot else None,
            # Any edit or heartbeat moves the stamp.
            changed=not service or service.stamp != job.service.stamp,
            paused=marks.paused(job.host),
        ):
            events.LOG.debug("The fence of %s is called off: %s.", job.host, reason)
            raise _CalledOff
        self.executor.verify()
        return found[job.service.id], marks

    def _force_down(
        self,
        job: FenceTry,
        service: Service,
        rack: Rack | None,
        proof: Reason,
        *,
        vouched: bool,
    ) -> None:
        host, forced = job.host, job.record.forced or not service.forced_down
        self.power_verifier.record_power_off(host)
        predicate = f"forces host {host} down, because it is silent and {proof}"
        self._report(Kind.FENCED, predicate, host, proof.code)
        if rack and self.settings.quarantine_time:
            self._quarantine(rack, host)
        record = dataclasses.replace(
            job.record, stage=RecoveryStage.OFF, vouched=vouched, forced=forced
        )
        self._write((RecoveryRecord, host, record))
        if not service.forced_down:
            self.executor.write(lambda: self.compute.force_down_by_host(service, True))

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
    if not level.switches_power:
        return Reason("crash_kernel_called", "it is writing a crash dump")
    return Reason("power_off", f"{level.label} confirms that it is off")


def count_name(host: str, record: RecoveryRecord) -> str:
    """Return the name of the mark that counts this recovery against the limit."""
    return f"{host}:{record.since:.0f}"
