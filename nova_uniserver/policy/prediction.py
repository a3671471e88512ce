"""What a predictor is given, and what it answers."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Protocol

from nova_uniserver.policy.errors import Place


class Sample(NamedTuple):
    """Corrected and deferred errors of one component, seen at one time."""

    time: float
    #: Only a predictor sees fractions, where a component has a tolerance.
    errors: Annotated[float, sys.float_info.max]


class Cell(NamedTuple):
    """A place in memory that has had errors."""

    part: str
    place: Place
    #: The time of its latest error.
    last: float
    errors: int


@dataclasses.dataclass(frozen=True, slots=True)
class Prediction:
    #: A score from 0 to 1, not a calibrated probability.
    risk: float
    #: What the predictor saw, in a few words.
    case: str
    #: In errors per bin, from one bin to the next. For predictors that fit a line.
    slope: float | None = None
    #: The part that is at risk, if that is not the one with the most errors.
    part: str | None = None


class Predictor(Protocol):
    """Turns errors into a risk.

    It may also have a method predict_cells(samples, cells, now), which is then called
    for memory. Its samples hold only the first corrected error of each cell, and none
    from a retired page.
    """

    @property
    def memory(self) -> float:
        """The age, in seconds, from which a sample no longer matters."""

    def predict(self, samples: Sequence[Sample], now: float) -> Prediction:
        """Judge one component by its samples: oldest first, none after now.

        Without samples, the answer must not depend on now.
        """


def bin_counts(
    samples: Sequence[Sample], now: float, width: float, bins: int
) -> list[float]:
    """Return the errors per bin, oldest first. The newest bin is (now - width, now]."""
    counts: list[float] = [0] * bins
    # The newest also takes samples that lie ahead, after the clock was set back.
    index, oldest = bins - 1, width
    for time, errors in reversed(samples):
        if now - time >= oldest:
            age = int((now - time) // width)
            if age >= bins:
                break
            index, oldest = bins - 1 - age, (age + 1) * width
        counts[index] += errors
    return counts
