"""Decides what becomes of each server of a fenced host. moves.py decides the order.

Nova's records of a server's actions and migrations are the only memory.
"""

import dataclasses
import enum
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nova_uniserver.policy import capabilities
from nova_uniserver.policy.capabilities import Environment, Features, Obstacle
from nova_uniserver.policy.migrations import ARRIVED, EVACUATION, RESIZES, Migration
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery.moves import PLACING_TIME
from nova_uniserver.policy.recovery.restore import NEUTRAL, Requester, ServerAction
from nova_uniserver.policy.scheduling import refusals

#: The status of an evacuation that has failed in an outage of Neutron, Cinder or Ceph.
POSTPONED = "cancelled"
#: The actions that a host may leave unfinished when it dies.
POWER_REQUESTS = ("stop", "pause", "suspend", "start", "reboot", "unpause", "resume")
_GOING_OFF = ("powering-off", "suspending", "pausing", "shelving")
_NOTHING_TO_SAVE = ("deleted", "soft-delete", "shelved", "shelved_offloaded")
_FROZEN = ("paused", "suspended")
_STOPS = ("stop", "pause", "suspend")
#: The tasks in which Nova may have renamed the server's folder.
DISKS_IN_TRANSIT = (
    "resize_migrating",
    "resize_migrated",
    "resize_finish",
    "resize_reverting",
)
_CLOCK_SKEW = 60.0
_COMING_ON = ("powering-on", "reboot", "unpausing", "resuming")
_POWER_ACTIONS = (*POWER_REQUESTS, "create", "unshelve", "unrescue", "restore")


@dataclasses.dataclass(frozen=True)
class EvacuationSettings:
    max_attempts: int
    retry_interval: float
    max_retry_interval: float
    timeout: float
    evacuate_stopped: bool
    rebuild_local_disks: bool


@dataclasses.dataclass(frozen=True, slots=True)
class EvacuationCase:
    host: str
    #: When the host's recovery began.
    since: float
    rank: Rank
    #: Nova's vm_state and task_state.
    state: str
    task: str | None
    #: Whether the host's last word was that the guest is off.
    off: bool
    local_disk: bool
    #: Both newest first. An active server without a task can be judged without.
    actions: Sequence[ServerAction] = ()
    moves: Sequence[Migration] = ()
    #: The message of its fault, if the scheduler has refused our last try.
    fault: str = ""
    #: A request may wait in the queue of a host that would carry it out on its return.
    live_request: bool = False
    features: Features = dataclasses.field(default_factory=Features)
    environment: Environment = dataclasses.field(default_factory=Environment)
    #: Whether this Nova can, on request, leave an evacuated server stopped.
    can_arrive_stopped: bool = False
    #: Whether it is known to have no disk in its folder. Read only during a resize.
    disks_outside_folder: bool = False
    #: Why it cannot leave its availability zone, while all of that is lost.
    zone_tie: Reason | None = None


class WantedPower(enum.Enum):
    """The state that a server must end in, although Nova's record does not show it."""

    START = enum.auto()
    STOP = enum.auto()


class EvacuationNeed(enum.Enum):
    NOTHING = enum.auto()
    #: It stays, and an operator should know.
    STRAND = enum.auto()
    EVACUATE = enum.auto()
    #: Nova evacuates no server whose resize awaits confirmation.
    CONFIRM = enum.auto()
    #: An evacuation has been requested, and has no room yet.
    SCHEDULING = enum.auto()
    STARTING = enum.auto()

    @property
    def awaits_try(self) -> bool:
        return self in (self.EVACUATE, self.CONFIRM)

    @property
    def wants_room(self) -> bool:
        return self.awaits_try or self is EvacuationNeed.SCHEDULING


class EvacuationVerdict(NamedTuple):
    need: EvacuationNeed
    #: Why it is stranded.
    obstacle: Reason | None = None


