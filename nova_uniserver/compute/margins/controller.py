"""Keeps a host at the margins that its state allows, and knows those in force."""

import dataclasses
import math
import reprlib
import threading
from collections.abc import Callable, Sequence

from nova_uniserver import clock, programs
from nova_uniserver.conf.margins import Commands
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.health import margins
from nova_uniserver.policy.health.margins import MarginHistory, Margins, MarginSettings
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind


class _CommandFailed(Exception):
    pass


class MarginController:
    def __init__(
        self,
        host: str,
        settings: MarginSettings,
        commands: Commands | None,
        dry_run: bool,
    ) -> None:
        """Take the commands, or None if the mode is only what the operator states."""
        self._host, self._settings, self._dry_run = host, settings, dry_run
        self._commands = commands
        self._known = None if commands else settings.mode
        #: The kind and the first words of the last report.
        self._last: tuple[Kind, str] | None = None
        #: Whether it has left extended margins because it was not Reliable.
        self.retreated = False
        self.governed = settings.governed and not dry_run
        self.history = MarginHistory()
        # Orders come in other threads. No lease is stored, so a restart ends it.
        self._lock = threading.Lock()
        self._lease_ends = -math.inf

    @property
    def leased(self) -> bool:
        """Return whether an order for extended margins is in force."""
        return clock.monotonic() < self._lease_ends

    def lease(self, seconds: float) -> None:
        """Take an order for extended margins, or with 0 for nominal ones."""
        if not self.governed:
            raise BadInput("its margins are not governed, or it is in a dry run")
        with self._lock:
            history, now = self.history, clock.now()
            if not seconds:
                # A renewal that is on its way must not undo this order.
                until = max(history.nominal_until, now + self._settings.hold_time)
                self.history = dataclasses.replace(history, nominal_until=until)
            elif now < history.waits_until:
                raise BadInput("it stays at nominal margins for the time being")
            self._lease_ends = clock.monotonic() + seconds

    def forget_setbacks(self) -> None:
        with self._lock:
            self.history = MarginHistory(self.history.exposed)

    def explain(self) -> dict[str, float | None]:
        """Return what an operator needs to know about a governed host's margins."""
        if not self._settings.governed:
            return {}
        until = self.history.waits_until
        return {
            "margin_setbacks": self.history.setbacks,
            "nominal_until": until if clock.now() < until < math.inf else None,
        }

    @property
    def mode(self) -> Margins:
        """Return the margins in force. Unknown ones must not pass for safe."""
        return self._known or Margins.EXTENDED

    def read_back(self) -> str | None:
        """Read the margins back. Return why that failed, if it did."""
        if self._commands is None:
            return None
        try:
            word = self._run(self._commands.read, "read_command").strip()
            if word.lower() not in list(Margins):
                raise _CommandFailed(f"read_command prints {reprlib.repr(word)}")
        except _CommandFailed as error:
            self._known = None
            return str(error)
        self._known = Margins(word.lower())
        return None

    def run(
        self, state: State, save: Callable[[], None] = lambda: None
    ) -> float | None:
        """Switch to the margins for this state. Return the seconds to wait.

        save() stores the history, or raises.
        """
        if (commands := self._commands) is None:
            return None
        if not self.governed:
            return self._set(commands, state, self._settings, f"it is {state.title()}")
        with self._lock:
            history = margins.after_state(
                self.history, state, clock.now(), self._settings
            )
            if state is not State.RELIABLE or clock.now() < history.waits_until:
                self._lease_ends = -math.inf
            wanted = self.leased
            self.history = dataclasses.replace(
                history, exposed=history.exposed or wanted
            )
        try:
            if wanted and not (history.exposed and self._known is Margins.EXTENDED):
                # The switch itself may crash the host, which must count as a setback.
                save()
            mode = Margins.EXTENDED if wanted else Margins.NOMINAL
            why = f"it has {'an' if wanted else 'no'} order for extended margins"
            pause = self._set(
                commands,
                state,
                MarginSettings(mode, return_to_extended=True),
                why if state is State.RELIABLE else f"it is {state.title()}",
            )
        finally:
            self._note_reading()
        left = self._lease_ends - clock.monotonic()
        return min(pause, max(left, 0)) if wanted else pause

    def _note_reading(self) -> None:
        with self._lock:
            self.history = margins.after_reading(
                self.history, self._known, clock.now(), self._settings
            )

    def _set(
        self, commands: Commands, state: State, settings: MarginSettings, cause: str
    ) -> float:
        before, fault = self._known, self.read_back()
        if state is not State.RELIABLE and not self._dry_run:
            self.retreated = settings.mode is Margins.EXTENDED
        goal = margins.target_margins(self._known, state, self.retreated, settings)
        why = "its commands say so"
        if goal is not self._known and self._dry_run:
            self._report(Kind.DRY_RUN, f"would switch to {goal} margins", reason=state)
            return commands.read_interval
        if goal is not self._known:
            why = cause
            fault = self._switch(commands, goal) or fault
        if self._known is not goal:
            mode = self._known or "extended, to be safe"
            self._report(
                Kind.MARGINS_FAILED,
                f"cannot switch to {goal} margins, publishes {mode} and keeps trying: "
                f"{fault or 'read_command shows no change'}",
                reason="switch_failed",
            )
            return commands.retry_interval
        if state is State.RELIABLE and goal is Margins.EXTENDED:
            self.retreated = False
        if goal is not before or (self._last and self._last[0] is Kind.MARGINS_FAILED):
            self._report(
                Kind.MARGINS, f"runs at {goal} margins, because {why}", reason=state
            )
        return commands.read_interval

    def _switch(self, commands: Commands, goal: Margins) -> str | None:
        """Switch, and return any fault. Even a command that fails may have switched."""
        fault = None
        try:
            self._run(commands.switch[goal], f"{goal}_command")
        except _CommandFailed as error:
            fault = str(error)
        unread = self.read_back()
        return fault or unread

    def _run(self, command: Sequence[str], name: str) -> str:
        assert self._commands is not None
        try:
            done = programs.run(command, self._commands.timeout)
        except OSError as error:
            raise _CommandFailed(f"{name} cannot be run: {error.strerror}") from None
        if done is None:
            raise _CommandFailed(
                f"{name} gave no answer in {self._commands.timeout:g} s"
            )
        if done.returncode:
            words = done.stderr.strip()[-200:] or "no message"
            raise _CommandFailed(f"{name} exits with {done.returncode}: {words}")
        return done.stdout

    def _report(self, kind: Kind, predicate: str, *, reason: str) -> None:
        # What a failing command prints may differ each time.
        report = kind, predicate.partition(":")[0]
        if report != self._last or kind is Kind.MARGINS:
            self._last = report
            sentence = f"Host {self._host} {predicate}"
            events.emit(
                kind, sentence, reason=str(reason), host=self._host, margins=self.mode
            )
