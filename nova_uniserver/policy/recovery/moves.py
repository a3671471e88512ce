"""The one planner: which evacuations, drains and restores start now.

They compete for the same free room, so they are ordered together: by priority, and then
by urgency. The limits are applied to what Nova shows to be under way. So they hold
whatever the hosts publish, and for a successor too.
"""

import collections
import dataclasses
import enum
from collections.abc import Collection, Iterable, Mapping

from nova_uniserver.policy.scheduling import affinity

#: Seconds for which a move that has no host yet holds up those of lower priority.
PLACING_TIME = 60.0


class Urgency(enum.IntEnum):
    """Why a server moves. At one priority, the lower value goes first."""

    EVACUATION = enum.auto()
    UNAVAILABLE_HOST = enum.auto()
    UNRELIABLE_HOST = enum.auto()
    MAINTENANCE = enum.auto()
    RESTORE = enum.auto()
    #: Back to its host after a maintenance.
    RETURN = enum.auto()


@dataclasses.dataclass(frozen=True)
class MoveLimits:
    #: All moves together. Half of them are kept for evacuations.
    fleet: int
    evacuations: int
    #: The migrations off one draining host.
    per_source: int


@dataclasses.dataclass(frozen=True, slots=True)
class Move:
    server: str
    priority: int
    urgency: Urgency
    #: The host that is being drained. None in an evacuation or a restore.
    source: str | None = None
    #: What a migration may have to copy. Small servers go first.
    gib: float = 0.0
    #: Its failed migrations that were not for lack of room.
    setbacks: int = 0
    #: It is under way, but the scheduler has not claimed room for it yet.
    placing: bool = False
    #: The seconds for which it has been ready.
    waited: float = 0.0


def plan(
    ready: Iterable[Move],
    under_way: Collection[Move],
    limits: MoveLimits,
    *,
    tight: bool,
) -> list[Move]:
    """Return the ready moves that start now, in the order in which to request them.

    Where room is tight, the servers of one priority are placed before any server of a
    lower one is requested. A move that waits for a limit holds up no other. An evacuee
    is down, so all drains and restores together hold it up for PLACING_TIME at most.
    """
    running = list(under_way)
    placing = [each for each in running if each.placing]
    for move in sorted(within_source_limits(ready, under_way, limits), key=_order):
        held_up = tight and any(_goes_before(each, move) for each in placing)
        if not held_up and _has_slot(move, running, limits):
            running.append(move)
            placing.append(move)
    return running[len(under_way) :]


def within_source_limits(
    ready: Iterable[Move], under_way: Iterable[Move], limits: MoveLimits
) -> list[Move]:
    """Return the ready moves, but of each draining host only those whose turn it is.

    A server whose migrations keep failing goes behind the others of its host, or it
    would take all of the host's time.
    """
    busy = collections.Counter(each.source for each in under_way)
    found = []
    for move in sorted(ready, key=lambda each: (each.setbacks, _order(each))):
        if move.source is None or busy[move.source] < limits.per_source:
            busy[move.source] += 1
            found.append(move)
    return found


def with_group_priority(
    moves: Iterable[Move], priorities: Mapping[str, int], groups: Mapping[str, str]
) -> list[Move]:
    """Give each evacuation and restore the lowest priority in its affinity group.

    Where room is tight, no member may gain by another's priority. Both mappings are by
    server, and the priorities are those of all servers that compete for the room.
    """
    members = collections.defaultdict(list)
    for member, group in groups.items():
        members[group].append(member)
    queued = affinity.queued_as(priorities, members.values())
    return [
        dataclasses.replace(move, priority=queued.get(move.server, move.priority))
        if move.source is None
        else move
        for move in moves
    ]


def _order(move: Move) -> tuple[int, Urgency, float, str]:
    return -move.priority, move.urgency, move.gib, move.server


def _goes_before(placing: Move, move: Move) -> bool:
    overdue = move.urgency is Urgency.EVACUATION and move.waited >= PLACING_TIME
    excused = overdue and placing.urgency is not Urgency.EVACUATION
    return placing.priority > move.priority and not excused


def _has_slot(move: Move, running: Collection[Move], limits: MoveLimits) -> bool:
    """Return whether the fleet's limits allow one more move of this kind.

    A host can forge the state of every other. The drains that follow must not keep the
    servers of a dead host waiting, so they get at most half of the slots.
    """
    counts = collections.Counter(each.urgency for each in running)
    evacuations = counts[Urgency.EVACUATION]
    others, half = len(running) - evacuations, limits.fleet // 2
    if move.urgency is Urgency.EVACUATION:
        # An operator's migrations off a draining host can exceed that half.
        return evacuations < min(limits.evacuations, limits.fleet - min(others, half))
    if move.urgency is Urgency.RESTORE and counts[Urgency.RESTORE]:
        # The next restore is judged by the room that this one leaves.
        return False
    return others < half and len(running) < limits.fleet
