"""Keeps the recent errors of one component, within a fixed size."""

import dataclasses
from collections.abc import Mapping

from nova_uniserver.policy.errors import ErrorCount, Severity
from nova_uniserver.policy.prediction import Sample

# Closer samples are merged, so that a storm's history is bounded at any poll rate.
SAMPLES_PER_BIN = 60
# Of each component, so many parts with the most errors are remembered.
MAX_PARTS = 16


@dataclasses.dataclass(frozen=True, slots=True)
class ErrorHistory:
    """The recent errors of one component."""

    samples: tuple[Sample, ...] = ()
    #: Kept until the host is Reliable again.
    first_uncorrected: float | None = None
    #: Those of the samples' errors that have a part, about one sample for each bin.
    parts: Mapping[str, tuple[Sample, ...]] = dataclasses.field(default_factory=dict)

    def with_error(
        self, error: ErrorCount, now: float, bin_width: float, memory: float
    ) -> "ErrorHistory":
        """Add an error. The parts' samples that are older than memory are dropped."""
        samples, first, parts = self.samples, self.first_uncorrected, self.parts
        if error.severity is Severity.UNCORRECTED:
            first = now if first is None else first
        elif error.count:
            samples = _add(samples, error.count, now, bin_width / SAMPLES_PER_BIN)
            if parts or error.part:
                parts = self._by_part(error, now, bin_width, memory)
        return ErrorHistory(samples, first, parts)

    def errors_by_part(self, now: float, memory: float) -> dict[str, float]:
        """Return each part's recent errors. Those of no known part are under ""."""

        def total(samples: tuple[Sample, ...]) -> float:
            return sum(count for _, count in _recent(samples, now, memory))

        counts = {part: total(samples) for part, samples in self.parts.items()}
        counts[""] = total(self.samples) - sum(counts.values())
        return {part: count for part, count in counts.items() if count > 0}

    def _by_part(
        self, error: ErrorCount, now: float, bin_width: float, memory: float
    ) -> dict[str, tuple[Sample, ...]]:
        parts = {
            part: kept
            for part, samples in self.parts.items()
            if (kept := _recent(samples, now, memory))
        }
        if error.part:
            own = parts.get(error.part, ())
            parts[error.part] = _add(own, error.count, now, bin_width)
        ranked = sorted(parts, key=lambda part: -sum(n for _, n in parts[part]))
        return {part: parts[part] for part in ranked[:MAX_PARTS]}


def _add(
    samples: tuple[Sample, ...], count: int, now: float, grain: float
) -> tuple[Sample, ...]:
    if samples and now - samples[-1].time < grain:
        return (*samples[:-1], Sample(samples[-1].time, samples[-1].errors + count))
    return (*samples, Sample(now, count))


def _recent(
    samples: tuple[Sample, ...], now: float, memory: float
) -> tuple[Sample, ...]:
    return tuple(each for each in samples if abs(now - each.time) < memory)
