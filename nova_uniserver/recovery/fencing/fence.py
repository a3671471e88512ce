"""One host's way from a suspicion to being off and forced down.

Each step is marked before it is taken, and does no harm when a successor repeats it.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence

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
from nova_uniserver.exception import Refused
from nova_uniserver.policy.recovery import probes
from nova_uniserver.policy.recovery.probes import Sign
from nova_uniserver.recovery.detection import probe
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.detection.nodes import Nodes, Shutdown
from nova_uniserver.recovery.fencing import agents, trust
from nova_uniserver.recovery.fencing.devices import Devices, Level
from nova_uniserver.recovery.fencing.verification import PowerVerifier
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor


@dataclasses.dataclass(frozen=True)
class SuspectHost:
    service: Service
    #: Its rack, or itself.
    event: str
    #: Seconds since its last heartbeat.
    quiet: float
    record: RecoveryRecord | None
    #: One that has not been taken up yet.
    order: Order | None
    #: By that order or an earlier one.
    ordered: bool
    witnesses: Sequence[str]


class _CalledOff(Exception):
    """What the fence rested on no longer holds. The next look will tell more."""


@dataclasses.dataclass(frozen=True)
class Fence:
    compute: ComputeApi
    board: MarkStore
    heartbeat_monitor: HeartbeatMonitor
    devices: Devices
    nodes: Nodes
    power_verifier: PowerVerifier
    executor: Executor
    settings: FencingSettings
    #: Called when the probe reaches no sound host either.
    on_cut_off: Callable[[], None]

    def run(self, suspect: SuspectHost) -> None:
        with contextlib.suppress(_CalledOff):
            if suspect.order and suspect.order.confirm_off:
                self._take_operators_word(suspect)
            elif self._in_grace(suspect):
                self._await_reboot(suspect)
            else:
                self._fence(suspect)

    def _in_grace(self, suspect: SuspectHost) -> bool:
        if suspect.ordered:
            return False
        shutdown = self.nodes.shutdown(suspect.service.host)
        announced = shutdown is Shutdown.ANNOUNCED
        if announced and suspect.service.disabled_by_operator:
            raise _CalledOff
        return announced and suspect.quiet < self.settings.shutdown_grace

    def _take_operators_word(self, suspect: SuspectHost) -> None:
        host = suspect.service.host
        if sign := self._sign_of_life(suspect):
            self._refuse(suspect, sign.value)
        elif not self._only_reports(host):
            service, marks = self._recheck(suspect)
            self._force_down(service, self._record(suspect), marks, None)
            self.executor.write(lambda: self.board.write((Order, host, None)))

    def _await_reboot(self, suspect: SuspectHost) -> None:
        """Switch nothing, since the host may be updating its firmware."""
        host, grace = suspect.service.host, self.settings.shutdown_grace
        self.executor.report_once(
            Kind.WAITING,
            f"gives host {host} {grace:g} s to return, because it was stopped cleanly",
            host=host,
        )
        for level in filter(lambda each: each.switches_power, self._trusted(host)):
            try:
                agents.confirm_off(level, self.settings.agent_timeout)
            except agents.AgentFailed:
                continue
            if sign := self._sign_of_life(suspect):
                self._refuse(suspect, sign.value)
            elif not self._only_reports(host):
                service, marks = self._recheck(suspect)
                # A planned shutdown is no fence, and says nothing about its rack.
                no_racks = dataclasses.replace(marks, racks={})
                self._force_down(service, self._record(suspect), no_racks, level)
            return

    def _fence(self, suspect: SuspectHost) -> None:
        host, sign = suspect.service.host, self._sign_of_life(suspect)
        levels = self._trusted(host)
        if sign is Sign.HYPERVISOR or (sign and not suspect.ordered):
            self._refuse(suspect, sign.value)
            # A crash kernel refuses connections too, and may be waiting to be heard.
            heard = [each for each in levels if not each.switches_power]
            if sign is Sign.KERNEL and heard and not self.executor.dry_run:
                self._try_levels(suspect, heard)
        elif not levels:
            lack = "no fence device"
            if self.devices.levels(host):
                lack += " that has been seen to work"
            self._refuse(
                suspect,
                f"it has {lack}; once you know that it is off, run: "
                f"nova-uniserver host recover {host} --confirm-off",
            )
        elif not self._only_reports(host) and (
            causes := self._try_levels(
                suspect, levels, alive=sign in (Sign.PROGRAM, Sign.KERNEL)
            )
        ):
            predicate = f"cannot fence host {host}, and moves none of its servers"
            self.executor.report_once(
                Kind.FENCE_FAILED, f"{predicate}: {'; '.join(causes)}", host=host
            )

    def _try_levels(
        self, suspect: SuspectHost, levels: Sequence[Level], *, alive: bool = False
    ) -> list[str]:
        """Return why each level has failed, or nothing once one has worked.

        A host that was alive must also stop responding to the probe.
        """
        record, causes = suspect.record, []
        for level in levels:
            if not record or record.stage != RecoveryStage.FENCING or suspect.order:
                record = self._mark(suspect)
                suspect = dataclasses.replace(suspect, order=None)
            service, marks = self._recheck(suspect)
            try:
                agents.switch_off(level, self.settings.agent_timeout)
                if alive and probe.responds(suspect.service.host, self.settings):
                    raise agents.AgentFailed(
                        "it reads off, but the host still responds"
                    )
            except agents.AgentFailed as cause:
                causes.append(f"{level.label}: {cause}")
            else:
                self._force_down(service, record, marks, level)
                return []
        return causes

    def _trusted(self, host: str) -> list[Level]:
        if not (sight := self.heartbeat_monitor.sight):
            raise _CalledOff
        levels = self.devices.levels(host)
        # A dry run stores no trust. It reports each device that would not earn it.
        if self.executor.dry_run:
            return levels
        return [each for each in levels if trust.trusted(each, host, sight.marks)]

    def _sign_of_life(self, suspect: SuspectHost) -> Sign | None:
        if not self.settings.probe_command:
            return None
        hosts = [suspect.service.host, *suspect.witnesses]
        own, *witnesses = probe.replies(hosts, self.settings)
        sign = probes.sign_of_life(own, witnesses)
        if sign is Sign.CUT_OFF:
            self.on_cut_off()
        if probes.responds(own) and sign:
            self.heartbeat_monitor.responsive.add(suspect.service.host)
        else:
            self.heartbeat_monitor.responsive.discard(suspect.service.host)
        return sign

    def _refuse(self, suspect: SuspectHost, why: str) -> None:
        host = suspect.service.host
        predicate = f"does not fence host {host}, because {why}"
        self.executor.report_once(Kind.UNFENCED, predicate, host=host)
        if suspect.order:
            self.executor.write(lambda: self.board.write((Order, host, None)))

    def _only_reports(self, host: str) -> bool:
        """In a dry run, say what would follow, and return True."""
        if self.executor.dry_run:
            predicate = f"would fence host {host}, and then evacuate it"
            self.executor.report_once(Kind.DRY_RUN, predicate, host=host)
        return self.executor.dry_run

    def _record(self, suspect: SuspectHost) -> RecoveryRecord:
        record = suspect.record or RecoveryRecord(
            suspect.service.id, round(time.time(), 1)
        )
        return dataclasses.replace(
            record, stage=RecoveryStage.FENCING, ordered=suspect.ordered
        )

    def _mark(self, suspect: SuspectHost) -> RecoveryRecord:
        host, record = suspect.service.host, self._record(suspect)
        self.executor.verify()
        self.board.write(
            (RecoveryRecord, host, record),
            (
                FenceCount,
                tally_name(host, record),
                FenceCount(round(time.time()), suspect.event),
            ),
            *([(Order, host, None)] if suspect.order else []),
        )
        return record

    def _recheck(self, suspect: SuspectHost) -> tuple[Service, Marks]:
        """Probes and devices take long. Any edit or heartbeat moves the stamp."""
        host, marks = suspect.service.host, self.board.read()
        found = (
            each for each in self.compute.services() if each.id == suspect.service.id
        )
        service = next(found, None)
        if not service or service.stamp != suspect.service.stamp or marks.paused(host):
            raise _CalledOff
        sight = self.heartbeat_monitor.sight
        if not suspect.ordered and (not sight or sight.unsettled):
            raise _CalledOff
        self.executor.verify()
        return service, marks

    def _force_down(
        self,
        service: Service,
        record: RecoveryRecord,
        marks: Marks,
        level: Level | None,
    ) -> None:
        host, rack = service.host, marks.racks.get(service.host)
        self.power_verifier.confirmed(host)
        record = dataclasses.replace(
            record,
            stage=RecoveryStage.OFF,
            vouched=not (level and level.switches_power),
            forced=record.forced or not service.forced_down,
        )
        self.executor.report_once(
            Kind.FENCED,
            f"forces host {host} down, because it is silent and {_proof(level)}",
            host=host,
        )
        if rack and self.settings.quarantine_time:
            self._quarantine(rack, host)
        self.executor.verify()
        self.board.write((RecoveryRecord, host, record))
        if not service.forced_down:
            self.executor.verify()
            self.compute.force_down_by_host(service, True)

    def _quarantine(self, rack: Rack, host: str) -> None:
        """It comes before the evacuations, and must not stand in their way."""
        seconds, name = self.settings.quarantine_time, f"rack {rack.name!r}"
        try:
            self.executor.run(
                lambda: self.board.quarantine(rack, round(time.time() + seconds, 1)),
                Kind.QUARANTINED,
                "quarantine",
                f"{name} for {seconds:g} s, because host {host} has died in it",
                host=host,
            )
        except Refused as error:
            self.executor.report_once(
                Kind.FAULT, f"cannot quarantine {name}: {error}", host=host
            )


def _proof(level: Level | None) -> str:
    if level and not level.switches_power:
        return "it is writing a crash dump"
    return f"{level.label if level else 'an operator'} confirms that it is off"


def tally_name(host: str, record: RecoveryRecord) -> str:
    return f"{host}:{record.since:.0f}"
