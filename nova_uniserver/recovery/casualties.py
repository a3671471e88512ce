"""Reads the servers of a fenced host, with as much of their history as is needed."""

import dataclasses
import time
from http import HTTPStatus
from typing import Self

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.board import Record
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused
from nova_uniserver.policy.aftercare import Action
from nova_uniserver.policy.evacuation import EVACUATION, Case, Move, open_moves
from nova_uniserver.policy.priority import PrioritySettings
from nova_uniserver.recovery import history
from nova_uniserver.recovery.voice import Voice
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind


@dataclasses.dataclass(frozen=True)
class Casualty:
    server: Server
    case: Case

    @property
    def label(self) -> str:
        return events.server_label(self.server.name, self.server.id)


@dataclasses.dataclass
class Casualties:
    compute: ComputeApi
    placement: PlacementApi
    priorities: PrioritySettings
    voice: Voice
    #: Ours, where that is not the one who is logged in.
    user: str | None = None

    def __post_init__(self) -> None:
        #: By host. Outside an evacuation, a history changes only with its server.
        self._known: dict[str, dict[str, Casualty]] = {}

    @classmethod
    def read_only(
        cls, compute: ComputeApi, priorities: PrioritySettings, user: str | None
    ) -> Self:
        """For a command."""
        voice = Voice(dry_run=True, verify=lambda: None)
        return cls(compute, PlacementApi(compute.access), priorities, voice, user)

    def of_living(self, host: str) -> list[Casualty]:
        """As if its recovery began now."""
        return self.of(host, Record("", time.time()))

    def of(self, host: str, record: Record) -> list[Casualty]:
        servers = self.compute.servers_on(host)
        known, found = self._known.get(host, {}), {}
        shared = self._shared() if any(s.id not in known for s in servers) else set()
        for server in servers:
            last = known.get(server.id)
            if (
                last
                and last.server == server
                and not server.task
                and last.case.since == record.since
                and not _evacuating(last.case)
            ):
                found[server.id] = last
                continue
            case = Case(
                host,
                record.since,
                server.rank(self.priorities),
                server.state,
                server.task,
                off=server.off,
                local_disk=last.case.local_disk
                if last
                else _local_disk(server, shared),
            )
            each = Casualty(server, case)
            plain = (
                server.state == "active"
                and server.running
                and not (server.task or last)
            )
            try:
                found[server.id] = each if plain else self.with_history(each)
            except Refused as error:
                predicate = f"cannot read the history of {each.label}: {error}"
                self.voice.once(Kind.STRANDED, predicate, server.id, host)
        self._known[host] = found
        return list(found.values())

    def with_history(self, each: Casualty, *, actions: bool = True) -> Casualty:
        server, api = each.server, self.compute
        moves = history.moves(api.migrations(instance_uuid=server.id))
        if server.task == "rebuilding":
            moves = self._with_destinations(server, moves)
        case = dataclasses.replace(each.case, moves=moves)
        if actions or any(move.kind == EVACUATION for move in moves):
            case = dataclasses.replace(case, actions=self._actions(server))
        return Casualty(server, case)

    def touched(self, each: Casualty) -> None:
        """Nova keeps whole seconds, so a try may fail without a visible change."""
        changed = dataclasses.replace(each.server, updated="")
        self._known[each.case.host][each.server.id] = Casualty(changed, each.case)

    def forget(self, host: str) -> None:
        self._known.pop(host, None)

    def _actions(self, server: Server) -> list[Action]:
        try:
            records = self.compute.actions(server.id)
            return history.actions(records, self.user or self.compute.user())
        except Refused as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return []
            raise

    def _with_destinations(self, server: Server, moves: list[Move]) -> list[Move]:
        """Nova names one only once it has answered, which a dead one never does."""
        unnamed = [
            m
            for m in moves
            if m.kind == EVACUATION and m.unfinished and not m.destination
        ]
        claim = self.placement.claim(server.id) if unnamed else None
        if not claim or len(claim.resources) == 1:
            return moves
        hosts = set(map(self.compute.host_of, claim.resources)) - {None, server.host}
        host = hosts.pop() if len(hosts) == 1 else None
        return [
            dataclasses.replace(m, destination=host) if m in unnamed else m
            for m in moves
        ]

    def _shared(self) -> set[str]:
        try:
            return set(self.placement.providers(marks.SHARED_DISKS).values())
        except Refused as error:
            # No host has created the trait yet.
            if error.status == HTTPStatus.BAD_REQUEST:
                return set()
            raise


def _evacuating(case: Case) -> bool:
    return any(m.kind == EVACUATION and m.unfinished for m in open_moves(case))


def _local_disk(server: Server, shared: set[str]) -> bool:
    return not (server.on_volumes or server.node in shared)
