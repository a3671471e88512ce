"""Polls a host's errors and conditions, and keeps its health up to date."""

import dataclasses
from collections.abc import Callable, Collection

from nova_uniserver.compute.health.state_events import ConditionReporter, report_crash
from nova_uniserver.policy.errors import Component, ErrorCount
from nova_uniserver.policy.health import conditions, crashes, time_gaps
from nova_uniserver.policy.health import judgement as policy
from nova_uniserver.policy.health.model import Health, HealthSettings
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.sources.base import add_up
from nova_uniserver.sources.reader import PollResult

# Seconds within which every source has answered again after a reset.
RESET_WINDOW = 600.0
# Seconds from the service's start for which a source may still explain a crash.
CRASH_WINDOW = 3600.0


def judge(
    health: Health,
    result: PollResult,
    now: float,
    settings: HealthSettings,
    running: float = 0.0,
) -> Health:
    """Return the health after one poll of a service that has run so many seconds."""
    health = policy.observe(health, result.errors, now, settings)
    health = conditions.explain(health, result.conditions, result.serials, now)
    found = result.conditions, result.replaced
    health = conditions.observe(health, *found, now, settings)
    return _explain_crash(conditions.locate(health, result.serials), result, running)


def _explain_crash(health: Health, result: PollResult, running: float) -> Health:
    if not (health.crash and health.crash.waiting):
        return health
    logged = result.crash_causes, result.errors, result.unanswered
    crash = crashes.observe(health.crash, *logged, overdue=running >= CRASH_WINDOW)
    reason = health.reason
    if health.state is not State.RELIABLE:
        reason = crashes.in_reason(reason, crash)
    return dataclasses.replace(health, crash=crash, reason=reason)


@dataclasses.dataclass
class Monitor:
    executor: Executor
    health: Health
    settings: HealthSettings
    read: Callable[[float], PollResult]
    #: The time of the last poll, as the health counts it and on the monotonic clock.
    now: float
    monotonic: float

    def __post_init__(self) -> None:
        self.blind = False
        #: The last harvest whose errors the health includes.
        self.result: PollResult | None = None
        self._started = self.now
        #: The parts that were failing at the last reset, and the time of that.
        self._reset_parts: Collection[str] = ()
        self._reset_at = self.monotonic
        self._faults: frozenset[str] = frozenset()
        self._unjudged: tuple[ErrorCount, ...] = ()
        self._conditions = ConditionReporter(self.executor, self.settings.probation)

    def poll(self, wall: float, monotonic: float) -> None:
        elapsed, crash = self._advance(wall, monotonic), self.health.crash
        try:
            result = self.read(wall)
            self._judge(result, elapsed)
        except Exception as error:
            self.health = policy.postpone(self.health, elapsed)
            self._go_blind(f"judging its errors failed: {error!r}", reason="poll")
            raise
        if self.health.explained:
            judged = conditions.as_judged(self.health, result.conditions)
            result = dataclasses.replace(result, conditions=judged)
        self.result = result
        report_crash(self.executor, crash, self.health.crash)
        why = result.unwatched.get(Component.MEMORY, "")
        if result.blind:
            self._go_blind(why, reason="no_source")
        elif self.blind:
            self.blind = False
            text = "sees its memory's errors again"
            self.executor.report(Kind.SIGHTED, text, reason="source_works")
        for fault in sorted(set(result.faults) - self._faults):
            if fault not in why:
                text = f"may miss errors: {fault}"
                self.executor.report(Kind.SOURCE_FAULT, text, reason="source_failed")
        self._faults = frozenset(result.faults)
        self._conditions.report(result.conditions, monotonic)

    def reset(self) -> None:
        self._unjudged = ()
        self._reset_parts = {each.part for each in self.health.failing}
        self._reset_at = self.monotonic
        self.health = policy.reset(self.health, self.now)

    def _advance(self, wall: float, monotonic: float) -> float:
        """Move on to the present, and return the seconds that have really passed."""
        elapsed, self.monotonic = max(0.0, monotonic - self.monotonic), monotonic
        expected = self.now + elapsed
        self.now = time_gaps.follow(expected, wall)
        if jump := self.now - expected:
            health = time_gaps.shift(self.health, jump)
            # A state that began in this run was dated by the clock that has jumped.
            if self._started <= health.since <= expected:
                health = dataclasses.replace(health, since=max(0, health.since + jump))
            self.health, self._started = health, self._started + jump
        return elapsed

    def _judge(self, result: PollResult, elapsed: float) -> None:
        # The sources have moved on, so errors are kept until a predictor takes them.
        self._unjudged = add_up((*self._unjudged, *result.errors))
        unwatched = {*result.unwatched, *(self.result or result).unwatched}
        replaced = (*result.replaced, *self._ended_by_reset(result))
        share = policy.unproven_share(self.health, unwatched, self.settings)
        self.health = judge(
            policy.postpone(self.health, share * elapsed),
            dataclasses.replace(result, errors=self._unjudged, replaced=replaced),
            self.now,
            self.settings,
            self.now - self._started,
        )
        self._unjudged = ()

    def _ended_by_reset(self, result: PollResult) -> set[str]:
        """Return the parts whose conditions end now, because of an operator's reset."""
        if self.monotonic - self._reset_at > RESET_WINDOW:
            return set()
        before = {each.part for each in self.health.failing}
        still = {each.part for each in result.conditions if each.failing}
        return (before - still).intersection(self._reset_parts)

    def _go_blind(self, why: str, *, reason: str) -> None:
        if not self.blind:
            self.blind = True
            text = f"is {self.health.state.title()}, but blind for memory: {why}"
            self.executor.report(Kind.BLIND, text, reason=reason)
