"""Moves a host through the lifecycle as it starts and as its errors arrive."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from nova_uniserver.policy import lifecycle, prediction
from nova_uniserver.policy.errors import Component, ErrorCount
from nova_uniserver.policy.health import cells, suspects
from nova_uniserver.policy.health.findings import Finding, describe, find_causes
from nova_uniserver.policy.health.history import MAX_PARTS, ErrorHistory
from nova_uniserver.policy.health.model import (
    UNKNOWN,
    Health,
    HealthSettings,
    ProbationPart,
)
from nova_uniserver.policy.lifecycle import Cause, State
from nova_uniserver.policy.prediction import Sample


def start(
    previous: Health | None,
    now: float,
    settings: HealthSettings,
    *,
    rebooted: bool = False,
    stopped_cleanly: bool = True,
    fenced: bool = False,
    state_lost: bool = False,
) -> Health:
    """Return the health with which the service starts, given what it last recorded.

    It is never better than that: neither a crash nor a reboot repairs anything.
    """
    state = previous.state if previous else State.RELIABLE
    # The reboot of a host with a failing part may be for its repair.
    on_probation = previous is not None and bool(previous.on_probation)
    facts = {
        # A restart of the service must not count an old fence again.
        Cause.FENCE: fenced and (rebooted or not on_probation),
        Cause.STATE_LOST: state_lost,
        Cause.CRASH: rebooted and not stopped_cleanly,
        Cause.SUSPECT_REBOOT: rebooted and on_probation,
        Cause.CLEAN_REBOOT: rebooted and state is State.RELIABLE,
        Cause.FIRST_START: previous is None,
    }
    row = lifecycle.transition(None, *(cause for cause in facts if facts[cause]))
    if row is None:
        assert previous is not None
        return previous
    before = previous or Health(row.target, now, row.cause, row.when)
    after = _enter(before, row, now, settings)
    if state is State.UNAVAILABLE:
        after = before.with_probation_end(after.probation_ends)
    if row.cause in (Cause.FENCE, Cause.STATE_LOST, Cause.CRASH):
        return add_to_probation(after, UNKNOWN)
    return after


def recover(
    saved: Health | None,
    state: State,
    since: float,
    reason: str,
    part: str,
    now: float,
    settings: HealthSettings,
) -> Health | None:
    """Add to the saved health a later state, which was published but never saved.

    The worse state counts. How much of its probation is left is not known.
    """
    if state is State.RELIABLE:
        return saved
    health = saved or start(None, now, settings)
    if health.state is not State.UNAVAILABLE:
        health = dataclasses.replace(
            health,
            state=state,
            since=since,
            cause=Cause.STATE_LOST,
            reason=reason,
            part=part,
        )
    return add_to_probation(health, UNKNOWN).with_probation_end(
        now + settings.longest_probation
    )


def reset(health: Health, now: float) -> Health:
    """Forget all errors, after a repair. A part that is failing still counts."""
    row = _row(health.state, Cause.RESET)
    fresh = Health(row.target, now, row.cause, row.when, failing=health.failing)
    return held_by_condition(fresh, now) if fresh.failing else fresh


def improve(
    health: Health, cause: Cause, now: float, settings: HealthSettings
) -> Health:
    """Return the health after a probation or a repair has ended the present state."""
    return _enter(health, _row(health.state, cause), now, settings)


def held_by_condition(health: Health, now: float) -> Health:
    """Return the health of a host that only its failing parts keep Unreliable."""
    row, first = _row(State.RELIABLE, Cause.CONDITION), health.failing[0]
    evidence = describe(first.component, first.part, f": {first.detail}").evidence
    since = health.since if health.state is row.target else now
    return dataclasses.replace(
        health.without_probation(),
        state=row.target,
        since=since,
        cause=row.cause,
        reason=f"{row.when} ({evidence})",
    )


def after_retiring(
    health: Health, address: int, refusal: str, now: float, settings: HealthSettings
) -> Health:
    """Return the health after an attempt to retire a page. A success has no refusal.

    Only a page's first refusal counts. After it, each error in the page does.
    """
    page = next((each for each in health.faults.pages if each.address == address), None)
    if not page or page.refused == bool(refusal):
        return health
    faults = cells.with_refusal(health.faults, address, refused=bool(refusal))
    health = dataclasses.replace(health, faults=faults)
    return _page_in_use(health, page, refusal, now, settings) if refusal else health


def postpone(health: Health, seconds: float) -> Health:
    """Return the health with its probation extended by these seconds."""
    if not (health.on_probation and seconds):
        return health
    return health.with_probation_end(health.probation_ends + seconds)


def unproven_share(
    health: Health, unwatched: Collection[Component], settings: HealthSettings
) -> float:
    """Return the share of time that does not count towards the probation.

    No time counts while a component on probation is unwatched. If the host has crashed
    and is blind for memory, the crash may have been an uncorrected error. Its
    probation is then stretched to uncorrected_probation.
    """
    if any(each.component in unwatched for each in health.on_probation):
        return 1.0
    if UNKNOWN in health.on_probation and Component.MEMORY in unwatched:
        return max(0.0, 1 - settings.probation / settings.uncorrected_probation)
    return 0.0


def observe(
    health: Health, errors: Iterable[ErrorCount], now: float, settings: HealthSettings
) -> Health:
    """Return the health after one poll's new errors."""
    new_errors: Sequence[ErrorCount] = [each for each in errors if each.count > 0]
    if not new_errors and health.state is State.RELIABLE:
        return health
    health = _drop_old_samples(_rewind(health, now, settings), now, settings)
    in_use = None
    if new_errors:
        health, new_errors, in_use = _record(health, new_errors, now, settings)
    predictions = {
        component: predict(health, component, now, settings)
        for component in health.histories
    }
    findings, parts = find_causes(health, new_errors, predictions, now, settings)
    if row := _worsening(health, *findings):
        health = _enter(health, row, now, settings, findings[row.cause])
    if in_use:
        health = _page_in_use(health, *in_use, now, settings)
    if health.state is State.RELIABLE:
        return health
    for each in parts:
        health = add_to_probation(health, each)
    # A host may be Unreliable first, from a crash, and show its bad part afterwards.
    for cause in (Cause.RISK, Cause.UNCORRECTED):
        part = findings[cause].where.part if cause in findings else ""
        if part and (cause is Cause.UNCORRECTED or not health.part):
            health = dataclasses.replace(health, part=part)
    return _serve_probation(health, findings, predictions, now, settings)


