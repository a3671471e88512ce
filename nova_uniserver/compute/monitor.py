"""Polls a host's errors and keeps its health up to date."""

import collections
import dataclasses
from collections.abc import Callable

from nova_uniserver.policy import health as policy
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.policy.health import Health, HealthSettings
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.sources.reader import Harvest


@dataclasses.dataclass
class Monitor:
    host: str
    health: Health
    settings: HealthSettings
    read: Callable[[float], Harvest]

    def __post_init__(self) -> None:
        self.blind = False
        #: The last harvest whose errors the health includes.
        self.harvest: Harvest | None = None
        self._polled: float | None = None
        self._faults: frozenset[str] = frozenset()
        self._unjudged = collections.Counter[tuple[Component, Severity, str]]()

    def poll(self, now: float) -> None:
        unwatched = 0.0 if self._polled is None else max(0.0, now - self._polled)
        self._polled = now
        try:
            harvest = self.read(now)
            if not harvest.blind:
                self._judge(harvest, now)
        except Exception as error:
            self._go_blind(f"judging its errors failed: {error!r}", unwatched)
            raise
        self.harvest = harvest
        if harvest.blind:
            self._go_blind("; ".join(harvest.faults), unwatched)
            return
        if self.blind:
            self.blind = False
            self._emit(Kind.SIGHTED, "sees its errors again, because a source works")
        for fault in sorted(set(harvest.faults) - self._faults):
            self._emit(Kind.SOURCE_FAULT, f"may miss errors: {fault}")
        self._faults = frozenset(harvest.faults)

    def reset(self, now: float) -> None:
        self._unjudged.clear()
        self.health = policy.reset(self.health, now)

    def _judge(self, harvest: Harvest, now: float) -> None:
        # The sources have moved on, so errors are kept until a predictor takes them.
        for error in harvest.errors:
            self._unjudged[error.component, error.severity, error.part] += error.count
        errors = [
            ErrorCount(c, s, n, part) for (c, s, part), n in self._unjudged.items()
        ]
        self.health = policy.observe(self.health, errors, now, self.settings)
        self._unjudged.clear()

    def _go_blind(self, why: str, unwatched: float) -> None:
        self.health = policy.postpone(self.health, unwatched)
        if not self.blind:
            self.blind = True
            state = self.health.state.title()
            self._emit(Kind.BLIND, f"is blind and stays {state}: {why}")

    def _emit(self, kind: Kind, predicate: str) -> None:
        events.emit(kind, f"Host {self.host} {predicate}", host=self.host)
