"""Works out what a host publishes about the parts that a technician should look at."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

from nova_uniserver.policy.errors import Component, Condition, ErrorCount, Severity
from nova_uniserver.policy.health.history import ErrorHistory
from nova_uniserver.policy.health.model import Health, HealthSettings
from nova_uniserver.policy.health.suspects import Suspect

#: The most reports that a host publishes, and the most characters of a text in one.
MAX_REPORTS, _LONGEST = 32, 200
# So many errors are counted at most, which every reader can decode.
_MOST = 10**9
#: In the place of a condition's code, for the findings that outlast a probation.
SUSPECT, RETIRED_PAGES = "suspect", "retired_pages"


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
    #: A DIMM's serial number, if a source tells it. A disk's is in its name.
    serial: str = ""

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
    serials: Mapping[str, str] | None = None,
) -> tuple[PartReport, ...]:
    """Return the reports after one poll: failing parts first, then suspect ones."""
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
    found |= {each.identity: each for each in _lasting(health, known, now)}
    return tuple(
        each
        if each.condition == SUSPECT or not serials
        else dataclasses.replace(each, serial=serials.get(each.part, ""))
        for each in sorted(found.values(), key=_urgency)[:MAX_REPORTS]
    )


def with_suspects(health: Health, published: Iterable[PartReport]) -> Health:
    """Add the suspect parts that were published, but never saved."""
    known = {(each.component, each.part) for each in health.suspect_parts}
    lost = (
        Suspect(Component(e.component), e.part, e.since, e.uncorrected, e.serial)
        for e in published
        if e.condition == SUSPECT
        and e.component in list(Component)
        and (e.component, e.part) not in known
    )
    return dataclasses.replace(health, suspect_parts=(*health.suspect_parts, *lost))


def _urgency(report: PartReport) -> tuple[bool, bool, bool, float, tuple[str, ...]]:
    kind = report.condition != SUSPECT, report.condition == RETIRED_PAGES
    return not report.failing, *kind, report.since, report.identity


def _lasting(
    health: Health, known: Mapping[tuple[str, str, str], PartReport], now: float
) -> Iterator[PartReport]:
    """Yield a report for each suspect part, and for each part with retired pages."""
    for each in health.suspect_parts:
        names = each.component.value, each.part[:_LONGEST], SUSPECT
        yield PartReport(
            *names, False, each.since, each.uncorrected, serial=each.serial
        )
    retired = (page.part for page in health.faults.pages if not page.refused)
    for part, count in collections.Counter(retired).items():
        names = Component.MEMORY.value, part[:_LONGEST], RETIRED_PAGES
        first = known.get(names) or PartReport(*names, False, now)
        yield dataclasses.replace(first, detail=str(count))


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
