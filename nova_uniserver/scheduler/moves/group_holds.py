"""Keeps room in placement for the members of an affinity group that are yet to come.

A member's hold is one consumer, whose UUID follows from the member's own. So every
scheduler finds it, and the recovery service ends it like any hold that has expired.
"""

import dataclasses
from collections.abc import Mapping

from nova_uniserver import clock
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.placement import Claim, PlacementApi
from nova_uniserver.exception import Conflict
from nova_uniserver.policy.scheduling import affinity
from nova_uniserver.policy.scheduling.eviction_plan import Resources, total


def claims(sizes: Mapping[str, Resources], provider: str) -> dict[str, Claim]:
    """Return new holds on one host for these servers, by consumer."""
    now = clock.now()
    return {
        marks.hold_consumer(server): Claim(
            {provider: size},
            marks.HOLD_PROJECT,
            marks.hold_user(marks.HoldNote(now, now + affinity.HOLD_TIME, server)),
        )
        for server, size in sizes.items()
    }


def take(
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
    new, added = claims(own, provider), {}
    for each, claim in new.items():
        if old := placement.claim(each):
            new[each] = dataclasses.replace(claim, generation=old.generation)
        if not old or old.resources != claim.resources:
            added[each] = claim.resources[provider]
    holds.write(placement, new)
    if added and placement.overcommitted(provider, total(added.values())):
        granted = {each: placement.claim(each) for each in added}
        holds.write(placement, {k: c.emptied() for k, c in granted.items() if c})
        raise Conflict("another request has claimed the same free room")
