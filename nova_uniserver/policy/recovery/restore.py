"""Decides how to restore or repair a server that we have shelved, or tried to.

Nova's record of the server's actions is the only memory.
"""

import dataclasses
import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence

from nova_uniserver.policy.reasons import Reason

#: The seconds for which an eviction makes the next restore of that server later.
MEMORY = 86400.0
#: The seconds after which a victim's task counts as stuck, or a lost shelve as gone.
STUCK = 3600.0
#: Actions that say nothing about whether the owner wants the guest to run.
NEUTRAL = frozenset({"lock", "unlock"})
#: The scheduler's own entries among a server's actions begin with this.
ENTRY_PREFIX = "uniserver_"
#: The entries that it writes before it shelves a victim. The second follows if it finds
#: the victim's guest off.
EVICT_ENTRY, KEEP_STOPPED_ENTRY = "uniserver_evict", "uniserver_keep_stopped"
#: How often we request the stop of a victim that must not run.
STOP_ATTEMPTS = 3

_STARTS = ("start", "reboot", "unpause", "resume", "unrescue", "restore")
_STOPS = ("stop", "pause", "suspend")
# With any other request, somebody else takes over the decision whether the guest runs.
_KEEP_POWER = NEUTRAL | {
    *("attach_volume", "detach_volume", "extend_volume", "swap_volume"),
    *("attach_interface", "detach_interface", "createImage", "createBackup"),
    *("live-migration", "migrate", "confirmResize"),
}


@dataclasses.dataclass(frozen=True)
class RecoverySettings:
    interval: float
    restore_delay: float
    max_restore_delay: float
    #: Seconds after which a shelve that has not begun counts as lost.
    lost_after: float


class Requester(enum.Enum):
    US = enum.auto()
    #: As when it finds that a guest is off, and marks the server stopped.
    NOVA = enum.auto()
    SOMEONE = enum.auto()


@dataclasses.dataclass(frozen=True, slots=True)
class ServerAction:
    name: str
    by: Requester
    time: float
    failed: bool = False
    #: No host has carried it out. Known only for the last request to start or stop.
    unfinished: bool = False
    #: After this action we still owe it to the owner that the guest does not run: it
    #: was off when we evicted it.
    keep_stopped: bool = False


@dataclasses.dataclass(frozen=True, slots=True)
class VictimCase:
    #: Nova's vm_state and task_state.
    state: str
    task: str | None
    #: Newest first.
    actions: Sequence[ServerAction]
    locked: bool = False
    #: When it left its host, which can be long after its shelve began. For one that
    #: is still there, when it last changed.
    left: float = 0.0


@dataclasses.dataclass(frozen=True, slots=True)
class RoomDemand:
    """Where a server that waits for its evacuation or its drain could go."""

    #: The hosts that have room for it now.
    ready: frozenset[str]
    #: If there are none, the hosts that will have room once more servers have left.
    too_full: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True, slots=True)
class Victim:
    """An evicted server, with the room that placement shows for it."""

    id: str
    priority: int
    case: VictimCase
    #: Those with room, counting what later arrivals of lower priority would give up.
    hosts: frozenset[str]
    has_free_room: bool
    #: A host has gained room since its last try.
    has_new_room: bool = False
    #: Nova's API has refused its last request.
    not_before: float = 0.0


class VictimNeed(enum.Enum):
    NOTHING = enum.auto()
    #: Something may be needed later.
    WAIT = enum.auto()
    OFFLOAD = enum.auto()
    RESTORE = enum.auto()
    RESTART = enum.auto()
    #: It was off when it was evicted, and Nova now takes it for running.
    STOP = enum.auto()
    #: It is paused or suspended, but our failed shelve has shut its guest down. Nova
    #: stops only an active server.
    RESET = enum.auto()
    #: Its shelve has been going on for long, and may be lost.
    CHECK_SHELVE = enum.auto()
    #: Our restart, restore or stop failed.
    ALERT = enum.auto()


_SHELVE_FAILED = Reason("shelve_failed", "our shelve of it failed")
START_FAILED = Reason("start_failed", "Nova has failed to start it")
_REPAIRS = {
    VictimNeed.OFFLOAD: Reason("not_offloaded", "we have shelved it"),
    VictimNeed.RESTART: _SHELVE_FAILED,
    VictimNeed.STOP: Reason("was_stopped", "it did not run when it was evicted"),
    VictimNeed.RESET: _SHELVE_FAILED,
}


