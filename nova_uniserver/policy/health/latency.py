"""Decides whether a disk's tail latency stays far above its own history.

The kernel keeps no latency of single requests. A sample is the mean of the reads or the
writes of a few seconds, and the tail is that of the samples.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

#: Windows in a row that begin an alert, or end it.
LASTING = 3
# The share of the history below its tail, and of a window's samples that must be slow.
_TAIL, _SLOW_SHARE = 0.95, 0.1
# The least that counts: requests in a sample, samples in a window and in a history.
_MIN_REQUESTS, _MIN_WINDOW, _MIN_HISTORY = 10, 20, 200
# A history with more samples is halved, so that it follows a disk's ageing.
_MAX_HISTORY = 60_000
# The kernel counts whole milliseconds, and a smaller rise hurts nobody.
_MIN_RISE = 1.0
_STEPS_PER_DOUBLING = 4

#: How many samples had each step of latency.
Histogram = Mapping[str, int]


class Counters(NamedTuple):
    reads: int
    read_milliseconds: int
    writes: int
    write_milliseconds: int
    sectors: int


class Sample(NamedTuple):
    #: The direction, with the orders of magnitude of the disk's requests and sectors.
    load: str
    milliseconds: float


class DiskHistory(NamedTuple):
    by_load: Mapping[str, Histogram] = {}
    slow: bool = False
    #: The windows in a row that have contradicted `slow`.
    streak: int = 0
    #: By how many times the last slow window's tail was above the history's.
    ratio: float = 0.0


def samples(before: Counters, after: Counters, seconds: float) -> list[Sample]:
    """Return what two readings show. A counter that has wrapped gives nothing."""
    rise = Counters(*(new - old for old, new in zip(before, after, strict=True)))
    if min(rise) < 0 or seconds <= 0:
        return []
    rates = (rise.reads, rise.writes, rise.sectors)
    load = " ".join(str(int(math.log(1 + each / seconds, 4))) for each in rates)
    directions = (
        ("read", rise.reads, rise.read_milliseconds),
        ("write", rise.writes, rise.write_milliseconds),
    )
    return [
        Sample(f"{name} {load}", spent / count)
        for name, count, spent in directions
        if count >= _MIN_REQUESTS
    ]


def judge(history: DiskHistory, window: Sequence[Sample], factor: float) -> DiskHistory:
    """Return the history after a window. A slow window does not become history."""
    tails = {load: _tail(history.by_load.get(load, {})) for load, _ in window}
    ratios = sorted(
        spent / tail if spent - tail >= _MIN_RISE else 1.0
        for load, spent in window
        if (tail := tails[load])
    )
    slow = history.slow
    if len(ratios) >= _MIN_WINDOW:
        ratio = ratios[-math.ceil(_SLOW_SHARE * len(ratios))]
        slow = ratio >= factor
        streak = history.streak + 1 if slow != history.slow else 0
        history = history._replace(
            streak=streak, ratio=ratio if slow else history.ratio
        )
        if streak >= LASTING:
            history = history._replace(slow=slow, streak=0)
    return (
        history if slow else history._replace(by_load=_learn(history.by_load, window))
    )


def _learn(
    by_load: Mapping[str, Histogram], window: Sequence[Sample]
) -> dict[str, Histogram]:
    grown = {load: collections.Counter(by_load.get(load, {})) for load, _ in window}
    for load, spent in window:
        microseconds = max(1.0, 1000 * spent)
        grown[load][str(math.ceil(_STEPS_PER_DOUBLING * math.log2(microseconds)))] += 1
    learnt = dict(by_load)
    for load, counts in grown.items():
        divisor = 2 if counts.total() > _MAX_HISTORY else 1
        learnt[load] = {
            step: n // divisor for step, n in counts.items() if n >= divisor
        }
    return learnt


def _tail(histogram: Histogram) -> float | None:
    """Return the tail in milliseconds, or None if the history is too short."""
    total, seen = sum(histogram.values()), 0
    for step in sorted(histogram, key=int) if total >= _MIN_HISTORY else ():
        seen += histogram[step]
        if seen >= _TAIL * total:
            return math.pow(2, int(step) / _STEPS_PER_DOUBLING) / 1000
    return None
