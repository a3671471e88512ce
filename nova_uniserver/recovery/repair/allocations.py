"""Repairs allocations in placement. Nothing else in the recovery service writes one.

Nova frees an evacuated server's allocation only when the dead host returns. It forgets
what broken moves were holding, and what it has claimed for a request that got lost.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from http import HTTPStatus
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.api import suppress_refusal
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.placement import SHARING, Claim, PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Conflict, Refused
from nova_uniserver.policy.migrations import EVACUATION, RESIZES, Migration
from nova_uniserver.policy.repair import allocations
from nova_uniserver.policy.repair.allocations import AllocationCase, Occasion
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor


@dataclasses.dataclass
class AllocationRepair:
    compute: ComputeApi
    placement: PlacementApi
    executor: Executor

    def __post_init__(self) -> None:
        #: By dead host, the evacuations that have been repaired, and their servers.
        self._repaired: dict[str, dict[int, str]] = {}

    def repair_after_moves(
        self, server: Server, broken: Collection[Migration] = ()
    ) -> None:
        """Leave one allocation, on its host, to a server whose moves have ended."""
        own = self._claim_if_unchanged(server)
        moves = [each for each in broken if each.kind != EVACUATION]
        held = {m: claim for m in moves if (claim := self.placement.claim(m.uuid))}
        if held or (own and len(own.resources) > 1):
            self._repair(server, Occasion.HOST_DIED, own, held)

    def give_back(self, server: Server, migration: Migration) -> None:
        """Give an idle server the allocation that its failed migration still holds."""
        if held := self.placement.claim(migration.uuid):
            own = self._claim_if_unchanged(server)
            self._repair(server, Occasion.NEVER_LEFT, own, {migration: held})

    def _claim_if_unchanged(self, server: Server) -> Claim | None:
        # Read first: if Nova acts on the server after the check, the write fails.
        claim = self.placement.claim(server.id)
        if self.compute.server(server.id) != server:
            raise Conflict("the server has changed")
        return claim

    def _repair(
        self,
        server: Server,
        occasion: Occasion,
        own: Claim | None,
        held: Mapping[Migration, Claim],
    ) -> None:
        """Write the correct allocation, and empty those that these migrations hold."""
        case = AllocationCase(
            occasion,
            own.resources if own else {},
            [each.resources for each in held.values()],
            held_by_resize=any(move.kind in RESIZES for move in held),
            tree=self.placement.tree(server.node) if server.node else None,
            shared=set(self.placement.providers(SHARING) if server.node else ()),
            size=(server.flavor["ram"], server.flavor["vcpus"]),
        )
        if (correct := allocations.correct(case)) is None:
            return
        claims = {move.uuid: each.emptied() for move, each in held.items()}
        claim = own or Claim({}, server.project, server.user)
        claims[server.id] = dataclasses.replace(claim, resources=correct)
        write, why = lambda: holds.write(self.placement, claims), occasion.value
        if occasion is Occasion.HOST_DIED:
            # It is one step of an evacuation or a release, which has its own events.
            self.executor.write(write)
            return
        rest = f"the allocation of {_label(server)}, because {why}"
        self.executor.run(
            write,
            Kind.REPAIRED,
            "repair",
            rest,
            server.id,
            server.host,
            reason=why.code,
        )

    def evacuated(
        self, host: str, staying: Collection[str] = ()
    ) -> list[dict[str, Any]]:
        """Return the finished evacuations from a host that has not cleaned up yet.

        Nova's list may lack some. So the migrations of each other server that has an
        allocation there, or is known to have left, are read too.
        """
        moves = self.compute.migrations(source_compute=host, migration_type=EVACUATION)
        others = self.compute.consumers_on(host).union(
            self._repaired.get(host, {}).values()
        )
        for server in others.difference(staying, (m["instance_uuid"] for m in moves)):
            with suppress_refusal(HTTPStatus.NOT_FOUND):
                moves += self.compute.migrations_of(server)
        return [
            move
            for move in moves
            if (move["migration_type"], move["source_compute"], move["status"])
            == (EVACUATION, host, "done")
        ]

    def repair_evacuated(self, host: str, staying: Collection[str]) -> bool:
        """Repair and report the servers that have left. Return whether all are done."""
        repaired, finished = self._repaired.setdefault(host, {}), True
        for move in self.evacuated(host, staying):
            server = move["instance_uuid"]
            try:
                if move["id"] not in repaired:
                    self._finish(server, host, move["dest_compute"])
                    repaired[move["id"]] = server
            except Conflict:
                finished = False
            except Refused as error:
                finished = False
                predicate = f"cannot repair the allocation of server {server}: {error}"
                self.executor.report_once(
                    Kind.FAULT, predicate, server, host, reason="allocation_refused"
                )
        return finished

    def _finish(self, server_id: str, host: str, destination: str) -> None:
        server = self.compute.server(server_id)
        if server and server.task:
            raise Conflict("the server is busy")
        if server and server.host:
            self.repair_after_moves(server)
            predicate = f"has evacuated {_label(server)} from {host} to {destination}"
            self.executor.report_once(
                Kind.EVACUATED,
                predicate,
                server_id,
                host,
                reason="host_off",
                destination=destination,
            )

    def forget(self, host: str) -> None:
        """Forget the evacuations from a host that has been released."""
        self._repaired.pop(host, None)

    def release_unused(self, server: Server) -> None:
        """Release what the scheduler has claimed for a request that then got lost."""
        stuck = allocations.may_be_stuck(server.task)
        if not (stuck or server.state == "error" or _needs_no_host(server)):
            return
        # Read first: if Nova acts on the server after the check, the write fails.
        claim = self.placement.claim(server.id)
        now = self.compute.server(server.id) if claim else None
        if claim and now and (_needs_no_host(now) or self._never_sent(now, claim)):
            self._repair(now, Occasion.NEVER_SENT, claim, {})

    def _never_sent(self, server: Server, claim: Claim) -> bool:
        """Return whether its evacuation has failed between the scheduler and a host."""
        if len(claim.resources) == 1 or not server.node:
            return False
        actions = list(self.compute.actions(server.id))
        last = next((each for each in actions if each["action"] == "evacuate"), None)
        if not (last and last["message"]):
            return False
        return any(
            move["migration_type"] == EVACUATION and not move["dest_compute"]
            for move in self.compute.migrations_of(server.id, actions)[:1]
        )


def _needs_no_host(server: Server) -> bool:
    return allocations.needs_no_host(server.state, server.task, server.node)


def _label(server: Server) -> str:
    return events.server_label(server.name, server.id)


@dataclasses.dataclass
class StaleHolds:
    placement: PlacementApi
    compute: ComputeApi
    executor: Executor
    _next_scan: float = 0.0

    def run(self) -> None:
        """End the holds that a scheduler has left behind."""
        now, placement = clock.now(), self.placement
        # A search costs a call for each provider.
        if now < self._next_scan or not placement.uses_anything(marks.HOLD_PROJECT):
            return
        found: dict[str, tuple[marks.HoldNote, str]] = {}
        for provider, host in placement.providers().items():
            consumers = []
            # The provider may have been deleted since it was listed.
            with contextlib.suppress(Refused):
                consumers = list(placement.consumers(provider))
            found |= {
                c: (n, host) for c in consumers if (n := holds.read(placement, c))
            }
        expiries = {consumer: note.expires for consumer, (note, _) in found.items()}
        expired, next_scan = allocations.expired_holds(expiries, now)
        refusals = []
        for consumer in expired:
            # One server that Nova cannot show must not keep the other holds.
            try:
                self._end(consumer, *found[consumer])
            except Refused as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]
        self._next_scan = next_scan

    def _end(self, consumer: str, note: marks.HoldNote, host: str) -> None:
        what = f"the allocation of server {note.victim}" if note.victim else "free room"
        self.executor.run(
            lambda: holds.release(self.placement, self.compute, consumer),
            Kind.REPAIRED,
            "release",
            f"{what} on {host}, as the hold for server {note.newcomer} has expired",
            note.victim or note.newcomer,
            reason="hold_expired",
        )
