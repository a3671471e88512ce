"""Lists the parts that a technician should look at, from the hosts' summaries."""

import dataclasses
import enum
from collections.abc import Iterable, Sequence

from nova_uniserver.policy.health.parts import RETIRED_PAGES, SUSPECT, PartReport
from nova_uniserver.status.hosts import HostOverview


class PartStatus(enum.StrEnum):
    """The most urgent comes first."""

    #: It keeps its host from being Reliable.
    FAILING = "failing"
    #: It has had an uncorrected error, and its host's probation for that has ended.
    SUSPECT = "suspect"
    #: It has a condition that only raises an alert.
    WARNING = "warning"
    #: Some of its pages are retired.
    WATCH = "watch"


@dataclasses.dataclass(frozen=True)
class PartRow:
    host: str
    rack: str | None
    #: If false, the row is the last that the host has published.
    host_up: bool
    #: None for a host of an older release.
    component: str | None
    #: Its slot or serial number. None if the source names none.
    part: str | None
    status: PartStatus
    evidence: tuple[str, ...]
    since: float
    #: A DIMM's serial number, if its host knows it.
    serial: str | None = None


def of_hosts(found: Iterable[HostOverview]) -> list[PartRow]:
    """Return the parts of these hosts by status, and then the oldest first."""
    rows = (row for host in found for row in of_host(host))
    return sorted(rows, key=lambda row: (list(PartStatus).index(row.status), row.since))


def of_host(host: HostOverview) -> list[PartRow]:
    """Return one row for each of the host's parts that has errors or conditions."""
    if not (summary := host.summary):
        return []
    where = host.name, host.rack, host.alive
    if summary.part and not summary.parts:
        # An older release publishes only the part behind its state.
        finding = PartStatus.FAILING, (summary.reason,), summary.since
        return [PartRow(*where, None, summary.part, *finding)]
    by_part: dict[tuple[str, str], list[PartReport]] = {}
    for each in summary.parts:
        by_part.setdefault((each.component, each.part), []).append(each)
    return [
        PartRow(
            *where,
            component,
            part or None,
            min(map(_status, own), key=list(PartStatus).index),
            _all_evidence(own) or (summary.reason,),
            min(each.since for each in own),
            next((each.serial for each in own if each.serial), None),
        )
        for (component, part), own in by_part.items()
    ]


def suspects(host: HostOverview) -> list[str]:
    """Return the names of the host's suspect parts, also during its probation."""
    reports = host.summary.parts if host.summary else ()
    return [e.part or e.component for e in reports if e.condition == SUSPECT]


def _status(report: PartReport) -> PartStatus:
    if report.failing:
        return PartStatus.FAILING
    lasting = {SUSPECT: PartStatus.SUSPECT, RETIRED_PAGES: PartStatus.WATCH}
    return lasting.get(report.condition, PartStatus.WARNING)


def _all_evidence(reports: Sequence[PartReport]) -> tuple[str, ...]:
    """Return a part's evidence. A suspect's count includes that of its probation."""
    most = max(each.uncorrected for each in reports)
    texts = [text for each in reports for text in _evidence(each)]
    return (f"uncorrected errors: {most}", *texts) if most else tuple(texts)


def _evidence(report: PartReport) -> list[str]:
    if report.condition == SUSPECT:
        return []
    if report.condition == RETIRED_PAGES:
        return [f"retired pages: {report.detail}"]
    if report.condition:
        return [f"{report.condition}: {report.detail}"]
    count = report.corrected
    return [f"corrected or deferred errors: {count}"] if count else []