def without_entries(actions: Sequence[ServerAction]) -> list[ServerAction]:
    """Return the actions without the scheduler's entries, and with keep_stopped set.

    Both lists are newest first. The owner may start or stop the server while the
    scheduler reads it, so a request after the first entry outranks the second.
    """
    found: list[ServerAction] = []
    owed = seen_off = False
    requested_off: bool | None = None
    for each in reversed(actions):
        if each.name == EVICT_ENTRY:
            seen_off, requested_off = False, None
        seen_off |= each.name == KEEP_STOPPED_ENTRY
        if each.name.startswith(ENTRY_PREFIX):
            continue
        if each.name == "shelve" and each.by is Requester.US:
            # It may be evicted again before we have stopped it.
            owed = (seen_off or owed) if requested_off is None else requested_off
        elif not each.failed:
            if each.name in (*_STARTS, *_STOPS):
                requested_off = each.name in _STOPS
            if each.name == "stop" or (
                each.by is Requester.SOMEONE and each.name not in _KEEP_POWER
            ):
                owed = False
        found.append(dataclasses.replace(each, keep_stopped=True) if owed else each)
    return found[::-1]


def keep_stopped(actions: Sequence[ServerAction]) -> bool:
    """Return whether the server is a victim whose guest must not be started."""
    return bool(actions) and actions[0].keep_stopped


def need(case: VictimCase, now: float, settings: RecoverySettings) -> VictimNeed:
    """Return what an eviction has left to be done for the server."""
    shelve, since = _last_shelve(case.actions)
    if shelve is None or shelve.by is not Requester.US:
        return VictimNeed.NOTHING
    if case.state in ("shelved", "shelved_offloaded"):
        if case.task or case.locked:
            return VictimNeed.WAIT
        # Unshelved in place, a server whose offload broke off would lose its disk.
        return VictimNeed.OFFLOAD if case.state == "shelved" else VictimNeed.RESTORE
    if keep_stopped(case.actions) and (stop := _need_to_stop(case, shelve, since)):
        return stop
    since = [a for a in since if a.by is not Requester.NOVA and a.name not in NEUTRAL]
    resets = [a for a in since if a.by is Requester.US and a.name == "resetState"]
    if since := [a for a in since if a not in resets]:
        last = since[0]
        broken = last.by is Requester.US and last.name in ("reboot", "unshelve")
        down = case.state == "error" or (last.failed and not case.task)
        return VictimNeed.ALERT if broken and down else VictimNeed.NOTHING
    if case.task:
        late = now - shelve.time >= settings.lost_after
        shelving = case.task.startswith("shelving")
        return VictimNeed.CHECK_SHELVE if late and shelving else VictimNeed.WAIT
    if not shelve.failed:
        # A request that we took for lost may yet arrive, stop the guest and fail.
        # Not every release records the reset.
        due = shelve.time + settings.lost_after
        reset = resets[0].time if resets else max(due, case.left)
        given_up = bool(resets) or now >= due
        return (
            VictimNeed.WAIT if given_up and now - reset < STUCK else VictimNeed.NOTHING
        )
    if shelve.keep_stopped or case.state not in ("active", "stopped", "error"):
        return VictimNeed.NOTHING
    return VictimNeed.WAIT if case.locked else VictimNeed.RESTART


def _need_to_stop(
    case: VictimCase, shelve: ServerAction, since: Sequence[ServerAction]
) -> VictimNeed | None:
    """Return what it takes to have a victim end up stopped, if anything."""
    if case.task or case.state not in ("active", "error", "paused", "suspended"):
        return None
    if case.state == "error" and any(a.name in ("unshelve", "evacuate") for a in since):
        # It may have no disk on its host.
        return None
    if case.state != "active" and not shelve.failed:
        return None
    if sum(a.name == "stop" and a.by is Requester.US for a in since) >= STOP_ATTEMPTS:
        return VictimNeed.ALERT
    if case.locked:
        return VictimNeed.WAIT
    return (
        VictimNeed.RESET if case.state in ("paused", "suspended") else VictimNeed.STOP
    )


def plan_repair(
    case: VictimCase, now: float, settings: RecoverySettings, *, shelve_lost: bool
) -> list[tuple[VictimNeed, Reason]]:
    """Return the steps to take now for a victim that does not just await its restore.

    A shelve is lost if no host has begun it, and it would fail if it still arrived.
    """
    found = need(case, now, settings)
    if found in _REPAIRS:
        return [(found, _REPAIRS[found])]
    if found is VictimNeed.ALERT:
        if case.actions[0].name == "stop":
            return [(found, Reason("stop_failed", "Nova has failed to stop it"))]
        due = _next_restart(case, settings)
        again = [(VictimNeed.RESTART, _SHELVE_FAILED)] if due and now >= due else []
        return [(found, START_FAILED), *again]
    if found is VictimNeed.CHECK_SHELVE and shelve_lost:
        why = Reason("shelve_lost", "our shelve of it never began")
        return [(VictimNeed.RESET, why)]
    began = next((a.time for a in case.actions if a.name not in NEUTRAL), now)
    if found is not VictimNeed.NOTHING and case.task and now - began >= STUCK:
        why = Reason("task_stuck", f"its task {case.task} does not end")
        return [(VictimNeed.ALERT, why)]
    return []


