"""What the replay scores: the host's own judgement, or a plain rule."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from nova_uniserver.policy.errors import Component, Severity
from nova_uniserver.policy.health import judgement
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.simulation.replay.errorlog import Entry


class ReplayVerdict(NamedTuple):
    flagged: bool
    #: Before this time, a look without new entries would change nothing.
    holds_until: float


class Judge(Protocol):
    """Follows one host through a log."""

    def look(self, entries: Sequence[Entry], now: float) -> ReplayVerdict:
        """Take in the entries since the last look."""


class HostJudge:
    """The predictor and lifecycle that a host runs, with each look as one poll."""

    def __init__(self, settings: judgement.HealthSettings) -> None:
        self._settings = settings
        self._health = judgement.start(None, 0.0, settings)

    @property
    def state(self) -> State:
        return self._health.state

    def risk(self, now: float) -> float:
        return judgement.predict(
            self._health, Component.MEMORY, now, self._settings
        ).risk

    def look(self, entries: Sequence[Entry], now: float) -> ReplayVerdict:
        errors = [error for _, errors in entries for error in errors]
        self._health = judgement.observe(self._health, errors, now, self._settings)
        return ReplayVerdict(
            self._health.state is not State.RELIABLE,
            judgement.settled_until(self._health, now, self._settings),
        )


class PlainRule:
    """Flags a host with so many corrected errors in the last so many seconds."""

    def __init__(self, errors: int, seconds: float) -> None:
        self._errors = errors
        self._seconds = seconds
        self._expiries: collections.deque[tuple[float, int]] = collections.deque()
        self._total = 0

    def look(self, entries: Sequence[Entry], now: float) -> ReplayVerdict:
        for time, errors in entries:
            count = sum(e.count for e in errors if e.severity is Severity.CORRECTED)
            self._expiries.append((time + self._seconds, count))
            self._total += count
        while self._expiries and self._expiries[0][0] <= now:
            self._total -= self._expiries.popleft()[1]
        if self._total < self._errors:
            return ReplayVerdict(False, math.inf)
        return ReplayVerdict(True, self._expiries[0][0])
