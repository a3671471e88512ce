"""Which allocation a server should have in placement, where Nova has left another."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence, Set

from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.scheduling.eviction_plan import Resources

#: By provider.
Allocation = Mapping[str, Resources]


class Occasion(enum.Enum):
    #: It has been evacuated, or its host's death has broken off its moves.
    HOST_DIED = Reason("host_died", "its host has died")
    NEVER_LEFT = Reason("allocation_returned", "Nova left it with a failed migration")
    NEVER_SENT = Reason("claim_unused", "Nova never sent it to that host")


@dataclasses.dataclass(frozen=True, slots=True)
class AllocationCase:
    occasion: Occasion
    own: Allocation
    #: What its migrations hold that will take it nowhere.
    held: Sequence[Allocation] = ()
    held_by_resize: bool = False
    #: The providers of its host, or None if it has no host.
    tree: Set[str] | None = None
    #: The providers that hosts share, such as a pool of disks.
    shared: Set[str] = frozenset()
    #: The memory and the processors of its flavor.
    size: tuple[int, int] = (0, 0)


def correct(case: AllocationCase) -> Allocation | None:
    """Return the allocation that the server should have, or None to change nothing.

    Its migrations then hold nothing.
    """
    if case.occasion is Occasion.NEVER_LEFT:
        return case.held[0] if case.held else None
    # A resize whose host dies before it finds a destination has the only allocation.
    if not (case.own or case.held_by_resize):
        return None
    unused = case.occasion is Occasion.NEVER_SENT
    if case.tree is None:
        return {} if unused else None
    # In a resize on one host, both flavors have room there. The server's own wins.
    parts = sorted((*case.held, case.own), key=lambda each: _has_size(each, case.size))
    merged = {p: amounts for each in parts for p, amounts in each.items()}
    kept = {p: amounts for p, amounts in merged.items() if p in case.tree | case.shared}
    host_is_known = case.tree if unused else case.tree & kept.keys()
    return kept if host_is_known and (case.held or kept != case.own) else None


def _has_size(allocation: Allocation, size: tuple[int, int]) -> bool:
    return any(
        (each.get("MEMORY_MB"), each.get("VCPU", 0) + each.get("PCPU", 0)) == size
        for each in allocation.values()
    )


def needs_no_host(state: str, task: str | None, node: str | None) -> bool:
    """Return whether a server is on no host, and Nova is not scheduling it."""
    return not (node or task) and state in ("error", "shelved_offloaded")


def may_be_stuck(task: str | None) -> bool:
    """Return whether this may be an evacuation that the scheduler never answered."""
    return task == "rebuilding"


def expired_holds(expiries: Mapping[str, float], now: float) -> tuple[list[str], float]:
    """Return the consumers whose hold has expired, and when to search again.

    That is within a minute, since a new hold may expire before all that are known.
    """
    later = [each for each in expiries.values() if each > now]
    expired = [consumer for consumer, each in expiries.items() if each <= now]
    return expired, min(*later, now + 60.0) if later else now
