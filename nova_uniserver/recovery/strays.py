"""Drops a claim that a scheduler made but Nova never heard of.

That happens when the scheduler is killed between its claim and its answer.
"""

import dataclasses

from nova_uniserver.cloud import holds
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.placement import SHARING, Claim, PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.recovery.voice import Voice
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind


@dataclasses.dataclass(frozen=True)
class Strays:
    placement: PlacementApi
    compute: ComputeApi
    voice: Voice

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
            self.voice.do(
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
