"""Finds in a server's actions how long it has run, and what has interrupted it."""

import collections
import dataclasses
import enum
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from nova_uniserver.policy.health.guests import RESTART_PREFIX
from nova_uniserver.policy.notices import BOOT_ENTRY
from nova_uniserver.policy.recovery.restore import EVICT_ENTRY, KEEP_STOPPED_ENTRY

#: Fewer interrupts leave their mean time too uncertain for advice.
FEWEST = 5

_STARTS = {
    *("create", "start", "reboot", "unpause"),
    *("resume", "unrescue", "restore", "unshelve"),
}
_STOPS = {"stop", "pause", "suspend", "rescue", "shelve", "delete", KEEP_STOPPED_ENTRY}
# When one of these succeeds, Nova notes a new time of launch.
_LAUNCHES = {"unshelve", "evacuate"}


class Cause(enum.StrEnum):
    EVICTION = "eviction"
    EVACUATION = "evacuation"
    RESTART = "restart"
    COLD_MIGRATION = "cold_migration"


class Action(NamedTuple):
    name: str
    time: float
    user: str | None = None
    #: Whether the request came from the server's own project.
    by_owner: bool = False
    failed: bool = False


class ServerLife(NamedTuple):
    #: Oldest first.
    actions: Sequence[Action]
    #: When it last started on a host.
    launched: float
    #: The last moment at which it can have run.
    end: float
    #: Before this time it may have had another flavor.
    resized: float = 0.0


@dataclasses.dataclass(frozen=True)
class Tally:
    #: The seconds for which the servers have run, added up.
    running: float
    causes: collections.Counter[Cause]

    @property
    def interrupts(self) -> int:
        return self.causes.total()

    @property
    def mtbf(self) -> float:
        return self.running / self.interrupts

    @property
    def lowest_mtbf(self) -> float:
        """The bound that the MTBF exceeds with 95% confidence (Wilson and Hilferty)."""
        n = self.interrupts + 1
        return self.running / (n * (1 - 1 / (9 * n) + 1.645 / (3 * math.sqrt(n))) ** 3)


def tally(lives: Iterable[ServerLife], ours: Collection[str], since: float) -> Tally:
    """Add up what has happened since this time. `ours` are the services' users."""
    running, causes = 0.0, collections.Counter[Cause]()
    for life in lives:
        first = max(since, life.resized)
        for start, end, cause in _runs(life, ours):
            running += max(0.0, end - max(start, first))
            if cause and end >= first:
                causes[cause] += 1
    return Tally(running, causes)


def _runs(
    life: ServerLife, ours: Collection[str]
) -> Iterator[tuple[float, float, Cause | None]]:
    """Yield when each run began and ended, and the interrupt that ended it, if any."""
    start: float | None = None
    # Whether the guest would run if its host were alive.
    wanted = False
    evictor: str | None = None
    for action in life.actions:
        name = action.name
        # Nova does not mark each request that found no host as failed. The time of
        # launch may have been rounded to a whole second.
        failed = action.failed or (
            name in _LAUNCHES and action.time > life.launched + 1
        )
        if failed and name != "evacuate":
            continue
        by_us = action.user is not None and (
            action.user == evictor or (action.user in ours and not action.by_owner)
        )
        cause = _cause(action, by_us=by_us)
        if start is not None and (cause or name in _STOPS):
            yield start, action.time, cause
            start = None
        if name == EVICT_ENTRY:
            evictor = action.user
        elif name in _STOPS | _STARTS:
            wanted, evictor = name in _STARTS, None
        # If the server is unshelved again, the earlier request has not started it.
        may_start = start is None or name == "unshelve"
        if may_start and wanted and not failed and (cause or name in _STARTS):
            start = action.time
    if start is not None:
        yield start, life.end, None


def _cause(action: Action, *, by_us: bool) -> Cause | None:
    """Return how the action interrupts a guest that runs, or None."""
    name = action.name
    if name == "evacuate":
        return Cause.EVACUATION
    if name == "migrate" and not action.by_owner:
        return Cause.COLD_MIGRATION
    if name in ("shelve", "delete") and by_us:
        return Cause.EVICTION
    if name == BOOT_ENTRY or name.startswith(RESTART_PREFIX):
        return Cause.RESTART
    # We reboot a server whose eviction has failed after its guest was shut down.
    return Cause.EVICTION if name == "reboot" and by_us else None
