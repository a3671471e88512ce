"""The interval and the efficiency of one job whose interrupts come at random.

All times are in seconds. An interval lasts from the start of one checkpoint to the
start of the next, so it includes the cost of one.
"""

import math


def best(cost: float, mtbf: float) -> float:
    """Return the interval at which the job does about the most useful work."""
    if cost < mtbf / 2:
        return math.sqrt(2 * cost * mtbf)
    # The square root would soon be shorter than the checkpoint itself. The efficiency
    # has its maximum at this fixed point, and each step cuts the error to a third.
    interval = cost + mtbf
    for _ in range(40):
        interval = cost - mtbf * math.expm1(-interval / mtbf)
    return interval


def efficiency(interval: float, cost: float, mtbf: float, restart: float = 0) -> float:
    """Return the share of the time that does work which is never lost."""
    survives = math.exp(-(restart + interval) / mtbf)
    return survives * (interval - cost) / mtbf / -math.expm1(-interval / mtbf)
