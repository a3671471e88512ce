"""Whether the fleet as a whole is in trouble."""

import math
import threading
import time

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.policy import placement
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.outage import Outage

_ENABLED = "!COMPUTE_STATUS_DISABLED"


class Fleet:
    def __init__(
        self,
        api: PlacementApi,
        settings: placement.PlacementSettings,
        cache_time: float,
        who: str,
    ) -> None:
        self._api, self._settings, self._cache_time = api, settings, cache_time
        self._outage = Outage(who, "count the hosts in each state")
        self._lock = threading.Lock()
        self._asked = -math.inf
        self._trouble: bool | None = None

    def in_trouble(self, *, fresh: bool = False) -> bool | None:
        """None if placement could not be asked."""
        called = time.monotonic()
        with self._lock:
            # After a failure even `fresh` waits, or an outage would slow every call.
            cached = not fresh or self._trouble is None
            if self._asked < called - (self._cache_time if cached else 0):
                self._refresh()
            return self._trouble

    def _refresh(self) -> None:
        started = time.monotonic()
        try:
            bad, hosts = self._count()
        except Exception as error:
            self._asked, self._trouble = time.monotonic(), None
            self._outage.failed(error)
            return
        self._outage.worked()
        trouble = placement.in_trouble(bad, hosts, self._settings)
        share = f"{bad} of {hosts} hosts are not Reliable"
        if trouble and not self._trouble:
            events.emit(
                Kind.FLEET_TROUBLE,
                f"Boots may use Unreliable hosts and drains give up no server, "
                f"because {share}",
            )
        elif self._trouble and not trouble:
            events.emit(Kind.RECOVERED, f"The usual rules hold again, as only {share}")
        self._asked, self._trouble = started, trouble

    def _count(self) -> tuple[int, int]:
        # Placement refuses a query for a trait that no host has created yet.
        known = self._api.traits(marks.PREFIX)
        binding = [f"!{marks.DRY_RUN}"] if marks.DRY_RUN in known else []
        bad = sum(
            len(self._api.providers(trait, _ENABLED, *binding))
            for state, trait in marks.STATE_TRAITS.items()
            if state is not State.RELIABLE and trait in known
        )
        return bad, len(self._api.providers("COMPUTE_NODE", _ENABLED))
