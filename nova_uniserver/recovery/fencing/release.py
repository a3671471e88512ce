"""Lets a fenced host that has come back rejoin the cloud."""

import dataclasses
from collections.abc import Mapping
from http import HTTPStatus

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import (
    MarkStore,
    RecoveryRecord,
    RecoveryStage,
)
from nova_uniserver.cloud.service import Service
from nova_uniserver.exception import Conflict, Refused, Unreachable
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import blocklist, evacuation, release
from nova_uniserver.policy.recovery.evacuation import EvacuationSettings
from nova_uniserver.policy.recovery.release import ReleaseStep
from nova_uniserver.recovery.fencing.verification import PowerVerifier
from nova_uniserver.recovery.repair.allocations import AllocationRepair
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status.evacuees import Evacuee, EvacueeReader

# Seconds that a release may take before it raises an alert.
_PATIENCE = 120.0


@dataclasses.dataclass
class Release:
    compute: ComputeApi
    mark_store: MarkStore
    evacuees: EvacueeReader
    power_verifier: PowerVerifier
    allocations: AllocationRepair
    executor: Executor
    settings: EvacuationSettings

    def __post_init__(self) -> None:
        self._began: dict[str, float] = {}

    def step(
        self,
        service: Service,
        record: RecoveryRecord,
        dead: Mapping[str, RecoveryRecord],
    ) -> None:
        """Release a host that is back, or report what it has to wait for."""
        host, store = service.host, self.mark_store
        if record.stage != RecoveryStage.RETURNING:
            record = dataclasses.replace(record, stage=RecoveryStage.RETURNING)
            self.executor.write(lambda: store.write((RecoveryRecord, host, record)))
        began = self._began.setdefault(host, clock.monotonic())
        try:
            # A guest that starts while its host is blocklisted cannot open its disks.
            blocked = host in store.read().blocks
            obstacle = self._prepare_servers(host, record, dead, may_start=not blocked)
            if blocked and not obstacle:
                obstacle = blocklist.STILL_BLOCKED
            if not obstacle:
                self._clear_forced_down(service, record)
        except (Conflict, Refused, Unreachable) as cause:
            obstacle = Reason("release_refused", str(cause))
        if obstacle:
            late = clock.monotonic() - began > _PATIENCE
            kind = Kind.UNRELEASED if late else Kind.WAITING
            words = (
                f"{'cannot' if late else 'waits to'} release host {host}: {obstacle}"
            )
            self.executor.report_once(kind, words, host=host, reason=obstacle.code)
            return
        self.executor.write(lambda: store.write((RecoveryRecord, host, None)))
        del self._began[host]
        self.evacuees.forget(host)
        self.allocations.forget(host)

    def _prepare_servers(
        self,
        host: str,
        record: RecoveryRecord,
        dead: Mapping[str, RecoveryRecord],
        *,
        may_start: bool,
    ) -> Reason | None:
        """Repair the host's servers, and return why it cannot be released yet."""
        find_copy = self.power_verifier.copy_finder(dead)
        for each in self.evacuees.of(host, record):
            case, label, running = each.case, each.label, each.server.running
            if each.unreadable:
                text = f"{label} cannot be read: {each.unreadable}"
                return Reason("server_unreadable", text)
            if found := release.obstacle(case, dead, clock.now(), self.settings):
                return Reason(found.code, f"{label} {found}")
            if release.needs_repair(case):
                copy = find_copy(each.server.id, case)
                for step, reason in release.plan_repair(case, copy, running=running):
                    if step is ReleaseStep.WAIT:
                        return Reason(reason.code, f"{label} may run elsewhere: {copy}")
                    if may_start or step is not ReleaseStep.RESTART:
                        self._repair(each, step, reason)
        return None

    def _repair(self, each: Evacuee, step: ReleaseStep, reason: Reason) -> None:
        server, host, code = each.server.id, each.case.host, reason.code
        if step is ReleaseStep.LEAVE_IN_ERROR:
            words = f"leaves {each.label} in ERROR, because {reason}"
            self.executor.report_once(Kind.STRANDED, words, server, host, reason=code)
            return
        if step is ReleaseStep.RESET:
            self.allocations.repair_after_moves(
                each.server, evacuation.broken_moves(each.case)
            )
        call, kind, verb = {
            ReleaseStep.RESET: (self.compute.reset_state, Kind.RESET, "reset"),
            ReleaseStep.STOP: (self.compute.stop, Kind.RESET, "stop"),
            ReleaseStep.RESTART: (self.compute.restart, Kind.RESTARTED, "restart"),
        }[step]
        rest = f"{each.label}, because {reason}"
        self.executor.run(
            lambda: call(server), kind, verb, rest, server, host, reason=code
        )

    def _force_up(self, service: Service) -> None:
        try:
            self.compute.force_down(service.id, False)
        except (Refused, Unreachable) as error:
            fault = HTTPStatus.INTERNAL_SERVER_ERROR
            if isinstance(error, Refused) and error.status < fault:
                raise
            # Another cell may be lost. The call that avoids it skips Nova's check.
            if self.allocations.evacuated(service.host):
                raise Conflict("it has not removed its old copies yet") from None
            self.executor.write(lambda: self.compute.force_down_by_host(service, False))

    def _clear_forced_down(self, service: Service, record: RecoveryRecord) -> None:
        host = service.host
        if service.forced_down and record.forced:
            # Nova refuses until the host has removed its old copies.
            self.executor.run(
                lambda: self._force_up(service),
                Kind.RELEASED,
                "release",
                f"host {host}, because it is back and has cleaned up",
                host=host,
                reason="host_back",
            )
        elif service.forced_down:
            predicate = f"cannot release host {host}: somebody else forced it down"
            self.executor.report_once(
                Kind.UNRELEASED, predicate, host=host, reason="forced_down_by_other"
            )
