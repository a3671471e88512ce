"""Who may evict, and on which hosts."""

import dataclasses
import enum
from collections.abc import Sequence

from nova_uniserver.policy.priority import LOWEST, Rank
from nova_uniserver.policy.scheduling import placement
from nova_uniserver.policy.scheduling.budget import Budget
from nova_uniserver.policy.scheduling.placement import (
    HostStatus,
    PlacementSettings,
    Purpose,
)

#: The seconds over which evictions are counted against the cap.
CAP_WINDOW = 3600.0
#: Plans that one request may try, when victims do not go.
ATTEMPTS = 3
#: Seconds for which an eviction is awaited by a request that could use what it will
#: leave over, but could also evict by itself.
HOPE = 60.0


class EvictionAction(enum.StrEnum):
    SHELVE = "shelve"
    DELETE = "delete"


@dataclasses.dataclass(frozen=True)
class PreemptionSettings:
    preempt_on: frozenset[Purpose]
    max_evictable_priority: int
    action: EvictionAction
    timeout: float
    max_per_hour: int
    max_concurrent: int
    retry_interval: float
    project_share: float

    @property
    def per_hour(self) -> Budget:
        return Budget(self.max_per_hour, self.project_share)

    @property
    def at_once(self) -> Budget:
        return Budget(self.max_concurrent, self.project_share)


def may_preempt(rank: Rank, purpose: Purpose, settings: PreemptionSettings) -> bool:
    rescue = purpose in (Purpose.DRAIN, Purpose.EVACUATION)
    return rank.high and purpose in settings.preempt_on and (rank.marked or rescue)


def may_reclaim(rank: Rank, settings: PreemptionSettings) -> bool:
    """Return whether our restore of a victim may evict servers that came after it."""
    shelves = settings.action is EvictionAction.SHELVE
    return bool(settings.preempt_on) and shelves and rank.priority > LOWEST


def tier(
    host: HostStatus, rank: Rank, purpose: Purpose, settings: PlacementSettings
) -> int | None:
    """0 for a host on which to make room, 1 for a last resort, None for neither."""
    if not placement.admits(host, rank, purpose, False, settings):
        return None
    return 0 if placement.suits(host, rank, settings) else 1


def not_before(in_vain: Sequence[float], settings: PreemptionSettings) -> float:
    """When a server may evict again, after making room at these times for nothing."""
    if not in_vain:
        return 0.0
    return max(in_vain) + settings.retry_interval * 2.0 ** min(len(in_vain) - 1, 32)


def patience(rpc_timeout: float, settings: PreemptionSettings) -> tuple[float, float]:
    """The seconds for one plan's victims to go, and for the whole request."""
    # The caller's clock started before ours, and must still get our answer.
    whole = 0.8 * rpc_timeout
    return min(settings.timeout, whole / ATTEMPTS), whole
