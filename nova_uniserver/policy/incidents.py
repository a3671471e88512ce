"""Decides what belongs to the record of a host's failure, and which records are kept.

A record depends only on the stored one and on what the cloud shows. So a service that
takes over goes on with the same incident, and adds nothing twice.
"""

import dataclasses
import datetime
import enum
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nova_uniserver.policy import migrations
from nova_uniserver.policy.migrations import Migration

#: The most incidents that are kept, their size in stored parts, and the servers of one.
MAX_INCIDENTS, MAX_SIZE, MAX_SERVERS = 100, 600, 300
#: So many hosts can be failing before only a fence opens another incident.
MAX_UNFENCED = 50
#: The most servers in all records that cannot be dropped yet.
MAX_OPEN_SERVERS = 2000
# The most bytes of a server's name, so that a record fits into one request.
_LONGEST_NAME = 64
# Seconds without a change after which a move is not awaited any more.
_ABANDONED = 3600.0
# So many of the newest incidents are dropped last, however slight they were.
_RECENT = 20
# Seconds by which a drain can begin before its host's state is seen here.
_LAG = 10.0


class Precision(enum.StrEnum):
    """How a recorded time or duration relates to the true one."""

    MEASURED = "measured"
    OR_EARLIER = "or earlier"
    OR_LATER = "or later"
    AT_MOST = "at most"
    ABOUT = "about"


class Step(enum.StrEnum):
    """What can happen to the host. An incident has each at most once."""

    FIRST_ERROR = "first_error"
    UNRELIABLE = "unreliable"
    UNAVAILABLE = "unavailable"
    STORAGE_LOST = "storage_lost"
    GUESTS_STUCK = "guests_stuck"
    STORAGE_BACK = "storage_back"
    LAST_SEEN = "last_seen"
    SILENT = "silent"
    FENCE_BEGAN = "fence_began"
    FENCED = "fenced"
    REBOOTED = "rebooted"
    #: It is back, and its kernel has run all the time.
    KEPT_RUNNING = "kept_running"
    BACK = "back"
    HEALTHY = "healthy"
    #: A new incident of this host has begun.
    SUPERSEDED = "superseded"
    REMOVED = "removed"


class Role(enum.StrEnum):
    """Why a server is part of an incident."""

    DRAINED = "drained"
    #: It was on the host when that stopped working.
    RESIDENT = "resident"
    #: It was evicted to make room for one of the host's servers.
    VICTIM = "victim"


class Outcome(enum.StrEnum):
    DOWN = "down"
    #: Its host is or was silent, and nothing shows whether its guest has stopped.
    UNKNOWN = "unknown"
    LIVE_MIGRATED = "live-migrated"
    COLD_MIGRATED = "cold-migrated"
    EVACUATED = "evacuated"
    RESTARTED = "restarted"
    RESUMED = "resumed"
    RESTORED = "restored"
    #: It did not run anyway.
    STOPPED = "stopped"
    DELETED = "deleted"


_STATES = (Step.UNRELIABLE, Step.UNAVAILABLE)
_SILENCES = (Step.SILENT, Step.FENCE_BEGAN)
_OUTAGES = (Step.STORAGE_LOST, *_SILENCES)
_ENDS = (Step.HEALTHY, Step.SUPERSEDED, Step.REMOVED)
#: The actions after which a server runs again.
RETURNS = {
    "evacuate": Outcome.EVACUATED,
    "migrate": Outcome.COLD_MIGRATED,
    "unshelve": Outcome.RESTORED,
    **dict.fromkeys(("start", "reboot", "rebuild"), Outcome.RESTARTED),
}
_NOT_RUNNING = ("stopped", "suspended", "shelved", "shelved_offloaded", "building")
DELETED_STATES = ("deleted", "soft-delete")


# The stored words are of type str, so that a release can read a later one's records.
class Event(NamedTuple):
    step: str
    time: float
    precision: str = Precision.MEASURED
    detail: str = ""


class Impact(NamedTuple):
    """What an incident has done to one server."""

    id: str
    role: str
    name: str = ""
    project: str = ""
    outcome: str = Outcome.DOWN
    #: When it stopped working, at the earliest. None if it did not.
    down: float | None = None
    #: When it ran again, arrived, or was deleted.
    ended: float | None = None
    precision: str = Precision.MEASURED
    destination: str = ""