def needs_polling(case: VictimCase, now: float, settings: RecoverySettings) -> bool:
    """Return whether a victim's need may change although its server does not."""
    found = need(case, now, settings)
    if found is VictimNeed.ALERT and _next_restart(case, settings):
        return True
    # Nova marks a failed stop as failed only after it has cleared the task.
    stopping = case.state != "stopped" and any(
        (last.name, last.by, last.failed) == ("stop", Requester.US, False)
        and now - last.time < STUCK
        for last in case.actions[:1]
    )
    # An unlock changes the server.
    locked = case.locked and not case.task
    return stopping or not (locked or found in (VictimNeed.NOTHING, VictimNeed.ALERT))


def _next_restart(case: VictimCase, settings: RecoverySettings) -> float | None:
    """Return when to restart a victim again, or None unless only our restarts failed.

    The outage that has broken its shelve usually breaks the first restart too.
    """
    shelve, since = _last_shelve(case.actions)
    since = [a for a in since if a.by is not Requester.NOVA and a.name not in NEUTRAL]
    tries = [a for a in since if a.by is not Requester.US or a.name != "resetState"]
    if not (shelve and shelve.failed and tries) or case.task or case.locked:
        return None
    if any((a.name, a.by) != ("reboot", Requester.US) for a in tries):
        return None
    return tries[0].time + _delay(len(tries), settings)


def evicted_at(case: VictimCase) -> float:
    """Return when the server's last shelve was requested."""
    shelve, _ = _last_shelve(case.actions)
    return shelve.time if shelve else 0.0


def is_near(case: VictimCase, now: float, settings: RecoverySettings) -> bool:
    """Return whether the restore is due, or so soon that room is kept for it."""
    return restore_due(case, settings) - now <= settings.restore_delay


def in_order(
    victims: Iterable[Victim], now: float, settings: RecoverySettings
) -> Iterator[tuple[Victim, Reason]]:
    """Yield the victims that are worth a try now: by priority, then longest away first.

    Only the scheduler knows whether room will do, so a try may fail.
    """
    floor = 0
    for each in sorted(victims, key=lambda v: (-v.priority, evicted_at(v.case))):
        case = each.case
        if each.priority < floor or not is_near(case, now, settings):
            continue
        if restore_due(case, settings) > now:
            # The room is kept for it from those of lower priority.
            floor = each.priority if each.hosts else floor
        elif now >= each.not_before and (
            each.has_new_room or now >= try_due(case, bool(each.hosts), settings)
        ):
            yield each, _why_now(each)


def _why_now(victim: Victim) -> Reason:
    if victim.has_free_room:
        return Reason("room_free", "there is room again")
    if victim.hosts:
        return Reason("room_reclaimed", "servers of lower priority have its room")
    return Reason("waited_long", "it has waited long")


def restore_due(case: VictimCase, settings: RecoverySettings) -> float:
    """Return when the restore is due: later with each eviction, against thrashing."""
    last = evicted_at(case)
    evictions = sum(
        each.name == "shelve" and each.by is Requester.US and each.time > last - MEMORY
        for each in case.actions
    )
    return max(last, case.left) + _delay(evictions, settings)


def try_due(case: VictimCase, room: bool, settings: RecoverySettings) -> float:
    """Return when to request the restore, if the room stays as it is.

    Without room it is still requested, rarely: an image can change what counts.
    """
    _, since = _last_shelve(case.actions)
    tries = [a.time for a in since if a.name == "unshelve" and a.by is Requester.US]
    if not room:
        return max([evicted_at(case), *tries]) + settings.max_restore_delay
    return tries[0] + _delay(len(tries), settings) if tries else 0.0


def rival(
    waiting: Mapping[str, RoomDemand], hosts: frozenset[str], roomy: frozenset[str]
) -> str | None:
    """Return one of the waiting servers whose room a victim's restore could take.

    The scheduler may put the victim on any of these hosts. Roomy are those with room
    for the victim and for all the waiting servers together.
    """
    fitting = sum(bool(each.ready) for each in waiting.values())
    for server, each in waiting.items():
        scarce = 0 < len(each.ready) <= fitting and not each.ready & roomy
        # A victim for which placement shows no room may still find some anywhere.
        if each.too_full & hosts or (scarce and (not hosts or each.ready & hosts)):
            return server
    return None


def _delay(times: int, settings: RecoverySettings) -> float:
    doubled = settings.restore_delay * 2.0 ** min(times - 1, 32)
    return min(doubled, settings.max_restore_delay)


def _last_shelve(
    actions: Sequence[ServerAction],
) -> tuple[ServerAction | None, Sequence[ServerAction]]:
    """Return the last shelve, and the actions after it."""
    for index, action in enumerate(actions):
        if action.name == "shelve":
            return action, actions[:index]
    return None, ()
