"""Drains the hosts that are not Reliable, or are in maintenance.

Each round reads the hosts that are due, and policy/recovery/drain.py plans for each.
The steps that need no slot are taken, and the migrations are offered to the planner.
One that it grants is requested in the next round, if the plan still has it.

This runs in a thread of its own, so that no number of draining hosts, and no API that
hangs, delays an evacuation.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.fleet import Fleet
from nova_uniserver.cloud.marks.aggregate import Marks, MarkStore
from nova_uniserver.cloud.marks.parking import OWNER
from nova_uniserver.exception import Conflict, Refused, Unreachable
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import drain
from nova_uniserver.policy.recovery.drain import (
    DrainAction,
    DrainingHost,
    DrainSettings,
    DrainStep,
)
from nova_uniserver.policy.recovery.moves import Urgency
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.moves.host_drain import HostDrain, topic
from nova_uniserver.recovery.moves.maintenance import Maintenances
from nova_uniserver.recovery.moves.offers import Offer, Request
from nova_uniserver.recovery.moves.published_states import PublishedStates
from nova_uniserver.recovery.notices import DrainNotices
from nova_uniserver.recovery.repair.allocations import AllocationRepair
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status.drains import DrainReader

# The marks are read at every so many polls of the states.
_POLLS_PER_MARKS = 4
_KINDS = {
    DrainAction.LIVE_MIGRATE: Kind.MIGRATING,
    DrainAction.COLD_MIGRATE: Kind.MIGRATING,
    DrainAction.ABORT: Kind.INTERRUPTED,
    DrainAction.FORCE_COMPLETE: Kind.INTERRUPTED,
    DrainAction.RESET: Kind.RESET,
    DrainAction.DELETE: Kind.DELETED,
}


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
    wake_drains: Callable[[], None]
    wake_planner: Callable[[], None]
    notices: DrainNotices

    def __post_init__(self) -> None:
        self._drains: dict[str, HostDrain] = {}
        self._last_marks: Marks | None = None
        self._maintenances = Maintenances(
            self.compute, self.mark_store, self.executor, self.settings.retry_interval
        )
        #: The providers of the hosts in maintenance.
        self._closed = frozenset[str]()
        #: For the hosts that are themselves in a dry run.
        self._dry_executor = dataclasses.replace(self.executor, dry_run=True)
        #: Guards the two below, which the planner's thread uses too.
        self._lock = threading.Lock()
        self._offer = Offer()
        self._granted: dict[str, Request] = {}
        self._new_room = threading.Event()

    @property
    def in_maintenance(self) -> list[str]:
        """The hosts whose free room no move can use."""
        return list(self._maintenances.in_force)

    def failing_hosts(self) -> frozenset[str]:
        """Return the providers of the hosts that were not Reliable at the last poll."""
        return self.states.not_reliable()

    def is_stuck(self, host: str) -> bool:
        """Return whether the last plan has found a server that cannot leave a host."""
        each = self._drains.get(host)
        steps = each.steps if each and each.maintenance else ()
        return any(step.action is DrainAction.STRAND for step in steps)

    def offer_room(self) -> None:
        """Have the servers that found no room try again, since a host is back."""
        self._new_room.set()
        self.wake_drains()

    def offer(self) -> Offer:
        """Return the last round's offer. What has been granted counts as under way."""
        with self._lock:
            offer, granted = self._offer, dict(self._granted)
        ready = [each for each in offer.ready if each.move.server not in granted]
        under_way = [*offer.under_way, *granted.values()]
        return Offer(ready=ready, under_way=under_way, waiting=offer.waiting)

    def run(self) -> float:
        """Observe, plan and act once. Return the seconds until the next round."""
        granted, offer = set(self._granted), Offer()
        if new_room := self._new_room.is_set():
            self._new_room.clear()
            self._last_marks = None
            for each in self._drains.values():
                each.retry_refused()
        try:
            self._follow_states(clock.now())
            self.notices.begin_round(self._drains, self._last_marks)
            alive = self._alive()
            for each in alive.values():
                with self.executor.isolating(each.published.host):
                    each.observe(clock.now())
                    # The reading may show new servers that follow their group home.
                    self._follow_requests(each, alive)
                    if each.current:
                        self._drain(each, granted, offer)
                offer.under_way += self._under_way(each)
        finally:
            with self._lock:
                changed, self._offer = _moves(offer) != _moves(self._offer), offer
                self._granted = {
                    server: each
                    for server, each in self._granted.items()
                    if server not in granted
                }
            if changed or granted or new_room:
                self.wake_planner()
        now = clock.now()
        return min([self.states.interval, *(each.due(now) for each in alive.values())])

    def _grant(self, request: Request) -> None:
        move = dataclasses.replace(request.move, placing=True)
        with self._lock:
            self._granted[move.server] = Request(move, request.server)
        self.wake_drains()

    def _follow_states(self, now: float) -> None:
        drains = self._drains
        unfinished = [d.published.provider for d in drains.values() if d.unfinished]
        states = self.states.read(unfinished, now, self._follow_marks(now))
        for host in drains.keys() - states.keys():
            for subject in (host, *drains.pop(host).history):
                self.executor.clear_alerts(topic(subject))
        for host, published in states.items():
            new = HostDrain(published, self.reader, self.executor, self.settings)
            each = drains.setdefault(host, new)
            if each.published.state is not published.state:
                each.read_again()
            each.published = published
        alive = self._alive()
        for each in drains.values():
            self._follow_requests(each, alive)

    def _follow_requests(self, each: HostDrain, alive: dict[str, HostDrain]) -> None:
        """Tell a drain of its host's maintenance, and of the servers that return."""
        if marks := self._last_marks:
            mark = self._maintenances.in_force.get(each.published.host)
            each.follow(mark, self._maintenances.homes(each, alive, marks))

    def _follow_marks(self, now: float) -> set[str]:
        """Return the providers that a maintenance or a return concerns."""
        requests = self._maintenances
        # Migrations under way still need their deadlines. The watch reports the outage.
        with contextlib.suppress(Refused, Unreachable):
            marks = self._marks(_POLLS_PER_MARKS * self.states.interval)
            requests.observe(marks, self._alive(), now)
        providers = requests.providers(now)
        self._closed = frozenset(
            providers[host] for host in requests.in_force if host in providers
        )
        return set(providers.values())

    def _alive(self) -> dict[str, HostDrain]:
        return {h: each for h, each in self._drains.items() if self._is_alive(each)}

    def _is_alive(self, each: HostDrain) -> bool:
        """Return False for a host that cannot send a server, and may be evacuated."""
        host, snapshot = each.published.host, self.heartbeat_monitor.snapshot
        service = snapshot.services.get(host) if snapshot else None
        down = service and (service.forced_down or not service.up)
        return not (down or self.heartbeat_monitor.late(host))

    def _under_way(self, each: HostDrain) -> list[Request]:
        moves = drain.under_way(_as_seen(each), clock.now(), self.settings)
        return [Request(move, each.reading.views[move.server]) for move in moves]

    def _drain(self, each: HostDrain, granted: set[str], offer: Offer) -> None:
        """Plan for one host. Take the steps that may be taken, and offer the others."""
        for server in each.reading.unconfirmed:
            self._confirm(each, server)
        host, now, settings = _as_seen(each), clock.now(), self.settings
        parked = each.maintenance and each.maintenance.roll == OWNER
        if parked and host.state is State.RELIABLE:
            # Saving power is not worth the restart of a guest.
            settings = dataclasses.replace(settings, cold_migration=False)
        steps = drain.plan(host, now, settings)
        # The marks and the census cost calls, and matter only if a server may leave.
        leaving = any(step.action in drain.DEPARTURES for step in steps)
        if leaving or settings.delete_when_unavailable:
            host = self._with_fleet(host, each, now)
            steps = drain.plan(host, now, settings)
        if not self._executor(each).dry_run:
            steps = self.notices.hold_back(host, steps, each.reading.views)
        each.steps, unfit = steps, self.states.not_reliable() | self._closed
        for step in steps:
            view, migrates = (
                each.reading.views[step.server.id],
                step.action in drain.MIGRATIONS,
            )
            closed = unfit.union(each.turned_down.get(view.id, ()))
            request = Request(
                drain.as_move(step.server, host), view, turned_down=closed
            )
            needs_room = migrates or step.reason.code == "no_valid_host"
            # No restore waits for a return.
            if needs_room and request.move.urgency is not Urgency.RETURN:
                offer.waiting.append(request)
            if not migrates or view.id in granted or self._executor(each).dry_run:
                self._take(each, step)
            else:
                start = functools.partial(self._grant, request)
                offer.ready.append(dataclasses.replace(request, start=start))

    def _with_fleet(
        self, host: DrainingHost, each: HostDrain, now: float
    ) -> DrainingHost:
        """Return the host, with what the marks and the rest of the fleet add."""
        snapshot, marks = (
            self.heartbeat_monitor.snapshot,
            self._marks(self.states.interval),
        )
        since, mark = each.published.real_since, marks.confirmations.get(host.name)
        confirmed = bool(mark and mark.since == since and mark.until > now)
        deleting = self.settings.delete_when_unavailable and since is not None
        if deleting and host.state is State.UNAVAILABLE and not confirmed:
            self.executor.report_once(
                Kind.WAITING,
                f"deletes no server of host {host.name} until an operator confirms "
                "its state with `host confirm`, and migrates them meanwhile",
                host=host.name,
                topic=topic(host.name),
                reason="state_unconfirmed",
            )
        census = self.fleet.census(fresh=deleting and confirmed)
        return dataclasses.replace(
            host,
            paused=marks.paused(host.name),
            storage_lost=each.published.provider in self.states.without_storage,
            control_plane_down=not snapshot
            or bool(snapshot.trouble and snapshot.trouble.stops_evacuations),
            fleet_in_trouble=self.fleet.in_trouble() is not False,
            no_reliable_host=bool(census and 0 < census.hosts == census.not_reliable),
            state_confirmed=confirmed,
        )

    def _marks(self, max_age: float) -> Marks:
        last = self._last_marks
        if last is None or not 0 < clock.now() - last.read_at < max_age:
            last = self._last_marks = self.mark_store.read()
        return last

    def _take(self, each: HostDrain, step: DrainStep) -> None:
        server, host, executor = step.server, each.published.host, self._executor(each)
        label = events.server_label(server.name, server.id)
        because = f"{label} of host {host}, because {step.reason}"
        if step.action is DrainAction.WAIT:
            kind, predicate = Kind.WAITING, f"waits to move {because}"
        elif step.action is not DrainAction.STRAND:
            self._act(each, step, because)
            return
        elif _as_seen(each).is_planned(server):
            # The server is in no danger, so this is no alert.
            kind, predicate = Kind.MAINTENANCE, f"cannot move {because}"
        elif executor.dry_run:
            kind, predicate = Kind.DRY_RUN, f"could not rescue {because}"
        else:
            kind, predicate = Kind.STRANDED, f"cannot rescue {because}"
        executor.report_once(
            kind, predicate, server.id, host, topic(server.id), reason=step.reason.code
        )

    def _act(self, each: HostDrain, step: DrainStep, because: str) -> None:
        server, executor = step.server, self._executor(each)
        try:
            if not (executor.dry_run or server.move or self._prepare(each, step)):
                each.read_again()
                return
            executor.run(
                functools.partial(self._request, each, step),
                _KINDS[step.action],
                step.action,
                f"the migration of {because}" if server.move else because,
                server.id,
                each.published.host,
                topic(server.id),
                reason=step.reason.code,
                destination=step.destination or "",
            )
        except Conflict:
            each.read_again()
        except (Refused, Unreachable) as error:
            why = Reason("nova_refused", f"Nova refused to {step.action} it: {error}")
            if isinstance(error, Unreachable):
                why = Reason("api_unreachable", f"its request got no answer: {error}")
                # It may have taken effect.
                each.read_again()
            # A migration that could not be interrupted may still succeed.
            if not server.move:
                each.back_off(server.id, why)
            self._take(each, DrainStep(DrainAction.WAIT, server, why))

    def _prepare(self, each: HostDrain, step: DrainStep) -> bool:
        """Return whether the step still holds, and give the server its allocation."""
        view = each.reading.views[step.server.id]
        if step.action in drain.MIGRATIONS and self.reader.inspect(view):
            return False
        if step.action in drain.DEPARTURES and not self._still_wanted(each, step):
            return False
        if self.compute.server(view.id) != view:
            return False
        if step.action is DrainAction.DELETE:
            return self.states.still_holds(each.published)
        # Nova gives it back too, but only once, and placement may have been down.
        last = each.reading.last_migration(view.id)
        if last and self.reader.never_left(last):
            self.allocations.give_back(view, last)
        return True

    def _still_wanted(self, each: HostDrain, step: DrainStep) -> bool:
        """Return whether the marks, as they are now, allow this departure."""
        marks, host = self._marks(0), each.published.host
        if marks.paused(host):
            return False
        if home := step.destination:
            end = marks.maintenance_ends.get(home)
            wanted = end and (end.bring_back or step.server.follows)
            return bool(wanted and home not in marks.maintenance)
        return host in marks.maintenance or not each.maintenance

    def _request(self, each: HostDrain, step: DrainStep) -> None:
        server, api = step.server, self.compute
        if server.move:
            abort = step.action is DrainAction.ABORT
            interrupt = api.abort_migration if abort else api.force_migration
            interrupt(server.id, server.move.id)
            each.note(server.id, interrupted=server.move.id)
        elif step.action in drain.MIGRATIONS:
            live = step.action is DrainAction.LIVE_MIGRATE
            (api.live_migrate if live else api.cold_migrate)(
                server.id, step.destination
            )
            each.record_request(server.id, clock.now())
        else:
            reset = step.action is DrainAction.RESET
            (api.reset_state if reset else api.delete)(server.id)
            each.read_again()

    def _confirm(self, each: HostDrain, server: str) -> None:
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

    def _executor(self, each: HostDrain) -> Executor:
        return self._dry_executor if each.published.dry_run else self.executor


def _as_seen(each: HostDrain) -> DrainingHost:
    host = each.published
    return DrainingHost(
        host.host,
        host.state,
        each.reading.servers,
        each.history,
        in_maintenance=each.maintenance is not None,
        homes=each.homes,
    )


def _moves(offer: Offer) -> object:
    return [
        [e.move for e in part] for part in (offer.ready, offer.under_way, offer.waiting)
    ]