class Progress(enum.Enum):
    """How far a server that needs a new host is, as reports show it."""

    QUEUED = enum.auto()
    RETRYING = enum.auto()
    MOVING = enum.auto()
    #: The scheduler takes so long that the other servers stop waiting for it.
    SLOW = enum.auto()
    STRANDED = enum.auto()


class EvacuationStep(enum.Enum):
    CONFIRM = enum.auto()
    REPAIR_ALLOCATION = enum.auto()
    RESET = enum.auto()
    EVACUATE = enum.auto()
    EVACUATE_STOPPED = enum.auto()


class HostNeed(enum.Enum):
    NOTHING = enum.auto()
    RELEASE = enum.auto()
    EVACUATE = enum.auto()


def judge_host(stage: str, *, forced_down: bool, beating: bool) -> HostNeed:
    """Return what a host needs at this stage of its recovery record."""
    if beating and stage != "fencing":
        return HostNeed.RELEASE
    return HostNeed.EVACUATE if stage == "off" and forced_down else HostNeed.NOTHING


def will_be_evacuated(
    *, recovering: bool, forced_down: bool, responsive: bool, left_alone: bool
) -> bool:
    """Return whether the servers of a host that is down need room, now or later."""
    if forced_down:
        return recovering
    # The guests of a host that answers still run.
    return not responsive and (recovering or not left_alone)


def host_obstacle(*, fenced: bool, paused: bool) -> Reason | None:
    """Return why no server of a host that is down is evacuated yet."""
    if not fenced:
        return Reason("host_not_fenced", "its host is down, but is not fenced")
    return Reason("host_paused", "its host is paused") if paused else None


def judge(
    case: EvacuationCase,
    dead: Collection[str],
    now: float,
    settings: EvacuationSettings,
    dropping: Collection[str] = (),
) -> EvacuationVerdict:
    """Return what the server needs.

    Dead are the hosts that have been fenced. Dropping are silent hosts that will drop
    a request if it has been repeated by the time that they receive it.
    """
    if case.state in _NOTHING_TO_SAVE or (case.task or "").endswith("deleting"):
        return EvacuationVerdict(EvacuationNeed.NOTHING)
    if need := under_way(case, dead, now, settings, dropping):
        return EvacuationVerdict(need)
    if why := _state_obstacle(case):
        return EvacuationVerdict(EvacuationNeed.STRAND, why)
    # Nova refuses a start until the stop has ended, which only a new host can do.
    stopped = not ran(case) and wish(case) is not WantedPower.STOP
    # Nova stops it again only if it is not in ERROR.
    movable = settings.evacuate_stopped and (case.state, case.task) == ("stopped", None)
    if stopped and not movable:
        if case.state != "error" or not _our_tries(case):
            return EvacuationVerdict(EvacuationNeed.NOTHING)
        why = Reason("would_start", "its evacuation failed, and another would start it")
    if why := why or _server_obstacle(case, settings):
        return EvacuationVerdict(EvacuationNeed.STRAND, why)
    if case.state == "resized" and case.task != "resize_reverting":
        return EvacuationVerdict(EvacuationNeed.CONFIRM)
    return EvacuationVerdict(EvacuationNeed.EVACUATE)


def _state_obstacle(case: EvacuationCase) -> Reason | None:
    """Return why a server cannot be taken out of its state, or out of its resize."""
    if obstacle := capabilities.evacuation_state(case.state):
        return obstacle.reason
    if case.state in _FROZEN and not (case.can_arrive_stopped and wish(case)):
        return Obstacle(case.state).reason
    if case.task in DISKS_IN_TRANSIT and not case.disks_outside_folder:
        return Reason("disks_in_transit", "a resize has begun to move its disks")
    # Within a cell, a server gets these tasks only together with its new host.
    handed_over = case.task in ("resize_migrated", "resize_finish")
    resize = next((move for move in case.moves if move.kind in RESIZES), None)
    if handed_over and not (resize and resize.destination == case.host):
        return Reason(
            "cross_cell_resize", "a resize to another cell may start it there"
        )
    return None


