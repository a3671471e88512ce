"""Polls one draining host, and learns how each request for a migration ended."""

import dataclasses
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud.marks.aggregate import Maintenance
from nova_uniserver.policy import migrations
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import drain
from nova_uniserver.policy.recovery.drain import (
    DrainServer,
    DrainSettings,
    DrainStep,
    Tries,
)
from nova_uniserver.recovery.moves.published_states import PublishedState
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status.drains import PENDING, DrainReader, HostReading

# Seconds between two polls of a migration. They grow with the time that it has taken.
_MIN_POLL, _MAX_POLL, _POLL_SHARE = 0.25, 2.0, 1 / 40
# Seconds for which the conductor gets to record why it has failed a migration.
_EXPLAIN_TIME = 10.0


@dataclasses.dataclass
class HostDrain:
    """What is remembered about one host. A successor needs none of it."""

    published: PublishedState
    reader: DrainReader
    executor: Executor
    settings: DrainSettings

    def __post_init__(self) -> None:
        self.reading = HostReading()
        #: False if the last read has failed, so that nothing may be planned on it.
        self.current = False
        #: By server.
        self.history: dict[str, Tries] = {}
        #: By server, the providers that showed room when the scheduler last refused it.
        self.turned_down: dict[str, frozenset[str]] = {}
        self.maintenance: Maintenance | None = None
        #: By server, the host to which it returns.
        self.homes: Mapping[str, str] = {}
        #: The last plan.
        self.steps: Sequence[DrainStep] = ()
        #: When all servers are read again, and when only the migrations are.
        self._read_due, self._poll_due = -math.inf, math.inf
        self._changed = 0.0

    @property
    def unfinished(self) -> bool:
        """Whether the host needs attention even if it is Reliable again."""
        following = any(server.follows for server in self.reading.servers)
        return following or self._poll_due < math.inf or not self.current

    def due(self, now: float) -> float:
        """Return the seconds until the host must be read or planned for again."""
        retries = (t.not_before for t in self.history.values() if t.not_before > now)
        return max(min(self._read_due, self._poll_due, *retries) - now, 0)

    def read_again(self) -> None:
        self._read_due = -math.inf

    def retry_refused(self) -> None:
        """End the back-off of each server for which the scheduler had no host."""
        for server in self.turned_down.keys() & self.history.keys():
            self.history[server] = drain.renewed(self.history[server])

    def follow(self, maintenance: Maintenance | None, homes: Mapping[str, str]) -> None:
        """Take over what operators have requested. A new request ends each back-off."""
        if maintenance and maintenance != self.maintenance:
            self.history = {s: drain.renewed(t) for s, t in self.history.items()}
            self.read_again()
        if homes.keys() - self.homes.keys():
            self.read_again()
        self.maintenance, self.homes = maintenance, homes

    def observe(self, now: float) -> None:
        """Read the host if that is due, and record how our requests have ended."""
        host, last, whole = self.published, self.reading, now >= self._read_due
        if not whole and now < self._poll_due:
            return
        if whole:
            self._read_due = now + self.settings.retry_interval
        self.current, self._poll_due = False, math.inf
        requested = [s for s, t in self.history.items() if t.requested is not None]
        self.reading = self.reader.read(
            host.host, host.state, host.summary, now, last, None if whole else requested
        )
        for server in last.servers:
            if server.id not in self.reading.views:
                self._record_departure(server)
        for server in self.reading.servers:
            tries = drain.seen(self.history.get(server.id, Tries()), server, now)
            self.history[server.id] = tries
            if tries.requested is not None and not (server.task or server.move):
                self._record_failure(server, now)
        self.current = True
        if self.reading.departures != last.departures:
            self._changed = now
        if self.reading.busy:
            pause = (now - self._changed) * _POLL_SHARE
            self._poll_due = now + min(max(pause, _MIN_POLL), _MAX_POLL)

    def record_request(self, server: str, now: float) -> None:
        """Record that the server's migration has just been requested."""
        last = self.reading.last_migration(server)
        self.note(server, requested=now, after=last.id if last else 0)
        self._poll_due, self._changed = now + _MIN_POLL, now

    def note(self, server: str, **changes: Any) -> None:
        """Change some fields of the server's tries."""
        self.history[server] = dataclasses.replace(self.history[server], **changes)

    def back_off(self, server: str, why: Reason) -> None:
        """Record a failure, which puts the server's next try off."""
        tries, now, jitter = self.history[server], clock.now(), random.random()
        self.history[server] = drain.failed(tries, why, now, jitter, self.settings)

    def _record_departure(self, server: DrainServer) -> None:
        host, last = self.published.host, self.reading.last_migration(server.id)
        requested = self.history.pop(server.id, Tries()).requested is not None
        self.turned_down.pop(server.id, None)
        self.executor.clear_alerts(topic(server.id))
        if not (requested and last and self.reader.is_ours(last)):
            return
        if last.destination and last.status not in migrations.UNDONE:
            label = events.server_label(server.name, server.id)
            moved = f"has moved {label} from {host} to {last.destination}"
            self.executor.report(
                Kind.MIGRATED,
                moved,
                server.id,
                host,
                reason="drained",
                destination=last.destination,
            )

    def _record_failure(self, server: DrainServer, now: float) -> None:
        last, tries = self.reading.last_migration(server.id), self.history[server.id]
        last = last if last and last.id > tries.after else None
        rule = self.reader.refusal(last) if last and not last.destination else None
        if rule == PENDING and last and now - last.updated < _EXPLAIN_TIME:
            self._poll_due = now + _MIN_POLL
            return
        why = drain.why_it_stayed(server, last, tries, rule)
        if why.code == "no_valid_host":
            self.turned_down[server.id] = self.reader.room(
                self.reading.views[server.id]
            )
        self.back_off(server.id, why)


def topic(subject: str) -> str:
    """Return the topic under which a drain reports once about a host or a server."""
    return f"drain of {subject}"
