"""Carries one plan out: hold, give notice, shelve or delete, wait, hand over."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any

from nova.compute import power_state
from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud import marks, records
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.placement import Claim
from nova_uniserver.cloud.server import Server
from nova_uniserver.compat import abilities, cells, libraries
from nova_uniserver.exception import Conflict, Refused, Unreachable
from nova_uniserver.policy import notices
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.scheduling import eviction_decision, preemption, victims
from nova_uniserver.policy.scheduling.eviction_decision import Evict, Situation
from nova_uniserver.policy.scheduling.preemption import EvictionAction
from nova_uniserver.policy.scheduling.victims import Resident
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.scheduler.claims import give_way, keeps_apart
from nova_uniserver.scheduler.preemption.history import ActionEntry
from nova_uniserver.scheduler.preemption.limits import Declined
from nova_uniserver.scheduler.preemption.notice import VictimNotice
from nova_uniserver.scheduler.preemption.observation import FilterRejection, HostReader

# Seconds between two polls of a victim, at first and at most.
_FIRST_PAUSE, _LAST_PAUSE = 0.1, 2.0
# How often the eviction of a victim that has had notice is requested at most.
_TRIES = 10
_GUEST_OFF = (power_state.SHUTDOWN, power_state.CRASHED)
_Check = Callable[[], None]


class EvictionFailed(Exception):
    """Servers were sent away, but the newcomer did not get their room."""


class Eviction:
    """The steps in their order: take_hold, record, evict, hand_over."""

    def __init__(self, hosts: HostReader, chosen: Evict, situation: Situation) -> None:
        self._hosts, self._deps, self._wanted = hosts, hosts.deps, hosts.wanted
        self.chosen, self.newcomer = chosen, hosts.wanted.newcomer
        #: Until when the victims may take.
        self._deadline = min(clock.now() + situation.plan_time, situation.deadline)
        self._situation, self.newcomer_marked = situation, False
        self.hold = holds.Hold(self._deps.placement, self._deps.compute)
        #: Each with Nova's state of its host.
        self._victims = [(hosts.states[host.id], each) for host, each in chosen.victims]
        self._entries: dict[str, ActionEntry] = {}
        #: The second entry of each victim that must come back stopped.
        self._stopped: dict[str, ActionEntry] = {}
        #: Of each victim until it is sent away. Only those that opt in are told.
        self._notices: dict[str, VictimNotice] = {}
        self._sent: list[tuple[Removal, str, Resident, ActionEntry]] = []

    def report_dry_run(self) -> None:
        for host, victim in self._victims:
            self._report(Kind.DRY_RUN, f"would {self.chosen.action}", host, victim)

    def take_hold(self) -> None:
        # Read first: without the compute API a hold could not be given back.
        for host, victim in self._victims:
            if not (server := self._deps.compute.server(victim.id)):
                raise Conflict(f"server {victim.id} has been deleted")
            self._notices[victim.id] = self._notice(host, server)
        if wait := max((each.seconds for each in self._notices.values()), default=0):
            if reason := eviction_decision.out_of_time(self._situation, wait):
                raise Declined(reason)
            self._deadline = min(self._deadline + wait, self._situation.deadline)
        now = clock.now()
        expires = now + preemption.hold_time(self._deadline - now)
        note = marks.HoldNote(now, expires, self._wanted.servers[0])
        self.hold.take(self.chosen.plan, self.newcomer.request.resources, note)

    def record(self) -> None:
        """Enter the eviction in each victim's actions, where it counts for the cap."""
        api = self._deps.compute
        for host, victim in self._victims:
            cell, server = self._deps.cells[host.cell_uuid], victim.id
            self._entries[server] = ActionEntry(api, cell, server, marks.EVICT_ACTION)
            self._entries[server].charge(self.newcomer.account)
            # Read after the entry, so that a later start or stop shows in its actions.
            with cells.as_admin(cell) as context:
                now = records.instance(context, server)
            if now and victims.is_off(
                now.vm_state, now.task_state, guest_off=now.power_state in _GUEST_OFF
            ):
                action = marks.KEEP_STOPPED_ACTION
                self._stopped[server] = ActionEntry(api, cell, server, action)

    def evict(self, check_awaited: _Check, check_wanted: _Check) -> None:
        """Send the victims away and wait until they have gone, or raise.

        The checks raise to call the eviction off: the first while victims wait after
        their notices, and the second when the last wait is over. None goes before that.
        """
        sent, given = self._sent, self._notices
        if promised := [each for each in given.values() if each.seconds]:
            # One server's notice must not help its owner to save another.
            for each in given.values():
                each.set_task()
        if waiting := [each for each in promised if each.give()]:
            _await_notices(waiting, check_awaited)
            check_wanted()
            self._check_plan()
        # Nova is likelier to refuse those whose owners were free to act meanwhile.
        for host, victim in sorted(
            self._victims, key=lambda v: given[v[1].id].has_task
        ):
            if not self._send(host, victim):
                break
        # Even if one stays, the next plan can use the room that the others leave.
        await_removals([removal for removal, *_ in sent], self._deadline)
        for removal, host, victim, entry in sent:
            if why := removal.failure:
                entry.fail()
                label = events.server_label(victim.name, victim.id)
                predicate = f"gives up evicting {label} from {host}, because {why}"
                self._deps.executor.report(
                    Kind.EVICTION_FAILED, predicate, victim.id, host, reason=why.code
                )
        if not all(removal.gone for removal, *_ in sent):
            raise EvictionFailed("a victim did not go")

    def _notice(self, host: Any, server: Server) -> VictimNotice:
        # Only where holds are in placement can a broken-off wait be recognised.
        most = conf.notices.settings(cfg.CONF).max_seconds if abilities.CLAIMS else 0
        shelves = self.chosen.action is EvictionAction.SHELVE
        if shelves and cfg.CONF.reclaim_instance_interval:
            # No task stops a soft delete, which keeps the room and can be undone.
            most = 0
        timeout = libraries.rpc_timeout(cfg.CONF)
        limit = preemption.notice_limit(self.newcomer.purpose, most, timeout)
        seconds = notices.promise(server.extra_specs, limit, runs=server.running)
        cell, what = self._deps.cells[host.cell_uuid], notices.What(self.chosen.action)
        return VictimNotice(self._deps, cell, server, what, seconds)

    def _check_plan(self) -> None:
        """Raise if the host has changed meanwhile, or an admin has spared a victim."""
        if self._hosts.rejection(self.chosen.plan):
            raise EvictionFailed("the host no longer passes Nova's checks")
        deps, rank = self._deps, self.newcomer.rank
        for _, victim in self._victims:
            if found := deps.compute.server(victim.id):
                now = dataclasses.replace(victim, rank=found.rank(deps.priorities))
                if not victims.evictable(now, rank, deps.settings):
                    raise EvictionFailed(f"server {victim.id} can no longer be evicted")

    def _send(self, host: Any, victim: Resident) -> bool:
        """Request a victim's removal, and return False if Nova refuses it."""
        action, notice = self.chosen.action, self._notices[victim.id]
        if not notice.seconds:
            notice.give()
        self._report(Kind.EVICTING, f"{action}s", host, victim)
        removal = Removal(self._deps.compute, victim.id, host.nodename, action)
        if notice.seconds or notice.has_task:
            removal.tries_left = _TRIES
        untouched = notice.end_wait()
        self._sent.append((removal, host.host, victim, self._entries.pop(victim.id)))
        self._stopped.pop(victim.id, None)
        del self._notices[victim.id]
        if untouched:
            removal.begin()
        return not removal.failure

    def hand_over(self) -> list[Any]:
        """Give the held room to the newcomer, and return each server's Selection."""
        wanted, spec, context = self._wanted, self._wanted.spec, self._wanted.context
        try:
            selections = self._hosts.selections(self.chosen.plan, victims_gone=True)
        except FilterRejection:
            raise EvictionFailed("the host no longer passes Nova's checks") from None
        first = selections[0]
        self.mark_newcomer()
        user = spec.user_id if "user_id" in spec and spec.user_id else context.user_id
        claims = {
            server: Claim({each.compute_node_uuid: wanted.size}, spec.project_id, user)
            for server, each in zip(wanted.servers, selections, strict=True)
        }
        claims |= holds.for_members(wanted.followers, first.compute_node_uuid)
        try:
            self.hold.hand_over(claims)
        except Conflict as error:
            raise EvictionFailed(str(error)) from None
        if keeps_apart(spec) and give_way(
            self._deps.nova.placement_client, context, spec, first.compute_node_uuid
        ):
            raise EvictionFailed("a member of its group has taken the host")
        hosts = ", ".join(sorted({each.service_host for each in selections}))
        self._deps.executor.report(
            Kind.MADE_ROOM,
            f"gives the room on {hosts} to {self._label}, because its victims "
            "have gone",
            wanted.servers[0],
            first.service_host,
            reason="victims_gone",
        )
        return selections

    def mark_newcomer(self) -> None:
        """Write the entry that delays its next eviction, until it arrives somewhere."""
        api, spec, (host, _) = self._deps.compute, self._wanted.spec, self._victims[0]
        if cell := cells.of(spec):
            entry = ActionEntry(api, cell, spec.instance_uuid, marks.MAKE_ROOM_ACTION)
            entry.name_host(host.host)
        self.newcomer_marked = True

    def undo(self) -> None:
        """End the hold, and withdraw the notices and entries of untouched victims."""
        with contextlib.ExitStack() as steps:
            # They run last to first, each even if another has failed.
            for entry in (*self._stopped.values(), *self._entries.values()):
                steps.callback(entry.withdraw)
            steps.callback(self.hold.release)
            for notice in self._notices.values():
                steps.callback(notice.withdraw)

    @property
    def _label(self) -> str:
        (first, *others), newcomer = self._wanted.servers, self.newcomer
        what = newcomer.purpose if newcomer.later_arrivals is None else "restore"
        more = f" and {len(others)} more" if others else ""
        return f"the {what} of server {first}{more}"

    def _report(self, kind: Kind, verb: str, host: Any, victim: Resident) -> None:
        predicate = (
            f"{verb} {events.server_label(victim.name, victim.id)} of priority "
            f"{victim.rank.priority} on {host.host}, because {self._label} has "
            f"priority {self.newcomer.rank.priority} and finds no room"
        )
        cause = self.newcomer.account.cause.value
        self._deps.executor.report(kind, predicate, victim.id, host.host, reason=cause)