def _server_obstacle(
    case: EvacuationCase, settings: EvacuationSettings
) -> Reason | None:
    if case.rank.exempt:
        return Obstacle.EXEMPT.reason
    if case.live_request:
        text = "its host runs stock Nova or an older release, and would act on its"
        return Reason("request_queued", f"{text} request ({case.task}) when it returns")
    if obstacle := capabilities.evacuate(
        case.features,
        case.environment,
        local_disk=case.local_disk,
        may_lose_data=settings.rebuild_local_disks,
    ):
        return obstacle.reason
    if case.zone_tie:
        return case.zone_tie
    if (count := failures(case)) >= settings.max_attempts:
        return Reason("too_many_failures", f"its evacuation has failed {count} times")
    return None


def progress(
    case: EvacuationCase,
    verdict: EvacuationVerdict,
    now: float,
    settings: EvacuationSettings,
    *,
    is_due: bool,
    silent: Collection[str] = (),
) -> tuple[Progress, Reason]:
    """Return how far a server's evacuation is. Only one that is MOVING takes a slot.

    Silent are the hosts that have no heartbeat, and are not fenced.
    """
    if verdict.obstacle:
        return Progress.STRANDED, verdict.obstacle
    if verdict.need.awaits_try:
        return _between_tries(case, settings, is_due=is_due)
    age = now - next(each.time for each in case.actions if each.name == "evacuate")
    if verdict.need is EvacuationNeed.SCHEDULING:
        if age >= PLACING_TIME:
            text = "the scheduler evicts for it, or its request got lost"
            return Progress.SLOW, Reason("scheduling", text)
    elif hosts := sorted(destinations(case).intersection(silent)):
        text = f"host {hosts[0]} may yet start it, and is silent but not fenced"
        return Progress.STRANDED, Reason("destination_silent", text)
    elif age >= settings.timeout:
        text = "its evacuation does not end, and may yet start it"
        return Progress.STRANDED, Reason("evacuation_stuck", text)
    return Progress.MOVING, Reason("evacuation_under_way", "it is being evacuated")


def _between_tries(
    case: EvacuationCase, settings: EvacuationSettings, *, is_due: bool
) -> tuple[Progress, Reason]:
    tries, moves, count = _our_tries(case), open_moves(case), failures(case)
    if tries and moves[0].status == POSTPONED:
        text = "Neutron, Cinder or Ceph did not answer its new host"
        return Progress.RETRYING, Reason("backend_outage", text)
    # In a busy cloud the next try is due by the time that the last has ended.
    if not is_due or turned_away(case):
        no_room = not tries or any(m.status == "error" for m in moves[: len(tries)])
        # Nova may still be writing the fault that has the scheduler's reason.
        if no_room and (refused(case) or not spoiled(case)):
            default = f"{refusals.NO_ROOM} for it and passes Nova's checks yet"
            text = refusals.rule_in(case.fault) or default
            return Progress.STRANDED, Reason("no_valid_host", text)
        if not (no_room or count):
            text = "its evacuation reached no host"
            return Progress.RETRYING, Reason("request_lost", text)
    if count:
        text = f"{count} of at most {settings.max_attempts} evacuations have failed"
        return Progress.RETRYING, Reason("evacuation_failed", text)
    return Progress.QUEUED, Reason("queued", "its turn to be evacuated has not come")


