"""Decides which servers of a lost availability zone cannot leave it.

An operator confirms that the zone is off, with one order for each of its hosts. The
servers that can leave are then evacuated like any others. The rest are not tried, since
a try would only put them into ERROR.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.scheduling import refusals, stores

#: The hosts of lost zones that are probed at once, for their fence or an evacuation.
AT_ONCE = 32
#: Seconds from a zone's return until the hosts that have not returned with it count as
#: ordinary dead hosts.
RETURN_TIME = 900.0


@dataclasses.dataclass(frozen=True)
class ZoneLoss:
    """What ties the servers of one host to its lost zone. It is stored in marks."""

    #: No host of another zone sees the store of its disks.
    store: bool = False
    #: Nova attaches its volumes only in this zone.
    volumes: bool = False


class ZoneServer(NamedTuple):
    """A server of a lost zone."""

    #: Whether Nova pins it to the zone. None if this Nova does not show that.
    pinned: bool | None
    has_volumes: bool
    on_volumes: bool
    stopped: bool = False
    #: The rule by which the scheduler has refused our last try, if it has.
    refusal: str = ""


def loss(store: str, others: Collection[str], *, zoned_volumes: bool) -> ZoneLoss:
    """Return the ties of a host with this store, given the stores of other zones."""
    seen = any(
        stores.match(store, each, others) is not stores.Match.NONE for each in others
    )
    return ZoneLoss(store=bool(store) and not seen, volumes=zoned_volumes)


def obstacles(
    servers: Mapping[str, ZoneServer], groups: Mapping[str, str], ties: ZoneLoss
) -> dict[str, Reason]:
    """Return why each of a host's servers must stay, given their affinity groups."""
    found = {s: why for s, each in servers.items() if (why := _own(each, ties))}
    tied = {groups[s] for s in found if s in groups}
    # The scheduler leaves a stopped member behind, unless those are evacuated too.
    running = {groups[s] for s in found if s in groups and not servers[s].stopped}
    text = "another member of its affinity group cannot leave the lost zone"
    return {
        server: Reason("group_in_zone", text)
        for server, each in servers.items()
        if groups.get(server)
        in (tied if each.refusal == refusals.GROUP_NEEDS else running)
    } | found


def _own(server: ZoneServer, ties: ZoneLoss) -> Reason | None:
    """Return the server's own tie. A pin is last, as only that can be undone."""
    if ties.store and not server.on_volumes:
        text = "its disk is on a store that no host of another zone sees"
        return Reason("store_in_zone", text)
    if server.has_volumes and (ties.volumes or server.refusal == refusals.ZONE):
        text = "its volumes cannot be attached in another zone (cross_az_attach)"
        return Reason("volumes_in_zone", text)
    unknown = server.pinned is None
    if server.pinned or (unknown and _names_a_pin(server.refusal)):
        text = "it is pinned to the lost zone by its request or default_schedule_zone"
        return Reason("pinned_to_zone", text)
    return None


def _names_a_pin(refusal: str) -> bool:
    by_placement = refusals.by_placement(zone=True, traits=False, checked=False)
    return refusal.startswith(
        (by_placement, refusals.by_filter("AvailabilityZoneFilter"))
    )
