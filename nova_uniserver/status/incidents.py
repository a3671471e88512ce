"""Turns the records of recent incidents into reports. Each function makes one call."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.incidents import IncidentStore
from nova_uniserver.exception import BadInput
from nova_uniserver.policy import incidents as policy
from nova_uniserver.policy.incidents import (
    Impact,
    Incident,
    Outcome,
    Precision,
    Role,
    Step,
)

_SENTENCES: dict[str, str] = {
    Step.FIRST_ERROR: "The first error is seen",
    Step.UNRELIABLE: "The host turns Unreliable",
    Step.UNAVAILABLE: "The host turns Unavailable",
    Step.STORAGE_LOST: "The host loses its storage",
    Step.GUESTS_STUCK: "The host's guests are stuck",
    Step.STORAGE_BACK: "The host reaches its storage again",
    Step.LAST_SEEN: "The host stops: this is its last sign of life",
    Step.SILENT: "The host counts as silent",
    Step.FENCE_BEGAN: "The recovery of the host begins",
    Step.FENCED: "The host is fenced",
    Step.REBOOTED: "The host has booted again",
    Step.KEPT_RUNNING: "The host answers again, and has not rebooted",
    Step.BACK: "The host is back in service",
    Step.HEALTHY: "The host is healthy",
    Step.SUPERSEDED: "The host's next incident begins",
    Step.REMOVED: "Nova does not list the host any more",
}
_RETURNS: dict[str, str] = {
    Outcome.LIVE_MIGRATED: "has been live-migrated to {}",
    Outcome.COLD_MIGRATED: "runs again on {}, after a cold migration",
    Outcome.EVACUATED: "runs again on {}, after its evacuation",
    Outcome.RESTARTED: "runs again on {}, after a restart",
    Outcome.RESUMED: "can work again on {}",
    Outcome.RESTORED: "runs again on {}, after its restore",
    Outcome.DELETED: "is deleted",
}


class TimelineEntry(NamedTuple):
    time: float
    #: "measured", or the side on which the true time lies: "or earlier", "or later".
    precision: str
    #: A word for programs, such as "fenced" or "evacuated".
    event: str
    text: str
    server: str | None = None


class ServerDowntime(NamedTuple):
    id: str
    name: str
    project: str
    role: str
    outcome: str
    destination: str | None
    down: float | None
    #: When it ran again, or had arrived.
    back: float | None
    #: In seconds, until now if it is still down. None if it is not known to have any.
    downtime: float | None
    #: "at most" or "about".
    precision: str | None


class ProjectDowntime(NamedTuple):
    project: str
    servers: int
    evicted: int
    still_down: int
    #: The longest downtime of one of its servers, and the sum of all.
    longest: float
    total: float
    precision: str


@dataclasses.dataclass(frozen=True)
class IncidentReport:
    id: str
    host: str
    drill: bool
    #: "open" until the host is healthy and no server is down, and then "closed".
    status: str
    #: Those that apply of unreliable, unavailable, storage_lost, silent and died.
    failures: tuple[str, ...]
    part: str | None
    began: float
    #: When the last server was back. None while one is down, or if none was affected.
    recovered: float | None
    #: When the host's own failure ended.
    ended: float | None
    timeline: tuple[TimelineEntry, ...]
    servers: tuple[ServerDowntime, ...]
    projects: tuple[ProjectDowntime, ...]
    #: More servers were affected than a record holds.
    truncated: bool

    @property
    def affected(self) -> int:
        return sum(each.servers for each in self.projects)

    @property
    def still_down(self) -> int:
        return sum(each.still_down for each in self.projects)

    @property
    def longest_downtime(self) -> float:
        return max((each.longest for each in self.projects), default=0.0)


def incidents(api: ComputeApi, host: str | None = None) -> list[IncidentReport]:
    """Return the recent incidents of the fleet or of one host, newest first."""
    found, now = IncidentStore(api).read(), clock.now()
    return [report(e, now) for e in reversed(found) if host in (None, e.host)]


def incident(api: ComputeApi, name: str) -> IncidentReport:
    """Return the incident with this ID, or else the latest of the host of this name."""
    found = IncidentStore(api).read()
    named = [e for e in found if e.id == name] or [e for e in found if e.host == name]
    if not named:
        raise BadInput(f"no recent incident has the ID or the host {name!r}")
    return report(named[-1], clock.now())


def report(record: Incident, now: float) -> IncidentReport:
    """Return the report of one record. Downtime that goes on is counted until now."""
    servers = [_downtime(record, each, now) for each in record.servers]
    servers.sort(key=lambda each: (-(each.downtime or 0), each.name, each.id))
    timeline = sorted(_timeline(record), key=lambda each: each.time)
    waiting = any(policy.is_pending(record, each) for each in record.servers)
    backs = (each.back for each in servers if each.back)
    return IncidentReport(
        record.id,
        record.host,
        record.drill,
        "closed" if record.closed else "open",
        _failures(record),
        record.part or None,
        timeline[0].time if timeline else record.opened,
        None if waiting else max(backs, default=None),
        record.end.time if record.end else None,
        tuple(timeline),
        tuple(servers),
        _projects(servers),
        record.truncated,
    )


def _failures(record: Incident) -> tuple[str, ...]:
    silence = record.first(Step.SILENT, Step.FENCE_BEGAN)
    steps = (Step.UNRELIABLE, Step.UNAVAILABLE, Step.STORAGE_LOST)
    found = [
        event.step
        for event in map(record.first, steps)
        # Every host is Unreliable when it returns from a crash.
        if event and not (silence and event.time > silence.time)
    ]
    return (*found, "died" if record.died else "silent") if silence else tuple(found)


def _timeline(record: Incident) -> Iterator[TimelineEntry]:
    for step, time, precision, detail in record.events:
        text = _SENTENCES.get(step, step) + (f": {detail}" if detail else "")
        yield TimelineEntry(time, precision, step, text)
    for each in record.servers:
        label = f"Server {each.name!r}" if each.name else f"Server {each.id}"
        if each.down and each.role != Role.RESIDENT:
            victim = each.role == Role.VICTIM
            text = f"{label} is evicted to make room" if victim else f"{label} stops"
            event = "evicted" if victim else "stopped"
            yield TimelineEntry(each.down, Precision.OR_LATER, event, text, each.id)
        if each.ended:
            words = _RETURNS.get(each.outcome, "is on {}").format(each.destination)
            text = f"{label} {words}"
            yield TimelineEntry(each.ended, each.precision, each.outcome, text, each.id)


def _downtime(record: Incident, impact: Impact, now: float) -> ServerDowntime:
    down = None if impact.outcome == Outcome.UNKNOWN else impact.down
    return ServerDowntime(
        impact.id,
        impact.name,
        impact.project,
        impact.role,
        impact.outcome,
        impact.destination or None,
        down,
        None if impact.outcome == Outcome.DELETED else impact.ended,
        None if down is None else max(0.0, (impact.ended or now) - down),
        None if down is None else policy.downtime_precision(record, impact),
    )


def _projects(servers: Sequence[ServerDowntime]) -> tuple[ProjectDowntime, ...]:
    found = []
    for project in dict.fromkeys(each.project for each in servers):
        own = [each for each in servers if each.project == project]
        seconds = [each.downtime or 0.0 for each in own]
        rough = any(each.precision == Precision.ABOUT for each in own)
        found.append(
            ProjectDowntime(
                project,
                len({each.id for each in own}),
                len({each.id for each in own if each.role == Role.VICTIM}),
                len({each.id for each in own if each.outcome == Outcome.DOWN}),
                max(seconds),
                sum(seconds),
                Precision.ABOUT if rough else Precision.AT_MOST,
            )
        )
    return tuple(found)