@dataclasses.dataclass
class Removal:
    """Shelves or deletes one victim, and polls until its room is really free."""

    api: ComputeApi
    server: str
    node: str
    action: EvictionAction
    gone: bool = False
    #: Why it stays.
    failure: Reason | None = None
    #: An owner who has had notice knows when to get in the way, so it is tried again.
    tries_left: int = 1
    _requested: bool = False
    _offloading: bool = False

    def begin(self) -> None:
        shelve = self.action is EvictionAction.SHELVE
        self._requested, self.tries_left = True, self.tries_left - 1
        try:
            (self.api.shelve if shelve else self.api.force_delete)(self.server)
        except Refused as error:
            self.gone = error.status == HTTPStatus.NOT_FOUND
            if error.status == HTTPStatus.CONFLICT and self.tries_left > 0:
                self._requested = False
            elif not self.gone:
                self._refused(self.action, error)
        except Unreachable:
            # Perhaps only the answer was lost.
            self.poll()

    def poll(self) -> None:
        found = self.api.server(self.server)
        if found and not self._requested:
            self._clear_the_way(found)
        elif found is None or found.node != self.node:
            self.gone = True
        elif found.task or found.state == "shelved_offloaded":
            return
        elif found.state == "shelved" and not self._offloading:
            self._offload()
        else:
            self.failure = Reason("nova_failed", f"Nova failed to {self.action} it")

    def _clear_the_way(self, found: Server) -> None:
        """End what keeps Nova from taking the request, and then repeat the request."""
        if found.task:
            return
        if found.state == "resized":
            # A revert would bring it back into the newcomer's room.
            self.api.confirm_migration(self.server)
        elif found.node != self.node:
            self.gone = True
        elif found.state == "rescued":
            self.api.call("POST", f"/servers/{self.server}/action", {"unrescue": None})
        else:
            self.begin()

    def _offload(self) -> None:
        """Offload it, since with shelved_offload_time Nova would keep its room."""
        try:
            self.api.offload(self.server)
        except Refused as error:
            # A conflict means that somebody else has asked first.
            if error.status != HTTPStatus.CONFLICT:
                self._refused("offload", error)
        self._offloading = True

    def _refused(self, verb: str, error: Refused) -> None:
        self.failure = Reason("nova_refused", f"Nova refused to {verb} it: {error}")


def _await_notices(waiting: Sequence[VictimNotice], check: _Check) -> None:
    """Wait until the last of these notices is over."""
    pause = _FIRST_PAUSE
    while waiting:
        time.sleep(pause)
        pause = min(pause * 1.3, _LAST_PAUSE)
        check()
        waiting = [each for each in waiting if not each.is_over()]


def await_removals(removals: Sequence[Removal], deadline: float) -> None:
    """Wait until each victim has gone or has failed to."""
    pause = _FIRST_PAUSE
    while pending := [each for each in removals if not (each.gone or each.failure)]:
        time.sleep(max(0, min(pause, deadline - clock.now())))
        pause = min(pause * 1.3, _LAST_PAUSE)
        for each in pending:
            late = clock.now() >= deadline
            why = Reason("timeout", "it has not gone in time")
            try:
                each.poll()
            except (Refused, Unreachable) as error:
                text = f"Nova does not say whether it has gone: {error}"
                why = Reason("api_unreachable", text)
            if late and not each.gone:
                for other in pending:
                    other.failure = None if other.gone else other.failure or why
                return
