"""Keeps room in placement for a newcomer while its victims go.

A hold is a set of consumers: one with a copy of each victim's allocation, and
others with the free room that the newcomer needs besides. Placement changes
them all in one transaction, so no other request can take the room in between.

A member of an affinity group that is yet to come has a hold of one consumer, whose UUID
follows from the member's own. So every scheduler finds it, and the recovery service
ends it like any hold that has expired.
"""

import dataclasses
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus

from nova_uniserver import clock
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import HoldNote
from nova_uniserver.cloud.placement import Claim, PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Conflict, Refused
from nova_uniserver.policy.scheduling import affinity, eviction_plan
from nova_uniserver.policy.scheduling.eviction_decision import HoldPart, HostUsage
from nova_uniserver.policy.scheduling.eviction_plan import Resources, excess, total

_TRIES = 5
# Seconds between two tries. A rival may be about to undo a claim that was too many.
_PAUSE = 0.2


@dataclasses.dataclass
class Hold:
    placement: PlacementApi
    compute: ComputeApi
    #: Filled before the write, whose answer may get lost.
    consumers: list[str] = dataclasses.field(default_factory=list)

    def take(self, plan: eviction_plan.Plan, each: Resources, note: HoldNote) -> None:
        """Take the victims' allocations, and room enough for servers of this size.

        After a Conflict the hold may exist, and must be released.
        """
        victims, claims, free = {}, {}, {}
        for part in plan.parts:
            need = total([each] * part.servers)
            freed = total(victim.resources for victim in part.victims)
            # Only one of a host's parts tells what will be left there.
            spare = excess(freed, need)
            for victim in part.victims:
                claim = self.placement.claim(victim.id)
                if not claim or claim.resources.get(part.host) != victim.resources:
                    raise Conflict(f"the allocation of server {victim.id} has changed")
                victims[victim.id] = claim.emptied()
                own = dataclasses.replace(note, victim=victim.id, spare=spare)
                claims[marks.hold_consumer()], spare = _claim(claim.resources, own), {}
            free[part.host] = excess(need, freed)
            for room in _pieces(part.host, free[part.host], each):
                claims[marks.hold_consumer()] = _claim(room, note)
        self.consumers = list(claims)
        write(self.placement, victims | claims)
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
        """End the hold, and give the victims that are still there their own back."""
        # Free room goes first: placement gives nothing back on an overcommitted host.
        for consumer in reversed(self.consumers):
            release(self.placement, self.compute, consumer)


def for_members(sizes: Mapping[str, Resources], provider: str) -> dict[str, Claim]:
    """Return new holds on one host for these servers, by consumer."""
    now = clock.now()
    end = now + affinity.HOLD_TIME
    return {
        marks.hold_consumer(server): _claim(
            {provider: size}, HoldNote(now, end, server)
        )
        for server, size in sizes.items()
    }


def take_for_members(
    placement: PlacementApi, sizes: Mapping[str, Resources], provider: str
) -> None:
    """Hold room for all these servers, in place of older holds, or raise Conflict."""
    if not sizes:
        return
    # A disk may come from a provider that several hosts share.
    offered = placement.inventories(provider)
    own = {
        server: {name: amount for name, amount in size.items() if name in offered}
        for server, size in sizes.items()
    }
    new, added = for_members(own, provider), {}
    for each, claim in new.items():
        if old := placement.claim(each):
            new[each] = dataclasses.replace(claim, generation=old.generation)
        if not old or old.resources != claim.resources:
            added[each] = claim.resources[provider]
    write(placement, new)
    if added and placement.overcommitted(provider, total(added.values())):
        granted = {each: placement.claim(each) for each in added}
        write(placement, {k: c.emptied() for k, c in granted.items() if c})
        raise Conflict("another request has claimed the same free room")


def read(placement: PlacementApi, consumer: str) -> HoldNote | None:
    """Return the consumer's note, or None if it is no part of a hold."""
    claim = placement.claim(consumer) if marks.is_hold_id(consumer) else None
    return marks.hold_note(claim.project, claim.user) if claim else None


def host_usage(placement: PlacementApi, provider: str) -> HostUsage:
    """Return a host's consumers, and those among them that belong to evictions."""
    while True:
        consumers = placement.consumers(provider)
        notes = {each: read(placement, each) for each in consumers}
        # A hold that has ended meanwhile may have left room.
        if all(notes[each] for each in consumers if marks.is_hold_id(each)) or (
            placement.consumers(provider) == consumers
        ):
            parts = {
                consumer: HoldPart(**dataclasses.asdict(note))
                for consumer, note in notes.items()
                if note and consumer != marks.hold_consumer(note.newcomer)
            }
            return HostUsage(placement.inventories(provider), consumers, parts)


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
    """Write all of these claims, or raise Conflict."""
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


def _claim(resources: Mapping[str, Resources], note: HoldNote) -> Claim:
    return Claim(resources, marks.HOLD_PROJECT, marks.hold_user(note))


def _pieces(
    host: str, room: Resources, each: Resources
) -> Iterator[dict[str, Resources]]:
    """Yield the room in pieces no larger than one server, as max_unit allows that."""
    while room:
        piece = {name: min(amount, each[name]) for name, amount in room.items()}
        yield {host: piece}
        room = excess(room, piece)
