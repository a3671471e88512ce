"""The flipflop predictor."""

import dataclasses
import math
from collections.abc import Sequence

from nova_uniserver.policy.prediction import Prediction, Sample, bin_counts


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
            agile += self.gain * (count - agile)
            steady = abs(count - estimate) <= self.tolerance * estimate
            estimate = estimate if steady else agile
        return estimate, steady
