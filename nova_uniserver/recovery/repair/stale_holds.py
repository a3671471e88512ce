"""Ends the holds that a scheduler has left behind."""

import contextlib
import dataclasses

from nova_uniserver import clock
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.exception import Refused
from nova_uniserver.policy.repair import allocations
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor


@dataclasses.dataclass
class StaleHolds:
    placement: PlacementApi
    compute: ComputeApi
    executor: Executor
    _next_scan: float = 0.0

    def run(self) -> None:
        """End the holds that a scheduler has left behind."""
        now, placement = clock.now(), self.placement
        # A search costs a call for each provider.
        if now < self._next_scan or not placement.uses_anything(marks.HOLD_PROJECT):
            return
        found: dict[str, tuple[marks.HoldNote, str]] = {}
        for provider, host in placement.providers().items():
            consumers = []
            # The provider may have been deleted since it was listed.
            with contextlib.suppress(Refused):
                consumers = list(placement.consumers(provider))
            found |= {
                c: (n, host) for c in consumers if (n := holds.read(placement, c))
            }
        expiries = {consumer: note.expires for consumer, (note, _) in found.items()}
        expired, next_scan = allocations.expired_holds(expiries, now)
        refusals = []
        for consumer in expired:
            # One server that Nova cannot show must not keep the other holds.
            try:
                self._end(consumer, *found[consumer])
            except Refused as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]
        self._next_scan = next_scan

    def _end(self, consumer: str, note: marks.HoldNote, host: str) -> None:
        what = f"the allocation of server {note.victim}" if note.victim else "free room"
        self.executor.run(
            lambda: holds.release(self.placement, self.compute, consumer),
            Kind.REPAIRED,
            "release",
            f"{what} on {host}, as the hold for server {note.newcomer} has expired",
            note.victim or note.newcomer,
            reason="hold_expired",
        )
