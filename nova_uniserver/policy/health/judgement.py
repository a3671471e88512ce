"""Moves a host through the lifecycle as it starts and as its errors arrive."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from nova_uniserver.policy import lifecycle, prediction
from nova_uniserver.policy.errors import Component, Condition, ErrorCount, Severity
from nova_uniserver.policy.lifecycle import Cause, State
from nova_uniserver.policy.prediction import Sample

# Closer samples are merged, so that a storm's history is bounded at any poll rate.
SAMPLES_PER_BIN = 60
# Of each component, so many parts with the most errors are remembered.
MAX_PARTS = 16


@dataclasses.dataclass(frozen=True)
class HealthSettings:
    predictor: prediction.Predictor
    bin_width: float
    storm_bins: int
    unreliable_threshold: float
    unavailable_threshold: float
    probation: float
    uncorrected_probation: float
    #: How many errors of a component weigh as one. 1 for those not named.
    tolerances: Mapping[Component, float] = dataclasses.field(default_factory=dict)

    @property
    def longest_probation(self) -> float:
        return max(self.probation, self.uncorrected_probation)

    @property
    def memory(self) -> float:
        """The age from which neither the predictor nor a storm needs a sample."""
        return max(self.predictor.memory, self.storm_bins * self.bin_width)


@dataclasses.dataclass(frozen=True, slots=True)
class ErrorHistory:
    """The recent errors of one component."""

    samples: tuple[Sample, ...] = ()
    #: Kept until the host is Reliable again.
    first_uncorrected: float | None = None
    #: Those of the samples' errors that have a part, about one sample for each bin.
    parts: Mapping[str, tuple[Sample, ...]] = dataclasses.field(default_factory=dict)


class SuspectPart(NamedTuple):
    """A part for which the host serves its probation."""

    #: None if that is not known, as after a crash.
    component: Component | None
    part: str = ""


UNKNOWN = SuspectPart(None)


@dataclasses.dataclass(frozen=True, slots=True)
class Health:
    state: State
    since: float
    #: Why the host has this state, as a reason code and in words.
    cause: Cause
    reason: str
    #: When the state improves if nothing happens. Means nothing while Reliable.
    probation_ends: float = 0.0
    histories: Mapping[Component, ErrorHistory] = dataclasses.field(
        default_factory=dict
    )
    #: The part whose errors keep it from being Reliable, if the source named it.
    part: str = ""
    #: Empty unless it serves a probation.
    suspects: tuple[SuspectPart, ...] = ()
    #: The host is not Reliable while it has any.
    failing: tuple[Condition, ...] = ()

    @property
    def part_to_replace(self) -> str:
        return self.failing[0].part if self.failing else self.part

    # Most polls make both changes, and dataclasses.replace takes three times as long.
    def with_histories(self, histories: Mapping[Component, ErrorHistory]) -> "Health":
        head = self.state, self.since, self.cause, self.reason
        tail = self.part, self.suspects, self.failing
        return Health(*head, self.probation_ends, histories, *tail)

    def with_probation_end(self, probation_ends: float) -> "Health":
        head = self.state, self.since, self.cause, self.reason
        tail = self.part, self.suspects, self.failing
        return Health(*head, probation_ends, self.histories, *tail)


class _Finding(NamedTuple):
    evidence: str
    suspect: SuspectPart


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
    on_probation = previous is not None and bool(previous.suspects)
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
        return add_suspect(after, UNKNOWN)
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
    return add_suspect(health, UNKNOWN).with_probation_end(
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
    evidence = _finding(first.component, first.part, f": {first.detail}").evidence
    since = health.since if health.state is row.target else now
    head = row.target, since, row.cause, f"{row.when} ({evidence})"
    return Health(*head, histories=health.histories, failing=health.failing)


def postpone(health: Health, seconds: float) -> Health:
    """Return the health with its probation extended by these seconds."""
    if not (health.suspects and seconds):
        return health
    return health.with_probation_end(health.probation_ends + seconds)


def unproven_share(
    health: Health, unwatched: Collection[Component], settings: HealthSettings
) -> float:
    """Return the share of time that does not count towards the probation.

    No time counts while a suspect component is unwatched. If the host has crashed and
    is blind for memory, the crash may have been an uncorrected error. Its probation
    is then stretched to uncorrected_probation.
    """
    if any(each.component in unwatched for each in health.suspects):
        return 1.0
    if UNKNOWN in health.suspects and Component.MEMORY in unwatched:
        return max(0.0, 1 - settings.probation / settings.uncorrected_probation)
    return 0.0


def observe(
    health: Health, errors: Iterable[ErrorCount], now: float, settings: HealthSettings
) -> Health:
    """Return the health after one poll's new errors."""
    new_errors = [error for error in errors if error.count > 0]
    if not new_errors and health.state is State.RELIABLE:
        return health
    health = _drop_old_samples(_rewind(health, now, settings), now, settings)
    health = _record(health, new_errors, now, settings)
    predictions = {
        component: predict(health, component, now, settings)
        for component in health.histories
    }
    findings, suspects = _findings(health, new_errors, predictions, now, settings)
    # Errors count against a host with a failing part as they do against any other.
    source = State.RELIABLE if health.cause is Cause.CONDITION else health.state
    row = lifecycle.transition(source, *findings)
    if row:
        health = _enter(health, row, now, settings, findings[row.cause])
    if health.state is State.RELIABLE:
        return health
    for suspect in suspects:
        health = add_suspect(health, suspect)
    # A host may be Unreliable first, from a crash, and show its bad part afterwards.
    for cause in (Cause.RISK, Cause.UNCORRECTED):
        part = findings[cause].suspect.part if cause in findings else ""
        if part and (cause is Cause.UNCORRECTED or not health.part):
            health = dataclasses.replace(health, part=part)
    return _serve_probation(health, findings, predictions, now, settings)


