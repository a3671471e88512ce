"""What a host does about evacuations that failed on it, or were begun away from it."""

import enum
from collections.abc import Sequence

from nova_uniserver.policy.migrations import ARRIVED, EVACUATION, FAILED, Migration
from nova_uniserver.policy.recovery.restore import ENTRY_PREFIX
from nova_uniserver.policy.repair.late_requests import ServerRecord

#: The status of an evacuation that its destination works on.
ARRIVING = "pre-migrating"
# Unlike rebuilding, these are never the task of a retry that has only been requested.
_AT_WORK = ("rebuild_block_device_mapping", "rebuild_spawning")
# A server's state and task from the start of its guest until it gets its new host.
_STARTED = (
    ("active", "rebuild_spawning"),
    ("error", "rebuild_spawning"),
    ("active", None),
)


class ArrivalStep(enum.Enum):
    #: Record that the server runs on this host, as Nova was about to do.
    TAKE_OVER = enum.auto()
    MARK_DONE = enum.auto()
    #: The disks are kept.
    REMOVE_GUEST = enum.auto()
    FREE_ROOM = enum.auto()
    FAIL_SERVER = enum.auto()
    MARK_FAILED = enum.auto()


class RejoinStep(enum.Enum):
    KEEP = enum.auto()
    #: The server is being evacuated, so Nova must not clean up yet.
    WAIT = enum.auto()
    MARK_FAILED = enum.auto()


def end_arrival(
    move: Migration,
    server: ServerRecord | None,
    host: str,
    *,
    has_guest: bool,
    running: bool,
    claim_stands: bool,
) -> list[ArrivalStep]:
    """Return the steps that end an evacuation on which Nova has stopped working.

    A guest that runs is kept, if the evacuation's claim on this host still stands.
    The record is marked as failed last, since the recovery service then tries again.
    """
    step = ArrivalStep
    if move.destination != host:
        return []
    if server and server.host == host:
        return [step.MARK_DONE]
    # Nova frees the room of one that has failed, and the recovery service repeats it.
    still_open = move.status == ARRIVING and claim_stands
    if server and running and still_open and (server.state, server.task) in _STARTED:
        return [step.TAKE_OVER, step.MARK_DONE]
    if server and (move.status not in FAILED or server.task in _AT_WORK or has_guest):
        return [step.REMOVE_GUEST, step.FREE_ROOM, step.FAIL_SERVER, step.MARK_FAILED]
    return [step.MARK_FAILED]


def at_rejoin(
    move: Migration,
    server: ServerRecord,
    moves: Sequence[Migration],
    *,
    destination_up: bool,
) -> RejoinStep:
    """Return what a host that is forced down does about an open move away from it.

    Nova's clean-up takes any open evacuation for a success, and would destroy a server
    that has never left.
    """
    if move.kind != EVACUATION:
        overtaken = any(m.kind == EVACUATION and m.id > move.id for m in moves)
        return RejoinStep.MARK_FAILED if overtaken else RejoinStep.KEEP
    if server.host != move.source:
        return RejoinStep.KEEP
    # Nova clears the task just before it gives the server its new host.
    arriving = move.status == ARRIVING and destination_up
    if arriving or (server.task or "").startswith("rebuild"):
        return RejoinStep.WAIT
    return RejoinStep.MARK_FAILED


def status_after_return(move: Migration, moves: Sequence[Migration]) -> str | None:
    """Return the status that closes an evacuation whose server is back on its source.

    Nova closes only one record for each server at a start. At a later start it would
    destroy the guest for another, and drop its allocation.
    """
    if not any(each.id >= move.id and each.status in ARRIVED for each in moves):
        return None
    return "completed" if move.status == "done" else "error"


def failed_by_conductor(
    last: Migration | None, newest: int, fault: float, actions: Sequence[str]
) -> bool:
    """Return whether an evacuated server's fault is that of an overtaken migration.

    Newest is its newest migration when the evacuation began. Actions are newest first.
    """
    if not (last and last.kind == EVACUATION and last.status in ARRIVED):
        return False
    novas = [each for each in actions if not each.startswith(ENTRY_PREFIX)]
    return last.id <= newest and last.created <= fault and novas[:1] == ["evacuate"]
