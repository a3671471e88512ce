"""What a host does about a guest that has crashed, panicked or hung."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery.restore import ENTRY_PREFIX

#: Begins the name of each restart in a server's list of actions.
RESTART_PREFIX = ENTRY_PREFIX + "restart_"
#: The seconds within which a server's restarts are counted.
LIMIT_PERIOD = 3600.0
_RUNNING_STATES = ("active", "resized")
# With these a host needs no token of the owner's to unlock a vTPM.
_OPEN_TPMS = ("host", "deployment")


@dataclasses.dataclass(frozen=True)
class GuestSettings:
    restart_crashed: bool
    reset_hung: bool
    max_restarts: int
    boot_time: float
    watch_interval: float
    many_hung: int


class Failure(enum.Enum):
    CRASH = Reason("qemu_died", "its QEMU has died")
    PANIC = Reason("kernel_panic", "its kernel has panicked")
    WATCHDOG = Reason("watchdog_fired", "its watchdog has fired")
    HANG_AGENT = Reason("agent_silent", "its agent is silent and it does no I/O")
    HANG_OUTPUT = Reason("output_stopped", "its console log has stopped growing")

    @property
    def action(self) -> str:
        """Return the name of its restart in the server's list of actions."""
        return RESTART_PREFIX + self.name.lower()

    @property
    def is_hang(self) -> bool:
        return self in (Failure.HANG_AGENT, Failure.HANG_OUTPUT)


class GuestEvent(enum.Enum):
    """What libvirt reports about a guest."""

    #: A new QEMU runs it.
    BOOTED = enum.auto()
    REBOOTED = enum.auto()
    RESUMED = enum.auto()
    #: Its QEMU has ended, for whatever reason.
    STOPPED = enum.auto()
    PANICKED = enum.auto()
    WATCHDOG_RESET = enum.auto()
    WATCHDOG_POWEROFF = enum.auto()


class GuestState(enum.Enum):
    RUNNING = enum.auto()
    #: QEMU has ended, and neither the guest nor the host has asked it to.
    DEAD = enum.auto()
    #: QEMU has stopped the guest at a panic, and libvirtd was not there to reset it.
    PANICKED = enum.auto()
    #: For any other reason, such as an I/O error or a migration.
    PAUSED = enum.auto()
    #: Shut down, destroyed, saved, migrated or not defined.
    OFF = enum.auto()


@dataclasses.dataclass(frozen=True, slots=True)
class FailedGuest:
    failure: Failure
    guest: GuestState
    #: Nova's vm_state and task_state.
    state: str = "active"
    task: str | None = None
    #: Whether Nova places the server on this host.
    here: bool = True
    exempt: bool = False
    #: Its restarts within LIMIT_PERIOD.
    restarts: int = 0
    #: The host is starting it already, or is finding out where a migration left it.
    in_repair: bool = False
    forced_down: bool = False
    storage_lost: bool = False
    #: Only its owner's token can unlock its vTPM.
    needs_owner: bool = False
    #: Its watchdog may have ended QEMU, which libvirt reports as a crash too.
    watchdog_off: bool = False


class Step(enum.Enum):
    NOTHING = enum.auto()
    WAIT = enum.auto()
    #: Start a new QEMU.
    START = enum.auto()
    #: Reset the guest inside its QEMU.
    RESET = enum.auto()
    #: QEMU or libvirt has reset the guest. Only list that.
    RECORD = enum.auto()
    #: Report why it is not restarted.
    DECLINE = enum.auto()
    ALERT = enum.auto()
    #: Alert and power the guest off, since libvirt would reset it for ever.
    STOP = enum.auto()


class Decision(NamedTuple):
    step: Step
    reason: Reason


def decide(case: FailedGuest, settings: GuestSettings) -> Decision:
    """Return what the host does about a guest that has failed, and why."""
    step, why = _remedy(case), case.failure.value
    if step is Step.NOTHING or not case.here or case.state not in _RUNNING_STATES:
        return Decision(Step.NOTHING, why)
    if case.exempt:
        return Decision(Step.DECLINE, Reason("exempt", "it is exempt"))
    if step is Step.START and case.watchdog_off:
        text = "its watchdog, whose action is poweroff, may have ended it"
        return Decision(Step.DECLINE, Reason("watchdog_poweroff", text))
    busy = bool(case.task) or case.in_repair or case.forced_down or case.storage_lost
    if busy and step is not Step.RECORD:
        # Each of these explains a silence, and none ends a crash.
        return Decision(Step.NOTHING if case.failure.is_hang else Step.WAIT, why)
    if case.restarts >= settings.max_restarts:
        text = f"{why}, and it has been restarted {case.restarts} times in an hour"
        # A watchdog resets the guest because its image or flavor says so.
        stop = case.failure is Failure.PANIC and step is not Step.START and not busy
        return Decision(
            Step.STOP if stop else Step.ALERT, Reason("restart_limit", text)
        )
    if step is Step.START and case.needs_owner:
        text = f"{why}, and only its owner can unlock its vTPM"
        return Decision(Step.ALERT, Reason("vtpm_locked", text))
    return Decision(step, why)


def _remedy(case: FailedGuest) -> Step:
    match case.failure, case.guest:
        case Failure.CRASH, GuestState.DEAD:
            return Step.START
        case Failure.PANIC, GuestState.PANICKED:
            return Step.RESET
        case Failure.PANIC | Failure.WATCHDOG, GuestState.RUNNING | GuestState.PAUSED:
            return Step.RECORD
        case Failure.HANG_AGENT | Failure.HANG_OUTPUT, GuestState.RUNNING:
            return Step.RESET
    return Step.NOTHING


def recent_restarts(actions: Iterable[tuple[str, float]], now: float) -> int:
    """Count the restarts within LIMIT_PERIOD among actions, each a name and a time."""
    return sum(
        name.startswith(RESTART_PREFIX) and now - at < LIMIT_PERIOD
        for name, at in actions
    )


def watchdog_action(extra_specs: Mapping[str, str], stored: Mapping[str, str]) -> str:
    """Return the action that a server's flavor and system metadata choose."""
    by_flavor = extra_specs.get("hw:watchdog_action")
    return stored.get("image_hw_watchdog_action") or by_flavor or "disabled"


def needs_owner(extra_specs: Mapping[str, str], stored: Mapping[str, str]) -> bool:
    """Return whether the server has a vTPM that the host cannot unlock."""
    has_tpm = "hw:tpm_version" in extra_specs or "image_hw_tpm_version" in stored
    return has_tpm and extra_specs.get("hw:tpm_secret_security") not in _OPEN_TPMS
