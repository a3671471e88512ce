"""How measurements are summed up."""

import statistics
from collections.abc import Sequence


def spread(values: Sequence[float], digits: int = 3) -> dict[str, float]:
    figures = {"median": statistics.median, "min": min, "max": max}
    return {name: round(of(values), digits) for name, of in figures.items()}  # type: ignore[operator]


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return round(statistics.median(ours) / statistics.median(theirs), 3)
