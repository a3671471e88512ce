"""Judges the errors that sources have dated, as the service would have at the time."""

import bisect
import collections
import dataclasses
import datetime
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nova_uniserver.policy.errors import Component, DatedError, ErrorCount, Severity
from nova_uniserver.policy.health import cells
from nova_uniserver.policy.health import judgement as policy
from nova_uniserver.policy.health.model import Health, HealthSettings
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.sources import deduplication
from nova_uniserver.sources.base import Source, SourceError, add_up

# Errors of one part within so many seconds are judged together, as in one poll.
_POLL = 10
# Seconds by which two logs' clocks may differ. A BMC's clock often has another zone.
_CLOCK_ERROR = 86400.0

#: Times and numbers of errors, oldest first.
_Counts = list[tuple[float, int]]


class Advice(NamedTuple):
    #: The part should be tested or replaced now.
    urgent: bool
    text: str


class _Seen(NamedTuple):
    time: float
    error: ErrorCount


class History(NamedTuple):
    #: Each error once, oldest first.
    dated: Sequence[_Seen]
    #: Why a source has not given its history.
    faults: Sequence[str]


def read(sources: Iterable[Source], now: float) -> History:
    """Return the errors of all sources that date them. A future date is no date."""
    logs: list[Sequence[DatedError]] = []
    faults = []
    for source in sources:
        if history := getattr(source, "history", None):
            try:
                logs.append(history())
            except SourceError as error:
                faults.append(f"{source.name}: {error}")
    latest, kept = now + deduplication.WINDOW, list[_Seen]()
    # Of two duplicates, the one from the log that knows more places is kept.
    for log in sorted(logs, key=lambda log: -sum(bool(e.place) for _, e in log)):
        new = [_Seen(min(t, now), e) for t, e in log if t is not None and t <= latest]
        kept = sorted([*kept, *_without(kept, new)], key=lambda each: each.time)
    return History(kept, faults)


def undated(history: History, totals: Sequence[ErrorCount]) -> list[ErrorCount]:
    """Return what is left of the totals without the errors in the history."""
    by_part = collections.Counter[tuple[Component, bool, str]]()
    by_kind = collections.Counter[tuple[Component, bool]]()
    for _, error in history.dated:
        by_part[*_kind(error), error.part] += error.count
    rows = []
    for each in totals:
        known = min(each.count, by_part[*_kind(each), each.part])
        by_part[*_kind(each), each.part] -= known
        rows.append(dataclasses.replace(each, count=each.count - known))
        by_kind[_kind(each)] += each.count - known
    # Sources can have different names for one part.
    for (component, corrected, _), count in by_part.items():
        by_kind[component, corrected] -= count
    return [each for each in rows if each.count and by_kind[_kind(each)] > 0]


def advice(
    errors: Iterable[_Seen], now: float, rules: HealthSettings
) -> Iterator[Advice]:
    """Yield advice on each part's uncorrected errors, and on its other errors."""
    groups = collections.defaultdict[tuple[bool, str], list[_Seen]](list)
    for each in errors:
        error = each.error
        name = f"{error.component} {error.part or '(part unknown)'}"
        groups[error.severity is not Severity.UNCORRECTED, name].append(each)
    for (corrected, name), seen in sorted(groups.items(), key=lambda row: row[0]):
        count = sum(each.error.count for each in seen)
        if not corrected:
            text = f"Test or replace {name}, unless it has been replaced since"
            yield Advice(True, f"{text}: it {_had(seen, 'uncorrected')}")
        elif count >= rules.tolerances.get(seen[0].error.component, 1):
            yield _about_corrected(name, seen, now, rules)


def _about_corrected(
    name: str, seen: Sequence[_Seen], now: float, rules: HealthSettings
) -> Advice:
    health, flagged, reason = policy.start(None, seen[0].time, rules), None, ""
    for _, group in itertools.groupby(seen, key=lambda each: each.time // _POLL):
        time = (poll := list(group))[-1].time
        health = _quiet_until(health, time, rules)
        health = policy.observe(health, add_up(e.error for e in poll), time, rules)
        if health.state is not State.RELIABLE:
            flagged, reason = health.since, health.reason
    had = f"it {_had(seen, 'corrected')}"
    if (known := health.faults.cells) and sum(e.errors for e in known) == sum(
        each.error.count for each in seen
    ):
        had += ", all in one cell" if len(known) == 1 else f", in {len(known)} cells"
    elif len(known) == cells.MAX_CELLS:
        had += f", in at least {len(known)} cells"
    if flagged is None:
        return Advice(False, f"Watch {name}: {had}. That would not drain the host")
    if _quiet_until(health, now, rules).state is not State.RELIABLE:
        text = f"With them the host would not be Reliable now, because {reason}"
        return Advice(True, f"Test or replace {name}: {had}. {text}")
    text = f"They would have drained the host on {_day(flagged)}, but would not now"
    return Advice(False, f"Watch {name}: {had}. {text}")


def _quiet_until(health: Health, time: float, rules: HealthSettings) -> Health:
    """Return the health after each probation that ends by that time."""
    while health.state is not State.RELIABLE and health.probation_ends <= time:
        health = policy.observe(health, (), health.probation_ends, rules)
    return health


def _without(kept: Sequence[_Seen], new: Iterable[_Seen]) -> list[_Seen]:
    """Return the new errors, less those that match a kept one. Near ones go first."""
    free = collections.defaultdict[tuple[Component, bool], _Counts](list)
    for time, error in kept:
        free[_kind(error)].append((time, error.count))
    left = sorted(new, key=lambda each: each.time)
    for window in (deduplication.WINDOW, _CLOCK_ERROR):
        counts = (_take(free[_kind(e)], e.count, t, window) for t, e in left)
        left = [
            _Seen(time, dataclasses.replace(error, count=count))
            for (time, error), count in zip(left, counts, strict=True)
            if count
        ]
    return left


def _take(free: _Counts, count: int, time: float, window: float) -> int:
    """Take the count off the free errors near that time, and return what is left."""
    index = bisect.bisect_left(free, (time - window, 0))
    while count and index < len(free) and free[index][0] <= time + window:
        when, there = free.pop(index)
        if there > count:
            free.insert(index, (when, there - count))
        count = max(0, count - there)
    return count


def _kind(error: ErrorCount) -> tuple[Component, bool]:
    return error.component, error.severity is Severity.CORRECTED


def _had(seen: Sequence[_Seen], severity: str) -> str:
    count = sum(each.error.count for each in seen)
    first, last = _day(seen[0].time), _day(seen[-1].time)
    when = f"on {last}" if first == last else f"from {first} to {last}"
    if any(each.error.severity is Severity.DEFERRED for each in seen):
        severity = "corrected or deferred"
    return f"had {count} {severity} error{'s' * (count > 1)} {when}"


def _day(time: float) -> str:
    return f"{datetime.datetime.fromtimestamp(time, datetime.UTC):%Y-%m-%d}"