@dataclasses.dataclass(frozen=True)
class Incident:
    id: str
    host: str
    #: Moves from this time on belong to it.
    opened: float
    drill: bool = False
    part: str = ""
    events: tuple[Event, ...] = ()
    servers: tuple[Impact, ...] = ()
    #: It has affected more servers than the record holds.
    truncated: bool = False
    #: The host's boot ID when it fell silent.
    boot_id: str = ""
    #: The servers that were on the host at its outage have been listed.
    listed: bool = False
    #: The victims of all migrations up to this ID have been found.
    searched: int = 0
    #: The host's failure has ended and no server is down, so nothing is added.
    closed: bool = False

    def first(self, *steps: Step) -> Event | None:
        """Return the earliest event that is one of these steps."""
        found = (each for each in self.events if each.step in steps)
        return min(found, key=lambda each: each.time, default=None)

    @property
    def end(self) -> Event | None:
        """The end of the host's failure. Its servers can be down for longer."""
        return self.first(*_ENDS)

    @property
    def died(self) -> bool:
        return bool(self.first(Step.FENCED, Step.REBOOTED))

    @property
    def outage_end(self) -> Event | None:
        """The event from which the host could run its guests again."""
        return self.first(Step.BACK if self.first(*_SILENCES) else Step.STORAGE_BACK)

    @property
    def outage(self) -> Event | None:
        """The event from which the host's guests did not work, or may not have."""
        if not self.first(Step.GUESTS_STUCK, *_SILENCES):
            return None
        return self.first(Step.LAST_SEEN, *_OUTAGES)

    def covers(self, move: Migration) -> bool:
        # Nova keeps whole seconds.
        until = self.end.time if self.end else move.created
        return move.source == self.host and self.opened - 1 <= move.created <= until


class HostFacts(NamedTuple):
    """What the cloud shows of one host."""

    host: str
    #: The steps of a failure that hold now.
    events: Sequence[Event] = ()
    drill: bool = False
    part: str = ""
    #: It sends heartbeats, and is neither forced down nor being recovered.
    alive: bool = False
    #: When it was first seen alive, and whether it has reported since it was not.
    alive_since: float | None = None
    has_reported: bool = True
    #: Its summary has been read, or it runs stock Nova.
    known: bool = True
    boot_id: str = ""
    #: When its present state began.
    since: float = 0.0
    #: Nova has not listed it for so long that it must have been deleted.
    removed: bool = False
    #: What was logged when it went down, if its boot has followed a crash.
    crash: str = ""


class Action(NamedTuple):
    """One of Nova's actions on a server."""

    name: str
    began: float
    #: When its host had carried it out. Read only for those in RETURNS.
    succeeded: float | None = None


def may_open(failing: int, *, fenced: bool) -> bool:
    """Return whether a host gets an incident while so many others are failing."""
    return failing < (MAX_INCIDENTS if fenced else MAX_UNFENCED)


def follow_host(last: Incident | None, facts: HostFacts, now: float) -> list[Incident]:
    """Return the host's latest incident brought up to date, and any new one."""
    found = [last] if last else []
    events = [each for each in facts.events if not (last and _has(last, each))]
    if last and not last.end:
        if facts.drill and not last.drill:
            # A dead host goes on showing its drill.
            events = [each for each in events if each.step not in _STATES]
        if not (new := _next_failure(last, events, facts.drill)):
            return [_advance(last, events, facts, now)]
        end = Event(Step.SUPERSEDED, min(now, *(each.time for each in new)))
        found = [last := _with_events(last, [end])]
    if last and last.end and last.end.step == Step.SUPERSEDED:
        events = _after(last.end, events)
    if begins := [e for e in events if e.step in (*_STATES, *_OUTAGES)]:
        drill = facts.drill and all(each.step in _STATES for each in begins)
        if facts.drill and not drill:
            events = [each for each in events if each.step not in _STATES]
        began = min(e.time for e in events if e.step != Step.FIRST_ERROR)
        # The host's clock may be ahead.
        opened = began if began <= now else round(now - _LAG, 1)
        new_one = Incident(_name(facts.host, began), facts.host, opened, drill)
        if not last or new_one.id != last.id:
            found.append(_advance(new_one, events, facts, now))
    return found


def _has(incident: Incident, event: Event) -> bool:
    return any(each[:2] == event[:2] for each in incident.events)


def _after(end: Event, events: Iterable[Event]) -> list[Event]:
    """Leave out the states that a host has kept from its last incident."""
    return [e for e in events if e.step not in _STATES or e.time >= end.time]


