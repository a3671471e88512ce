"""Decides whether a host has lost a store, and whether its guests are stuck.

A probe that fails shows only that the compute service does not reach the store. That
the guests cannot work needs evidence from the guests themselves.
"""

import dataclasses
import enum
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from nova_uniserver.policy import migrations
from nova_uniserver.policy.migrations import Migration
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.repair.late_requests import ServerRecord

#: In probe intervals: how long a store may fail before it is lost, and how long a
#: request may wait before its guest is stuck.
LOST_AFTER, STUCK_AFTER = 3, 2
_RUNNING_STATES = ("active", "resized", "rescued")


class GuestVerdict(enum.StrEnum):
    """What the loss of a store means for a host's guests."""

    #: No guest shows a request that has failed or that waits.
    UNKNOWN = "unknown"
    #: A guest completes requests on that store, or does not boot from it.
    WORKING = "working"
    STUCK = "stuck"


@dataclasses.dataclass(frozen=True)
class LostStore:
    name: str
    #: By the host's clock. It tells one loss from the next.
    since: float = 0.0
    cause: str = ""


@dataclasses.dataclass(frozen=True)
class StorageReport:
    """What a host publishes of its shared storage.

    The two times are no reason to publish, and travel with Nova's periodic report.
    Others compare each of them only with its own last value.
    """

    lost: tuple[LostStore, ...] = ()
    guests: GuestVerdict = GuestVerdict.UNKNOWN
    #: The store that must be mounted at instances_path, also after a reboot.
    mounted: str = ""
    #: When the guests were last examined.
    examined: float = dataclasses.field(default=0.0, compare=False)
    #: For each store that is not lost, when it last answered.
    reached: Mapping[str, float] = dataclasses.field(
        default_factory=dict, compare=False
    )


class Disk(NamedTuple):
    """A guest's disk, as libvirt describes it."""

    #: Its name in the guest, such as vda, and libvirt's name for its device.
    target: str
    alias: str = ""
    #: The alias of the virtio device that queues its requests, if it has one.
    virtio: str = ""
    file: str = ""
    #: For an RBD image: its pool, and its cluster's monitors as host:port.
    pool: str = ""
    monitors: frozenset[str] = frozenset()


class Guest(NamedTuple):
    #: The root disk comes first.
    disks: tuple[Disk, ...]
    #: QEMU has paused it because of an I/O error.
    paused_by_error: bool = False


class GuestSample(NamedTuple):
    """One reading of a guest's disks on the stores that do not answer."""

    #: Its root disk is one of them.
    boots_there: bool
    #: The reads and writes that have succeeded, or None if QEMU cannot be asked.
    completed: int | None = None
    #: Each queue that holds requests, with the number of those that it has finished.
    waiting: frozenset[tuple[str, int]] = frozenset()
    #: One of these disks has had an I/O error since its store last worked.
    failed: bool = False
    #: For how many seconds QEMU has owed libvirt an answer.
    blocked: float = 0.0
    #: QEMU was not asked, because too many calls to other guests hang.
    unread: bool = False


class GuestHistory(NamedTuple):
    sample: GuestSample
    first_seen: float
    #: The last count that could be read, and when it last rose.
    completed: int | None
    progressed: float
    #: Since when each queue has held requests without finishing one.
    waiting: Mapping[tuple[str, int], float]


def follow(
    before: GuestHistory | None, sample: GuestSample, now: float
) -> GuestHistory:
    """Return a guest's history with one more sample."""
    before = before or GuestHistory(sample, now, None, -math.inf, {})
    count = before.completed if sample.completed is None else sample.completed
    progressed = now if before.completed not in (None, count) else before.progressed
    waiting = {queue: before.waiting.get(queue, now) for queue in sample.waiting}
    return GuestHistory(sample, before.first_seen, count, progressed, waiting)


def is_stuck(guest: GuestHistory, now: float, interval: float) -> bool:
    """Return whether a request has failed or still waits, and none has succeeded."""
    limit, sample = STUCK_AFTER * interval, guest.sample
    waited = max([sample.blocked, *(now - since for since in guest.waiting.values())])
    quiet = now - max(guest.first_seen, guest.progressed)
    return quiet >= limit and (sample.failed or waited >= limit)


def judge_guests(
    guests: Collection[GuestHistory], now: float, interval: float
) -> GuestVerdict:
    """Return the verdict on all of a host's guests. One that works outweighs the rest.

    An idle guest counts for neither side. It will be stuck at its next request. But a
    guest that could not be read may be working.
    """
    if any(not g.sample.boots_there or _works(g, now, interval) for g in guests):
        return GuestVerdict.WORKING
    if any(g.sample.unread and not is_stuck(g, now, interval) for g in guests):
        return GuestVerdict.UNKNOWN
    stuck = any(is_stuck(each, now, interval) for each in guests)
    return GuestVerdict.STUCK if stuck else GuestVerdict.UNKNOWN


def resume_obstacle(
    host: str, server: ServerRecord | None, move: Migration | None, *, forced_down: bool
) -> Reason | None:
    """Return why a guest that QEMU has paused must stay so, given its last move."""
    if not server or server.host != host or forced_down or _away(server, move):
        return Reason("may_run_elsewhere", "it may run on another host")
    if server.state not in _RUNNING_STATES or server.task:
        return Reason("not_meant_to_run", "its server is not active, or has a task")
    return None


def _away(server: ServerRecord, move: Migration | None) -> bool:
    """Return whether the move takes the server elsewhere. An unshelve outdates it."""
    if not move or move.destination == server.host or move.status in migrations.UNDONE:
        return False
    return move.unfinished or move.created >= (server.launched or 0)


def is_to_pause(server: ServerRecord) -> bool:
    """Return whether the server's owner has paused it, or has asked for that."""
    return server.task == "pausing" or (server.state == "paused" and not server.task)


def volumes_lost(
    was_lost: bool, guests: Collection[GuestHistory], now: float, interval: float
) -> bool:
    """Return whether a cluster is lost whose monitors have long failed to answer.

    A guest keeps the addresses with which it was started, and works on after all of
    these monitors have been replaced. So the guests on that cluster decide.
    """
    if any(_works(each, now, interval) for each in guests):
        return False
    return was_lost or any(is_stuck(each, now, interval) for each in guests)


def monitors_replaced(
    guests: Collection[GuestHistory], silent_since: float, interval: float
) -> bool:
    """Return whether guests have worked on for longer than their caches explain."""
    late = silent_since + 2 * LOST_AFTER * interval
    waits = any(each.sample.waiting or each.sample.failed for each in guests)
    return not waits and any(each.progressed > late for each in guests)


def _works(guest: GuestHistory, now: float, interval: float) -> bool:
    return now - guest.progressed < LOST_AFTER * interval
