"""Decides the next step of a host in a roll.

Each stage is stored before its work begins, so that a second run can go on from it.
"""

import dataclasses
import enum
from typing import NamedTuple

from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.reasons import Reason

#: Seconds without progress after which a roll is not resumed, since patches get old.
ABANDONED = 7 * 86400.0
# One change of a service's record may be an operator's edit, or a last heartbeat.
_HEARTBEATS = 2
# The program "uptime" counts whole minutes.
_MINUTE = 60
_BEST_FIRST = (State.RELIABLE, State.UNRELIABLE, State.UNAVAILABLE)
_ENDED = Reason(
    "roll_maintenance_ended", "somebody has ended or taken over its maintenance"
)


class Stage(enum.StrEnum):
    EMPTYING = "emptying"
    RUNNING = "running"
    #: The program has succeeded, and nothing proves a reboot yet.
    REBOOTING = "rebooting"
    #: Only the heartbeats in this stage count as evidence that the host is back.
    RETURNING = "returning"
    DONE = "done"


class ProgramState(enum.Enum):
    RUNNING = enum.auto()
    EXITED = enum.auto()
    #: It has left no exit status, and does not run.
    INTERRUPTED = enum.auto()
    #: Another machine or user has started it.
    UNKNOWN = enum.auto()


@dataclasses.dataclass(frozen=True)
class Health:
    """What a host has published. A host on stock Nova has the defaults."""

    boot_id: str = ""
    state: State = State.RELIABLE
    blind: bool = False


@dataclasses.dataclass(frozen=True)
class Turn:
    """The stored progress of one host."""

    stage: Stage
    #: When the program began, or when the host was done.
    time: float = 0.0
    #: Names the files of the program's run.
    run: str = ""
    before: Health = Health()
    #: Nova has shown the host as down since the program began.
    seen_down: bool = False
    #: How long it took, if no run was interrupted meanwhile.
    seconds: float | None = None


@dataclasses.dataclass(frozen=True)
class HostFacts:
    health: Health = Health()
    #: Why it is in its state.
    diagnosis: str = ""
    #: Why it cannot run servers, such as "it is down".
    trouble: str = ""
    paused: bool = False
    #: Why it is not empty.
    occupied: str = ""
    #: More waiting will not empty it.
    stuck: bool = False
    #: It is in this roll's maintenance.
    in_maintenance: bool = True
    #: This run has resumed its turn, and that maintenance was over by then.
    resumed_without_mark: bool = False
    #: Those seen in this stage, since the host last had trouble or booted.
    heartbeats: int = 0
    #: In seconds. It is read only from a host that publishes no boot id.
    uptime: float | None = None
    program: ProgramState = ProgramState.UNKNOWN
    exit_status: int | None = None
    #: This run has started the program.
    own_program: bool = False
    #: The seconds for which this run has waited in this stage.
    waited: float = 0.0


@dataclasses.dataclass(frozen=True)
class Settings:
    #: The seconds that each stage may take.
    timeout: float
    #: Whether the program reboots its host.
    reboots: bool = True


class Step(NamedTuple):
    stage: Stage
    #: What the host waits for, or why the roll stops.
    reason: Reason | None = None
    failed: bool = False


def next_step(turn: Turn, host: HostFacts, now: float, settings: Settings) -> Step:
    """Return the stage in which a host is from now on."""
    if turn.stage is Stage.EMPTYING:
        step = _while_emptying(host)
    elif turn.stage is Stage.RUNNING:
        step = _while_running(host)
    elif turn.stage is Stage.REBOOTING:
        step = _while_rebooting(turn, host, now, settings)
    else:
        step = _while_returning(turn, host)
    if step.reason and not step.failed and host.waited > settings.timeout:
        text = f"after {settings.timeout:g} s, {step.reason}"
        return Step(step.stage, Reason(step.reason.code, text), failed=True)
    return step


def may_reboot(turn: Turn, now: float) -> bool:
    """Return whether the turn's program may still reboot its host."""
    begun = turn.stage in (Stage.RUNNING, Stage.REBOOTING)
    return begun and now - turn.time <= ABANDONED


