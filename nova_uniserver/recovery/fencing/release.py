"""Lets a fenced host that has come back rejoin the cloud."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import (
    MarkStore,
    RecoveryRecord,
    RecoveryStage,
)
from nova_uniserver.cloud.service import Service
from nova_uniserver.exception import Conflict, Refused, Unreachable
from nova_uniserver.policy.recovery import evacuation
from nova_uniserver.policy.recovery.evacuation import (
    EvacuationCase,
    EvacuationSettings,
    WantedPower,
)
from nova_uniserver.recovery.fencing.verification import PowerVerifier
from nova_uniserver.recovery.repair.allocations import AllocationRepair
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status.evacuees import Evacuee, EvacueeReader

# Seconds that a release may take before an operator is told.
_PATIENCE = 120.0


@dataclasses.dataclass
class Release:
    compute: ComputeApi
    board: MarkStore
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
        host = service.host
        if record.stage != RecoveryStage.RETURNING:
            record = dataclasses.replace(record, stage=RecoveryStage.RETURNING)
            self.executor.write(
                lambda: self.board.write((RecoveryRecord, host, record))
            )
        began = self._began.setdefault(host, time.monotonic())
        try:
            self._hand_back(host, record, dead)
            self._clear(service, record)
        except (Conflict, Refused, Unreachable) as cause:
            late = time.monotonic() - began > _PATIENCE
            kind, verb = (
                (Kind.UNRELEASED, "cannot") if late else (Kind.WAITING, "waits to")
            )
            self.executor.report_once(
                kind, f"{verb} release host {host}: {cause}", host=host
            )
        else:
            self.executor.write(lambda: self.board.write((RecoveryRecord, host, None)))
            del self._began[host]
            self.evacuees.forget(host)
            self.allocations.forget(host)

    def _hand_back(
        self, host: str, record: RecoveryRecord, dead: Mapping[str, RecoveryRecord]
    ) -> None:
        """The host starts those that are active, and leaves the others alone."""
        copies = self.power_verifier.copies(dead)
        for each in self.evacuees.of(host, record):
            case = each.case
            if each.unreadable:
                raise Conflict(f"{each.label} cannot be read: {each.unreadable}")
            if evacuation.under_way(case, dead, time.time(), self.settings):
                raise Conflict(f"{each.label} is being evacuated")
            if remedy := evacuation.holds_its_host(case, dead):
                raise Conflict(
                    f"an evacuation of {each.label} has broken off; {remedy}"
                )
            # Our reset for an evacuation has removed the task of its owner's request.
            reset = (case.state, case.task) == ("active", None)
            if evacuation.spoiled(case) or (reset and evacuation.wish(case)):
                self._restore_state(each, copies)

    def _restore_state(
        self, each: Evacuee, copies: Callable[[str, EvacuationCase], str | None]
    ) -> None:
        """Undo what our tries have done to a server, and to its owner's request."""
        server, case = each.server, each.case
        if doubt := copies(server.id, case):
            if server.task or server.state != "error":
                raise Conflict(f"{each.label} may run elsewhere: {doubt}")
            predicate = f"leaves {each.label} in ERROR, because {doubt}"
            self.executor.report_once(Kind.STRANDED, predicate, server.id, case.host)
            return

        def do(action: Callable[[str], None], kind: Kind, verb: str) -> None:
            self.executor.run(
                functools.partial(action, server.id),
                kind,
                verb,
                f"{each.label}, because its host is back before it could be evacuated",
                server.id,
                case.host,
            )

        if evacuation.spoiled(case):
            self.allocations.settle(server, evacuation.broken_moves(case))
            do(self.compute.reset_state, Kind.RESET, "reset")
        if evacuation.wish(case) is WantedPower.STOP:
            do(self.compute.stop, Kind.RESET, "stop")
        elif evacuation.wish(case) is WantedPower.START and not server.running:
            do(self.compute.restart, Kind.RESTARTED, "restart")

    def _force_up(self, service: Service) -> None:
        try:
            self.compute.force_down(service.id, False)
        except (Refused, Unreachable) as error:
            if (
                isinstance(error, Refused)
                and error.status < HTTPStatus.INTERNAL_SERVER_ERROR
            ):
                raise
            # Another cell may be lost. The call that avoids it skips Nova's check.
            if self.allocations.evacuated(service.host):
                raise Conflict("it has not removed its old copies yet") from None
            self.executor.verify()
            self.compute.force_down_by_host(service, False)

    def _clear(self, service: Service, record: RecoveryRecord) -> None:
        host = service.host
        if service.forced_down and record.forced:
            # Nova refuses until the host has removed its old copies.
            self.executor.run(
                lambda: self._force_up(service),
                Kind.RELEASED,
                "release",
                f"host {host}, because it is back and has cleaned up",
                host=host,
            )
        elif service.forced_down:
            predicate = f"cannot release host {host}: somebody else forced it down"
            self.executor.report_once(Kind.UNRELEASED, predicate, host=host)
