"""Works out what a host publishes about the parts that a technician should look at."""

import dataclasses
from collections.abc import Iterable, Sequence

from nova_uniserver.policy.errors import Component, Condition, ErrorCount, Severity
from nova_uniserver.policy.health.history import ErrorHistory
from nova_uniserver.policy.health.judgement import Health, HealthSettings

#: The most reports that a host publishes, and the most characters of a text in one.
MAX_REPORTS, _LONGEST = 32, 200
# So many errors are counted at most, which every reader can decode.
_MOST = 10**9


@dataclasses.dataclass(frozen=True)
class PartReport:
    """One finding about one part: its errors, or one of its conditions.

    What can change at every poll is no reason to publish. It travels with Nova's
    periodic report.
    """

    component: str
    #: Its slot or serial number. Empty if the source names none.
    part: str
    #: The condition's code. Empty for errors.
    condition: str = ""
    #: It keeps its host from being Reliable.
    failing: bool = True
    #: Its first error that the host remembers, or the first poll with the condition.
    since: float = 0.0
    uncorrected: int = 0
    corrected: int = dataclasses.field(default=0, compare=False)
    detail: str = dataclasses.field(default="", compare=False)

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.component, self.part, self.condition


def follow(
    before: Iterable[PartReport],
    health: Health,
    errors: Sequence[ErrorCount],
    conditions: Iterable[Condition],
    now: float,
    settings: HealthSettings,
) -> tuple[PartReport, ...]:
    """Return the reports after one poll, failing parts first."""
    known = {each.identity: each for each in before}
    found: dict[tuple[str, str, str], PartReport] = {}
    for each in (*health.failing, *conditions):
        names = each.component, each.part[:_LONGEST], each.code[:_LONGEST]
        first = PartReport(*names, each.failing, now)
        found[names] = dataclasses.replace(
            known.get(names, first), failing=each.failing, detail=each.detail[:_LONGEST]
        )
    for component, part in health.on_probation:
        if component:
            last = known.get((component, part[:_LONGEST], ""))
            report = _errors(last, component, part, health, errors, now, settings)
            # A part stays on probation after its condition has ended.
            same = (e for e in known.values() if e.identity[:2] == report.identity[:2])
            since = min([report.since, *(each.since for each in same if each.failing)])
            report = dataclasses.replace(report, since=since)
            found[report.identity] = report
    ranked = sorted(found.values(), key=lambda e: (not e.failing, e.since, e.identity))
    return tuple(ranked[:MAX_REPORTS])


def _errors(
    last: PartReport | None,
    component: Component,
    part: str,
    health: Health,
    errors: Sequence[ErrorCount],
    now: float,
    settings: HealthSettings,
) -> PartReport:
    own = [e for e in errors if (e.component, e.part) == (component, part)]
    uncorrected = sum(e.count for e in own if e.severity is Severity.UNCORRECTED)
    if last:
        corrected = last.corrected + sum(each.count for each in own) - uncorrected
    else:
        history = health.histories.get(component, ErrorHistory())
        samples = history.parts.get(part, ()) if part else history.samples
        counts = history.errors_by_part(now, settings.predictor.memory)
        corrected = round(counts.get(part, 0))
        since = min([now, *(each.time for each in samples)])
        last = PartReport(component, part[:_LONGEST], since=since)
    return dataclasses.replace(
        last,
        corrected=min(corrected, _MOST),
        uncorrected=min(last.uncorrected + uncorrected, _MOST),
    )
