"""The built-in predictors, which turn recent errors into a risk."""

import collections
import dataclasses
import enum
import itertools
import math
import operator
from collections.abc import Sequence

from nova_uniserver.policy.prediction import Cell, Prediction, Sample, bin_counts

# A line is flat if it moves by at most this share of its mean from end to end.
FLAT_SHARE = 0.1
# So many mild bursts, each at most a bin long, are not yet a trend.
MILD_BURSTS = 2


class TrendCase(enum.StrEnum):
    NONE = "no errors"
    OCCASIONAL = "occasional errors"
    STEADY = "steady errors"
    RISING = "rising errors"
    FALLING = "falling errors"


@dataclasses.dataclass(frozen=True, slots=True)
class Fit:
    slope: float
    intercept: float
    #: The positive part of the line, added up over the horizon.
    expected_errors: float
    case: TrendCase


@dataclasses.dataclass(frozen=True)
class Trend:
    """Fits a line through moving averages of the error counts."""

    bins: int
    bin_width: float
    window: int
    horizon: int
    errors_per_failure: float
    #: A burst is mild while each of its samples holds fewer errors.
    burst_errors: float

    @property
    def memory(self) -> float:
        return self.bins * self.bin_width

    def predict(self, samples: Sequence[Sample], now: float) -> Prediction:
        fit = self.fit(bin_counts(samples, now, self.bin_width, self.bins))
        if fit.case is not TrendCase.NONE and self._only_mild_bursts(samples, now):
            return Prediction(0.0, TrendCase.OCCASIONAL, fit.slope)
        risk = -math.expm1(-fit.expected_errors / self.errors_per_failure)
        return Prediction(risk, fit.case, fit.slope)

    def fit(self, counts: Sequence[float]) -> Fit:
        """Fit the line to one count per bin, oldest first."""
        sums = [0, *itertools.accumulate(counts)]
        if not sums[-1]:
            return Fit(0.0, 0.0, 0.0, TrendCase.NONE)
        totals = list(map(operator.sub, sums[self.window :], sums))
        points, total = len(totals), sum(totals)
        # Least squares through the averages. Even steps make it this short, and quick.
        moment = sum(map(operator.mul, range(1 - points, points, 2), totals))
        slope = 6 * moment / (points * (points**2 - 1) * self.window)
        mean = total / (points * self.window)
        intercept = mean - slope * (points - 1) / 2
        ahead = [intercept + slope * x for x in range(points, points + self.horizon)]
        expected = sum([each for each in ahead if each > 0], 0.0)
        if abs(slope) * (points - 1) > FLAT_SHARE * mean:
            case = TrendCase.RISING if slope > 0 else TrendCase.FALLING
        elif min(totals) > 0:
            # The cumulative sum grows in every window.
            case = TrendCase.STEADY
        else:
            case = TrendCase.OCCASIONAL
        return Fit(slope, intercept, expected, case)

    def _only_mild_bursts(self, samples: Sequence[Sample], now: float) -> bool:
        bursts, end, memory = 0, -math.inf, self.memory
        for time, errors in samples:
            if now - time >= memory:
                continue
            if time >= end:
                bursts, end = bursts + 1, time + self.bin_width
            if errors >= self.burst_errors or bursts > MILD_BURSTS:
                return False
        return True


@dataclasses.dataclass(frozen=True)
class Bucket:
    """A leaky bucket, in which each error counts for one period.

    mcelog empties its bucket a period after the first error. Whenever that one
    overflows, so does this, which needs no memory of when a period began.
    """

    capacity: int
    #: The period.
    memory: float
    #: The risk of a bucket that has just filled.
    full_risk: float

    def predict(self, samples: Sequence[Sample], now: float) -> Prediction:
        level = sum(errors for time, errors in samples if now - time < self.memory)
        risk = 1 - (1 - self.full_risk) ** (level / self.capacity)
        if level >= self.capacity or math.isclose(level, self.capacity):
            # Rounding must not keep a full bucket under the threshold.
            return Prediction(max(risk, self.full_risk), "a full bucket")
        case = f"a bucket {level / self.capacity:.0%} full" if level else "no errors"
        return Prediction(min(risk, math.nextafter(self.full_risk, 0)), case)


@dataclasses.dataclass(frozen=True)
class Spread:
    """Tells one bad cell from errors that spread. Without places it is its trend."""

    trend: Trend
    #: Fills with the cells of one part that have had an error lately.
    active_cells: Bucket

    @property
    def memory(self) -> float:
        return max(self.trend.memory, self.active_cells.memory)

    def predict(self, samples: Sequence[Sample], now: float) -> Prediction:
        return self.trend.predict(samples, now)

    def predict_cells(
        self, samples: Sequence[Sample], cells: Sequence[Cell], now: float
    ) -> Prediction:
        trend = self.trend.predict(samples, now)
        by_part = collections.defaultdict[str, list[Cell]](list)
        for cell in cells:
            if now - cell.last < self.active_cells.memory:
                by_part[cell.part].append(cell)
        active = max(by_part.values(), key=len, default=[])
        if len(active) < self.active_cells.capacity:
            return trend
        risk = self.active_cells.predict([Sample(now, len(active))], now).risk
        case = f"errors in {len(active)} cells{_extent(active)}"
        return Prediction(max(risk, trend.risk), case, trend.slope, active[0].part)


def _extent(cells: Sequence[Cell]) -> str:
    """Return the words for the smallest structure that holds all of these cells."""
    places = [each.place for each in cells]
    if any(each.row is None for each in places) or len({e.bank for e in places}) > 1:
        return ""
    if len({each.row for each in places}) == 1:
        return " of one row"
    if places[0].column is not None and len({each.column for each in places}) == 1:
        return " of one column"
    return " of one bank" if places[0].bank else ""


@dataclasses.dataclass(frozen=True)
class FlipFlop:
    """The filter of the Muse hosting centre, applied to error counts."""

    bins: int
    bin_width: float
    #: The weight of the newest bin in the agile average.
    gain: float
    #: The share of the estimate by which a bin may differ from it.
    tolerance: float
    horizon: int
    errors_per_failure: float

    @property
    def memory(self) -> float:
        return self.bins * self.bin_width

    def predict(self, samples: Sequence[Sample], now: float) -> Prediction:
        counts = bin_counts(samples, now, self.bin_width, self.bins)
        if not any(counts):
            return Prediction(0.0, "no errors")
        estimate, steady = self.estimate(counts)
        risk = -math.expm1(-estimate * self.horizon / self.errors_per_failure)
        case = "steady errors" if steady else "changing errors"
        return Prediction(risk, case)

    def estimate(self, counts: Sequence[float]) -> tuple[float, bool]:
        """Return the errors per bin, and whether the newest bin left that unchanged."""
        estimate = agile = 0.0
        steady = True
        for count in counts:
            estimate, agile, steady = flip_flop(
                estimate, agile, count, self.gain, self.tolerance
            )
        return estimate, steady


def flip_flop(
    estimate: float, agile: float, value: float, gain: float, tolerance: float
) -> tuple[float, float, bool]:
    """Return the estimate and agile average after a value, and whether it is steady."""
    agile += gain * (value - agile)
    steady = abs(value - estimate) <= tolerance * estimate
    return estimate if steady else agile, agile, steady
