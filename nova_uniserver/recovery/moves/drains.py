"""Drains the hosts that have published that they are not Reliable.

Each round reads the hosts that are due, lets policy/recovery/drain.py plan for each,
takes the steps that need no slot, and offers the migrations to the planner.
"""

import dataclasses
import functools
import math
import random
from collections.abc import Callable, Iterable, Sequence

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.fleet import Fleet
from nova_uniserver.cloud.marks.aggregate import Marks, MarkStore
from nova_uniserver.exception import Conflict, Refused, Unreachable
from nova_uniserver.policy import migrations
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.migrations import Migration
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import drain
from nova_uniserver.policy.recovery.drain import (
    DrainAction,
    DrainingHost,
    DrainServer,
    DrainSettings,
    DrainStep,
    Tries,
)
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.moves.offers import Offer, Request
from nova_uniserver.recovery.moves.published_states import (
    PublishedState,
    PublishedStates,
)
from nova_uniserver.recovery.repair.allocations import AllocationRepair
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status.drains import DrainReader, HostReading
from nova_uniserver.status.room import Room

# Seconds between two polls of a host's migrations while one is under way, and between
# two readings of its servers while those migrations do not change.
_POLL_INTERVAL, _READ_INTERVAL = 0.25, 2.0
# Seconds of a round after which no further host is read, so that evacuations get their
# turn however many hosts claim to fail.
_READING_TIME = 2.0
_KINDS = {
    DrainAction.LIVE_MIGRATE: Kind.MIGRATING,
    DrainAction.COLD_MIGRATE: Kind.MIGRATING,
    DrainAction.ABORT: Kind.INTERRUPTED,
    DrainAction.FORCE_COMPLETE: Kind.INTERRUPTED,
    DrainAction.RESET: Kind.RESET,
    DrainAction.DELETE: Kind.DELETED,
}


