"""Replays a log through a rule, and scores its caught failures and its alarms."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from nova_uniserver.policy.errors import Component
from nova_uniserver.policy.health import judgement
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.simulation.replay.errorlog import Entry


class ReplayVerdict(NamedTuple):
    flagged: bool
    #: Before this time, a poll without new entries would change nothing.
    holds_until: float


class FlagRule(Protocol):
    """Decides at each tick of a log whether one host is flagged."""

    def poll(self, entries: Sequence[Entry], now: float) -> ReplayVerdict:
        """Return the verdict, given the entries since the last poll."""


class HostJudge:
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
            judgement.settled_until(self._health, now, self._settings),
        )
