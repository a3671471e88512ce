"""Draws the injector's values."""

import math
import random

from nova_uniserver.exception import BadInput
from nova_uniserver.sources.values import MAX_LINES


def draw(shape: float, scale: float, count: int, seed: int) -> list[float]:
    """Return values from the Weibull distribution, truncated to [0, 1].

    Clipping would heap the whole tail on 1, above every threshold, and dividing
    by the largest value would undo the scale.
    """
    # Within these bounds no power below overflows.
    _check("shape", shape, 0.01, 100)
    _check("scale", scale, 0.001, 1000)
    _check("count", count, 1, MAX_LINES)
    _check("seed", seed, 0, 2**63 - 1)
    mass = -math.expm1(-math.pow(scale, -shape))
    # Python promises the same random() for the same seed in every release.
    generator = random.Random(seed)
    return [
        min(1.0, scale * math.pow(-math.log1p(-mass * generator.random()), 1 / shape))
        for _ in range(count)
    ]


def _check(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise BadInput(f"{name}: {value} is not between {low} and {high}")
