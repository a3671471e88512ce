"""Decides which errors the injector makes of a value."""

import bisect
import dataclasses
import hashlib
import itertools

from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.policy.health.margins import Margins


@dataclasses.dataclass(frozen=True, kw_only=True)
class InjectionRule:
    nominal_threshold: float
    extended_threshold: float
    #: The chances of 1, 2 and 3 errors. They add up to 1.
    probabilities: tuple[float, ...]
    seed: int


def threshold(rule: InjectionRule, margins: Margins) -> float:
    if margins is Margins.EXTENDED:
        return rule.extended_threshold
    return rule.nominal_threshold


def errors_for(rule: InjectionRule, margins: Margins, value: float, index: int) -> int:
    """Return how many errors the value at this index injects: 0 to 3."""
    if value < threshold(rule, margins):
        return 0
    edges = list(itertools.accumulate(rule.probabilities))
    return 1 + bisect.bisect_right(edges, _uniform(rule.seed, index) * edges[-1])


def as_errors(count: int) -> ErrorCount:
    """Return injected errors as a source reports them."""
    return ErrorCount(Component.MEMORY, Severity.CORRECTED, count)


def _uniform(seed: int, index: int) -> float:
    """Return a draw from [0, 1). A hash, unlike a generator, survives a restart."""
    digest = hashlib.sha256(f"{seed}:{index}".encode()).digest()
    return int.from_bytes(digest[:6]) / (1 << 48)
