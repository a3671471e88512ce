"""Carries one plan out: hold, shelve or delete, wait, hand over."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from nova.compute import power_state

from nova_uniserver.cloud import marks, records
from nova_uniserver.cloud.marks.holds import Hold
from nova_uniserver.cloud.placement import Claim
from nova_uniserver.compat import cells
from nova_uniserver.exception import Conflict
from nova_uniserver.policy.scheduling import victims
from nova_uniserver.policy.scheduling.victims import Resident
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.scheduler.moves import anti_affinity, group_holds
from nova_uniserver.scheduler.preemption import departure, history
from nova_uniserver.scheduler.preemption.candidates import Candidates, Misfit
from nova_uniserver.scheduler.preemption.departure import Departure
from nova_uniserver.scheduler.preemption.search import Choice

# Seconds that a hold outlasts its wait at most, for the hand-over.
_GRACE = 60.0
_GUEST_OFF = (power_state.SHUTDOWN, power_state.CRASHED)


class EvictionFailed(Exception):
    """Servers were sent away, but the newcomer did not get their room."""


@dataclasses.dataclass
class Eviction:
    candidates: Candidates
    choice: Choice
    #: Until when the victims may take.
    deadline: float
    charged: bool = False

    def __post_init__(self) -> None:
        self._tools, self._newcomer = self.candidates.tools, self.candidates.newcomer
        self._entries: dict[str, history.ActionEntry] = {}
        #: The second entry of each victim that must come back stopped.
        self._stopped: dict[str, history.ActionEntry] = {}
        self.hold = Hold(self._tools.placement, self._tools.compute)

    def rehearse(self) -> None:
        for host, victim in self._victims():
            self._announce(
                Kind.DRY_RUN, f"would {self._tools.settings.action}", host, victim
            )

    def take_hold(self) -> None:
        # Ask first: without the compute API a hold could not be given back.
        for _, victim in self._victims():
            if not self._tools.compute.server(victim.id):
                raise Conflict(f"server {victim.id} has been deleted")
        now = time.time()
        expires = self.deadline + min(_GRACE, self.deadline - now)
        note = marks.HoldNote(now, expires, self._newcomer.servers[0])
        self.hold.take(self.choice.plan, self._newcomer.request.resources, note)

    def record(self) -> None:
        tools = self._tools
        for host, victim in self._victims():
            self._entries[victim.id] = history.ActionEntry(
                tools.compute,
                tools.cells[host.cell_uuid],
                victim.id,
                marks.EVICT_ACTION,
            )
            self._entries[victim.id].charge(self._newcomer.account)
            self._record_if_off(tools.cells[host.cell_uuid], victim.id)

    def _record_if_off(self, cell: Any, server: str) -> None:
        """Note that the victim must come back stopped, if it does not run now.

        Its state is read after its first entry, so that any later request to start or
        stop it shows in its actions.
        """
        with cells.as_admin(cell) as context:
            now = records.instance(context, server)
        if now and victims.is_off(
            now.vm_state, now.task_state, guest_off=now.power_state in _GUEST_OFF
        ):
            self._stopped[server] = history.ActionEntry(
                self._tools.compute, cell, server, marks.KEEP_STOPPED_ACTION
            )

    def evict(self) -> None:
        tools, action = self._tools, self._tools.settings.action
        sent = []
        for host, victim in self._victims():
            self._announce(Kind.EVICTING, f"{action}s", host, victim)
            leaving = Departure(tools.compute, victim.id, host.nodename, action)
            sent.append((leaving, host, victim, self._entries.pop(victim.id)))
            self._stopped.pop(victim.id, None)
            leaving.begin()
            if leaving.failure:
                break
        # Even if one stays, the next plan can use the room that the others leave.
        departure.watch([leaving for leaving, *_ in sent], self.deadline)
        for leaving, host, victim, entry in sent:
            if leaving.failure:
                entry.fail()
                events.emit(
                    Kind.EVICTION_FAILED,
                    f"The scheduler gives up evicting "
                    f"{events.server_label(victim.name, victim.id)} from {host.host}, "
                    f"because {leaving.failure}",
                    host=host.host,
                    server=victim.id,
                )
        if not all(leaving.gone for leaving, *_ in sent):
            raise EvictionFailed("a victim did not go")

    def hand_over(self) -> list[Any]:
        """Returns a Selection for each server."""
        tools, newcomer, spec = self._tools, self._newcomer, self._newcomer.spec
        context = self.candidates.context
        try:
            selections = self.candidates.rehearse(self.choice.plan, gone=True)
        except Misfit:
            raise EvictionFailed("the host no longer passes Nova's checks") from None
        first = selections[0]
        self.charge_newcomer()
        user = spec.user_id if "user_id" in spec and spec.user_id else context.user_id
        claims = {
            server: Claim(
                {each.compute_node_uuid: newcomer.size},
                spec.project_id,
                user,
            )
            for server, each in zip(newcomer.servers, selections, strict=True)
        }
        if newcomer.company:
            claims |= group_holds.claims(
                newcomer.company.sizes, first.compute_node_uuid
            )
        try:
            self.hold.hand_over(claims)
        except Conflict as error:
            raise EvictionFailed(str(error)) from None
        if anti_affinity.applies(spec) and anti_affinity.give_way(
            tools.nova.placement_client, context, spec, first.compute_node_uuid
        ):
            raise EvictionFailed("a member of its group has taken the host")
        hosts = ", ".join(sorted({each.service_host for each in selections}))
        events.emit(
            Kind.MADE_ROOM,
            f"The scheduler gives the room on {hosts} to {newcomer.label}, because "
            "its victims have gone",
            host=first.service_host,
            server=newcomer.servers[0],
        )
        return selections

    def charge_newcomer(self) -> None:
        """Until it arrives somewhere, this entry keeps it from evicting again soon."""
        spec = self._newcomer.spec
        if cell := cells.of(spec):
            host, _ = next(self._victims())
            history.ActionEntry(
                self._tools.compute, cell, spec.instance_uuid, marks.MAKE_ROOM_ACTION
            ).name_host(host.host)
        self.charged = True

    def tidy_up(self) -> None:
        """Undo what is left of it, however far it got."""
        try:
            self.hold.release()
        finally:
            for entry in (*self._stopped.values(), *self._entries.values()):
                entry.withdraw()

    def _victims(self) -> Iterator[tuple[Any, Resident]]:
        for share in self.choice.plan.shares:
            candidate = self.choice.hosts[share.host]
            for victim in share.victims:
                yield candidate.state, candidate.victims[victim.id]

    def _announce(self, kind: Kind, verb: str, host: Any, victim: Resident) -> None:
        newcomer = self._newcomer
        events.emit(
            kind,
            f"The scheduler {verb} {events.server_label(victim.name, victim.id)} of "
            f"priority {victim.rank.priority} on {host.host}, because "
            f"{newcomer.label} has priority {newcomer.rank.priority} and finds no room",
            host=host.host,
            server=victim.id,
        )
