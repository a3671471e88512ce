"""The built-in predictor that limits the errors within a period."""

import dataclasses
import math
from collections.abc import Sequence

from nova_uniserver.policy.prediction import Prediction, Sample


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
