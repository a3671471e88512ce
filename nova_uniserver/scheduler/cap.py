"""The fleet-wide limit on evictions per hour."""

from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.scheduler.newcomer import Declined


class Cap:
    def __init__(self, limit: int) -> None:
        self._limit, self._reached = limit, False

    def allows(self, evictions: int) -> bool:
        return evictions <= self._limit

    def check(self, made: int, wanted: int) -> None:
        before, self._reached = self._reached, not self.allows(made + wanted)
        if not self._reached:
            return
        why = (
            f"{wanted} more after {made} in the last hour would exceed "
            f"max_evictions_per_hour ({self._limit})"
        )
        if not before:
            events.emit(
                Kind.EVICTION_CAP, f"The scheduler stops evicting, because {why}"
            )
        raise Declined(why)
