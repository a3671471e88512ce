"""Offers the planner the servers of fenced hosts, and evacuates those it chooses."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from http import HTTPStatus

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import RecoveryRecord
from nova_uniserver.cloud.placement import PlacementApi, short_name
from nova_uniserver.exception import Conflict, Deposed, Refused, Unreachable
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import evacuation
from nova_uniserver.policy.recovery.evacuation import (
    EvacuationNeed,
    EvacuationSettings,
    EvacuationStep,
    Progress,
)
from nova_uniserver.policy.recovery.moves import Move, Urgency
from nova_uniserver.recovery.fencing.verification import (
    MAY_BE_ON,
    PENDING,
    PowerVerifier,
)
from nova_uniserver.recovery.moves.lost_zones import ZoneProbes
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
_CLIENT_ERRORS = range(HTTPStatus.BAD_REQUEST, HTTPStatus.INTERNAL_SERVER_ERROR)
_ALERTS = {
    Progress.STRANDED: (Kind.STRANDED, "cannot bring {} back from host {}"),
    Progress.RETRYING: (Kind.EVACUATION_FAILED, "will try {} of host {} again"),
    Progress.SLOW: (Kind.WAITING, "still waits for {} of host {}"),
}

_Dead = Mapping[str, RecoveryRecord]
_FindCopy = Callable[[str, evacuation.EvacuationCase], Reason | None]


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
        self._tried: dict[str, frozenset[str]] = {}
        #: By server, the end of a pause after a try of which Nova keeps no record.
        self._not_before: dict[str, float] = {}
        #: The servers that Nova's API has refused to evacuate at the last request.
        self.unmovable: set[str] = set()
        #: The silent hosts that will drop a request once it has been repeated.
        self._dropping: Collection[str] = ()
        self._zone_probes = ZoneProbes(self.power_verifier)

    def offer(
        self,
        servers: Sequence[Evacuee],
        dead: _Dead,
        down: Collection[str],
        silent: Collection[str],
    ) -> Offer:
        """Return the evacuations that could start now, and those under way.

        Down are all hosts that can take no server. Silent are those of them that have
        no heartbeat, and are not fenced.
        """
        present, now = {each.server.id for each in servers}, clock.now()
        self._tried = {s: hosts for s, hosts in self._tried.items() if s in present}
        self.unmovable &= present
        # A request that is in doubt stays so while its host cannot be read.
        self._not_before = {s: at for s, at in self._not_before.items() if at > now}
        self._dropping = self._that_drop_old_requests(servers, silent)
        room, offer, ready = Room(self.placement, down), Offer(POLL_INTERVAL), []
        for each in servers:
            if each.unreadable:
                continue
            verdict = self._judge(each, dead, now)
            need, due = verdict.need, verdict.need.awaits_try
            paused = due and each.server.id in self._not_before
            if paused or need is EvacuationNeed.NOTHING:
                continue
            if need is EvacuationNeed.EVACUATE:
                due = self._due(each, room, now)
                offer.waiting.append(self.request(each))
            progress, why = evacuation.progress(
                each.case, verdict, now, self.settings, is_due=due, silent=silent
            )
            self._alert(each, progress, why)
            if due:
                ready.append(each)
            elif progress is Progress.MOVING:
                placing = need is EvacuationNeed.SCHEDULING
                offer.under_way.append(self.request(each, placing=placing))
        ready = self._zone_probes.next_in_line(ready, dead)
        find_copy = self.power_verifier.copy_finder(dead)
        for each in self._that_cannot_write(ready, dead):
            start = functools.partial(self._start, each, dead, room, find_copy)
            offer.ready.append(dataclasses.replace(self.request(each), start=start))
        return offer

    def request(self, each: Evacuee, *, placing: bool = False) -> Request:
        """Return the server's evacuation as the planner sees it."""
        server, priority = each.server, each.case.rank.priority
        tried = self._tried.get(server.id) if evacuation.refused(each.case) else None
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
        self, each: Evacuee, dead: _Dead, now: float
    ) -> evacuation.EvacuationVerdict:
        return evacuation.judge(each.case, dead, now, self.settings, self._dropping)

    def _due(self, each: Evacuee, room: Room, now: float) -> bool:
        if not evacuation.depends_on_room(each.case):
            # Placement's answer takes the longer, the more hosts there are.
            return evacuation.due(each.case, False, False, now, self.settings)
        # Its first try is due whatever is held for it.
        find = room.openings if evacuation.turned_away(each.case) else room.hosts
        server, hosts = each.server.id, find(each.server)
        # A successor does not know what was tried, so to it all room is new.
        tried = self._tried[server] = self._tried.get(server, frozenset()) & hosts
        return evacuation.due(
            each.case, bool(hosts), hosts != tried, now, self.settings
        )

    def _that_cannot_write(self, servers: list[Evacuee], dead: _Dead) -> list[Evacuee]:
        """Return the servers whose host is off, or cut off from all of their disks."""
        hosts = {each.server.id: each.case.host for each in servers}
        doubts = self.power_verifier.unconfirmed_servers(hosts, dead)
        for each in servers:
            host, why = each.case.host, doubts.get(each.server.id)
            if why and why.code != MAY_BE_ON:
                remedy = f"nova-uniserver host recover {host} --confirm-off"
                text = f"{why}; once you know that the host is off, run: {remedy}"
                self._alert(each, Progress.STRANDED, why._replace(text=text))
            elif why and why.text != PENDING:
                text = f"moves no more servers off host {host}, which may be on: {why}"
                self.executor.report_once(
                    Kind.FENCE_FAILED, text, host=host, reason="host_may_be_on"
                )
        return [each for each in servers if each.server.id not in doubts]

    def _may_write(self, each: Evacuee, dead: _Dead) -> bool:
        host = {each.server.id: each.case.host}
        return bool(self.power_verifier.unconfirmed_servers(host, dead))

    def _start(
        self, each: Evacuee, dead: _Dead, room: Room, find_copy: _FindCopy
    ) -> None:
        """Try to evacuate a server. After a fault, the other servers go first."""
        server = each.server.id
        try:
            self._try(self.evacuees.with_history(each), dead, room, find_copy)
        except Deposed:
            raise
        except Conflict:
            pass
        except Refused as error:
            self._pause(each, self.settings.retry_interval)
            if error.status in _CLIENT_ERRORS:
                self.unmovable.add(server)
            why = Reason("nova_refused", f"Nova refuses: {error}")
            self._alert(each, Progress.STRANDED, why)
        except Exception as error:
            self._pause(each, self.settings.retry_interval)
            if not isinstance(error, Unreachable):
                events.LOG.exception("Traceback of the fault below:")
            text = f"cannot evacuate {each.label} and keeps trying: {error}"
            self.executor.report_once(
                Kind.FAULT, text, server, each.case.host, reason="server_error"
            )
        finally:
            self.evacuees.mark_stale(each)

    def _try(
        self, each: Evacuee, dead: _Dead, room: Room, find_copy: _FindCopy
    ) -> None:
        server, case, now = each.server, each.case, clock.now()
        need = self._judge(each, dead, now).need
        steps = evacuation.plan_try(case, need, dead, now, self.settings)
        if need is EvacuationNeed.CONFIRM:
            self._pause(each, self.settings.retry_interval)
            if why := steps.get(EvacuationStep.CONFIRM):
                self._confirm(each, why)
            return
        if copy := find_copy(server.id, case):
            self._pause(each, self.settings.retry_interval)
            self._alert(each, Progress.STRANDED, copy)
        # Once its allocation is repaired, nothing shows where its last try went.
        if copy or not steps or self._may_write(each, dead):
            return
        if steps.pop(EvacuationStep.REPAIR_ALLOCATION, None):
            self.allocations.repair_after_moves(server, evacuation.broken_moves(case))
        # An evacuation may have ended between the list and the history.
        changed = self.compute.server(server.id) != server
        if changed or self._may_write(each, dead):
            return
        if evacuation.depends_on_room(case):
            self._tried[server.id] = room.openings(server)
        for step, why in steps.items():
            if step is EvacuationStep.RESET:
                rest = f"{each.label}, because {why}"
                self._run(
                    each, self.compute.reset_state, Kind.RESET, "reset", rest, why
                )
            else:
                self._evacuate(each, why, stop=step is EvacuationStep.EVACUATE_STOPPED)
        self.unmovable.discard(server.id)

    def _evacuate(self, each: Evacuee, why: Reason, *, stop: bool) -> None:
        call = self.compute.evacuate_stopped if stop else self.compute.evacuate
        rest = f"{each.label} of priority {each.case.rank.priority}"
        rest += ", with a new disk" if each.case.local_disk else ""
        rest += f", because {why}{'; it stays stopped' if stop else ''}"
        try:
            if not self._run(each, call, Kind.EVACUATING, "evacuate", rest, why):
                self._pause(each, self.settings.max_retry_interval)
        except Unreachable:
            # Nova would take a second request while it works on the first.
            self._pause(each, _IN_DOUBT)
            raise

    def _confirm(self, each: Evacuee, why: Reason) -> None:
        api, rest = self.compute, f"the resize of {each.label}, because {why}"
        try:
            self._run(
                each, api.confirm_migration, Kind.EVACUATING, "confirm", rest, why
            )
        except Refused:
            # The host that it came from is down too, or has lost the confirmation.
            self.allocations.repair_after_moves(each.server, each.case.moves[:1])
            self._run(each, api.reset_state, Kind.RESET, "abandon", rest, why)

    def _run(
        self,
        each: Evacuee,
        call: Callable[[str], None],
        kind: Kind,
        verb: str,
        rest: str,
        why: Reason,
    ) -> bool:
        server, host = each.server.id, each.case.host
        return self.executor.run(
            lambda: call(server), kind, verb, rest, server, host, reason=why.code
        )

    def _pause(self, each: Evacuee, seconds: float) -> None:
        """Put off the server's next try, unless this try has done so already."""
        self._not_before.setdefault(each.server.id, clock.now() + seconds)

    def _alert(self, each: Evacuee, progress: Progress, why: Reason) -> None:
        if progress in _ALERTS:
            (kind, words), host = _ALERTS[progress], each.case.host
            text = f"{words.format(each.label, host)}, because {why}"
            self.executor.report_once(kind, text, each.server.id, host, reason=why.code)
