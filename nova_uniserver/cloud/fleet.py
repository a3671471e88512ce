"""Counts the hosts that are not Reliable, to tell whether trouble is fleet-wide."""

import math
import threading
from collections.abc import Callable, Iterable
from typing import Protocol

from nova_uniserver import clock
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.placement import DISABLED, PlacementApi, short_name
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.scheduling import placement
from nova_uniserver.policy.scheduling.placement import Census

# Every libvirt host has this trait, and no bare-metal node, unlike COMPUTE_NODE.
_HYPERVISOR = "COMPUTE_VOLUME_EXTEND"
_ENABLED = f"!{DISABLED}"


class CensusObserver(Protocol):
    def counted(self, census: Census, in_trouble: bool) -> None: ...

    def failed(self, error: Exception) -> None: ...


class Fleet:
    def __init__(
        self,
        api: PlacementApi,
        settings: placement.PlacementSettings,
        cache_time: float,
        observer: CensusObserver,
        parked: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        """Parked returns the names of the hosts that are no part of the count."""
        self._parked = parked
        self._api, self._settings, self._cache_time = api, settings, cache_time
        self._observer = observer
        self._changed = threading.Condition()
        self._counting, self._counted_at = False, -math.inf
        self._census: Census | None = None

    def in_trouble(self, *, fresh: bool = False) -> bool | None:
        """Return whether trouble is fleet-wide, or None if placement fails."""
        census = self.census(fresh=fresh)
        return placement.in_trouble(census, self._settings) if census else None

    def census(self, *, fresh: bool = False) -> Census | None:
        """Return a recent count, or None if placement fails.

        A fresh count has begun after this call. One thread counts at a time, and those
        that wait for a count share the next one.
        """
        called = clock.monotonic()

        def recent() -> bool:
            # After a failure even `fresh` waits, or an outage would slow every call.
            cached = not fresh or self._census is None
            return self._counted_at >= called - (self._cache_time if cached else 0)

        with self._changed:
            self._changed.wait_for(lambda: recent() or not self._counting)
            if recent():
                return self._census
            self._counting = True
        try:
            return self._refresh()
        finally:
            with self._changed:
                self._counting = False
                self._changed.notify_all()

    def _refresh(self) -> Census | None:
        started = clock.monotonic()
        try:
            census = self._count()
        except Exception as error:
            with self._changed:
                self._counted_at, self._census = clock.monotonic(), None
            self._observer.failed(error)
            return None
        with self._changed:
            self._counted_at, self._census = started, census
        self._observer.counted(census, placement.in_trouble(census, self._settings))
        return census

    def _count(self) -> Census:
        # Placement refuses a query for a trait that no host has created yet.
        known = self._api.traits(marks.PREFIX)
        binding = [f"!{marks.DRY_RUN}"] if marks.DRY_RUN in known else []
        parked = set(map(short_name, self._parked()))

        def awake(*required: str) -> set[str]:
            found = self._api.providers(*required).items()
            return {host for host, name in found if short_name(name) not in parked}

        not_reliable = {
            host
            for state, trait in marks.STATE_TRAITS.items()
            if state is not State.RELIABLE and trait in known
            for host in awake(trait, _ENABLED, *binding)
        }
        hosts = not_reliable | awake(_HYPERVISOR, _ENABLED)
        return Census(len(not_reliable), len(hosts))
