"""Offers the planner the servers of fenced hosts, and evacuates those it chooses."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from http import HTTPStatus

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import RecoveryRecord
from nova_uniserver.cloud.placement import PlacementApi, short_name
from nova_uniserver.exception import Conflict, Deposed, Refused, Unreachable
from nova_uniserver.policy.recovery import evacuation
from nova_uniserver.policy.recovery.evacuation import (
    EvacuationNeed,
    EvacuationSettings,
    WantedPower,
)
from nova_uniserver.policy.recovery.moves import PLACING_TIME, Move, Urgency
from nova_uniserver.recovery.fencing.verification import PENDING, PowerVerifier
from nova_uniserver.recovery.moves.offers import Offer, Request
from nova_uniserver.recovery.repair.allocations import AllocationRepair
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status.evacuees import Evacuee, EvacueeReader
from nova_uniserver.status.room import Room

# Seconds for which a request that got no answer may still arrive.
_IN_DOUBT = 120.0
# Seconds between two rounds while evacuations are under way.
POLL_INTERVAL = 3.0


@dataclasses.dataclass
class Evacuations:
    compute: ComputeApi
    placement: PlacementApi
    evacuees: EvacueeReader
    power_verifier: PowerVerifier
    allocations: AllocationRepair
    executor: Executor
    settings: EvacuationSettings

    def __post_init__(self) -> None:
        #: By server, the hosts that have shown room ever since its last try.
        self.tried: dict[str, frozenset[str]] = {}
        #: For what Nova keeps no record of.
        self._not_before: dict[str, float] = {}
        #: The servers that Nova's API has refused to evacuate when last asked.
        self.unmovable: set[str] = set()
        #: The silent hosts that will drop a request once it has been repeated.
        self._dropping: Collection[str] = ()

    def offer(
        self,
        servers: Sequence[Evacuee],
        dead: Mapping[str, RecoveryRecord],
        down: Collection[str],
        silent: Collection[str],
    ) -> Offer:
        """Return the evacuations that could start now, and those under way.

        Down are all hosts that can take no server. Silent are those of them that have
        no heartbeat, and are not fenced.
        """
        present, now = {each.server.id for each in servers}, time.time()
        self.tried = {s: hosts for s, hosts in self.tried.items() if s in present}
        self.unmovable &= present
        # A request that is in doubt stays so while its host cannot be read.
        self._not_before = {s: at for s, at in self._not_before.items() if at > now}
        self._dropping = self._that_drop_old_requests(servers, silent)
        room, needs = Room(self.placement, down), self._triage(servers, dead)
        ready = [
            each for each in needs[EvacuationNeed.EVACUATE] if self._due(each, room)
        ]
        ready = self._on_hosts_that_are_off(
            [*ready, *needs[EvacuationNeed.CONFIRM]], dead
        )
        copies = self.power_verifier.copies(dead)

        def start(each: Evacuee) -> None:
            with self._about(each):
                self._try(each, dead, room, copies)

        placing = filter(self._being_placed, needs[EvacuationNeed.SCHEDULING])
        starting = (
            e for e in needs[EvacuationNeed.STARTING] if self._timely(e, silent)
        )
        return Offer(
            POLL_INTERVAL,
            [
                dataclasses.replace(self.request(e), start=functools.partial(start, e))
                for e in ready
            ],
            [
                *(self.request(e, placing=True) for e in placing),
                *map(self.request, starting),
            ],
            list(map(self.request, needs[EvacuationNeed.EVACUATE])),
        )

    def request(self, each: Evacuee, *, placing: bool = False) -> Request:
        """Return the server's evacuation as the planner sees it."""
        server, priority = each.server, each.case.rank.priority
        tried = self.tried.get(server.id) if evacuation.refused(each.case) else None
        move = Move(server.id, priority, Urgency.EVACUATION, placing=placing)
        return Request(move, server, turned_down=tried or frozenset())

    def _that_drop_old_requests(
        self, servers: Sequence[Evacuee], silent: Collection[str]
    ) -> set[str]:
        """Return the silent destinations that run our service, and not in a dry run."""
        hosts = {h for each in servers for h in evacuation.destinations(each.case)}
        if not (hosts := hosts.intersection(silent)):
            return set()
        ours = set(map(short_name, self.evacuees.guarding_nodes()))
        return {host for host in hosts if short_name(host) in ours}

    def _judge(
        self, each: Evacuee, dead: Mapping[str, RecoveryRecord]
    ) -> evacuation.EvacuationVerdict:
        now = time.time()
        return evacuation.judge(each.case, dead, now, self.settings, self._dropping)

    def _triage(
        self, servers: Sequence[Evacuee], dead: Mapping[str, RecoveryRecord]
    ) -> dict[EvacuationNeed, list[Evacuee]]:
        needs: dict[EvacuationNeed, list[Evacuee]] = {
            need: [] for need in EvacuationNeed
        }
        for each in servers:
            if each.unreadable:
                continue
            verdict = self._judge(each, dead)
            if verdict.need is EvacuationNeed.STRAND:
                self._strand(each, verdict.reason)
            elif verdict.need in (EvacuationNeed.EVACUATE, EvacuationNeed.CONFIRM):
                self._report_last_try(each)
                if each.server.id in self._not_before:
                    continue
            needs[verdict.need].append(each)
        return needs

    @contextlib.contextmanager
    def _about(self, each: Evacuee) -> Iterator[None]:
        """Report a fault that concerns one server, and let the others go first."""
        try:
            yield
        except Deposed:
            raise
        except Exception as error:
            retry = time.time() + self.settings.retry_interval
            self._not_before.setdefault(each.server.id, retry)
            if not isinstance(error, Unreachable):
                events.LOG.exception("Traceback of the fault below:")
            predicate = f"cannot evacuate {each.label} and keeps trying: {error}"
            self._say(Kind.FAULT, each, predicate)

    def _report_last_try(self, each: Evacuee) -> None:
        if evacuation.postponed(each.case):
            why = "Neutron, Cinder or Ceph did not answer its new host"
            predicate = f"keeps trying to evacuate {each.label}, because {why}"
            self._say(Kind.EVACUATION_FAILED, each, predicate)
        elif count := evacuation.failures(each.case):
            self._say(
                Kind.EVACUATION_FAILED,
                each,
                f"will try {each.label} again, after {count} of at most "
                f"{self.settings.max_attempts} evacuations have failed",
            )

    def _being_placed(self, each: Evacuee) -> bool:
        """A request that got lost must not hold up the others until its timeout."""
        if late := _age(each) >= PLACING_TIME:
            why = "the scheduler evicts for it, or its request got lost"
            self._say(
                Kind.WAITING, each, f"still waits for {each.label}, because {why}"
            )
        return not late

    def _timely(self, each: Evacuee, silent: Collection[str]) -> bool:
        """One that hangs must not keep its slot."""
        if hosts := sorted(evacuation.destinations(each.case).intersection(silent)):
            why = f"host {hosts[0]} may yet start it, and is silent but not fenced"
            self._strand(each, why)
            return False
        if late := _age(each) >= self.settings.timeout:
            self._strand(each, "its evacuation does not end, and may yet start it")
        return not late

    def _due(self, each: Evacuee, room: Room) -> bool:
        # Its first try is due whatever is held for it.
        look = room.openings if evacuation.turned_away(each.case) else room.hosts
        server, hosts = each.server.id, look(each.server)
        # A successor does not know what was tried, so to it all room is new.
        tried = self.tried[server] = self.tried.get(server, frozenset()) & hosts
        case, new_room = each.case, hosts != tried
        due = evacuation.due(case, bool(hosts), new_room, time.time(), self.settings)
        # In a busy cloud the next try is due by the time that the last has ended.
        if due and not evacuation.turned_away(case):
            return True
        if evacuation.postponed(case):
            return due
        if evacuation.found_no_room(case):
            # Nova may still be writing the fault that has the scheduler's reason.
            if not evacuation.spoiled(case) or evacuation.refused(case):
                self._strand(each, evacuation.refusal(case))
        elif not evacuation.failures(case):
            predicate = (
                f"will try {each.label} again, as its evacuation reached no host"
            )
            self._say(Kind.EVACUATION_FAILED, each, predicate)
        return due

    def _on_hosts_that_are_off(
        self, servers: list[Evacuee], dead: Mapping[str, RecoveryRecord]
    ) -> list[Evacuee]:
        doubts = self.power_verifier.doubts((each.case.host for each in servers), dead)
        for host, doubt in doubts.items():
            if doubt != PENDING:
                predicate = (
                    f"moves no more servers off host {host}, which may be on: {doubt}"
                )
                self.executor.report_once(Kind.FENCE_FAILED, predicate, host=host)
        return [each for each in servers if each.case.host not in doubts]

    def _try(
        self,
        each: Evacuee,
        dead: Mapping[str, RecoveryRecord],
        room: Room,
        copies: Callable[[str, evacuation.EvacuationCase], str | None],
    ) -> bool:
        """Returns whether anything was asked of Nova."""
        server, retry = each.server, time.time() + self.settings.retry_interval
        try:
            each = self.evacuees.with_history(each)
            need = self._judge(each, dead).need
            if need is EvacuationNeed.CONFIRM:
                self._not_before[server.id] = retry
                return self._confirm(each, dead)
            if doubt := copies(server.id, each.case):
                self._not_before[server.id] = retry
                self._strand(each, doubt)
            if doubt or need is not EvacuationNeed.EVACUATE:
                return False
            # Once its allocation is settled, nothing shows where its last try went.
            if self.power_verifier.doubts([each.case.host], dead):
                return False
            if moves := evacuation.broken_moves(each.case):
                self.allocations.settle(server, moves)
            # An evacuation may have ended between the list and the history.
            if self.compute.server(server.id) != server:
                return False
            if self.power_verifier.doubts([each.case.host], dead):
                return False
            self.tried[server.id] = room.openings(server)
            self._evacuate(each)
            self.unmovable.discard(server.id)
        except Conflict:
            return False
        except Refused as error:
            self._not_before[server.id] = retry
            if (
                HTTPStatus.BAD_REQUEST
                <= error.status
                < HTTPStatus.INTERNAL_SERVER_ERROR
            ):
                self.unmovable.add(server.id)
            self._strand(each, f"Nova refuses: {error}")
            return False
        finally:
            self.evacuees.touched(each)
        return True

    def _evacuate(self, each: Evacuee) -> None:
        server, case = each.server.id, each.case
        anew = ", with a new disk" if case.local_disk else ""
        stop = evacuation.wish(case) is WantedPower.STOP
        evacuate = self.compute.evacuate_stopped if stop else self.compute.evacuate
        finish = "; it stays stopped" if stop else ""
        if evacuation.needs_reset(case):
            self.executor.run(
                functools.partial(self.compute.reset_state, server),
                Kind.RESET,
                "reset",
                f"{each.label}, so that it {'stops' if stop else 'runs'} after its "
                "evacuation",
                server,
                case.host,
            )
        try:
            self.executor.run(
                functools.partial(evacuate, server),
                Kind.EVACUATING,
                "evacuate",
                f"{each.label} of priority {case.rank.priority}{anew}, "
                f"because host {case.host} is off{finish}",
                server,
                case.host,
            )
        except Unreachable:
            # Nova would take a second request while it works on the first.
            self._not_before[server] = time.time() + _IN_DOUBT
            raise
        if self.executor.dry_run:
            self._not_before[server] = time.time() + self.settings.max_retry_interval

    def _confirm(self, each: Evacuee, dead: Mapping[str, RecoveryRecord]) -> bool:
        server, resize = each.server.id, each.case.moves[:1]
        if evacuation.being_confirmed(each.case, dead, time.time(), self.settings):
            return False
        why = f"the resize of {each.label}, because Nova would not evacuate it before"
        confirm = functools.partial(self.compute.confirm_migration, server)
        try:
            self.executor.run(
                confirm, Kind.EVACUATING, "confirm", why, server, each.case.host
            )
        except Refused:
            # The host that it came from is down too, or has lost the confirmation.
            self.allocations.settle(each.server, resize)
            reset = functools.partial(self.compute.reset_state, server)
            self.executor.run(reset, Kind.RESET, "abandon", why, server, each.case.host)
        return True

    def _strand(self, each: Evacuee, why: str) -> None:
        predicate = (
            f"cannot bring {each.label} back from host {each.case.host}, because {why}"
        )
        self._say(Kind.STRANDED, each, predicate)

    def _say(self, kind: Kind, each: Evacuee, predicate: str) -> None:
        self.executor.report_once(kind, predicate, each.server.id, each.case.host)


def _age(each: Evacuee) -> float:
    """Of its last evacuation."""
    return time.time() - next(a.time for a in each.case.actions if a.name == "evacuate")