def predict(
    health: Health, component: Component, now: float, settings: HealthSettings
) -> prediction.Prediction:
    samples = health.histories.get(component, ErrorHistory()).samples
    if (tolerance := settings.tolerances.get(component, 1)) != 1:
        samples = tuple(Sample(time, n / tolerance) for time, n in samples)
    if component is Component.MEMORY and (by_cell := _cell_predictor(settings)):
        return by_cell(samples, health.faults.cells, now)
    return settings.predictor.predict(samples, now)


def has_active_cells(health: Health, now: float, settings: HealthSettings) -> bool:
    """Return whether a cell had an error recently enough to carry a risk."""
    return any(now - each.last < settings.memory for each in health.faults.cells)


def stable_until(health: Health, now: float, settings: HealthSettings) -> float:
    """Return the time until which polls without errors would change nothing.

    Call it after a poll at now. A replay or a simulation may skip those polls.
    """
    if health.state is State.RELIABLE:
        return math.inf
    if health.probation_ends >= now + settings.probation:
        # Until then even a high risk would not make the probation longer.
        return health.probation_ends - settings.probation
    if any(history.samples for history in health.histories.values()):
        return now
    return now if has_active_cells(health, now, settings) else health.probation_ends


def _cell_predictor(
    settings: HealthSettings,
) -> Callable[..., prediction.Prediction] | None:
    return getattr(settings.predictor, "predict_cells", None)


def _worsening(health: Health, *causes: Cause) -> lifecycle.Transition | None:
    """Return the transition for these causes, which a failing part does not hide."""
    source = State.RELIABLE if health.cause is Cause.CONDITION else health.state
    return lifecycle.transition(source, *causes)


def _page_in_use(
    health: Health, page: cells.Page, why: str, now: float, settings: HealthSettings
) -> Health:
    """Begin a probation, or begin it again, because a page cannot be retired."""
    found = describe(Component.MEMORY, page.part, f": page {page.address:#x}, {why}")
    if row := _worsening(health, Cause.PAGE_IN_USE):
        health = _enter(health, row, now, settings, found)
    ends = max(health.probation_ends, now + settings.probation)
    return add_to_probation(health, found.where).with_probation_end(ends)


