"""Carries one plan out: hold, shelve or delete, wait, hand over."""

import dataclasses
import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from nova.compute import power_state

from nova_uniserver import clock
from nova_uniserver.cloud import marks, records
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.placement import Claim
from nova_uniserver.compat import cells
from nova_uniserver.exception import Conflict, Refused, Unreachable
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.scheduling import victims
from nova_uniserver.policy.scheduling.eviction_decision import Evict, Situation
from nova_uniserver.policy.scheduling.preemption import EvictionAction
from nova_uniserver.policy.scheduling.victims import Resident
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.scheduler.claims import give_way, keeps_apart
from nova_uniserver.scheduler.preemption.history import ActionEntry
from nova_uniserver.scheduler.preemption.observation import FilterRejection, HostReader

# Seconds between two polls of a victim, at first and at most.
_FIRST_PAUSE, _LAST_PAUSE = 0.1, 2.0
# Seconds that a hold outlasts its wait at most, for the hand-over.
_GRACE = 60.0
_GUEST_OFF = (power_state.SHUTDOWN, power_state.CRASHED)


class EvictionFailed(Exception):
    """Servers were sent away, but the newcomer did not get their room."""


class Eviction:
    """The steps in their order: take_hold, record, evict, hand_over."""

    def __init__(self, hosts: HostReader, chosen: Evict, situation: Situation) -> None:
        self._hosts, self._deps, self._wanted = hosts, hosts.deps, hosts.wanted
        self.chosen, self.newcomer = chosen, hosts.wanted.newcomer
        #: Until when the victims may take.
        self._deadline = min(clock.now() + situation.plan_time, situation.deadline)
        self.newcomer_marked = False
        self.hold = holds.Hold(self._deps.placement, self._deps.compute)
        #: Each with Nova's state of its host.
        self._victims = [(hosts.states[host.id], each) for host, each in chosen.victims]
        self._entries: dict[str, ActionEntry] = {}
        #: The second entry of each victim that must come back stopped.
        self._stopped: dict[str, ActionEntry] = {}

    def report_dry_run(self) -> None:
        for host, victim in self._victims:
            self._report(Kind.DRY_RUN, f"would {self.chosen.action}", host, victim)

    def take_hold(self) -> None:
        # Read first: without the compute API a hold could not be given back.
        for _, victim in self._victims:
            if not self._deps.compute.server(victim.id):
                raise Conflict(f"server {victim.id} has been deleted")
        now = clock.now()
        expires = self._deadline + min(_GRACE, self._deadline - now)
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

    def evict(self) -> None:
        """Send the victims away and wait until they have gone, or raise."""
        action, sent = self.chosen.action, []
        for host, victim in self._victims:
            self._report(Kind.EVICTING, f"{action}s", host, victim)
            removal = Removal(self._deps.compute, victim.id, host.nodename, action)
            sent.append((removal, host.host, victim, self._entries.pop(victim.id)))
            self._stopped.pop(victim.id, None)
            removal.begin()
            if removal.failure:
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
        """End the hold, and withdraw the entries of victims that were not touched."""
        try:
            self.hold.release()
        finally:
            for entry in (*self._stopped.values(), *self._entries.values()):
                entry.withdraw()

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
    _offloading: bool = False

    def begin(self) -> None:
        shelve = self.action is EvictionAction.SHELVE
        try:
            (self.api.shelve if shelve else self.api.force_delete)(self.server)
        except Refused as error:
            self.gone = error.status == HTTPStatus.NOT_FOUND
            if not self.gone:
                self._refused(self.action, error)
        except Unreachable:
            # Perhaps only the answer was lost.
            self.poll()

    def poll(self) -> None:
        found = self.api.server(self.server)
        if found is None or found.node != self.node:
            self.gone = True
        elif found.task or found.state == "shelved_offloaded":
            return
        elif found.state == "shelved" and not self._offloading:
            self._offload()
        else:
            self.failure = Reason("nova_failed", f"Nova failed to {self.action} it")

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
