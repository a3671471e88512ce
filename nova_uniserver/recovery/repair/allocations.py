"""Leaves an evacuated server with one allocation, on the host where it is.

Nova waits with that until the dead host returns, and forgets what moves that the
death broke off were holding.
"""

import dataclasses
from collections.abc import Collection
from http import HTTPStatus
from typing import Any

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.placement import SHARING, Claim, PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Conflict, Refused
from nova_uniserver.policy.migrations import EVACUATION, RESIZES, Migration
from nova_uniserver.policy.scheduling.eviction_plan import Resources
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor


@dataclasses.dataclass
class AllocationRepair:
    compute: ComputeApi
    placement: PlacementApi
    executor: Executor

    def __post_init__(self) -> None:
        #: By dead host, the evacuations that have been dealt with, and their servers.
        self._closed: dict[str, dict[int, str]] = {}

    def settle(self, server: Server, broken: Collection[Migration] = ()) -> None:
        """For a server that none of these moves will take anywhere any more."""
        # Read first: if Nova acts on the server after our look, the write fails.
        claim = self.placement.claim(server.id)
        if self.compute.server(server.id) != server:
            raise Conflict("the server has changed")
        found = {
            m.uuid: self.placement.claim(m.uuid) for m in broken if m.kind != EVACUATION
        }
        held = {move: each for move, each in found.items() if each}
        if not claim and any(m.kind in RESIZES and m.uuid in held for m in broken):
            # The host has died before the resize had found a destination.
            claim = Claim({}, server.project, server.user)
        if not claim or not (held or len(claim.resources) > 1):
            return
        tree = self.placement.tree(server.node or "")
        resources: dict[str, Resources] = {}
        # In a resize on one host, both have room there. The last one wins.
        for each in sorted((*held.values(), claim), key=lambda c: _fits(c, server)):
            resources |= each.resources
        own = tree.union(self.placement.providers(SHARING))
        kept = {
            provider: amounts
            for provider, amounts in resources.items()
            if provider in own
        }
        if tree & kept.keys() and (held or kept != claim.resources):
            claims: dict[str, Claim] = {
                move: each.emptied() for move, each in held.items()
            }
            claims[server.id] = dataclasses.replace(claim, resources=kept)
            self.executor.write(lambda: holds.write(self.placement, claims))

    def give_back(self, server: Server, migration: Migration) -> None:
        """Give an idle server the allocation that its failed migration still holds."""
        if not (held := self.placement.claim(migration.uuid)):
            return
        # Read first: if Nova acts on the server after the check, the write fails.
        own = self.placement.claim(server.id)
        if self.compute.server(server.id) != server:
            raise Conflict("the server has changed")
        claims = {
            migration.uuid: held.emptied(),
            server.id: dataclasses.replace(
                held, generation=own.generation if own else None
            ),
        }
        label = events.server_label(server.name, server.id)
        self.executor.run(
            lambda: holds.write(self.placement, claims),
            Kind.REPAIRED,
            "give",
            f"{label} its allocation, because Nova left it with a failed migration",
            server.id,
            server.host,
            reason="allocation_returned",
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
            self._closed.get(host, {}).values()
        )
        for server in others.difference(staying, (m["instance_uuid"] for m in moves)):
            try:
                moves += self.compute.migrations_of(server)
            except Refused as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
        return [
            move
            for move in moves
            if (move["migration_type"], move["source_compute"], move["status"])
            == (EVACUATION, host, "done")
        ]

    def close(self, host: str, staying: Collection[str]) -> bool:
        """Deal with those that have left it. False if some must be looked at again."""
        closed, finished = self._closed.setdefault(host, {}), True
        for move in self.evacuated(host, staying):
            if move["id"] in closed:
                continue
            try:
                server = self.compute.server(move["instance_uuid"])
                if server and server.task:
                    raise Conflict("the server is busy")
                if server and server.host:
                    self.settle(server)
                    label = events.server_label(server.name, server.id)
                    predicate = (
                        f"has evacuated {label} from {host} to {move['dest_compute']}"
                    )
                    self.executor.report_once(
                        Kind.EVACUATED, predicate, server.id, host
                    )
            except Conflict:
                finished = False
            except Refused as error:
                finished, server_id = False, move["instance_uuid"]
                predicate = (
                    f"cannot repair the allocation of server {server_id}: {error}"
                )
                self.executor.report_once(Kind.FAULT, predicate, server_id, host)
            else:
                closed[move["id"]] = move["instance_uuid"]
        return finished

    def forget(self, host: str) -> None:
        self._closed.pop(host, None)


def _fits(claim: Claim, server: Server) -> bool:
    """Return whether a claim is for the memory and processors of its flavor."""
    return any(
        (each.get("MEMORY_MB"), each.get("VCPU", 0) + each.get("PCPU", 0))
        == (server.flavor["ram"], server.flavor["vcpus"])
        for each in claim.resources.values()
    )


@dataclasses.dataclass(frozen=True)
class UnusedClaims:
    placement: PlacementApi
    compute: ComputeApi
    executor: Executor

    def drop(self, server: Server) -> None:
        if not (_homeless(server) or may_be_stuck(server) or server.state == "error"):
            return
        # Read first: if Nova acts on the server after our look, the write fails.
        claim = self.placement.claim(server.id)
        now = self.compute.server(server.id) if claim else None
        if not (claim and now):
            return
        rightful = self._rightful(now, claim)
        if rightful != claim:
            self.executor.run(
                lambda: holds.write(self.placement, {server.id: rightful}),
                Kind.REPAIRED,
                "release",
                f"an allocation of {events.server_label(now.name, now.id)}, because "
                "Nova never sent it to that host",
                server.id,
            )

    def _rightful(self, server: Server, claim: Claim) -> Claim:
        if _homeless(server):
            return claim.emptied()
        if len(claim.resources) == 1 or not self._evacuation_never_began(server):
            return claim
        tree = self.placement.tree(server.node or "") or set(claim.resources)
        own = {*tree, *self.placement.providers(SHARING)}
        kept = {uuid: each for uuid, each in claim.resources.items() if uuid in own}
        return dataclasses.replace(claim, resources=kept)

    def _evacuation_never_began(self, server: Server) -> bool:
        actions = list(self.compute.actions(server.id))
        last = next((each for each in actions if each["action"] == "evacuate"), None)
        if not (server.node and last and last["message"]):
            return False
        move = next(iter(self.compute.migrations_of(server.id, actions)), None)
        return bool(
            move and move["migration_type"] == "evacuation" and not move["dest_compute"]
        )


def may_be_stuck(server: Server) -> bool:
    """Nova leaves an evacuation that the scheduler did not answer as it is."""
    return server.task == "rebuilding"


def _homeless(server: Server) -> bool:
    idle = not (server.node or server.task)
    return idle and server.state in ("error", "shelved_offloaded")
