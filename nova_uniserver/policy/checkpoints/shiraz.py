"""Shiraz and Shiraz+: two jobs share the same servers, whose interrupts cluster.

The gaps between interrupts follow a Weibull distribution. In each gap the light job
runs first, while the risk is highest, and then the heavy one. The baseline gives the
jobs whole gaps in turn. Each figure is the expectation for one gap, in seconds.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

from nova_uniserver.policy.checkpoints import interval

#: The shapes for which Gaps is accurate. Above 1, interrupts do not cluster.
LOWEST_SHAPE, HIGHEST_SHAPE = 0.1, 1.0
# After this many terms, a sum of chances changes so slowly that it equals an integral.
_EXACT_TERMS = 500
# No gap outlasts this cumulative hazard, within the precision of a float.
_CERTAIN = 100


@dataclasses.dataclass(frozen=True)
class Gaps:
    """The distribution of the time between two interrupts."""

    mean: float
    shape: float

    def intervals(self, start: float, length: float) -> float:
        """Return the number of whole intervals from `start` to the end of the gap."""
        ends = (start + length * n for n in range(1, _EXACT_TERMS + 1))
        first = sum(math.exp(-self._hazard(end)) for end in ends)
        return first + self._time_after(start + length * (_EXACT_TERMS + 0.5)) / length

    @functools.cached_property
    def _scale(self) -> float:
        return self.mean / math.gamma(1 + 1 / self.shape)

    def _hazard(self, time: float) -> float:
        return math.pow(time / self._scale, self.shape)

    def _time_after(self, time: float) -> float:
        """Return how much of a gap lies after this time, by the incomplete gamma."""
        order, hazard = 1 / self.shape, self._hazard(time)
        if hazard > _CERTAIN:
            return 0.0
        term = hazard**order * math.exp(-hazard) / math.gamma(order + 1)
        before = 0.0
        for n in itertools.count(1):
            if before + term == before:
                break
            before += term
            term *= hazard / (order + n)
        return self.mean * max(0.0, 1 - before)


class Outcome(NamedTuple):
    light_work: float
    heavy_work: float
    #: The time that both jobs spend on checkpoints which they finish.
    checkpointing: float

    @property
    def work(self) -> float:
        return self.light_work + self.heavy_work


@dataclasses.dataclass(frozen=True)
class JobPair:
    light_cost: float
    heavy_cost: float
    gaps: Gaps
    #: What a job needs before it works, after an interrupt and after the switch.
    restart: float = 0.0

    @property
    def light_interval(self) -> float:
        return interval.best(self.light_cost, self.gaps.mean)

    @property
    def heavy_interval(self) -> float:
        return interval.best(self.heavy_cost, self.gaps.mean)

    @functools.cached_property
    def baseline(self) -> Outcome:
        """The outcome if the jobs take turns at each interrupt."""
        light = self.gaps.intervals(self.restart, self.light_interval)
        heavy = self.gaps.intervals(self.restart, self.heavy_interval)
        return self._outcome(light / 2, heavy / 2, self.heavy_interval)

    def switching(self, after: int, stretch: float = 1) -> Outcome:
        """Return the outcome if the light job yields after this many checkpoints.

        Shiraz+ multiplies the heavy job's interval by `stretch`.
        """
        count, step = self.gaps.intervals, self.light_interval
        switch, stretched = self.restart + after * step, self.heavy_interval * stretch
        light = count(self.restart, step) - count(switch, step)
        return self._outcome(light, count(switch + self.restart, stretched), stretched)

    def switch_after(self) -> int:
        """Return the number of checkpoints at which both jobs gain most alike."""

        def light_lead(after: int) -> float:
            found, base = self.switching(after), self.baseline
            light_gain = found.light_work - base.light_work
            return light_gain - (found.heavy_work - base.heavy_work)

        # The lead grows with each checkpoint.
        enough = 1
        while light_lead(enough) < 0:
            enough *= 2
        first = bisect.bisect_left(range(enough), 0.0, lo=1, key=light_lead)
        return min(first, max(first - 1, 1), key=lambda n: abs(light_lead(n)))

    def _outcome(self, light: float, heavy: float, heavy_interval: float) -> Outcome:
        return Outcome(
            light * (self.light_interval - self.light_cost),
            heavy * (heavy_interval - self.heavy_cost),
            light * self.light_cost + heavy * self.heavy_cost,
        )