def plan_try(
    case: EvacuationCase,
    need: EvacuationNeed,
    dead: Collection[str],
    now: float,
    settings: EvacuationSettings,
) -> dict[EvacuationStep, Reason]:
    """Return the steps of one try, in order. A successor may start over after any."""
    confirm = need is EvacuationNeed.CONFIRM
    if confirm and not _being_confirmed(case, dead, now, settings):
        why = Reason("resize_unconfirmed", "Nova would not evacuate it before")
        return {EvacuationStep.CONFIRM: why}
    if need is not EvacuationNeed.EVACUATE:
        return {}
    why = Reason("host_off", f"host {case.host} is off")
    stop = wish(case) is WantedPower.STOP
    steps = {EvacuationStep.REPAIR_ALLOCATION: why} if broken_moves(case) else {}
    if needs_reset(case):
        text = f"it must {'stop' if stop else 'run'} after its evacuation"
        steps[EvacuationStep.RESET] = Reason("wrong_state", text)
    last = EvacuationStep.EVACUATE_STOPPED if stop else EvacuationStep.EVACUATE
    return steps | {last: why}


def _being_confirmed(
    case: EvacuationCase,
    dead: Collection[str],
    now: float,
    settings: EvacuationSettings,
) -> bool:
    """Return whether the source of the server's resize may still confirm it."""
    request = next((a.time for a in case.actions if a.name == "confirmResize"), 0.0)
    return now - request < settings.timeout and any(
        move.status == "confirming" and move.source not in dead
        for move in case.moves[:1]
    )


def may_be_queued(task: str | None) -> bool:
    """Return whether the task's request would do harm after the server has moved."""
    resizing = ("resize_migrated", "resize_reverting")
    return (task or "").startswith(
        (*_COMING_ON, *resizing, "powering-off", "suspending", "rescuing", "shelving")
    )


def under_way(
    case: EvacuationCase,
    dead: Collection[str],
    now: float,
    settings: EvacuationSettings,
    dropping: Collection[str] = (),
) -> EvacuationNeed | None:
    """Return how far its last evacuation is, or None if it has ended or never will."""
    request = next((a for a in case.actions if a.name in ("evacuate", "rebuild")), None)
    if not request or request.name != "evacuate":
        return None
    late = now - request.time >= settings.timeout
    if (
        not late
        and (case.task or "").startswith("rebuild")
        and any(
            last.status in ("failed", POSTPONED) and last.destination not in dead
            for last in case.moves[:1]
        )
    ):
        # That host is still tidying up, and would clear the next try's task.
        return EvacuationNeed.STARTING
    if request.failed:
        return None
    moves = _unfinished_evacuations(case)
    if any(m.status != "accepted" and m.destination not in dead for m in moves):
        # However long it takes: only that host knows whether it may still start.
        return EvacuationNeed.STARTING
    # Stock Nova may carry it out under a live migration's record, which then shows
    # only a destination.
    if (
        moves
        and any(
            m.kind != EVACUATION
            and m.status == "accepted"
            and m.destination not in (None, *dead)
            for m in open_moves(case)
        )
        and not (late and case.task in (None, "rebuilding"))
    ):
        return EvacuationNeed.STARTING
    if late or case.task != "rebuilding":
        return None
    if moves and all(m.destination in dead or m.destination in dropping for m in moves):
        return None
    placed = moves and all(move.destination for move in moves)
    return EvacuationNeed.STARTING if placed else EvacuationNeed.SCHEDULING


def destinations(case: EvacuationCase) -> set[str]:
    """Return the hosts that may be working on an evacuation of the server."""
    return {m.destination for m in _unfinished_evacuations(case) if m.destination}


def _unfinished_evacuations(case: EvacuationCase) -> list[Migration]:
    return [m for m in open_moves(case) if m.kind == EVACUATION and m.unfinished]


def last_power_action(actions: Sequence[ServerAction]) -> ServerAction | None:
    """Return the newest action that starts or stops the guest, and has not failed."""
    return next((a for a in actions if a.name in _POWER_ACTIONS and not a.failed), None)


def wish(case: EvacuationCase) -> WantedPower | None:
    """Return whether its evacuation must start or stop the server.

    Our reset and our evacuation overwrite its state and its task, but not its actions.
    """
    if (case.task or "").startswith(_COMING_ON):
        return WantedPower.START
    return _open_request(case) or (WantedPower.STOP if _moves_stopped(case) else None)


