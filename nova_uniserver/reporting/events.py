"""One event for each state change, action and alert."""

import contextlib
import dataclasses
import enum
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from oslo_log import log

from nova_uniserver.reporting.text import printable

LOG = log.getLogger("nova_uniserver")


class Kind(enum.StrEnum):
    STATE = "state"
    CONDITION = "condition"
    CRASH = "crash"
    SIGHTED = "sighted"
    DRY_RUN = "dry_run"
    MIGRATING = "migrating"
    MIGRATED = "migrated"
    INTERRUPTED = "interrupted"
    RESET = "reset"
    REPAIRED = "repaired"
    DELETED = "deleted"
    EVICTING = "evicting"
    MADE_ROOM = "made_room"
    NO_ROOM = "no_room"
    RESTORING = "restoring"
    RESTARTED = "restarted"
    WAITING = "waiting"
    REFUSED = "refused"
    RECOVERED = "recovered"
    SILENT = "silent"
    CANCELLED = "cancelled"
    QUARANTINED = "quarantined"
    EVACUATING = "evacuating"
    EVACUATED = "evacuated"
    HELD = "held"
    RELEASED = "released"
    ROLE = "role"
    MARGINS = "margins"
    RETIRED = "retired"
    SNAPSHOT_DELETED = "snapshot_deleted"
    RESUMED = "resumed"
    MAINTENANCE = "maintenance"
    NOTICE = "notice"
    PARKING = "parking"

    # The alerts. They come last, and this one is their first.
    FAILING_PART = "failing_part"
    PART_WARNING = "part_warning"
    MARGINS_FAILED = "margins_failed"
    BLIND = "blind"
    SOURCE_FAULT = "source_fault"
    STATE_LOST = "state_lost"
    STATE_UNSAVED = "state_unsaved"
    STRANDED = "stranded"
    LEFTOVERS = "leftovers"
    EVICTION_FAILED = "eviction_failed"
    EVICTION_CAP = "eviction_cap"
    PRIORITY_RULES = "priority_rules"
    FLEET_TROUBLE = "fleet_trouble"
    FENCED = "fenced"
    UNFENCED = "unfenced"
    FENCE_FAILED = "fence_failed"
    FENCE_DEVICE = "fence_device"
    FENCING_STOPPED = "fencing_stopped"
    EVACUATION_FAILED = "evacuation_failed"
    UNRELEASED = "unreleased"
    GUEST_DOWN = "guest_down"
    STORAGE_LOST = "storage_lost"
    PARKING_FAILED = "parking_failed"
    FAULT = "fault"


#: The kinds that need an operator.
ALERTS = frozenset(itertools.dropwhile(lambda k: k is not Kind.FAILING_PART, Kind))


@dataclasses.dataclass(frozen=True)
class Event:
    kind: Kind
    #: What was done and why.
    sentence: str
    host: str | None = None
    server: str | None = None
    #: What the sentence says, for programs.
    facts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: Why, as a code that programs and tests can rely on.
    reason: str = ""

    @property
    def alert(self) -> bool:
        return self.kind in ALERTS


class ServerFacts(NamedTuple):
    """What a notification adds about its server."""

    project: str
    priority: int
    #: Where it is at present.
    host: str | None


#: Takes a server's ID, and returns None if Nova has no record of it.
Describer = Callable[[str], ServerFacts | None]

_listeners: list[Callable[[Event], None]] = []
_describers: list[Describer] = []


def emit(
    kind: Kind,
    sentence: str,
    *,
    reason: str,
    host: str | None = None,
    server: str | None = None,
    **facts: str,
) -> None:
    """Log an event, and pass it to the listeners."""
    # Parts of a sentence come from other programs, and must not start a log line.
    text = printable(" ".join(sentence.split())).rstrip(".") + "."
    known = {name: str(value) for name, value in facts.items() if value}
    event = Event(kind, text, host, server, known, reason)
    LOG.log(
        logging.ERROR if event.alert else logging.INFO,
        "%s %s: %s%s",
        "ALERT" if event.alert else "EVENT",
        kind,
        event.sentence,
        f" [{reason}]" if reason else "",
    )
    for listener in tuple(_listeners):
        try:
            listener(event)
        except Exception:
            LOG.exception("A listener failed on a %s event.", kind)


@contextlib.contextmanager
def listening(listener: Callable[[Event], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextlib.contextmanager
def describing(describe: Describer) -> Iterator[None]:
    """Let this function look up the servers of this process's notifications."""
    _describers.append(describe)
    try:
        yield
    finally:
        _describers.remove(describe)


def describer() -> Describer | None:
    return next(reversed(_describers), None)


def server_label(name: str, server: str) -> str:
    """Return how a sentence names a server. Tenants choose the name: it is quoted."""
    return f"server {name!r} ({server})"
