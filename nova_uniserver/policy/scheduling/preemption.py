"""Which requests may evict, by which action, and when they give up."""

import dataclasses
import enum
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nova_uniserver.policy.priority import LOWEST, Rank
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.scheduling.budget import Budget
from nova_uniserver.policy.scheduling.placement import Purpose

#: The seconds over which evictions are counted against the cap.
CAP_WINDOW = 3600.0
# How many plans one request may try when victims stay, and how many races it may lose.
_PLANS, _CONFLICTS = 3, 20
# Seconds that a hold outlasts its victims' time at most, for the hand-over.
_GRACE = 60.0
# Our share of the caller's timeout. Its clock started before ours.
_SHARE = 0.8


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


class SpecialNeeds(NamedTuple):
    """What a request needs that no hold can keep for it, so that it might not fit."""

    numa_or_pci: bool = False
    resource_groups: bool = False

    @classmethod
    def of_flavor(cls, specs: Mapping[str, str]) -> "SpecialNeeds":
        """Return what Nova will derive from these extra specs."""
        devices = ("hw:numa_", "hw:mem_page_size", "hw:pmem", "pci_passthrough:")
        pinned = specs.get("hw:cpu_policy", "shared") != "shared"
        return cls(
            pinned or any(key.startswith(devices) for key in specs),
            any(re.match(r"(accel|(resources|trait)[^:]+):", key) for key in specs),
        )

    @property
    def obstacle(self) -> Reason | None:
        if self.numa_or_pci:
            text = "NUMA cells and PCI devices cannot be held for it"
            return Reason("numa_or_pci", text)
        if self.resource_groups:
            return Reason("resource_groups", "it asks for resources in groups")
        return None


def may_preempt(rank: Rank, purpose: Purpose, settings: PreemptionSettings) -> bool:
    """Return whether a request may evict. Only a rescue needs no marked flavor."""
    rescue = purpose in (Purpose.DRAIN, Purpose.EVACUATION)
    return rank.high and purpose in settings.preempt_on and (rank.marked or rescue)


def may_reclaim(rank: Rank, settings: PreemptionSettings) -> bool:
    """Return whether our restore of a victim may evict servers that came after it."""
    shelves = settings.action is EvictionAction.SHELVE
    return bool(settings.preempt_on) and shelves and rank.priority > LOWEST


def action(purpose: Purpose, settings: PreemptionSettings) -> EvictionAction:
    """Return what is done to a request's victims. A drain never deletes them.

    A drain rests on a host's published state alone, which another host can forge.
    """
    return EvictionAction.SHELVE if purpose is Purpose.DRAIN else settings.action


def not_before(unused: Sequence[float], settings: PreemptionSettings) -> float:
    """Return when a server may evict again, if it left room unused at these times."""
    if not unused:
        return 0.0
    return max(unused) + settings.retry_interval * 2.0 ** min(len(unused) - 1, 32)


def time_limits(
    rpc_timeout: float, settings: PreemptionSettings
) -> tuple[float, float]:
    """Return the seconds for one plan's victims to go, and for the whole request."""
    whole = _SHARE * rpc_timeout
    return min(settings.timeout, whole / _PLANS), whole


def notice_limit(purpose: Purpose, max_seconds: float, rpc_timeout: float) -> float:
    """Return the most seconds for which a victim waits after its notice.

    A dead host's server never waits. Any other request has time for one wait and two
    plans, or for all three plans without a wait.
    """
    if purpose is Purpose.EVACUATION:
        return 0
    return min(max_seconds, _SHARE * rpc_timeout / _PLANS)


def hold_time(seconds: float) -> float:
    """Return how long a hold lasts whose victims may take these seconds."""
    return seconds + min(_GRACE, seconds)


def give_up(failed_plans: int, conflicts: int, last_error: str) -> Reason | None:
    """Return why a request makes no further plan after these setbacks, or None."""
    if failed_plans >= _PLANS:
        text = f"{failed_plans} plans failed; last, {last_error}"
        return Reason("plans_failed", text)
    if conflicts >= _CONFLICTS:
        return Reason("conflicts", f"the cloud keeps changing: {last_error}")
    return None
