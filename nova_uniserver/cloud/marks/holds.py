"""Keeps room in placement for a newcomer while its victims go.

A hold is a set of consumers: one with a copy of each victim's allocation, and
others with the free room that the newcomer needs besides. Placement changes
them all in one transaction, so no other request can take the room in between.
"""

import dataclasses
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import HoldNote
from nova_uniserver.cloud.placement import Claim, PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Conflict, Refused
from nova_uniserver.policy.scheduling.eviction_plan import (
    Plan,
    Resources,
    Share,
    excess,
    total,
)

_TRIES = 5
# Seconds between two tries. A rival may be about to undo a claim that was too many.
_PAUSE = 0.2


@dataclasses.dataclass
class Hold:
    placement: PlacementApi
    compute: ComputeApi
    #: Filled before the write, whose answer may get lost.
    consumers: list[str] = dataclasses.field(default_factory=list)

    def take(self, plan: Plan, each: Resources, note: HoldNote) -> None:
        """Take the victims' allocations, and room enough for servers of this size.

        After a Conflict the hold may exist, and must be released.
        """
        victims, parts, free = {}, {}, {}
        for share in plan.shares:
            need = total([each] * share.servers)
            freed = total(victim.resources for victim in share.victims)
            # Only one of a host's parts tells what will be left there.
            spare = excess(freed, need)
            for victim in share.victims:
                claim = self.placement.claim(victim.id)
                if not claim or claim.resources.get(share.host) != victim.resources:
                    raise Conflict(f"the allocation of server {victim.id} has changed")
                victims[victim.id] = claim.emptied()
                own = dataclasses.replace(note, victim=victim.id, spare=spare)
                parts[marks.hold_consumer()], spare = _part(claim.resources, own), {}
            free[share.host] = excess(need, freed)
            for room in _rooms(share, free[share.host], each):
                parts[marks.hold_consumer()] = _part(room, note)
        self.consumers = list(parts)
        write(self.placement, victims | parts)
        for host, taken in free.items():
            if taken and self.placement.overcommitted(host, taken):
                raise Conflict("another request has claimed the same free room")

    def hand_over(self, newcomers: Mapping[str, Claim]) -> None:
        """Add these claims to what the servers have, and end the hold."""
        for tries_left in reversed(range(_TRIES)):
            claims = {}
            for consumer in self.consumers:
                if not (part := self.placement.claim(consumer)):
                    raise Conflict("its hold has expired")
                claims[consumer] = part.emptied()
            for server, claim in newcomers.items():
                # An evacuation keeps its allocation on the host that it leaves.
                if old := self.placement.claim(server):
                    both = {**old.resources, **claim.resources}
                    claim = Claim(both, claim.project, claim.user, old.generation)
                claims[server] = claim
            try:
                write(self.placement, claims)
            except Conflict:
                if not tries_left:
                    raise
                time.sleep(_PAUSE)
            else:
                self.consumers = []
                return

    def release(self) -> None:
        # Free room goes first: placement gives nothing back on an overcommitted host.
        for consumer in reversed(self.consumers):
            release(self.placement, self.compute, consumer)


def read(placement: PlacementApi, consumer: str) -> HoldNote | None:
    """None if the consumer is no part of a hold, or no longer."""
    claim = placement.claim(consumer) if marks.looks_ours(consumer) else None
    return marks.hold_note(claim.project, claim.user) if claim else None


def release(placement: PlacementApi, compute: ComputeApi, consumer: str) -> None:
    """End one part of a hold. A victim that is still there gets its own back."""
    for tries_left in reversed(range(_TRIES)):
        try:
            _release(placement, compute, consumer)
        except Conflict:
            if not tries_left:
                raise
            time.sleep(_PAUSE)
        else:
            return


def write(placement: PlacementApi, claims: Mapping[str, Claim]) -> None:
    try:
        placement.write(claims)
    except Refused as error:
        if error.status == HTTPStatus.CONFLICT:
            raise Conflict(f"placement refused a change: {error}") from None
        raise


def _release(placement: PlacementApi, compute: ComputeApi, consumer: str) -> None:
    part = placement.claim(consumer)
    note = marks.hold_note(part.project, part.user) if part else None
    if not (part and note):
        return
    claims = {consumer: part.emptied()}
    victim = compute.server(note.victim) if note.victim else None
    # Only by giving it an allocation can Nova have put it anywhere else.
    if not (victim and _occupies_a_host(victim)) or placement.claim(victim.id):
        write(placement, claims)
        return
    claims[victim.id] = Claim(part.resources, victim.project, victim.user)
    write(placement, claims)
    # Nova may have dropped its allocation a moment before it had one again.
    given, now = placement.claim(victim.id), compute.server(victim.id)
    if given and not (now and (_occupies_a_host(now) or now.task)):
        write(placement, {victim.id: given.emptied()})


def _occupies_a_host(server: Server) -> bool:
    return bool(server.node) and server.state not in ("shelved_offloaded", "deleted")


def _part(resources: Mapping[str, Resources], note: HoldNote) -> Claim:
    return Claim(resources, marks.HOLD_PROJECT, marks.hold_user(note))


def _rooms(
    share: Share, room: Resources, each: Resources
) -> Iterator[dict[str, Resources]]:
    """In pieces no larger than one server, which an inventory's max_unit allows."""
    while room:
        piece = {name: min(amount, each[name]) for name, amount in room.items()}
        yield {share.host: piece}
        room = excess(room, piece)
