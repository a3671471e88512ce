"""Replays a log through a rule, and scores its caught failures and its alarms."""

import bisect
import collections
import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from nova_uniserver.policy.errors import Component, Severity
from nova_uniserver.policy.health import judgement
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.simulation.replay.errorlog import Entry, Log


class ReplayVerdict(NamedTuple):
    flagged: bool
    #: Before this time, a poll without new entries would change nothing.
    holds_until: float


class FlagRule(Protocol):
    """Decides at each tick of a log whether one host is flagged."""

    def poll(self, entries: Sequence[Entry], now: float) -> ReplayVerdict:
        """Return the verdict, given the entries since the last poll."""


class LifecycleRule:
    """The rule that a real host runs: its predictor and its lifecycle."""

    def __init__(self, settings: judgement.HealthSettings) -> None:
        self._settings = settings
        self._health = judgement.start(None, 0.0, settings)

    @property
    def state(self) -> State:
        return self._health.state

    def risk(self, now: float) -> float:
        found = judgement.predict(self._health, Component.MEMORY, now, self._settings)
        return found.risk

    def poll(self, entries: Sequence[Entry], now: float) -> ReplayVerdict:
        errors = [error for _, errors in entries for error in errors]
        self._health = judgement.observe(self._health, errors, now, self._settings)
        return ReplayVerdict(
            self._health.state is not State.RELIABLE,
            judgement.stable_until(self._health, now, self._settings),
        )


TICK = 600
#: An uncorrected error at most this long after another is the same failure.
FAILURE_GAP = 86400


@dataclasses.dataclass(frozen=True)
class Score:
    failures: int
    caught: int
    alarms: int
    flagged_share: float
    #: None if no failure was caught.
    median_lead: float | None


@dataclasses.dataclass(frozen=True)
class TimelinePoint:
    time: float
    risk: float
    state: State


@dataclasses.dataclass(frozen=True)
class _Ticks:
    first: float
    count: int

    def time(self, tick: int) -> float:
        return self.first + tick * TICK

    def next_from(self, time: float) -> int:
        """Return the first tick at or after this time, or count if there is none."""
        return math.ceil(min((time - self.first) / TICK, self.count))


def score(
    log: Log,
    new_rule: Callable[[], FlagRule],
    progress: Callable[[int], None] | None = None,
) -> Score:
    """Score a rule, with a new instance for each host. progress gets the count."""
    ticks = _ticks(log)
    failure_count = alarm_count = flagged_ticks = 0
    leads: list[float] = []
    for done, entries in enumerate(log.values(), 1):
        alarms = list(_alarms(entries, new_rule(), ticks))
        failures = list(_failures(entries))
        failure_count += len(failures)
        alarm_count += len(alarms)
        flagged_ticks += sum(map(len, alarms))
        leads += _leads(failures, alarms, ticks)
        if progress:
            progress(done)
    return Score(
        failures=failure_count,
        caught=len(leads),
        alarms=alarm_count,
        flagged_share=flagged_ticks / (ticks.count * len(log)),
        median_lead=statistics.median(leads) if leads else None,
    )


def timeline(log: Log, host: str, rule: LifecycleRule) -> list[TimelinePoint]:
    """Return a host's risk and state, from before its first row until it is stable."""
    ticks, unseen, points = _ticks(log), collections.deque(log[host]), []
    tick = ticks.next_from(unseen[0][0]) - 1
    while True:
        now, new = ticks.time(tick), []
        while unseen and unseen[0][0] <= now:
            new.append(unseen.popleft())
        _, holds_until = rule.poll(new, now)
        points.append(TimelinePoint(now, rule.risk(now), rule.state))
        # While there is a risk, it moves with each tick.
        until = now if points[-1].risk else holds_until
        if (until := min(until, unseen[0][0] if unseen else math.inf)) == math.inf:
            return points
        tick = max(tick + 1, math.ceil((until - ticks.first) / TICK))


def _ticks(log: Log) -> _Ticks:
    first = min(entries[0][0] for entries in log.values())
    last = max(entries[-1][0] for entries in log.values())
    return _Ticks(first, int((last - first) // TICK) + 1)


def _failures(entries: Sequence[Entry]) -> Iterator[float]:
    previous = -math.inf
    for time, errors in entries:
        if any(error.severity is Severity.UNCORRECTED for error in errors):
            if time - previous > FAILURE_GAP:
                yield time
            previous = time


def _alarms(entries: Sequence[Entry], rule: FlagRule, ticks: _Ticks) -> Iterator[range]:
    """Yield each run of flagged ticks. Ticks that change nothing are skipped."""
    unseen = collections.deque(entries)
    tick, start = 0, None
    while tick < ticks.count:
        new = []
        while unseen and ticks.next_from(unseen[0][0]) <= tick:
            new.append(unseen.popleft())
        flagged, holds_until = rule.poll(new, ticks.time(tick))
        if flagged and start is None:
            start = tick
        elif not flagged and start is not None:
            yield range(start, tick)
            start = None
        next_entry = unseen[0][0] if unseen else math.inf
        tick = max(tick + 1, ticks.next_from(min(holds_until, next_entry)))
    if start is not None:
        yield range(start, ticks.count)


def _leads(
    failures: Sequence[float], alarms: Sequence[range], ticks: _Ticks
) -> Iterator[float]:
    """Yield for each caught failure the seconds since its alarm began."""
    for time in failures:
        before = ticks.next_from(time) - 1
        begun = bisect.bisect_right(alarms, before, key=lambda alarm: alarm.start)
        if begun and before in alarms[begun - 1]:
            yield time - ticks.time(alarms[begun - 1].start)
