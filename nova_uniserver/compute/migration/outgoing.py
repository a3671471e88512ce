"""Admits the live migrations off this host, and notes how those of ours end.

Any message of a migration can be lost with the queue. Nova then leaves the server
MIGRATING for good, or puts it into ERROR here while its guest runs elsewhere. So a
failure of a migration of ours is kept from Nova, and interrupted.py repairs it.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

from nova import exception

from nova_uniserver.cloud import records
from nova_uniserver.compat import abilities
from nova_uniserver.compute.collaborator import Collaborator, logging_failure
from nova_uniserver.compute.migration import allocations
from nova_uniserver.policy.migrations import ENDED, FAILED
from nova_uniserver.policy.repair import late_requests
from nova_uniserver.policy.repair.live_migrations import MIGRATING, Ending
from nova_uniserver.reporting import events


@dataclasses.dataclass
class _Departure:
    """A live migration whose order this host has taken."""

    server: str
    ours: bool
    #: An earlier request was given up, and clears the task if it still arrives.
    exposed: bool = False
    #: Set once Nova has handled the order, or has failed to.
    ordered: threading.Event = dataclasses.field(default_factory=threading.Event)
    #: Its worker has begun, and has begun to roll back or to hand the server over.
    started: bool = False
    closing: bool = False
    ending: Ending | None = None


class OutgoingMigrations(Collaborator):
    def __init__(self, manager: Any) -> None:
        super().__init__(manager)
        #: Guards the two below, so that a request either begins or is given up.
        self._lock = threading.Lock()
        #: By the id of the migration.
        self._departures: dict[int, _Departure] = {}
        #: The ids of requests and of migrations that must never begin.
        self._barred: set[str | int] = set()

    def bar(self, server: str, request: str | int) -> bool:
        """Keep a request or a migration from beginning, unless the server is moving."""
        with self._lock:
            if idle := not self._moves(server):
                self._barred.add(request)
            return idle

    def is_moving(self, server: str) -> bool:
        """Return whether this host works on a live migration of the server."""
        for number, each in list(self._departures.items()):
            # An abort cancels a worker that is still queued.
            if each.server == server and not each.started:
                now = records.migration(self._context, number)
                with self._lock:
                    if not (each.started or (now and now.status not in ENDED)):
                        self._departures.pop(number, None)
        return self._moves(server)

    def check(self, context: Any, instance: Any) -> None:
        """Fail the check before a live migration that must not begin."""
        manager, server, request = self._manager, instance.uuid, context.request_id
        ours = context.user_id in manager.users
        given_up = manager.lost_requests.given_up(server, request)
        # Either way this migration would leave the allocation here behind.
        contested = ours and (
            allocations.has_room_here(manager, server)
            or bool(given_up and len(manager.interrupted.being_scheduled(server)) > 1)
        )
        why = late_requests.departure(
            given_up=request in given_up or request in self._barred,
            repairing=server in manager.interrupted.open,
            moving=self.is_moving(server) and self._moves(server, only_ours=not ours),
            contested=contested,
        )
        if why:
            # The conductor repeats the check for each other host.
            if self._executor.is_new("refused checks", request):
                manager.incoming.drops("check_can_live_migrate_source", server, why)
            raise exception.MigrationPreCheckError(reason=why.text)

    def take_order(
        self, context: Any, migration: Any, begin: Callable[[], None]
    ) -> None:
        """Have Nova begin a migration, unless its order has come too late."""
        manager, request = self._manager, context.request_id
        server, ours = migration.instance_uuid, context.user_id in manager.users
        # A predecessor may have given it up.
        given_up = manager.lost_requests.given_up(server, request)
        now = records.migration(self._context, migration.id)
        ended = request in given_up or now is None or now.status in FAILED
        departure = _Departure(server, ours, exposed=bool(given_up))
        with self._lock:
            why = late_requests.departure(
                given_up=ended or not self._barred.isdisjoint({request, migration.id}),
                repairing=server in manager.interrupted.open,
                moving=self._moves(server, only_ours=not ours),
            )
            if not why:
                self._departures[migration.id] = departure
        if manager.incoming.drops("live_migration", server, why):
            # The conductor has bound its ports to the destination.
            manager.reconciler.check_later(server)
            return
        try:
            begin()
        except Exception:
            if ours:
                # Nova may have started its worker, which waits for this handler.
                self._barred.add(migration.id)
                manager.interrupted.adopt(migration, Ending.BROKEN)
            self._departures.pop(migration.id, None)
            raise
        finally:
            departure.ordered.set()
        if departure.exposed:
            manager.wake("requests")

    def run(self, context: Any, migration: Any, migrate: Callable[[], None]) -> None:
        """Run Nova's worker, and have what it leaves of our migration repaired."""
        manager, server = self._manager, migration.instance_uuid
        if departure := self._departures.get(migration.id):
            departure.ordered.wait()
        departure = departure or _Departure(server, context.user_id in manager.users)
        with self._lock:
            if migration.id in self._barred:
                return
            departure.started, self._departures[migration.id] = True, departure
        if abilities.CLAIMS:
            with logging_failure(f"record the volumes of server {server}"):
                manager.source_connections.remember(server, migration.id)
        try:
            with self._noting(migration, Ending.BROKEN):
                migrate()
        finally:
            if departure.ours and departure.ending:
                manager.interrupted.adopt(migration, departure.ending)
            self._departures.pop(migration.id, None)
            manager.reconciler.check_later(server)

    def copying(self, migrate_data: Any) -> contextlib.AbstractContextManager[Any]:
        """Guard the driver's work, which can break off after the guest has left."""
        return self._noting(records.migration_in(migrate_data), Ending.BROKEN)

    @contextlib.contextmanager
    def rolling_back(self, migrate_data: Any) -> Iterator[None]:
        """Guard Nova's rollback."""
        migration = records.migration_in(migrate_data)
        with self._noting(migration, Ending.BROKEN) as departure:
            departure.closing = True
            yield
            departure.ending = Ending.ROLLBACK

    @contextlib.contextmanager
    def handing_over(self, instance: Any, migrate_data: Any) -> Iterator[None]:
        """Guard the last steps. If one fails, Nova leaves the ports on this host."""
        migration = records.migration_in(migrate_data)
        with self._noting(migration, Ending.ARRIVAL) as departure:
            departure.closing = True
            try:
                self._manager.source_connections.forget(instance.uuid)
                if departure.ours:
                    _record_end_of_copy(migration)
                yield
            finally:
                if departure.ours and migration.status == "completed":
                    self._check_taken_over(instance.obj_clone(), migration)

    def restore_tasks(self) -> bool:
        """Put back each task that a late request has cleared by failing.

        The conductor does that whoever has set the task. Return whether it still may.
        """
        exposed = [each for each in list(self._departures.values()) if each.exposed]
        for each in exposed:
            instance = records.instance(self._context, each.server)
            idle = instance and instance.host == self._host and not instance.task_state
            if idle and self.is_moving(each.server) and not each.closing:
                instance.task_state = MIGRATING
                instance.save(expected_task_state=[None])
        return bool(exposed)

    def _moves(self, server: str, *, only_ours: bool = False) -> bool:
        departures = list(self._departures.values())
        return any(d.server == server and (d.ours or not only_ours) for d in departures)

    def _check_taken_over(self, instance: Any, migration: Any) -> None:
        """Raise if the destination never heard. Some releases call that completed."""
        instance.refresh()
        # Without a task, somebody has reset it on the way.
        if instance.host == self._host and instance.task_state in (MIGRATING, None):
            records.set_status(migration, "running")
            reason = f"{migration.dest_compute} has not taken it over"
            raise exception.MigrationError(reason=reason)

    @contextlib.contextmanager
    def _noting(self, migration: Any, ending: Ending) -> Iterator[_Departure]:
        """Note a failure of a migration of ours, instead of raising it."""
        departure = self._departures.get(migration.id) if migration else None
        departure = departure or _Departure("", ours=False)
        try:
            yield departure
        except Exception:
            if not departure.ours:
                raise
            events.LOG.exception("The migration of %s broke off.", departure.server)
            departure.ending = departure.ending or ending


def _record_end_of_copy(migration: Any) -> None:
    """Record that all memory is copied, so that the next migration can be requested.

    Nova changes the status only after both hosts have cleaned up.
    """
    with logging_failure("record the end of a migration's copy"):
        copied = "memory_total" in migration and migration.memory_total
        migration.memory_total, migration.memory_remaining = copied or 1, 0
        migration.save()