def _serve_probation(
    health: Health,
    findings: Mapping[Cause, Finding],
    predictions: Mapping[Component, prediction.Prediction],
    now: float,
    settings: HealthSettings,
) -> Health:
    threshold = (
        settings.unavailable_threshold
        if health.state is State.UNAVAILABLE
        else settings.unreliable_threshold
    )
    ends = health.probation_ends
    if any(each.risk >= threshold for each in predictions.values()):
        ends = max(ends, now + settings.probation)
    if Cause.UNCORRECTED in findings:
        ends = max(ends, now + settings.uncorrected_probation)
    if now < ends:
        return (
            health if ends == health.probation_ends else health.with_probation_end(ends)
        )
    if health.failing and health.state is State.UNRELIABLE:
        return held_by_condition(health, now)
    return improve(health, Cause.PROBATION, now, settings)


def _rewind(health: Health, now: float, settings: HealthSettings) -> Health:
    """Pull times that lie ahead back to now, after the clock was set back."""
    if health.probation_ends > now + settings.longest_probation:
        health = health.with_probation_end(now + settings.longest_probation)
    for component, history in health.histories.items():
        samples, first = history.samples, history.first_uncorrected
        if samples and (ahead := samples[-1].time - now) > 0:
            samples = tuple(Sample(min(t - ahead, now), n) for t, n in samples)
        if first is not None:
            first = min(first, now)
        if samples is not history.samples or first != history.first_uncorrected:
            moved = ErrorHistory(samples, first, history.parts)
            health = health.with_histories({**health.histories, component: moved})
    return health


def _drop_old_samples(health: Health, now: float, settings: HealthSettings) -> Health:
    """Drop samples that are too old, so that a clock set back cannot revive them."""
    memory = settings.memory
    for component, history in health.histories.items():
        if history.samples and now - history.samples[0].time >= memory:
            kept = tuple([each for each in history.samples if now - each.time < memory])
            shorter = ErrorHistory(kept, history.first_uncorrected, history.parts)
            health = health.with_histories({**health.histories, component: shorter})
    return health


def _record(
    health: Health, errors: Sequence[ErrorCount], now: float, settings: HealthSettings
) -> tuple[Health, Sequence[ErrorCount], cells.PageInUse | None]:
    """Remember the errors. Also return those that count, and a page that is in use."""
    faults, news, in_use = cells.observe(health.faults, errors, now, settings.max_pages)
    suspect_parts = suspects.observe(health.suspect_parts, errors, now)
    if faults is not health.faults or suspect_parts != health.suspect_parts:
        health = dataclasses.replace(health, faults=faults, suspect_parts=suspect_parts)
    counted = news if _cell_predictor(settings) else errors
    histories, memory = dict(health.histories), settings.predictor.memory
    for error in counted:
        history = histories.get(error.component, ErrorHistory())
        history = history.with_error(error, now, settings.bin_width, memory)
        histories[error.component] = history
    return health.with_histories(histories), counted, in_use


def add_to_probation(health: Health, part: ProbationPart) -> Health:
    """Add a part to the probation. Beyond MAX_PARTS, only its component is kept."""
    if len(health.on_probation) >= MAX_PARTS:
        part = ProbationPart(part.component)
    if part in health.on_probation:
        return health
    return dataclasses.replace(health, on_probation=(*health.on_probation, part))


def _row(source: State, cause: Cause) -> lifecycle.Transition:
    row = lifecycle.transition(source, cause)
    assert row is not None
    return row


def _enter(
    health: Health,
    row: lifecycle.Transition,
    now: float,
    settings: HealthSettings,
    finding: Finding | None = None,
) -> Health:
    reason = f"{row.when} ({finding.evidence})" if finding else row.when
    if row.target is State.RELIABLE:
        histories = {
            component: dataclasses.replace(history, first_uncorrected=None)
            for component, history in health.histories.items()
        }
        health = dataclasses.replace(
            health.without_probation(), histories=histories, failing=()
        )
    else:
        ends = max(health.probation_ends, now + settings.probation)
        part = (finding.where.part if finding else "") or health.part
        health = dataclasses.replace(health, probation_ends=ends, part=part)
    return dataclasses.replace(
        health, state=row.target, since=now, cause=row.cause, reason=reason
    )
