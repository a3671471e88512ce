"""Replays a log through a rule, and scores its caught failures and its alarms."""

import bisect
import collections
import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from nova_uniserver.policy.errors import Component, ErrorCount, Place, Severity
from nova_uniserver.policy.health import cells, judgement
from nova_uniserver.policy.health.model import HealthSettings
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.simulation.replay.records import Entry, Log


class ReplayVerdict(NamedTuple):
    flagged: bool
    #: Before this time, a poll without new entries would change nothing.
    holds_until: float


class Foresight(NamedTuple):
    """What a host knew at the tick before a failure."""

    #: Each of the failure's errors is in a retired page or row.
    retired: bool = False
    suspect: bool = False


class FlagRule(Protocol):
    """Decides at each tick of a log whether one host is flagged."""

    def poll(self, entries: Sequence[Entry], now: float) -> ReplayVerdict:
        """Return the verdict, given the entries since the last poll."""

    def foresight(self, errors: Sequence[ErrorCount]) -> Foresight:
        """Return what is known about these errors, which the next poll will bring."""


class LifecycleRule:
    """The rule that a real host runs: its predictor and its lifecycle."""

    def __init__(self, settings: HealthSettings) -> None:
        self._settings = settings
        self._health = judgement.start(None, 0.0, settings)
        self._addresses: dict[tuple[str, Place], int] = {}

    @property
    def state(self) -> State:
        return self._health.state

    def risk(self, now: float) -> float:
        found = judgement.predict(self._health, Component.MEMORY, now, self._settings)
        return found.risk

    def poll(self, entries: Sequence[Entry], now: float) -> ReplayVerdict:
        errors = [self._addressed(each) for _, errors in entries for each in errors]
        self._health = judgement.observe(self._health, errors, now, self._settings)
        return ReplayVerdict(
            self._health.state is not State.RELIABLE,
            judgement.stable_until(self._health, now, self._settings),
        )

    def foresight(self, errors: Sequence[ErrorCount]) -> Foresight:
        faults = self._health.faults
        retired = all(cells.is_retired(faults, self._addressed(e)) for e in errors)
        return Foresight(retired, bool(self._health.suspect_parts))

    def _addressed(self, error: ErrorCount) -> ErrorCount:
        """Give a cell without an address a page of its own, beyond all memory."""
        place = error.place
        if not place or place.address is not None or None in (place.row, place.column):
            return error
        free = 2**63 + len(self._addresses) * cells.PAGE_SIZE
        address = self._addresses.setdefault((error.part, place), free)
        place = dataclasses.replace(place, address=address)
        return dataclasses.replace(error, place=place)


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
    #: Failures that were not caught, but are in a page or row that was retired.
    avoided: int = 0
    #: Failures on a host that had a suspect part.
    on_suspect: int = 0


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
    failure_count = alarm_count = flagged_ticks = avoided = on_suspect = 0
    leads: list[float] = []
    for done, entries in enumerate(log.values(), 1):
        alarms, failures = _play(entries, new_rule(), ticks)
        failure_count += len(failures)
        alarm_count += len(alarms)
        flagged_ticks += sum(map(len, alarms))
        for time, known in failures.items():
            on_suspect += known.suspect
            if (lead := _lead(time, alarms, ticks)) is not None:
                leads.append(lead)
            else:
                avoided += known.retired
        if progress:
            progress(done)
    return Score(
        failures=failure_count,
        caught=len(leads),
        alarms=alarm_count,
        flagged_share=flagged_ticks / (ticks.count * len(log) or 1),
        median_lead=statistics.median(leads) if leads else None,
        avoided=avoided,
        on_suspect=on_suspect,
    )


def timeline(log: Log, host: str, rule: LifecycleRule) -> list[TimelinePoint]:
    """Return a host's risk and state, from before its first row until it is stable."""
    ticks, unseen, points = _ticks(log), collections.deque(log[host]), []
    tick = ticks.next_from(unseen[0][0] if unseen else ticks.first) - 1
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
    if not (dated := [entries for entries in log.values() if entries]):
        return _Ticks(0.0, 0)
    first = min(entries[0][0] for entries in dated)
    last = max(entries[-1][0] for entries in dated)
    return _Ticks(first, int((last - first) // TICK) + 1)


def _failures(entries: Sequence[Entry]) -> dict[float, list[ErrorCount]]:
    """Return the time of each failure, with the uncorrected errors at that time."""
    found: dict[float, list[ErrorCount]] = {}
    previous = -math.inf
    for time, errors in entries:
        if lost := [each for each in errors if each.severity is Severity.UNCORRECTED]:
            if time - previous > FAILURE_GAP or time in found:
                found.setdefault(time, []).extend(lost)
            previous = time
    return found


def _play(
    entries: Sequence[Entry], rule: FlagRule, ticks: _Ticks
) -> tuple[list[range], dict[float, Foresight]]:
    """Return each run of flagged ticks, and what was known before each failure.

    Ticks that change nothing are skipped.
    """
    unseen, failures = collections.deque(entries), _failures(entries)
    alarms, known = [], dict[float, Foresight]()
    tick, start = 0, None
    while True:
        new = []
        while unseen and ticks.next_from(unseen[0][0]) <= tick:
            new.append(unseen.popleft())
        known |= {t: rule.foresight(failures[t]) for t, _ in new if t in failures}
        if tick >= ticks.count:
            break
        flagged, holds_until = rule.poll(new, ticks.time(tick))
        if flagged and start is None:
            start = tick
        elif not flagged and start is not None:
            alarms.append(range(start, tick))
            start = None
        next_entry = unseen[0][0] if unseen else math.inf
        tick = max(tick + 1, ticks.next_from(min(holds_until, next_entry)))
    if start is not None:
        alarms.append(range(start, ticks.count))
    return alarms, known


def _lead(time: float, alarms: Sequence[range], ticks: _Ticks) -> float | None:
    """Return the seconds since the start of the alarm that caught a failure."""
    before = ticks.next_from(time) - 1
    begun = bisect.bisect_right(alarms, before, key=lambda alarm: alarm.start)
    if begun and before in alarms[begun - 1]:
        return time - ticks.time(alarms[begun - 1].start)
    return None
