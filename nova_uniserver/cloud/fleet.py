"""Whether the fleet as a whole is in trouble."""

import math
import threading
import time
from typing import Protocol

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.placement import DISABLED, PlacementApi
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.scheduling import placement
from nova_uniserver.policy.scheduling.placement import Census

# Every libvirt host has this trait, and no bare-metal node, unlike COMPUTE_NODE.
_HYPERVISOR = "COMPUTE_VOLUME_EXTEND"
_ENABLED = f"!{DISABLED}"


class Observer(Protocol):
    def counted(self, census: Census, in_trouble: bool) -> None: ...

    def failed(self, error: Exception) -> None: ...


class Fleet:
    def __init__(
        self,
        api: PlacementApi,
        settings: placement.PlacementSettings,
        cache_time: float,
        observer: Observer,
    ) -> None:
        self._api, self._settings, self._cache_time = api, settings, cache_time
        self._observer = observer
        self._lock = threading.Lock()
        self._asked = -math.inf
        self._census: Census | None = None

    def in_trouble(self, *, fresh: bool = False) -> bool | None:
        """None if placement could not be asked."""
        census = self.census(fresh=fresh)
        return placement.in_trouble(census, self._settings) if census else None

    def census(self, *, fresh: bool = False) -> Census | None:
        called = time.monotonic()
        with self._lock:
            # After a failure even `fresh` waits, or an outage would slow every call.
            cached = not fresh or self._census is None
            if self._asked < called - (self._cache_time if cached else 0):
                self._refresh()
            return self._census

    def _refresh(self) -> None:
        started = time.monotonic()
        try:
            census = self._count()
        except Exception as error:
            self._asked, self._census = time.monotonic(), None
            self._observer.failed(error)
        else:
            self._asked, self._census = started, census
            self._observer.counted(census, placement.in_trouble(census, self._settings))

    def _count(self) -> Census:
        # Placement refuses a query for a trait that no host has created yet.
        known = self._api.traits(marks.PREFIX)
        binding = [f"!{marks.DRY_RUN}"] if marks.DRY_RUN in known else []
        not_reliable = {
            host
            for state, trait in marks.STATE_TRAITS.items()
            if state is not State.RELIABLE and trait in known
            for host in self._api.providers(trait, _ENABLED, *binding)
        }
        hosts = not_reliable.union(self._api.providers(_HYPERVISOR, _ENABLED))
        return Census(len(not_reliable), len(hosts))