def _next_failure(last: Incident, events: Sequence[Event], drill: bool) -> list[Event]:
    """Return the events that begin another incident, although the last is open."""
    outages = [each for each in events if each.step in _OUTAGES]
    if last.drill:
        return outages + [e for e in events if e.step in _STATES and not drill]
    return outages if last.outage_end else []


def _advance(
    incident: Incident, events: Sequence[Event], facts: HostFacts, now: float
) -> Incident:
    incident = _with_events(incident, events)
    holding, seen = {each.step for each in facts.events}, []
    silent = incident.first(*_SILENCES) and not incident.first(Step.BACK)
    if silent and not facts.alive and not incident.boot_id:
        incident = dataclasses.replace(incident, boot_id=facts.boot_id)
    same_boot = bool(facts.boot_id) and incident.boot_id == facts.boot_id
    # A host that has booted sends heartbeats before it replaces its old summary.
    outdated = silent and same_boot and not facts.has_reported
    if facts.alive and facts.known and not outdated:
        if silent and incident.boot_id and facts.boot_id and not incident.died:
            seen.append(Step.KEPT_RUNNING if same_boot else Step.REBOOTED)
        if silent:
            seen.append(Step.BACK)
            now = facts.alive_since or now
        if incident.first(Step.STORAGE_LOST) and Step.STORAGE_LOST not in holding:
            seen.append(Step.STORAGE_BACK)
        if not holding:
            seen.append(Step.HEALTHY)
    elif facts.removed:
        seen.append(Step.REMOVED)
    noticed = [Event(step, now, Precision.OR_EARLIER) for step in seen]
    dated = max(each.time for each in incident.events) < facts.since <= now
    if seen == [Step.HEALTHY] and dated and not incident.drill:
        noticed = [Event(Step.HEALTHY, facts.since)]
    incident = dataclasses.replace(incident, part=incident.part or facts.part)
    return _with_crash(_with_events(incident, noticed), facts)


def _with_crash(incident: Incident, facts: HostFacts) -> Incident:
    """Add what the host has found out about its crash, which can take minutes."""
    if not (facts.crash and facts.alive):
        return incident
    # Without a silence, the reason for the host's state is the only sign of the crash.
    details = {e[:2]: e.detail for e in facts.events if e.step in _STATES}
    back = incident.first(Step.BACK)
    if back and incident.died and facts.boot_id != incident.boot_id:
        details[back[:2]] = facts.crash
    events = (e._replace(detail=details.get(e[:2], e.detail)) for e in incident.events)
    return dataclasses.replace(incident, events=tuple(events))


def _with_events(incident: Incident, events: Iterable[Event]) -> Incident:
    steps = {each.step: each for each in incident.events}
    for each in events:
        steps.setdefault(each.step, each)
    return dataclasses.replace(incident, events=tuple(steps.values()))


def _name(host: str, began: float) -> str:
    day = datetime.datetime.fromtimestamp(began, datetime.UTC)
    digest = hashlib.sha256(f"{host} {began:.1f}".encode()).hexdigest()
    return f"{day:%Y%m%d}-{digest[:8]}"


def is_resident(incident: Incident, state: str, launched: float) -> bool:
    """Return whether a server that is on the host was running there at the outage."""
    outage, end = incident.outage, incident.outage_end
    if not outage or state in (*_NOT_RUNNING, "error", *DELETED_STATES):
        return False
    return not incident.first(Step.KEPT_RUNNING) and (not end or launched <= end.time)


def impact_of(incident: Incident, move: Migration) -> Impact | None:
    """Return what a move away from the host means for its server, if anything."""
    if move.kind == migrations.EVACUATION:
        return Impact(move.server, Role.RESIDENT) if incident.outage else None
    if move.status not in migrations.ARRIVED:
        return None
    moved = Impact(move.server, Role.DRAINED, destination=move.destination or "")
    if move.kind == migrations.LIVE:
        return moved._replace(outcome=Outcome.LIVE_MIGRATED, ended=move.updated)
    return moved._replace(down=move.created) if move.kind == migrations.COLD else None


def under_way(moves: Sequence[Migration], now: float) -> list[Migration]:
    """Return the moves, oldest first, whose end is awaited.

    A host's death can leave a migration unfinished for good.
    """
    latest = {each.server: each for each in moves}.values()
    return [e for e in latest if e.unfinished and now - e.updated < _ABANDONED]


def short_name(name: str | None) -> str:
    return (name or "").encode()[:_LONGEST_NAME].decode(errors="ignore")


def room_for_servers(incidents: Iterable[Incident]) -> int:
    """Return how many servers may be added to these records."""
    held = sum(len(each.servers) for each in incidents if not each.end)
    return max(0, MAX_OPEN_SERVERS - held)


