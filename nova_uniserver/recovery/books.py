"""Leaves an evacuated server with one allocation, on the host where it is.

Nova waits with that until the dead host returns, and forgets what moves that the
death broke off were holding.
"""

import dataclasses
from collections.abc import Iterable

from nova_uniserver.cloud import holds
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.placement import SHARING, Claim, PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Conflict
from nova_uniserver.policy.evacuation import EVACUATION, Move
from nova_uniserver.policy.planner import Resources
from nova_uniserver.recovery.voice import Voice
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind


@dataclasses.dataclass
class Books:
    compute: ComputeApi
    placement: PlacementApi
    voice: Voice

    def __post_init__(self) -> None:
        #: By dead host, the evacuations that have been dealt with.
        self._closed: dict[str, set[int]] = {}

    def settle(self, server: Server, broken: Iterable[Move] = ()) -> None:
        """For a server that none of these moves will take anywhere any more."""
        # Read first: if Nova acts on the server after our look, the write fails.
        claim = self.placement.claim(server.id)
        if self.compute.server(server.id) != server:
            raise Conflict("the server has changed")
        found = {
            m.uuid: self.placement.claim(m.uuid) for m in broken if m.kind != EVACUATION
        }
        held = {move: each for move, each in found.items() if each}
        if not claim or not (held or len(claim.resources) > 1):
            return
        tree = self.placement.tree(server.node or "")
        resources: dict[str, Resources] = {}
        for each in (*held.values(), claim):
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
            self.voice.quietly(lambda: holds.write(self.placement, claims))

    def close(self, host: str) -> bool:
        """Deal with those that have left it. False if some must be looked at again."""
        closed, finished = self._closed.setdefault(host, set()), True
        for move in self.compute.migrations(
            source_compute=host, migration_type=EVACUATION, status="done"
        ):
            if move["id"] in closed:
                continue
            server = self.compute.server(move["instance_uuid"])
            try:
                if server and server.task:
                    raise Conflict("the server is busy")
                if server and server.host:
                    self.settle(server)
                    label = events.server_label(server.name, server.id)
                    predicate = (
                        f"has evacuated {label} from {host} to {move['dest_compute']}"
                    )
                    self.voice.once(Kind.EVACUATED, predicate, server.id, host)
            except Conflict:
                finished = False
            else:
                closed.add(move["id"])
        return finished

    def forget(self, host: str) -> None:
        self._closed.pop(host, None)
