"""Reports a host's state and its parts' conditions when they have changed."""

from collections.abc import Iterable
from pathlib import Path

from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.compute.margins import progress_file
from nova_uniserver.policy.errors import Component, Condition
from nova_uniserver.policy.health import conditions
from nova_uniserver.policy.health.crashes import Crash
from nova_uniserver.policy.health.margins import RISK_PERIOD, Margins, extended_risk
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor


class ConditionReporter:
    def __init__(self, executor: Executor, quiet_period: float) -> None:
        """Take the seconds within which a warning that returns raises no new alert."""
        self._executor, self._quiet_period = executor, quiet_period
        self._current: dict[tuple[Component, str, str], Condition] = {}
        self._last_seen: dict[tuple[Component, str, str], float] = {}

    def report(self, holding: Iterable[Condition], now: float) -> None:
        before = self._current
        self._current = {conditions.identity(each): each for each in holding}
        self._last_seen = {
            key: seen
            for key, seen in self._last_seen.items()
            if key in before or now - seen < self._quiet_period
        }
        for key, each in before.items():
            if key not in self._current:
                self._emit(Kind.CONDITION, "no longer has", each, holds="")
        for key, each in self._current.items():
            if key not in before:
                self._emit(Kind.CONDITION, "has", each, holds="true")
            if not each.failing and key not in self._last_seen:
                self._emit(Kind.PART_WARNING, "keeps its state, but has", each)
            self._last_seen[key] = now

    def _emit(self, kind: Kind, verb: str, condition: Condition, **more: str) -> None:
        self._executor.report(
            kind,
            f"{verb} the condition {condition.code} in "
            f"{condition.component} {condition.part!r}: {condition.detail}",
            None,
            None,
            reason=condition.code,
            component=condition.component,
            condition=condition.code,
            part=condition.part,
            failing="true" if condition.failing else "",
            **more,
        )


def report(
    executor: Executor,
    before: HostSummary | None,
    now: HostSummary,
    cause: str,
    margins_file: Path,
) -> None:
    """Report a new state, with the code of its cause, and a new failing part."""
    state = now.status.state
    if not before or (before.status.state, before.since) != (state, now.since):
        cause = "drill" if now.drill_ends else cause
        _report_state(executor, before, now, cause, margins_file)
    if now.part and not (before and before.part == now.part):
        text = (
            f"should have {now.part!r} checked or replaced, because its errors keep "
            f"the host {state.title()}"
        )
        executor.report(Kind.FAILING_PART, text, reason="suspect_part", part=now.part)


def report_crash(executor: Executor, before: Crash | None, now: Crash | None) -> None:
    """Report new causes of a crash, or that the wait has ended without any."""
    if not (before and now and before.waiting):
        return
    if now.causes != before.causes or not (now.causes or now.waiting):
        text = f"has read what was logged when it went down: {now.clause}"
        executor.report(Kind.CRASH, text, reason=now.code)


def _report_state(
    executor: Executor,
    before: HostSummary | None,
    now: HostSummary,
    cause: str,
    margins_file: Path,
) -> None:
    state, margins, reason = now.status.state, now.status.margins, now.reason
    if before and before.drill_ends and now.since < before.since:
        cause, reason = "drill_ended", "its drill is over"
    if margins is Margins.EXTENDED:
        mttf = progress_file.mean_time_to_failure(margins_file)
        reason += (
            f"; its extended margins add a risk of {extended_risk(mttf):.3g} "
            f"per {RISK_PERIOD} s"
            if mttf
            else "; its extended margins are not validated, so their risk is unknown"
        )
    executor.report(
        Kind.STATE,
        f"is {state.title()}, because {reason}",
        reason=str(cause),
        state=state,
        margins=margins,
        part=now.part,
        drill="true" if now.drill_ends else "",
    )
