"""A baseline to score beside the predictors."""

import collections
import math
from collections.abc import Sequence

from nova_uniserver.policy.errors import Severity
from nova_uniserver.simulation.replay.records import Entry
from nova_uniserver.simulation.replay.scoring import Foresight, ReplayVerdict


class PlainRule:
    """Flags a host with so many corrected errors in the last so many seconds."""

    def __init__(self, errors: int, seconds: float) -> None:
        self._errors = errors
        self._seconds = seconds
        self._expiries: collections.deque[tuple[float, int]] = collections.deque()
        self._total = 0

    def poll(self, entries: Sequence[Entry], now: float) -> ReplayVerdict:
        for time, errors in entries:
            count = sum(e.count for e in errors if e.severity is Severity.CORRECTED)
            self._expiries.append((time + self._seconds, count))
            self._total += count
        while self._expiries and self._expiries[0][0] <= now:
            self._total -= self._expiries.popleft()[1]
        if self._total < self._errors:
            return ReplayVerdict(False, math.inf)
        return ReplayVerdict(True, self._expiries[0][0])

    def foresight(self, errors):
        return Foresight()
