"""Chooses how many hosts a roll works on at once, so that it ends by its deadline."""

import dataclasses
import heapq
import statistics
from collections.abc import Sequence

# A host is planned to take this many times as long as measured.
_MARGIN = 1.2
# Only the latest hosts count, since hosts that are emptied together slow each other.
_RECENT = 5


@dataclasses.dataclass(frozen=True)
class Workload:
    #: The hosts that have not begun.
    waiting: int
    #: For each host under way, the seconds since it began.
    ages: Sequence[float]
    #: The seconds that each finished host took, oldest first.
    durations: Sequence[float]


@dataclasses.dataclass(frozen=True)
class Pace:
    at_once: int
    #: How many it wants at once when the first host is done.
    needed: int
    #: Until the last host is done. Before the first is, this is a lower bound.
    seconds: float
    #: The deadline cannot be met within the room.
    late: bool


def choose(work: Workload, seconds_left: float, room: int) -> Pace:
    """Return the fewest hosts at once that end in time, or else that end soonest.

    Room is the most hosts that may be out at once. The first host goes alone, so that
    a bad program breaks one host.
    """
    each = _seconds_per_host(work)
    choices = range(1, max(1, min(room, work.waiting + len(work.ages))) + 1)
    soonest = _projection(work, each, choices[-1])
    planned = each * _MARGIN
    goal = max(seconds_left, _projection(work, planned, choices[-1]))
    count = next(
        n
        for n in choices
        if _projection(work, planned, n) <= goal
        and _projection(work, each, n) <= max(seconds_left, soonest)
    )
    at_once = min(count if work.durations else 1, room)
    return Pace(at_once, count, _projection(work, each, count), soonest > seconds_left)


def _seconds_per_host(work: Workload) -> float:
    """Return the recent mean. A host under way counts once it is slower than that."""
    if not (recent := work.durations[-_RECENT:]):
        return max(work.ages, default=0.0)
    mean = statistics.fmean(recent)
    return statistics.fmean([*recent, *(age for age in work.ages if age > mean)])


def _projection(work: Workload, each: float, at_once: int) -> float:
    """Return the seconds until the end, if a host begins whenever fewer are out."""
    busy = sorted(max(each - age, 0.0) for age in work.ages)
    free_at = ([0.0] * at_once + busy)[-at_once:]
    for _ in range(work.waiting):
        heapq.heapreplace(free_at, free_at[0] + each)
    return max(free_at)
