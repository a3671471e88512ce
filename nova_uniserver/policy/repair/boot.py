"""Which servers a host starts after it has booted, and what each needs next."""

import dataclasses
import enum
from collections.abc import Collection, Iterable, Mapping

#: The task of a server that its host is starting. Nova gives it to no active server.
STARTING = "powering-on"
#: Starts of one guest that may fail. Shared storage can come up later than the host.
MAX_ATTEMPTS = 5
_RUNNING_STATES = ("active", "resized")
_ENDING_TASKS = ("powering-off", "suspending", "rebuild", "deleting", "soft-deleting")


@dataclasses.dataclass(frozen=True, slots=True)
class GuestAtBoot:
    #: Nova's vm_state and task_state.
    state: str
    task: str | None
    #: Whether the host last reported that the guest is off.
    recorded_off: bool
    #: Whether the guest is up on this host now.
    up: bool
    #: Whether an evacuation from this host is unfinished.
    evacuating: bool = False
    failures: int = 0
    #: Its guest is not even defined here, and a migration of it has failed. That can
    #: happen after the guest has arrived on the other host.
    may_have_left: bool = False


class BootStep(enum.Enum):
    NOTHING = enum.auto()
    #: A request is at work on the server, or waits in the queue.
    WAIT = enum.auto()
    START = enum.auto()
    #: The guest is up, and the server still has the task of its start.
    FINISH = enum.auto()
    GIVE_UP = enum.auto()


def has_booted(boot_id: str, recorded: str | None, guests_up: Iterable[bool]) -> bool:
    """Return whether the host has booted since its service last ran.

    Without a recorded boot id, only a guest that is up proves that it has not.
    """
    return not any(guests_up) if recorded is None else recorded != boot_id


def next_step(case: GuestAtBoot) -> BootStep:
    """Return what the host must do for a server that Nova still places on it."""
    if case.state not in _RUNNING_STATES or (case.task or "").startswith(_ENDING_TASKS):
        return BootStep.NOTHING
    if case.up:
        return BootStep.FINISH if case.task == STARTING else BootStep.NOTHING
    # A start that fails undefines the guest too.
    if case.recorded_off or (case.may_have_left and case.task != STARTING):
        return BootStep.NOTHING
    if case.evacuating or case.task not in (None, STARTING):
        return BootStep.WAIT
    return BootStep.GIVE_UP if case.failures >= MAX_ATTEMPTS else BootStep.START


def retry_delay(failures: int, interval: float) -> float:
    """Return the seconds from a start that has failed to the next step."""
    return 0.0 if failures >= MAX_ATTEMPTS else interval * 2.0 ** max(failures - 1, 0)


def port_provider(
    resources: Collection[str],
    traits: Collection[str],
    offers: Mapping[str, Collection[str]],
) -> str | None:
    """Return a provider that meets a port's request, or None.

    The offers give each provider's traits, and the classes that the server has there.
    """
    wanted = {*resources, *traits}
    return min((each for each in offers if wanted <= {*offers[each]}), default=None)
