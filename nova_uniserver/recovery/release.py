"""Lets a fenced host that has come back rejoin the cloud."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus

from nova_uniserver.cloud.board import Board, Record, Stage
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.service import Service
from nova_uniserver.exception import Conflict, Refused, Unreachable
from nova_uniserver.policy import evacuation
from nova_uniserver.policy.evacuation import Case, EvacuationSettings, Wish
from nova_uniserver.recovery.absence import Absence
from nova_uniserver.recovery.books import Books
from nova_uniserver.recovery.casualties import Casualties, Casualty
from nova_uniserver.recovery.voice import Voice
from nova_uniserver.reporting.events import Kind

# Seconds that a release may take before an operator is told.
_PATIENCE = 120.0


@dataclasses.dataclass
class Release:
    compute: ComputeApi
    board: Board
    casualties: Casualties
    absence: Absence
    books: Books
    voice: Voice
    settings: EvacuationSettings

    def __post_init__(self) -> None:
        self._began: dict[str, float] = {}

    def step(
        self, service: Service, record: Record, dead: Mapping[str, Record]
    ) -> None:
        host = service.host
        if record.stage != Stage.RETURNING:
            record = dataclasses.replace(record, stage=Stage.RETURNING)
            self.voice.quietly(lambda: self.board.write((Record, host, record)))
        began = self._began.setdefault(host, time.monotonic())
        try:
            self._hand_back(host, record, dead)
            self._clear(service, record)
        except (Conflict, Refused, Unreachable) as cause:
            late = time.monotonic() - began > _PATIENCE
            kind, verb = (
                (Kind.UNRELEASED, "cannot") if late else (Kind.WAITING, "waits to")
            )
            self.voice.once(kind, f"{verb} release host {host}: {cause}", host=host)
        else:
            self.voice.quietly(lambda: self.board.write((Record, host, None)))
            del self._began[host]
            self.casualties.forget(host)
            self.books.forget(host)

    def _hand_back(self, host: str, record: Record, dead: Mapping[str, Record]) -> None:
        """The host starts those that are active, and leaves the others alone."""
        copies = self.absence.copies(dead)
        for each in self.casualties.of(host, record):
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
        self, each: Casualty, copies: Callable[[str, Case], str | None]
    ) -> None:
        """Undo what our tries have done to a server, and to its owner's request."""
        server, case = each.server, each.case
        if doubt := copies(server.id, case):
            if server.task or server.state != "error":
                raise Conflict(f"{each.label} may run elsewhere: {doubt}")
            predicate = f"leaves {each.label} in ERROR, because {doubt}"
            self.voice.once(Kind.STRANDED, predicate, server.id, case.host)
            return

        def do(action: Callable[[str], None], kind: Kind, verb: str) -> None:
            self.voice.do(
                functools.partial(action, server.id),
                kind,
                verb,
                f"{each.label}, because its host is back before it could be evacuated",
                server.id,
                case.host,
            )

        if evacuation.spoiled(case):
            self.books.settle(server, evacuation.broken_moves(case))
            do(self.compute.reset_state, Kind.RESET, "reset")
        if evacuation.wish(case) is Wish.STOP:
            do(self.compute.stop, Kind.RESET, "stop")
        elif evacuation.wish(case) is Wish.START and not server.running:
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
            if self.books.evacuated(service.host):
                raise Conflict("it has not removed its old copies yet") from None
            self.voice.verify()
            self.compute.force_down_by_host(service, False)

    def _clear(self, service: Service, record: Record) -> None:
        host = service.host
        if service.forced_down and record.forced:
            # Nova refuses until the host has removed its old copies.
            self.voice.do(
                lambda: self._force_up(service),
                Kind.RELEASED,
                "release",
                f"host {host}, because it is back and has cleaned up",
                host=host,
            )
        elif service.forced_down:
            predicate = f"cannot release host {host}: somebody else forced it down"
            self.voice.once(Kind.UNRELEASED, predicate, host=host)
