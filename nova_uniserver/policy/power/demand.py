"""Smooths a pool's demand with the flip-flop filter, so that noise switches no host."""

import dataclasses
import math
from collections.abc import Mapping

from nova_uniserver.policy.health.predictors import flip_flop
from nova_uniserver.policy.scheduling.preemption import CAP_WINDOW


@dataclasses.dataclass(frozen=True)
class Demand:
    """The filter's state, by resource class."""

    #: When the first and the latest sample were taken.
    since: float
    at: float
    estimate: Mapping[str, float]
    agile: Mapping[str, float]


def observe(
    past: Demand | None,
    used: Mapping[str, float],
    now: float,
    smoothing_time: float,
    tolerance: float,
) -> Demand:
    """Return the state after one more sample. Samples may come at any interval.

    After a long gap, or if the clock went back, the filter starts again.
    """
    if past is None or not 0 <= now - past.at <= max(smoothing_time, 3600):
        return Demand(now, now, used, used)
    gain = -math.expm1((past.at - now) / smoothing_time)
    estimate, agile = {}, {}
    for name in {*used, *past.estimate}:
        estimate[name], agile[name], _ = flip_flop(
            past.estimate.get(name, 0),
            past.agile.get(name, 0),
            used.get(name, 0),
            gain,
            tolerance,
        )
    return Demand(past.since, now, estimate, agile)


class EvictionCounter:
    """Counts the evictions of the last hour, from the victims that each look finds."""

    def __init__(self) -> None:
        self._shelved: set[str] = set()
        self._times: list[float] = []

    def count(self, shelved: set[str], now: float) -> int:
        self._times = [each for each in self._times if now - each < CAP_WINDOW]
        self._times += [now] * len(shelved - self._shelved)
        self._shelved = shelved
        return len(self._times)
