"""Which servers may be evicted."""

import dataclasses

from nova_uniserver.policy.capabilities import Obstacle
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling.preemption import PreemptionSettings

_OFF_STATES = ("stopped", "paused", "suspended")
_GOING_OFF = ("powering-off", "pausing", "suspending")
_COMING_ON = ("powering-on", "reboot", "unpausing", "resuming")


@dataclasses.dataclass(frozen=True, slots=True)
class Resident:
    """A server on a host that a newcomer wants."""

    id: str
    name: str
    rank: Rank
    busy: bool = False
    locked: bool = False
    #: Why it cannot be shelved, or would not come back.
    obstacle: Obstacle | None = None
    project: str = ""


def busy(state: str, task: str | None, *, guest_on: bool) -> bool:
    """Return whether the server is changing.

    An active one whose guest is off is about to be started by its host, or to be marked
    stopped by Nova.
    """
    return task is not None or (state == "active" and not guest_on)


def low_priority(rank: Rank, settings: PreemptionSettings) -> bool:
    """Return whether its flavor's priority is one that may be evicted."""
    return rank.marked and rank.priority <= settings.max_evictable_priority


def protection(resident: Resident) -> Obstacle | None:
    """Return why the server is not evicted, whatever its priority."""
    if resident.rank.exempt:
        return Obstacle.EXEMPT
    if resident.obstacle:
        return resident.obstacle
    if resident.locked:
        return Obstacle.LOCKED
    return Obstacle.BUSY if resident.busy else None


def evictable(resident: Resident, newcomer: Rank, settings: PreemptionSettings) -> bool:
    return (
        low_priority(resident.rank, settings)
        and resident.rank.priority < newcomer.priority
        and not protection(resident)
    )


def is_off(state: str, task: str | None, *, guest_off: bool) -> bool:
    """Return whether a victim in this state must come back stopped.

    A guest that has shut itself down is ACTIVE until Nova notices.
    """
    if (task or "").startswith(_COMING_ON):
        return False
    return state in _OFF_STATES or task in _GOING_OFF or guest_off
