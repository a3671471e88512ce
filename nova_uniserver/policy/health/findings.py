"""Finds the causes for a worse state in one poll's errors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nova_uniserver.policy import prediction
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.policy.health.model import Health, HealthSettings, ProbationPart
from nova_uniserver.policy.lifecycle import Cause


class Finding(NamedTuple):
    evidence: str
    where: ProbationPart


def find_causes(
    health: Health,
    new_errors: Sequence[ErrorCount],
    predictions: Mapping[Component, prediction.Prediction],
    now: float,
    settings: HealthSettings,
) -> tuple[dict[Cause, Finding], list[ProbationPart]]:
    """Return the causes for a worse state, with their evidence, and their parts.

    A moving average goes on rising for hours after one burst, so only
    components with new errors can worsen the state.
    """
    findings: dict[Cause, Finding] = {}
    parts: list[ProbationPart] = []
    for error in new_errors:
        history = health.histories[error.component]
        if error.severity is Severity.UNCORRECTED:
            assert history.first_uncorrected is not None
            found = describe(error.component, error.part)
            parts.append(found.where)
            # Of two errors in one poll, prefer the one that names its part.
            if error.part or Cause.UNCORRECTED not in findings:
                findings[Cause.UNCORRECTED] = found
            if now - history.first_uncorrected >= settings.bin_width:
                findings[Cause.SECOND_UNCORRECTED] = found
            continue
        predicted = predictions[error.component]
        # An error that does not count matters only to a verdict about cells.
        if not error.count and predicted.part is None:
            continue
        risk, case = predicted.risk, predicted.case
        worst = predicted.part or ""
        if predicted.part is None and history.parts:
            counts = history.errors_by_part(now, settings.predictor.memory)
            worst = max(counts, key=counts.__getitem__, default="")
        evidence = describe(error.component, worst, f": {case}, risk {risk:.3g}")
        if risk >= settings.unreliable_threshold:
            findings[Cause.RISK] = evidence
            parts.append(evidence.where)
        if risk >= settings.unavailable_threshold and all(
            prediction.bin_counts(
                history.samples, now, settings.bin_width, settings.storm_bins
            )
        ):
            findings[Cause.STORM] = evidence
    return findings, parts


def describe(component: Component, part: str, details: str = "") -> Finding:
    name = f"{component} {part!r}" if part else component
    return Finding(name + details, ProbationPart(component, part))
