"""Whether a request that reaches a host has waited so long that it would do harm.

A request to a dead host waits in the queue, and can be delivered a minute after the
host has returned. Each function returns why the host must drop it, or None. A server
is None once it has been deleted, and lists of migrations are newest first.
"""

import dataclasses
import itertools
from collections.abc import Sequence

from nova_uniserver.policy.migrations import (
    ACCEPTED,
    LIVE,
    UNDER_WAY,
    UNDONE,
    Migration,
)
from nova_uniserver.policy.reasons import Reason

MOVED_ON = Reason("server_moved_on", "the server has moved on since")
GIVEN_UP = Reason("request_given_up", "the request has been given up")
REVERTING = "resize_reverting"


@dataclasses.dataclass(frozen=True, slots=True)
class ServerRecord:
    """What Nova's database says about a server."""

    host: str | None
    task: str | None = None
    state: str = "active"
    #: When it was last built, evacuated or resized, in whole seconds.
    launched: int | None = None


def action(server: ServerRecord | None, host: str, task: str | None) -> Reason | None:
    """Judge an action on a server that must be on the host, and have the given task."""
    here = server and server.host == host and task in (None, server.task)
    return None if here else MOVED_ON


def evacuation(
    move: Migration | None, server: ServerRecord | None, *, has_room: bool
) -> Reason | None:
    """Judge an evacuation. A retry has the same record, but its room elsewhere."""
    if not (move and move.status == ACCEPTED and server and has_room):
        return MOVED_ON
    return action(server, move.source or "", "rebuilding")


def resize_step(
    number: int, newest: Migration | None, server: ServerRecord | None, *, revert: bool
) -> Reason | None:
    """Judge a step of the resize with this id, or of its revert."""
    overtaken = newest and newest.id != number
    called_off = revert and server and server.task != REVERTING
    return MOVED_ON if overtaken or called_off else None


def preparation(last: Migration | None, host: str, *, repeated: bool) -> Reason | None:
    """Judge the request to prepare the destination of a live migration."""
    awaited = last and last.status == "preparing" and _leads_to(last, host)
    return None if awaited and not repeated else MOVED_ON


def completion(
    sent: ServerRecord,
    now: ServerRecord | None,
    last: Migration | None,
    host: str,
    *,
    has_guest: bool,
) -> Reason | None:
    """Judge the request to take over a server, which was sent as a copy.

    It would take the ports from the host that runs the server, and record the server
    as this host's.
    """
    if now and (now.host not in (sent.host, host) or now.launched != sent.launched):
        return MOVED_ON
    if last and _leads_to(last, host):
        return None
    return MOVED_ON if not has_guest or (now and now.host == host) else None


def rollback(
    number: int | None,
    server: ServerRecord | None,
    moves: Sequence[Migration],
    host: str,
    *,
    repeated: bool,
) -> Reason | None:
    """Judge the rollback of a live migration, whose id Ocata does not always give.

    It would destroy the guest and its local disks. So it is late if the server lives
    on the host, or if a later move may bring it there.
    """
    # An unshelve has no migration record, and names no host before its claim.
    if server and (server.host == host or (server.host is None and server.task)):
        return MOVED_ON
    if number is not None:
        later = [move for move in moves if move.id > number]
    elif repeated:
        later = list(moves[:1])
    else:
        later = list(itertools.takewhile(lambda move: move.kind != LIVE, moves))
    coming = any(
        move.destination == host or not (move.destination or move.status in UNDONE)
        for move in later
    )
    return MOVED_ON if coming else None


def departure(
    *, given_up: bool, repairing: bool, moving: bool, contested: bool = False
) -> Reason | None:
    """Judge the check of a live migration's source, or the order to begin the copy."""
    if given_up:
        return GIVEN_UP
    if repairing:
        return Reason("repair_pending", "its last migration is being repaired")
    if moving:
        return Reason("already_migrating", "another migration of it is under way")
    if contested:
        return Reason("allocation_contested", "another request has had its allocation")
    return None


def needs_room(
    server: ServerRecord | None, moves: Sequence[Migration], host: str
) -> bool:
    """Return whether a server needs its allocation on a host that a late request tries.

    One record without a destination is that request's own. A second may be a retry's,
    for which the scheduler has claimed the same room.
    """
    going_to = [move.destination for move in moves if move.status in UNDER_WAY]
    return bool(
        server and (host in (server.host, *going_to) or going_to.count(None) > 1)
    )


def _leads_to(move: Migration, host: str) -> bool:
    return move.kind == LIVE and move.destination == host