@dataclasses.dataclass
class _Drain:
    """What is remembered about one host. A successor needs none of it."""

    published: PublishedState
    reading: HostReading = dataclasses.field(default_factory=HostReading)
    #: When the reading was taken, and when the next is due.
    read: float = -math.inf
    due: float = -math.inf
    #: The migrations off the host at the last poll.
    polled: Sequence[Migration] = ()
    history: dict[str, Tries] = dataclasses.field(default_factory=dict)
    #: By server, the ID of its last migration before our request.
    before: dict[str, int] = dataclasses.field(default_factory=dict)
    #: By server, the providers that showed room when the scheduler last refused it.
    turned_down: dict[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    #: A migration is under way, or a cold one of ours awaits its confirmation.
    busy: bool = True

    def note(self, server: str, **changes: float | None) -> None:
        self.history[server] = dataclasses.replace(self.history[server], **changes)  # type: ignore[arg-type]


@dataclasses.dataclass
class Drains:
    compute: ComputeApi
    states: PublishedStates
    reader: DrainReader
    heartbeat_monitor: HeartbeatMonitor
    mark_store: MarkStore
    fleet: Fleet
    allocations: AllocationRepair
    executor: Executor
    settings: DrainSettings

    def __post_init__(self) -> None:
        self._drains: dict[str, _Drain] = {}
        self._last_marks: tuple[float, Marks] | None = None
        #: For the hosts that are themselves in a dry run.
        self._rehearsal = dataclasses.replace(self.executor, dry_run=True)

    def observe(self, now: float) -> Offer:
        """Look after each draining host, and return the migrations that could start."""
        self._follow_states(now)
        offer = Offer(pause=self.states.interval)
        alive = [each for each in self._drains.values() if self._is_alive(each)]
        stop = clock.monotonic() + _READING_TIME
        for each in sorted(alive, key=lambda each: each.read):
            with self.executor.isolating(each.published.host):
                if clock.monotonic() < stop:
                    self._read(each, clock.now())
        # The census is taken once, and only if a departure depends on it.
        troubles = functools.cache(self._fleet_troubles)
        for each in alive:
            with self.executor.isolating(each.published.host):
                self._plan(each, offer, troubles, clock.now())
        return offer

    def _follow_states(self, now: float) -> None:
        unfinished = [
            each.published.provider
            for each in self._drains.values()
            if each.busy or any(server.follows for server in each.reading.servers)
        ]
        states = self.states.read(unfinished, now)
        for host in self._drains.keys() - states.keys():
            self.executor.clear_alerts(_topic(host))
            for server in self._drains.pop(host).history:
                self.executor.clear_alerts(_topic(server))
        for host, published in states.items():
            each = self._drains.setdefault(host, _Drain(published))
            if each.published.state is not published.state:
                each.due = -math.inf
            each.published = published

    def _is_alive(self, each: _Drain) -> bool:
        """Return False for a host that cannot send a server, and may be evacuated."""
        host, snapshot = each.published.host, self.heartbeat_monitor.snapshot
        service = snapshot.services.get(host) if snapshot else None
        down = service and (service.forced_down or not service.up)
        return not (down or self.heartbeat_monitor.late(host))

    def _read(self, each: _Drain, now: float) -> None:
        """Read the host's servers if that is due, and learn how our requests ended."""
        host, last = each.published, each.reading
        if now < each.due and not each.busy:
            return
        due, each.due = now >= each.due, max(each.due, now + _POLL_INTERVAL)
        polled, each.polled = each.polled, self.compute.departures(host.host)
        if not due and each.polled == polled:
            return
        # If this fails, nothing may be planned on the last reading.
        each.read, each.due = math.inf, now + self.settings.retry_interval
        reading = self.reader.read(host.host, host.state, host.summary, now, last.views)
        each.reading = reading
        for server in last.servers:
            if server.id not in reading.views:
                self._record_departure(each, server)
        for server in reading.servers:
            tries = drain.seen(each.history.get(server.id, Tries()), server, now)
            each.history[server.id] = tries
            if tries.requested is not None and not (server.task or server.move):
                self._record_failure(each, server, now)
        cold = [
            migration
            for migration in reading.departures
            if migration.kind == migrations.COLD and self.reader.is_ours(migration)
        ]
        for migration in cold:
            if migration.status == "finished":
                self._confirm(each, migration.server)
        each.busy = any(s.move or s.task in drain.MOVING_TASKS for s in reading.servers)
        each.busy |= any(m.status in (*migrations.RESIZING, "finished") for m in cold)
        each.read = now
        if each.busy:
            each.due = min(each.due, now + _READ_INTERVAL)

    def _record_departure(self, each: _Drain, server: DrainServer) -> None:
        host, last = each.published.host, each.reading.last_migration(server.id)
        requested = each.history.pop(server.id, Tries()).requested is not None
        each.before.pop(server.id, None)
        each.turned_down.pop(server.id, None)
        self.executor.clear_alerts(_topic(server.id))
        if not (requested and last and self.reader.is_ours(last)):
            return
        if last.destination and last.status not in migrations.UNDONE:
            self.executor.report(
                Kind.MIGRATED,
                f"has moved {_label(server)} from {host} to {last.destination}",
                server.id,
                host,
                reason="drained",
            )

    def _record_failure(self, each: _Drain, server: DrainServer, now: float) -> None:
        last, tries = each.reading.last_migration(server.id), each.history[server.id]
        if last and last.id == each.before.get(server.id):
            last = None
        rule = self.reader.refusal(last) if last and not last.destination else None
        why = drain.why_it_stayed(server, last, tries, rule)
        if why.code == "no_valid_host":
            room = Room(self.allocations.placement)
            each.turned_down[server.id] = room.hosts(each.reading.views[server.id])
        self._back_off(each, server, why, now)

    def _back_off(
        self, each: _Drain, server: DrainServer, why: Reason, now: float
    ) -> None:
        tries = each.history[server.id]
        tries = drain.failed(tries, why, now, random.random(), self.settings)
        each.history[server.id], each.due = tries, min(each.due, tries.not_before)

    def _plan(
        self,
        each: _Drain,
        offer: Offer,
        read_troubles: Callable[[], tuple[bool, bool]],
        now: float,
    ) -> None:
        """Take the host's steps that need no slot, and add the others to the offer."""
        published, settings = each.published, self.settings
        host = DrainingHost(
            published.host, published.state, each.reading.servers, each.history
        )
        offer.under_way += [
            Request(move, each.reading.views[move.server])
            for move in drain.under_way(host, now, settings)
        ]
        if each.busy:
            offer.pause = min(offer.pause, _POLL_INTERVAL)
        if not math.isfinite(each.read):
            return
        steps = drain.plan(host, now, settings)
        if _any_departure(steps) or settings.delete_when_unavailable:
            host = self._with_fleet(
                host, published, self._marks(self.states.interval), read_troubles(), now
            )
            steps = drain.plan(host, now, settings)
        not_reliable = self.states.not_reliable()
        for step in steps:
            move, view = (
                drain.as_move(step.server, host),
                each.reading.views[step.server.id],
            )
            if step.action in drain.MIGRATIONS and not self._executor(each).dry_run:
                start = functools.partial(self._migrate, each, step)
                offer.ready.append(Request(move, view, start))
            else:
                self._take(each, step)
            if step.action in drain.MIGRATIONS or step.reason.code == "no_valid_host":
                closed = not_reliable.union(each.turned_down.get(view.id, ()))
                offer.waiting.append(Request(move, view, turned_down=closed))
        waits = (tries.not_before - now for tries in each.history.values())
        offer.pause = min([offer.pause, *(wait for wait in waits if wait > 0)])

    def _with_fleet(
        self,
        host: DrainingHost,
        published: PublishedState,
        marks: Marks,
        troubles: tuple[bool, bool],
        now: float,
    ) -> DrainingHost:
        """Return the host, with what the marks and the rest of the fleet add."""
        snapshot, summary = self.heartbeat_monitor.snapshot, published.summary
        mark = marks.confirmations.get(host.name)
        real = summary and not summary.drill_ends and summary.status.state is host.state
        confirmed = bool(real and mark and mark.until > now)
        asks = self.settings.delete_when_unavailable and real and not confirmed
        if asks and host.state is State.UNAVAILABLE:
            self.executor.report_once(
                Kind.WAITING,
                f"deletes no server of host {host.name} until an operator confirms "
                "its state with `host confirm`, and migrates them meanwhile",
                host=host.name,
                topic=_topic(host.name),
                reason="state_unconfirmed",
            )
        return dataclasses.replace(
            host,
            paused=marks.paused(host.name),
            control_plane_down=not snapshot
            or bool(snapshot.trouble and snapshot.trouble.stops_evacuations),
            fleet_in_trouble=troubles[0],
            no_reliable_host=troubles[1],
            confirmed=confirmed,
        )

    def _marks(self, max_age: float) -> Marks:
        now = clock.monotonic()
        if self._last_marks is None or now - self._last_marks[0] >= max_age:
            self._last_marks = now, self.mark_store.read()
        return self._last_marks[1]

    def _fleet_troubles(self) -> tuple[bool, bool]:
        """Return whether the fleet may be in trouble, and whether none is Reliable."""
        census = self.fleet.census(fresh=self.settings.delete_when_unavailable)
        nowhere = census is not None and 0 < census.hosts == census.not_reliable
        return self.fleet.in_trouble() is not False, nowhere

    def _migrate(self, each: _Drain, step: DrainStep) -> None:
        """Request a migration whose turn has come, unless a closer look forbids it."""
        with self.executor.isolating(each.published.host):
            each.due, each.busy = -math.inf, True
            if not self.reader.inspect(each.reading.views[step.server.id]):
                self._take(each, step)

    def _take(self, each: _Drain, step: DrainStep) -> None:
        server, host, executor = step.server, each.published.host, self._executor(each)
        because = f"{_label(server)} of host {host}, because {step.reason}"
        if step.action is DrainAction.WAIT:
            kind, predicate = Kind.WAITING, f"waits to move {because}"
        elif step.action is not DrainAction.STRAND:
            self._act(each, step, because)
            return
        elif executor.dry_run:
            kind, predicate = Kind.DRY_RUN, f"could not rescue {because}"
        else:
            kind, predicate = Kind.STRANDED, f"cannot rescue {because}"
        executor.report_once(
            kind, predicate, server.id, host, _topic(server.id), reason=step.reason.code
        )

    def _act(self, each: _Drain, step: DrainStep, because: str) -> None:
        server, executor = step.server, self._executor(each)
        try:
            if not (executor.dry_run or server.move or self._prepare(each, step)):
                return
            executor.run(
                functools.partial(self._request, each, step),
                _KINDS[step.action],
                step.action,
                f"the migration of {because}" if server.move else because,
                server.id,
                each.published.host,
                _topic(server.id),
                reason=step.reason.code,
            )
        except Conflict:
            each.due = -math.inf
        except (Refused, Unreachable) as error:
            if isinstance(error, Unreachable):
                why = Reason("api_unreachable", f"its request got no answer: {error}")
            else:
                why = Reason(
                    "nova_refused", f"Nova refused to {step.action} it: {error}"
                )
            self._back_off(each, server, why, clock.now())
            self._take(each, DrainStep(DrainAction.WAIT, server, why))

    def _prepare(self, each: _Drain, step: DrainStep) -> bool:
        """Return whether the server is as it was read, and give it its allocation."""
        server, last = step.server, each.reading.last_migration(step.server.id)
        view = each.reading.views[server.id]
        if step.action in drain.DEPARTURES and self._marks(0).paused(view.host or ""):
            return False
        if self.compute.server(server.id) != view:
            each.due = -math.inf
            return False
        if step.action is DrainAction.DELETE:
            return self.states.still_holds(each.published)
        # Nova gives it back too, but only once, and placement may have been down.
        if last and self.reader.never_left(last):
            self.allocations.give_back(view, last)
        each.before[server.id] = last.id if last else 0
        return True

    def _request(self, each: _Drain, step: DrainStep) -> None:
        server, api = step.server, self.compute
        each.due = -math.inf
        if server.move:
            abort = step.action is DrainAction.ABORT
            interrupt = api.abort_migration if abort else api.force_migration
            interrupt(server.id, server.move.id)
            each.note(server.id, interrupted=server.move.id)
        elif step.action is DrainAction.RESET:
            api.reset_state(server.id)
        elif step.action is DrainAction.DELETE:
            api.delete(server.id)
        else:
            live = step.action is DrainAction.LIVE_MIGRATE
            (api.live_migrate if live else api.cold_migrate)(server.id)
            now = clock.now()
            each.note(server.id, requested=now)
            each.due = now + _READ_INTERVAL

    def _confirm(self, each: _Drain, server: str) -> None:
        try:
            self._executor(each).run(
                functools.partial(self.compute.confirm_migration, server),
                Kind.MIGRATED,
                "confirm",
                f"the cold migration of server {server}, because it has arrived",
                server,
                each.published.host,
                reason="cold_migration_arrived",
            )
        except Refused as error:
            # Nova marks the record finished a moment before the server is ready.
            events.LOG.debug("Cannot confirm the migration of %s: %s", server, error)

    def _executor(self, each: _Drain) -> Executor:
        return self._rehearsal if each.published.dry_run else self.executor


def _any_departure(steps: Iterable[DrainStep]) -> bool:
    return any(step.action in drain.DEPARTURES for step in steps)


def _label(server: DrainServer) -> str:
    return events.server_label(server.name, server.id)


def _topic(subject: str) -> str:
    """Return the topic under which a drain reports once about a host or a server."""
    return f"drain of {subject}"
