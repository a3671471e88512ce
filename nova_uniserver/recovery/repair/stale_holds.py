"""Ends the holds that a scheduler has left behind."""

import contextlib
import dataclasses
import time

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.exception import Refused
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor

# Seconds between two scans at most. A new hold may expire before all that are known.
_LONGEST_PAUSE = 60.0


@dataclasses.dataclass
class StaleHolds:
    placement: PlacementApi
    compute: ComputeApi
    executor: Executor
    _next_scan: float = 0.0

    def run(self) -> None:
        """Finding a hold costs a call for each provider, so do it once for each."""
        if time.time() < self._next_scan:
            return
        if not self.placement.uses_anything(marks.HOLD_PROJECT):
            return
        expiries, refusals = [], []
        for provider, name in self.placement.providers().items():
            for consumer, note in self._parts(provider):
                if note.expires > time.time():
                    expiries.append(note.expires)
                    continue
                # One server that Nova cannot show must not keep the other holds.
                try:
                    self._end(consumer, note, name)
                except Refused as error:
                    refusals.append(error)
        if refusals:
            raise refusals[0]
        soon = time.time() + _LONGEST_PAUSE
        self._next_scan = min(*expiries, soon) if expiries else 0.0

    def _parts(self, provider: str) -> list[tuple[str, marks.HoldNote]]:
        consumers = []
        # The provider may have been deleted since it was listed.
        with contextlib.suppress(Refused):
            consumers = list(self.placement.consumers(provider))
        notes = ((each, holds.read(self.placement, each)) for each in consumers)
        return [(consumer, note) for consumer, note in notes if note]

    def _end(self, consumer: str, note: marks.HoldNote, host: str) -> None:
        what = f"the allocation of server {note.victim}" if note.victim else "free room"
        self.executor.run(
            lambda: holds.release(self.placement, self.compute, consumer),
            Kind.REPAIRED,
            "release",
            f"{what} on {host}, as the hold for server {note.newcomer} has expired",
            note.victim or note.newcomer,
        )