def _moves_stopped(case: EvacuationCase) -> bool:
    """Return whether the guest is to stay off, but its server is of no use as it is.

    Only its actions count as evidence, since only they outlast a reset.
    """
    last, task = last_power_action(case.actions), case.task or ""
    if not (case.can_arrive_stopped and last and _left_off(case)):
        return False
    if case.state in _FROZEN or task in ("pausing", "suspending"):
        return True
    if task.startswith("resize"):
        return case.off
    reset = any(
        (each.name, each.by) == ("resetState", Requester.US)
        and each.time >= case.since - _CLOCK_SKEW
        for each in case.actions[: case.actions.index(last)]
    )
    at_rest = case.state == "stopped" and not task
    return not at_rest and (reset or bool(_our_tries(case)))


def _left_off(case: EvacuationCase) -> bool:
    """Return whether its actions say that the guest is not meant to run."""
    last = last_power_action(case.actions)
    if last is None:
        return False
    return last.keep_stopped or (last.name in _STOPS and not _called_off(last, case))


def _open_request(case: EvacuationCase) -> WantedPower | None:
    """Return the request to start or stop the server that no host has carried out."""
    last = last_power_action(case.actions)
    if not (last and last.unfinished):
        return None
    if last.name == "stop" and case.task == "powering-off":
        return WantedPower.STOP
    since = case.actions[: case.actions.index(last)]
    evacuations = sum(each.name == "evacuate" for each in since)
    if evacuations > sum(move.kind == EVACUATION for move in open_moves(case)):
        # One of them has carried it out.
        return None
    if any(each.by is not Requester.US and each.name not in NEUTRAL for each in since):
        return None
    if last.name not in _STOPS:
        return WantedPower.START
    # Some releases do not record that an operator has reset the server.
    return WantedPower.STOP if any(each.by is Requester.US for each in since) else None


def needs_reset(case: EvacuationCase) -> bool:
    """Return whether Nova, given this state, would end an evacuation against the wish.

    It stops a server that was stopped, starts one that was in ERROR, and refuses one
    that is paused, suspended or resized.
    """
    contrary = ((WantedPower.START, "stopped"), (WantedPower.STOP, "error"))
    return case.state in (*_FROZEN, "resized") or (wish(case), case.state) in contrary


def ran(case: EvacuationCase) -> bool:
    """Return whether its owner wants it to run."""
    if wanted := wish(case):
        return wanted is WantedPower.START
    if (case.task or "").startswith(_GOING_OFF):
        shelve = next((a for a in case.actions if a.name == "shelve"), None)
        victim = (
            shelve is not None and shelve.by is Requester.US and not shelve.keep_stopped
        )
        return victim and (case.task or "").startswith("shelving")
    if case.state != "error":
        return case.state != "stopped" and not case.off
    # A failed evacuation overwrites what the host last said.
    return not (_left_off(case) if _our_tries(case) else case.off)


def open_moves(case: EvacuationCase) -> Sequence[Migration]:
    """Return the server's migrations since it last arrived anywhere."""
    for index, move in enumerate(case.moves):
        # After a lost evacuation Nova finishes the old record, not the new one.
        elsewhere = move.kind == EVACUATION and move.source != case.host
        if move.status in (*ARRIVED, "reverted") or elsewhere:
            return case.moves[:index]
    return case.moves


def broken_moves(case: EvacuationCase) -> Sequence[Migration]:
    """Return the moves that may still hold room for the server.

    A resize holds it beyond the arrival, until it has been confirmed or reverted.
    """
    moves = open_moves(case)
    arrival = case.moves[len(moves) : len(moves) + 1]
    return [*moves, *(move for move in arrival if move.kind in RESIZES)]