def _while_emptying(host: HostFacts) -> Step:
    stage = Stage.EMPTYING
    if not host.in_maintenance:
        return Step(stage, _ENDED, failed=True)
    if host.paused:
        return Step(stage, Reason("roll_paused", "it is paused"))
    if host.occupied:
        return Step(stage, Reason("roll_not_empty", host.occupied), host.stuck)
    # Without heartbeats its boot id may be outdated, and then any would pass for new.
    if why_not := _not_working(host):
        return Step(stage, why_not)
    return Step(Stage.RUNNING)


def _while_running(host: HostFacts) -> Step:
    if host.program is ProgramState.RUNNING:
        # The stage stays, so that no later run starts the program a second time.
        if why := _unsafe_to_reboot(host):
            return Step(Stage.RUNNING, why, failed=True)
        return Step(Stage.RUNNING, Reason("roll_program_runs", "the program runs"))
    if host.program is ProgramState.INTERRUPTED and host.own_program:
        why = Reason("roll_program_failed", "the program has been killed")
        return Step(Stage.EMPTYING, why, failed=True)
    if host.program is ProgramState.INTERRUPTED:
        return Step(Stage.EMPTYING)
    if host.program is ProgramState.UNKNOWN:
        text = (
            "another machine or user has started its program; make sure that the "
            "program has ended, since the next run starts it again"
        )
        return Step(Stage.EMPTYING, Reason("roll_program_unknown", text), failed=True)
    if host.exit_status:
        text = f"the program exited with status {host.exit_status}"
        return Step(Stage.EMPTYING, Reason("roll_program_failed", text), failed=True)
    return Step(Stage.REBOOTING)


def _while_rebooting(
    turn: Turn, host: HostFacts, now: float, settings: Settings
) -> Step:
    if not settings.reboots or _has_rebooted(turn, host, now):
        return Step(Stage.RETURNING)
    if host.resumed_without_mark:
        return Step(Stage.EMPTYING)
    if why := _unsafe_to_reboot(host):
        stage = Stage.REBOOTING if host.in_maintenance else Stage.EMPTYING
        return Step(stage, why, failed=True)
    if host.trouble:
        return Step(Stage.REBOOTING, Reason("roll_host_down", host.trouble))
    text = "it has not rebooted (if the program reboots nothing, use --no-reboot)"
    return Step(Stage.REBOOTING, Reason("roll_not_rebooted", text))


def _while_returning(turn: Turn, host: HostFacts) -> Step:
    stage, before, after = Stage.RETURNING, turn.before, host.health
    if why_not := _not_working(host):
        return Step(stage, why_not)
    if _BEST_FIRST.index(after.state) > _BEST_FIRST.index(before.state):
        text = f"it has come back {after.state.value} ({host.diagnosis})"
        why = Reason("roll_unhealthy", text)
        return Step(stage, why, failed=True)
    if after.blind and not before.blind:
        return Step(stage, Reason("roll_unhealthy", "it has come back blind"))
    return Step(Stage.DONE)


def _unsafe_to_reboot(host: HostFacts) -> Reason | None:
    """Return why a host whose program has begun must not be rebooted after all."""
    if host.in_maintenance and not host.occupied:
        return None
    why = Reason("roll_not_empty", host.occupied) if host.in_maintenance else _ENDED
    return Reason(why.code, f"{why}, and the program may still reboot it")


def _not_working(host: HostFacts) -> Reason | None:
    if host.trouble or host.heartbeats < _HEARTBEATS:
        return Reason("roll_host_down", host.trouble or "its heartbeats are awaited")
    return None


def _has_rebooted(turn: Turn, host: HostFacts, now: float) -> bool:
    """Return whether the best evidence at hand shows a boot since the program began."""
    if turn.before.boot_id and host.health.boot_id:
        return host.health.boot_id != turn.before.boot_id
    if host.uptime is not None:
        return host.uptime + _MINUTE <= now - turn.time
    return turn.seen_down