def bounded(found: Iterable[Impact], most: int) -> tuple[list[Impact], bool]:
    """Return the first mention of each impact, and whether some did not fit."""
    unique: dict[object, Impact] = {}
    for each in found:
        # A server can be evicted again after its restore.
        again = each.down if each.role == Role.VICTIM else None
        unique.setdefault((each.id, each.role, again), each)
    most = min(most, MAX_SERVERS)
    return list(unique.values())[:most], len(unique) > most


def is_pending(incident: Incident, impact: Impact) -> bool:
    """Return whether the server's outcome can still change."""
    if impact.outcome == Outcome.UNKNOWN:
        return not incident.closed
    return impact.outcome == Outcome.DOWN


def follow_server(
    incident: Incident,
    impact: Impact,
    *,
    state: str,
    host: str | None,
    running: bool,
    actions: Sequence[Action],
    now: float,
) -> Impact | None:
    """Return a pending server's outcome so far, or None if it was not affected.

    The actions are oldest first. Running means that Nova shows it so, without a task.
    """
    resident, outage = impact.role == Role.RESIDENT, incident.outage
    if resident and outage:
        if incident.first(Step.KEPT_RUNNING) and not incident.first(Step.GUESTS_STUCK):
            return None
        certain = incident.died or incident.first(Step.GUESTS_STUCK)
        outcome = Outcome.DOWN if certain else Outcome.UNKNOWN
        impact = impact._replace(down=outage.time, outcome=outcome)
    # Until its migration is confirmed, only the power state shows a server as stopped.
    off = state == "stopped" or (state == "resized" and not running)
    for each in actions:
        if each.succeeded and each.succeeded >= (impact.down or 0):
            destination = impact.destination or host or ""
            ran = any(a.name == "stop" and a.began > each.began for a in actions)
            if off and each.name in ("evacuate", "migrate") and not ran:
                stopped = impact._replace(outcome=Outcome.STOPPED, down=None)
                return stopped._replace(destination=destination)
            return impact._replace(
                outcome=RETURNS[each.name],
                ended=each.succeeded,
                destination=destination,
            )
    if state in DELETED_STATES:
        began = (e.began for e in actions if e.name.lower().endswith("delete"))
        if deleted := next(began, None):
            return impact._replace(outcome=Outcome.DELETED, ended=deleted)
        gone = impact._replace(outcome=Outcome.DELETED, ended=now)
        return gone._replace(precision=Precision.OR_EARLIER)
    # A host starts its own guests without an action.
    end = incident.outage_end
    if resident and end and running and impact.outcome == Outcome.DOWN:
        restarted = incident.died
        return impact._replace(
            outcome=Outcome.RESTARTED if restarted else Outcome.RESUMED,
            ended=now if restarted else end.time,
            precision=Precision.OR_EARLIER,
            destination=host or "",
        )
    return impact


def downtime_precision(incident: Incident, impact: Impact) -> Precision:
    """Return AT_MOST if the server is known to have worked until its time "down"."""
    outage = incident.outage
    if impact.role == Role.RESIDENT and outage and outage.step != Step.LAST_SEEN:
        return Precision.ABOUT
    return Precision.AT_MOST


def with_servers(
    incident: Incident,
    servers: Iterable[Impact],
    searched: int,
    *,
    truncated: bool,
    moving: bool,
) -> Incident:
    """Return the incident after a reading of its servers, closed if all is over."""
    found = tuple(servers)
    down = any(each.outcome == Outcome.DOWN for each in found)
    return dataclasses.replace(
        incident,
        servers=found,
        truncated=incident.truncated or truncated,
        listed=bool(incident.outage),
        searched=searched,
        closed=bool(incident.end) and not (down or moving),
    )


def surplus(incidents: Iterable[Incident], sizes: Mapping[str, int]) -> Iterator[str]:
    """Yield the IDs of the records to drop, given the size of each.

    The old ones without a death go first. One whose host is still failing stays, or it
    would be opened again.
    """
    found = sorted(incidents, key=lambda each: each.opened)
    recent = {each.id for each in found[-_RECENT:]}
    count, size = len(found), sum(sizes[each.id] for each in found)
    ended = (each for each in found if each.end)
    for each in sorted(ended, key=lambda e: (not e.closed, e.id in recent, e.died)):
        if count <= MAX_INCIDENTS and size <= MAX_SIZE:
            return
        count, size = count - 1, size - sizes[each.id]
        yield each.id
