"""Knows the servers that have taken room while a victim of higher priority was away.

The victim's restore may evict them. The scheduler decides that; this module only tells
when it is worth asking.
"""

import collections
from collections.abc import Iterable, Mapping

from nova_uniserver.cloud import times
from nova_uniserver.cloud.server import Server
from nova_uniserver.policy.priority import PrioritySettings
from nova_uniserver.policy.scheduling import preemption
from nova_uniserver.policy.scheduling.preemption import PreemptionSettings
from nova_uniserver.policy.scheduling.victims import evictable


class LaterArrivals:
    def __init__(self, priorities: PrioritySettings, settings: PreemptionSettings):
        self._priorities, self._settings = priorities, settings
        #: The marked servers that are on a host, with the time at which each started.
        self._placed: dict[str, tuple[float, Server]] = {}

    def notice(self, changed: Iterable[Server]) -> None:
        """Record servers that are new, have changed or have been deleted."""
        for each in changed:
            self._placed.pop(each.id, None)
            placed = each.node and each.launched and each.state != "deleted"
            if placed and each.rank(self._priorities).marked:
                self._placed[each.id] = times.seconds(each.launched), each

    def of(self, victim: Server, evicted: float) -> Mapping[str, list[Server]]:
        """Return by node the servers that this victim's restore may evict."""
        rank, found = victim.rank(self._priorities), collections.defaultdict(list)
        if not preemption.may_reclaim(rank, self._settings):
            return {}
        for launched, each in self._placed.values():
            if launched >= evicted and evictable(
                each.resident(self._priorities), rank, self._settings
            ):
                found[each.node or ""].append(each)
        return found