def predict(
    health: Health, component: Component, now: float, settings: HealthSettings
) -> prediction.Prediction:
    samples = health.histories.get(component, ErrorHistory()).samples
    if (tolerance := settings.tolerances.get(component, 1)) != 1:
        samples = tuple(Sample(time, n / tolerance) for time, n in samples)
    return settings.predictor.predict(samples, now)


def errors_by_part(
    history: ErrorHistory, now: float, settings: HealthSettings
) -> dict[str, float]:
    """Return the recent errors of each part. Those of no known part are under ""."""

    def total(samples: tuple[Sample, ...]) -> float:
        return sum(count for _, count in _recent(samples, now, settings))

    counts = {part: total(samples) for part, samples in history.parts.items()}
    counts[""] = total(history.samples) - sum(counts.values())
    return {part: count for part, count in counts.items() if count > 0}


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
    return health.probation_ends


def _serve_probation(
    health: Health,
    findings: Mapping[Cause, _Finding],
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
    health: Health, new_errors: list[ErrorCount], now: float, settings: HealthSettings
) -> Health:
    if not new_errors:
        return health
    histories = dict(health.histories)
    for error in new_errors:
        history = histories.get(error.component, ErrorHistory())
        samples = history.samples
        first = history.first_uncorrected
        parts = history.parts
        if error.severity is Severity.UNCORRECTED:
            first = now if first is None else first
        else:
            grain = settings.bin_width / SAMPLES_PER_BIN
            samples = _add(samples, error.count, now, grain)
            if parts or error.part:
                parts = _by_part(history, error, now, settings)
        histories[error.component] = ErrorHistory(samples, first, parts)
    return health.with_histories(histories)


def _add(
    samples: tuple[Sample, ...], count: int, now: float, grain: float
) -> tuple[Sample, ...]:
    if samples and now - samples[-1].time < grain:
        return (*samples[:-1], Sample(samples[-1].time, samples[-1].errors + count))
    return (*samples, Sample(now, count))


