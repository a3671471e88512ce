"""What a source host does about a live migration that was interrupted, or never came.

A server without a task can be started on the host that Nova's record names. So each
repair clears the task last, and only where the guest is known to be. No step destroys
a guest or a disk.
"""

import dataclasses
import enum
from collections.abc import Sequence

from nova_uniserver.policy.migrations import (
    ACCEPTED,
    COPYING,
    ENDED,
    FAILED,
    LIVE,
    Migration,
)
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.repair.late_requests import ServerRecord

MIGRATING = "migrating"
#: Seconds after which a message that has not arrived counts as lost.
MESSAGE_TIMEOUT = 30.0


class Ending(enum.Enum):
    """Where Nova stopped working on a migration."""

    #: After the guest had left.
    ARRIVAL = enum.auto()
    #: After a whole rollback, which may still have left the allocation behind.
    ROLLBACK = enum.auto()
    #: At any other point.
    BROKEN = enum.auto()


class SourceGuest(enum.Enum):
    #: Running or paused, as its owner has left it.
    UP = enum.auto()
    #: Paused although it should run, or the other way round.
    SWITCHING = enum.auto()
    OFF = enum.auto()
    UNDEFINED = enum.auto()


class RepairStep(enum.Enum):
    # Each of these two adds a fact to the case, which is then planned again.
    ABORT_COPY = enum.auto()
    QUERY_DESTINATION = enum.auto()

    GIVE_BACK_ROOM = enum.auto()
    MARK_FAILED = enum.auto()
    RECONNECT = enum.auto()
    CLEAR_TASK = enum.auto()

    SET_TASK = enum.auto()
    SWITCH_PORTS = enum.auto()
    DISCONNECT = enum.auto()
    TELL_DESTINATION = enum.auto()
    #: The guest has died with its destination, and is recovered only from there.
    RECORD_DESTINATION = enum.auto()
    RELEASE_ROOM = enum.auto()
    MARK_COMPLETED = enum.auto()


@dataclasses.dataclass(frozen=True, slots=True)
class InterruptedMigration:
    migration: Migration
    server: ServerRecord | None
    #: None if a killed service has left it.
    ending: Ending | None = None
    #: Another move has taken its place, or a later request is still being scheduled.
    superseded: bool = False
    contested: bool = False
    #: A request that was given up may have cleared the task, by failing late.
    request_given_up: bool = False
    destination_down: bool = False
    guest: SourceGuest | None = None
    runs_on_destination: bool | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class RepairPlan:
    steps: Sequence[RepairStep] = ()
    #: None if there is nothing to report.
    reason: Reason | None = None
    #: The server stays on the source.
    stays: bool = False
    #: Nothing can be done yet.
    waits: bool = False


def repair(case: InterruptedMigration) -> RepairPlan:
    """Return the steps that finish or undo the migration."""
    move, server, step = case.migration, case.server, RepairStep
    if server is None:
        return RepairPlan([step.RELEASE_ROOM])
    if server.host == move.destination:
        return RepairPlan([step.RELEASE_ROOM, step.MARK_COMPLETED])
    if server.host != move.source:
        return RepairPlan()
    if case.superseded:
        return RepairPlan(stays=True)
    # Otherwise a server without a task is one that an operator has taken over.
    reset_is_harmless = case.ending or move.status == ACCEPTED or case.request_given_up
    tasks = (MIGRATING, None) if reset_is_harmless else (MIGRATING,)
    # After a whole rollback, a task is the next migration's.
    if server.task not in tasks or case.ending is Ending.ROLLBACK:
        steps = [step.GIVE_BACK_ROOM] if move.status in FAILED else []
        return RepairPlan(steps, stays=True)
    if case.ending is Ending.ARRIVAL:
        return _finish(case, server)
    return _follow_guest(case, server) if move.status in COPYING else _undo(case)


def _follow_guest(case: InterruptedMigration, server: ServerRecord) -> RepairPlan:
    """Plan for a copy that may have got through, since it outlives the service."""
    undefined = case.guest is SourceGuest.UNDEFINED
    if case.guest is None:
        return RepairPlan([RepairStep.ABORT_COPY])
    if case.guest is SourceGuest.UP:
        return _undo(case)
    if case.guest is SourceGuest.SWITCHING:
        why = Reason("in_switchover", "the guest may be in its switchover or post-copy")
    # Shut off here proves nothing: the host may have died after the switchover.
    elif (undefined and case.destination_down) or case.runs_on_destination:
        return _finish(case, server)
    elif case.runs_on_destination is None:
        return RepairPlan([RepairStep.QUERY_DESTINATION])
    elif server.state == "paused":
        why = Reason("guest_paused", "the destination cannot report a paused guest")
    elif undefined:
        why = Reason("guest_missing", "the guest is not here, and does not run there")
    else:
        return _undo(case)
    return RepairPlan(reason=why, waits=True)


def _finish(case: InterruptedMigration, server: ServerRecord) -> RepairPlan:
    step = RepairStep
    steps = [
        *([] if server.task else [step.SET_TASK]),
        *(step.SWITCH_PORTS, step.DISCONNECT),
        step.RECORD_DESTINATION if case.destination_down else step.TELL_DESTINATION,
        *(step.RELEASE_ROOM, step.MARK_COMPLETED),
    ]
    return RepairPlan(steps, Reason("guest_arrived", "the guest runs there"))


def _undo(case: InterruptedMigration) -> RepairPlan:
    if case.contested:
        # The task may be that request's. The host refuses it, so it soon fails.
        return RepairPlan(waits=True)
    why = Reason("guest_stayed", "the guest did not get there")
    if not case.migration.destination:
        why = Reason("never_placed", "it was never placed")
    # A destination that is still at work reads the status, and rewrites the mappings.
    step = RepairStep
    steps = [step.GIVE_BACK_ROOM, step.MARK_FAILED, step.RECONNECT, step.CLEAR_TASK]
    return RepairPlan(steps, why, stays=True)


def is_unplaced(move: Migration) -> bool:
    """Return whether it is a live migration that has never touched the guest."""
    return move.kind == LIVE and not move.destination


def came_to_nothing(move: Migration) -> bool:
    """Return whether it is a live migration that failed before it had a destination."""
    return is_unplaced(move) and move.status in FAILED


def is_superseded(number: int, moves: Sequence[Migration]) -> bool:
    """Return whether a later move has taken the place of the migration with this id."""
    return any(move.id > number and not is_unplaced(move) for move in moves)


def is_being_scheduled(move: Migration, now: float, timeout: float) -> bool:
    """Return whether a conductor may still work on this live migration."""
    return (move.kind, move.status) == (LIVE, ACCEPTED) and now - move.created < timeout


def lost_request(
    move: Migration | None, waited: float, now: float, timeout: float, *, guest_up: bool
) -> Reason | None:
    """Return why to give up the request for a MIGRATING server, or None to wait.

    The host does no work on the server, whose last live migration from there has not
    changed for the seconds waited. The conductor gives the scheduler the timeout.
    """
    if waited < MESSAGE_TIMEOUT:
        return None
    if move is None or move.status in ENDED:
        # If that record is the request's after all, the guest may have left.
        lost = Reason("request_lost", "the conductor has not recorded it")
        return lost if guest_up else None
    if move.status != ACCEPTED:
        return None
    if move.destination:
        return Reason("order_lost", "the order to begin it has not arrived")
    if is_being_scheduled(move, now, timeout + MESSAGE_TIMEOUT):
        return None
    return Reason("scheduling_lost", "the conductor has not finished scheduling it")
