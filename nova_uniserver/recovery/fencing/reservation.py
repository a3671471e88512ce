"""Keeps new servers and the recovery service away from a host during a fence test.

Both marks expire, so a test that is killed leaves nothing behind for good.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.marks.aggregate import MarkStore, Until
from nova_uniserver.cloud.placement import Claim, PlacementApi
from nova_uniserver.exception import Conflict, Refused, Unreachable

# Every flavor needs some.
_MEMORY = "MEMORY_MB"
# Seconds. A long hold would delay the recovery service's search for expired ones.
_LEASE = 120.0


@dataclasses.dataclass
class TestPause:
    """A pause of one host, which gives way to an operator's own."""

    board: MarkStore
    host: str
    _ours: Until | None = None
    _theirs: Until | None = None

    def extend(self, seconds: float) -> None:
        """Make sure that the host stays paused for this long."""
        wanted, found = Until(round(time.time() + seconds, 1)), self._read()
        if found != self._ours:
            self._theirs = found
        if not found or found.until < wanted.until:
            self._ours = wanted
            self.board.write((Until, self.host, wanted))

    def end(self) -> None:
        """Put back what was there before, unless the pause has been changed since."""
        if self._ours and self._read() == self._ours:
            self.board.write((Until, self.host, self._theirs))

    def _read(self) -> Until | None:
        return self.board.read().pauses.get(self.host)


@contextlib.contextmanager
def holding_all_room(placement: PlacementApi, provider: str) -> Iterator[set[str]]:
    """Allocate all of an empty host's memory, and yield the consumers that have it.

    No scheduler can then choose the host, though its service stays enabled. Raise
    Conflict if anything else has been allocated there first.
    """
    memory = placement.inventories(provider)[_MEMORY]
    room = memory.capacity
    pieces = {}
    while room >= memory.min_unit:
        size = min(room, memory.max_unit)
        pieces[marks.hold_consumer()] = size
        room -= size
    ended = threading.Event()

    def write(wanted: bool) -> None:
        now = time.time()
        user = marks.hold_user(marks.HoldNote(now, now + _LEASE, marks.FENCE_TEST))
        claims = {}
        for consumer, size in pieces.items():
            old = placement.claim(consumer)
            resources = {provider: {_MEMORY: size}} if wanted else {}
            if wanted or old:
                generation = old.generation if old else None
                claims[consumer] = Claim(
                    resources, marks.HOLD_PROJECT, user, generation
                )
        if claims:
            holds.write(placement, claims)

    def renew() -> None:
        while not ended.wait(_LEASE / 4):
            with contextlib.suppress(Conflict, Refused, Unreachable):
                write(wanted=True)

    write(wanted=True)
    renewal = threading.Thread(target=renew, name="uniserver-hold", daemon=True)
    renewal.start()
    try:
        yield set(pieces)
    finally:
        ended.set()
        renewal.join()
        with contextlib.suppress(Conflict, Refused, Unreachable):
            write(wanted=False)