def _by_part(
    history: ErrorHistory, error: ErrorCount, now: float, settings: HealthSettings
) -> dict[str, tuple[Sample, ...]]:
    parts = {
        part: kept
        for part, samples in history.parts.items()
        if (kept := _recent(samples, now, settings))
    }
    if error.part:
        own = parts.get(error.part, ())
        parts[error.part] = _add(own, error.count, now, settings.bin_width)
    ranked = sorted(parts, key=lambda part: -sum(n for _, n in parts[part]))
    return {part: parts[part] for part in ranked[:MAX_PARTS]}


def _recent(
    samples: tuple[Sample, ...], now: float, settings: HealthSettings
) -> tuple[Sample, ...]:
    return tuple(s for s in samples if abs(now - s.time) < settings.predictor.memory)


def _findings(
    health: Health,
    new_errors: list[ErrorCount],
    predictions: Mapping[Component, prediction.Prediction],
    now: float,
    settings: HealthSettings,
) -> tuple[dict[Cause, _Finding], list[SuspectPart]]:
    """Return the causes for a worse state, with their evidence, and all suspects.

    A moving average goes on rising for hours after one burst, so only
    components with new errors can worsen the state.
    """
    findings: dict[Cause, _Finding] = {}
    suspects: list[SuspectPart] = []
    for error in new_errors:
        history = health.histories[error.component]
        if error.severity is Severity.UNCORRECTED:
            assert history.first_uncorrected is not None
            found = _finding(error.component, error.part)
            suspects.append(found.suspect)
            # Of two errors in one poll, prefer the one that names its part.
            if error.part or Cause.UNCORRECTED not in findings:
                findings[Cause.UNCORRECTED] = found
            if now - history.first_uncorrected >= settings.bin_width:
                findings[Cause.SECOND_UNCORRECTED] = found
            continue
        predicted = predictions[error.component]
        risk, case = predicted.risk, predicted.case
        parts = errors_by_part(history, now, settings) if history.parts else {}
        worst = max(parts, key=parts.__getitem__, default="")
        evidence = _finding(error.component, worst, f": {case}, risk {risk:.3g}")
        if risk >= settings.unreliable_threshold:
            findings[Cause.RISK] = evidence
            suspects.append(evidence.suspect)
        if risk >= settings.unavailable_threshold and all(
            prediction.bin_counts(
                history.samples, now, settings.bin_width, settings.storm_bins
            )
        ):
            findings[Cause.STORM] = evidence
    return findings, suspects


def _finding(component: Component, part: str, details: str = "") -> _Finding:
    name = f"{component} {part!r}" if part else component
    return _Finding(name + details, SuspectPart(component, part))


def add_suspect(health: Health, suspect: SuspectPart) -> Health:
    """Add a suspect. Beyond MAX_PARTS, only its component is kept."""
    if len(health.suspects) >= MAX_PARTS:
        suspect = SuspectPart(suspect.component)
    if suspect in health.suspects:
        return health
    return dataclasses.replace(health, suspects=(*health.suspects, suspect))


def _row(source: State, cause: Cause) -> lifecycle.Transition:
    row = lifecycle.transition(source, cause)
    assert row is not None
    return row


def _enter(
    health: Health,
    row: lifecycle.Transition,
    now: float,
    settings: HealthSettings,
    finding: _Finding | None = None,
) -> Health:
    reason = f"{row.when} ({finding.evidence})" if finding else row.when
    if row.target is State.RELIABLE:
        histories = {
            component: dataclasses.replace(history, first_uncorrected=None)
            for component, history in health.histories.items()
        }
        return Health(row.target, now, row.cause, reason, histories=histories)
    ends = max(health.probation_ends, now + settings.probation)
    part = (finding.suspect.part if finding else "") or health.part
    tail = part, health.suspects, health.failing
    return Health(row.target, now, row.cause, reason, ends, health.histories, *tail)
