"""Where a member of an affinity group goes when we rescue it, and with whom.

The first member to leave chooses a host with room for all. The others join it there.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import placement
from nova_uniserver.policy.scheduling.placement import (
    HostStatus,
    PlacementSettings,
    Purpose,
)

#: Seconds for which room is held for a member. Each request of its group renews it.
HOLD_TIME = 900.0
#: Seconds for which a request waits for an earlier one of its group to get a host.
TURN_TIME = 30.0


@dataclasses.dataclass(frozen=True)
class GroupHost:
    name: str
    provider: str
    status: HostStatus
    forced_down: bool = False


@dataclasses.dataclass(frozen=True)
class Member:
    id: str
    rank: Rank
    #: Nova's vm_state.
    state: str
    #: Where it is, or where it is on its way to.
    host: GroupHost
    #: The host that its last move took it from.
    came_from: str | None = None
    on_volumes: bool = False


@dataclasses.dataclass(frozen=True)
class GroupSettings:
    placement: PlacementSettings
    evacuate_stopped: bool
    rebuild_local_disks: bool
    cold_migration: bool


@dataclasses.dataclass(frozen=True)
class GroupPlan:
    #: The hosts on which the server must join its group. None leaves it the choice.
    hosts: Sequence[GroupHost]
    #: The members that have yet to come.
    followers: Sequence[Member]


def plan(
    others: Iterable[Member],
    source: str,
    rank: Rank,
    purpose: Purpose,
    settings: GroupSettings,
) -> GroupPlan:
    """Return where a server of this rank must go from its source, and who follows."""
    hosts, followers = {}, []
    for member in others:
        host = member.host
        sound = not host.forced_down and placement.admits(
            host.status, rank, purpose, False, settings.placement
        )
        if host.name == source or not sound:
            dead = host.forced_down or (
                host.name == source and purpose is Purpose.EVACUATION
            )
            if _follows(member, dead, settings):
                followers.append(member)
        # A stopped member that an earlier rescue left behind binds nobody.
        elif member.state != "stopped" or member.came_from == source:
            hosts[host.name] = host
    return GroupPlan(list(hosts.values()), followers)


def lowest(ranks: Iterable[Rank]) -> Rank:
    """Return the rank by which a group evicts, so that no member gains by it."""
    return min(ranks, key=lambda each: (each.priority, each.marked))


def queued_as(
    priorities: Mapping[str, int], groups: Iterable[Collection[str]]
) -> dict[str, int]:
    """Give each server the lowest priority among the members of its group here.

    The first member to move takes room for all of them.
    """
    queued = dict(priorities)
    for members in groups:
        if present := priorities.keys() & members:
            queued |= dict.fromkeys(present, min(priorities[each] for each in present))
    return queued


def _follows(member: Member, dead: bool, settings: GroupSettings) -> bool:
    if member.rank.exempt:
        return False
    if not dead:
        cold = member.state == "stopped" and settings.cold_migration
        return cold or member.state in ("active", "paused", "resized")
    has_disks = member.on_volumes or bool(member.host.status.store)
    if not (has_disks or settings.rebuild_local_disks):
        return False
    if member.state == "stopped":
        return settings.evacuate_stopped
    return member.state in ("active", "error", "resized", "paused", "suspended")
