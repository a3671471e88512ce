"""Lists the parts that a technician should look at, from the hosts' summaries."""

import dataclasses
import enum
from collections.abc import Iterable

from nova_uniserver.policy.health.parts import PartReport
from nova_uniserver.status.hosts import HostOverview


class PartStatus(enum.StrEnum):
    """The most urgent comes first."""

    #: It keeps its host from being Reliable.
    FAILING = "failing"
    #: It has a condition that only raises an alert.
    WARNING = "warning"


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
            PartStatus.FAILING if any(r.failing for r in own) else PartStatus.WARNING,
            tuple(text for r in own for text in _evidence(r)) or (summary.reason,),
            min(each.since for each in own),
        )
        for (component, part), own in by_part.items()
    ]


def _evidence(report: PartReport) -> list[str]:
    if report.condition:
        return [f"{report.condition}: {report.detail}"]
    counts = {
        "uncorrected errors": report.uncorrected,
        "corrected or deferred errors": report.corrected,
    }
    return [f"{kind}: {count}" for kind, count in counts.items() if count]