def possible_copies(case: EvacuationCase) -> dict[str, bool]:
    """Return the other hosts that may hold a copy, each with whether it takes proof.

    Nova has tidied up after a move that failed, unless it failed at the very end.
    """
    hosts: dict[str, bool] = {}
    for move in open_moves(case):
        if move.kind in RESIZES and move.destination == case.host:
            # Its source has shut the guest down before it handed the server over. A
            # revert starts it there only while the server has the revert's task.
            continue
        for host in (move.source, move.destination):
            if host and host != case.host:
                hosts[host] = hosts.get(host, False) or move.unfinished
    return hosts


def failures(case: EvacuationCase) -> int:
    """Return how many of our evacuations have failed on a host, or died with it.

    One that found no room, or met an outage on its way, says nothing about the server.
    """
    moves = [move for move in open_moves(case) if move.kind == EVACUATION]
    return sum(
        m.status in ("failed", "pre-migrating") for m in moves[: len(_our_tries(case))]
    )


def waits_for_free_room(case: EvacuationCase) -> bool:
    """Return whether its first try is put off until placement shows room for it."""
    return not (_our_tries(case) or ran(case))


def depends_on_room(case: EvacuationCase) -> bool:
    """Return whether the room that placement shows decides when a try is due."""
    return turned_away(case) or waits_for_free_room(case)


def refused(case: EvacuationCase) -> bool:
    """Return whether the scheduler has found no host for our last try."""
    return turned_away(case) and open_moves(case)[0].status == "error"


def turned_away(case: EvacuationCase) -> bool:
    """Return whether our last try has ended before any host worked on it."""
    tries, last = _our_tries(case), next(iter(open_moves(case)), None)
    worked_on = last is None or last.status in ("failed", POSTPONED)
    return bool(tries and tries[0].failed and not worked_on)


def due(
    case: EvacuationCase,
    room: bool,
    new_room: bool,
    now: float,
    settings: EvacuationSettings,
) -> bool:
    """Return whether a try is due. One that finds no room ends in ERROR."""
    tries = _our_tries(case)
    if not tries:
        # Only the scheduler knows for sure, and it may evict. That is not worth it
        # for a server that stays off.
        return room or not waits_for_free_room(case)
    refused = turned_away(case)
    if refused and new_room:
        return True
    delay = settings.retry_interval * 2.0 ** min(len(tries) - 1, 32)
    if refused and not (room or case.rank.high):
        delay = settings.max_retry_interval
    return now - tries[0].time >= min(delay, settings.max_retry_interval)


def holds_its_host(case: EvacuationCase, dead: Collection[str]) -> str | None:
    """Return how to end a broken evacuation that keeps a host from starting guests."""
    for move in _unfinished_evacuations(case):
        if move.status != "accepted" and move.destination not in dead:
            return f"restart the compute service on {move.destination}"
        if (case.task or "").startswith("rebuild") and not spoiled(case):
            return "reset its state"
    return None


def spoiled(case: EvacuationCase) -> bool:
    """Return whether only our evacuation has left it in ERROR or in a task."""
    unsound = case.state == "error" or (case.task or "").startswith("rebuild")
    return bool(unsound and _our_tries(case) and (ran(case) or wish(case)))


def _called_off(request: ServerAction, case: EvacuationCase) -> bool:
    """Return whether an operator has reset the server before a host could do this."""
    since = case.actions[: case.actions.index(request)]
    resets = (a for a in since if a.name == "resetState" and a.by is not Requester.US)
    return request.unfinished and any(resets)


def _our_tries(case: EvacuationCase) -> list[ServerAction]:
    """Return our evacuations in this recovery, newest first."""
    count = sum(move.kind == EVACUATION for move in open_moves(case))
    tries = [each for each in case.actions if each.name == "evacuate"][:count]
    return [
        a for a in tries if a.by is Requester.US and a.time >= case.since - _CLOCK_SKEW
    ]
