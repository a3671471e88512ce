"""Evacuates the servers of all fenced hosts, in one order of priority."""

import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from nova_uniserver.cloud.board import Record
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.exception import Conflict, Refused, Unreachable
from nova_uniserver.policy import evacuation
from nova_uniserver.policy.evacuation import EvacuationSettings, Need
from nova_uniserver.recovery.absence import PENDING, Absence
from nova_uniserver.recovery.books import Books
from nova_uniserver.recovery.casualties import Casualties, Casualty
from nova_uniserver.recovery.room import Room
from nova_uniserver.recovery.voice import Voice
from nova_uniserver.reporting.events import Kind

# Seconds for which a request that got no answer may still arrive.
_IN_DOUBT = 120.0
# Seconds for which an evacuation that has no room yet keeps its place in the order.
_PLACING = 60.0


@dataclasses.dataclass(frozen=True)
class Progress:
    #: How many evacuations are under way.
    moving: int
    #: Whether any server could go but for its turn.
    queued: bool


@dataclasses.dataclass
class Evacuating:
    compute: ComputeApi
    placement: PlacementApi
    casualties: Casualties
    absence: Absence
    books: Books
    voice: Voice
    settings: EvacuationSettings

    def __post_init__(self) -> None:
        #: By server, the hosts that have shown room ever since its last try.
        self._tried: dict[str, frozenset[str]] = {}
        #: For what Nova keeps no record of.
        self._not_before: dict[str, float] = {}
        self._ready: Sequence[Casualty] = ()
        self._waiting: Sequence[Casualty] = ()
        self.down: Collection[str] = ()

    def run(
        self,
        servers: Sequence[Casualty],
        dead: Mapping[str, Record],
        down: Collection[str],
    ) -> Progress:
        """One round. Down are all hosts that can take no server."""
        for memory in (self._tried, self._not_before):
            for gone in memory.keys() - {each.server.id for each in servers}:
                del memory[gone]
        room, needs = Room(self.placement, down), self._triage(servers, dead)
        ready = [each for each in needs[Need.EVACUATE] if self._due(each, room)]
        ready = self._on_hosts_that_are_off([*ready, *needs[Need.CONFIRM]], dead)
        placing = list(filter(self._being_placed, needs[Need.SCHEDULING]))
        moving = len(placing) + sum(map(self._timely, needs[Need.STARTING]))
        self._ready, self.down = [*ready, *placing], down
        self._waiting = [each for each in needs[Need.EVACUATE] if each not in ready]
        if not ready:
            return Progress(moving, queued=False)
        tight = not room.hosts(*(each.server for each in self._ready))
        by_id = {each.server.id: each for each in ready}
        chosen = evacuation.next_up(
            [(each.case.rank.priority, server) for server, each in by_id.items()],
            [each.case.rank.priority for each in placing if tight],
            self.settings.max_concurrent - moving,
            tight=tight,
        )
        copies = self.absence.copies(dead)
        moving += sum(self._try(by_id[server], dead, room, copies) for server in chosen)
        return Progress(moving, queued=len(chosen) < len(ready))

    def floor(self) -> int:
        """The highest priority among those that could use room now."""
        room = Room(self.placement, self.down)
        wanting = [
            each
            for each in self._waiting
            if each.server.id in self._tried
            and room.hosts(each.server) - self._tried.get(each.server.id, frozenset())
        ]
        return max(
            (each.case.rank.priority for each in (*self._ready, *wanting)), default=0
        )

    def _triage(
        self, servers: Sequence[Casualty], dead: Mapping[str, Record]
    ) -> dict[Need, list[Casualty]]:
        needs: dict[Need, list[Casualty]] = {need: [] for need in Need}
        for each in servers:
            verdict = evacuation.judge(each.case, dead, time.time(), self.settings)
            if verdict.need is Need.STRAND:
                self._strand(each, verdict.reason)
            elif verdict.need in (Need.EVACUATE, Need.CONFIRM):
                self._report_last_try(each)
                if time.time() < self._not_before.get(each.server.id, 0):
                    continue
            needs[verdict.need].append(each)
        return needs

    def _report_last_try(self, each: Casualty) -> None:
        if count := evacuation.failures(each.case):
            self._say(
                Kind.EVACUATION_FAILED,
                each,
                f"will try {each.label} again, after {count} of at most "
                f"{self.settings.max_attempts} evacuations have failed",
            )

    def _being_placed(self, each: Casualty) -> bool:
        """A request that got lost must not hold up the others until its timeout."""
        if late := _age(each) >= _PLACING:
            why = "the scheduler evicts for it, or its request got lost"
            self._say(
                Kind.WAITING, each, f"still waits for {each.label}, because {why}"
            )
        return not late

    def _timely(self, each: Casualty) -> bool:
        """One that hangs must not keep its slot."""
        if late := _age(each) >= self.settings.timeout:
            self._strand(each, "its evacuation does not end, and may yet start it")
        return not late

    def _due(self, each: Casualty, room: Room) -> bool:
        server, hosts = each.server.id, room.hosts(each.server)
        # A successor does not know what was tried, so to it all room is new.
        tried = self._tried[server] = self._tried.get(server, frozenset()) & hosts
        case, new_room = each.case, hosts != tried
        due = evacuation.due(case, bool(hosts), new_room, time.time(), self.settings)
        # In a busy cloud the next try is due by the time that the last has ended.
        if due and not evacuation.turned_away(case):
            return True
        if evacuation.found_no_room(case):
            self._strand(each, "no host has room for it and passes Nova's checks yet")
        elif not evacuation.failures(case):
            predicate = (
                f"will try {each.label} again, as its evacuation reached no host"
            )
            self._say(Kind.EVACUATION_FAILED, each, predicate)
        return due

    def _on_hosts_that_are_off(
        self, servers: list[Casualty], dead: Mapping[str, Record]
    ) -> list[Casualty]:
        doubts = self.absence.doubts((each.case.host for each in servers), dead)
        for host, doubt in doubts.items():
            if doubt != PENDING:
                predicate = (
                    f"moves no more servers off host {host}, which may be on: {doubt}"
                )
                self.voice.once(Kind.FENCE_FAILED, predicate, host=host)
        return [each for each in servers if each.case.host not in doubts]

    def _try(
        self,
        each: Casualty,
        dead: Mapping[str, Record],
        room: Room,
        copies: Callable[[str, evacuation.Case], str | None],
    ) -> bool:
        """Returns whether anything was asked of Nova."""
        server, retry = each.server, time.time() + self.settings.retry_interval
        try:
            each = self.casualties.with_history(each, actions=False)
            need = evacuation.judge(each.case, dead, time.time(), self.settings).need
            if need is Need.CONFIRM:
                self._not_before[server.id] = retry
                return self._confirm(each)
            if doubt := copies(server.id, each.case):
                self._not_before[server.id] = retry
                self._strand(each, doubt)
            if doubt or need is not Need.EVACUATE:
                return False
            if moves := evacuation.open_moves(each.case):
                self.books.settle(server, moves)
            # An evacuation may have ended between the list and the history.
            if each.case.actions and self.compute.server(server.id) != server:
                return False
            if self.absence.doubts([each.case.host], dead):
                return False
            self._tried[server.id] = room.hosts(server)
            self._evacuate(each)
        except Conflict:
            return False
        except Refused as error:
            self._not_before[server.id] = retry
            self._strand(each, f"Nova refuses: {error}")
            return False
        finally:
            self.casualties.touched(each)
        return True

    def _evacuate(self, each: Casualty) -> None:
        server, case = each.server.id, each.case
        anew = ", with a new disk" if case.local_disk else ""
        try:
            self.voice.do(
                functools.partial(self.compute.evacuate, server),
                Kind.EVACUATING,
                "evacuate",
                f"{each.label} of priority {case.rank.priority}{anew}, "
                f"because host {case.host} is off",
                server,
                case.host,
            )
        except Unreachable:
            # Nova would take a second request while it works on the first.
            self._not_before[server] = time.time() + _IN_DOUBT
            raise
        if self.voice.dry_run:
            self._not_before[server] = time.time() + self.settings.max_retry_interval

    def _confirm(self, each: Casualty) -> bool:
        server, resize = each.server.id, each.case.moves[:1]
        if any(move.status == "confirming" for move in resize):
            return False
        why = f"the resize of {each.label}, because Nova would not evacuate it before"
        confirm = functools.partial(self.compute.confirm_migration, server)
        try:
            self.voice.do(
                confirm, Kind.EVACUATING, "confirm", why, server, each.case.host
            )
        except Refused:
            # The host that it came from is down too.
            self.books.settle(each.server, resize)
            reset = functools.partial(self.compute.reset_state, server)
            self.voice.do(reset, Kind.RESET, "abandon", why, server, each.case.host)
        return True

    def _strand(self, each: Casualty, why: str) -> None:
        predicate = (
            f"cannot bring {each.label} back from host {each.case.host}, because {why}"
        )
        self._say(Kind.STRANDED, each, predicate)

    def _say(self, kind: Kind, each: Casualty, predicate: str) -> None:
        self.voice.once(kind, predicate, each.server.id, each.case.host)


def _age(each: Casualty) -> float:
    """Of its last evacuation."""
    return time.time() - next(a.time for a in each.case.actions if a.name == "evacuate")
