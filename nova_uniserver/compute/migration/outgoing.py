"""The part of the compute manager that sees live migrations off this host through.

Any message of a migration can be lost with the queue. Nova then leaves the server
MIGRATING for good, or puts it into ERROR here while its guest runs elsewhere.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from nova import exception, objects

from nova_uniserver.cloud import records
from nova_uniserver.compute.migration.interrupted import Ending, Interrupted
from nova_uniserver.compute.migration.moves import MovesManager
from nova_uniserver.compute.migration.users import RecoveryUsers
from nova_uniserver.reporting import events


class DeparturesManager(MovesManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.users = RecoveryUsers(self.placement_reader)
        #: Lets a migration either begin or be given up, never both.
        self._gate = threading.Lock()
        self._given_up: set[int] = set()
        #: Our migrations that Nova is working on, and how each seems to end.
        self._underway: dict[int, Ending | None] = {}
        #: Those of them whose guest has left.
        self._finishing: set[int] = set()

    def init_host(self, *service: Any) -> None:
        self._interrupted = Interrupted(self, self._admin)
        # The order to begin one of them may still wait in the queue.
        self._given_up.update(each.id for each in self._interrupted.open.values())
        super().init_host(*service)

    def live_migration(
        self, context: Any, instance: Any, migration: Any, **more: Any
    ) -> None:
        with self._gate:
            if not self._still_wanted(migration):
                self._drop("live_migration", instance)
                return
            try:
                super().live_migration(
                    context, instance=instance, migration=migration, **more
                )
            except Exception:
                if self._ours(context):
                    # Nova may have started its worker, which waits at the gate.
                    self._given_up.add(migration.id)
                    self._adopt(migration, Ending.BROKEN)
                raise

    def give_up(self, server: str, migration: int) -> bool:
        """Undo a migration that has not reached this host, and refuse it from now."""
        with self._gate:
            last = records.newest_migration(self._admin, server)
            if (last.id, last.status) != (migration, "accepted"):
                return False
            # A write that seems to fail may still take effect.
            self._given_up.add(migration)
            last.status = "error"
            try:
                last.save()
            finally:
                self._adopt(last, Ending.BROKEN)
        return True

    def _still_wanted(self, migration: Any) -> bool:
        if self._settings.dry_run:
            return True
        if migration.id in self._given_up:
            return False
        # A predecessor may have given it up.
        now = records.migration(self._admin, migration.id)
        return now is not None and now.status not in records.FAILED

    def _do_live_migration(
        self,
        context: Any,
        dest: str,
        instance: Any,
        block_migration: bool,
        migration: Any,
        migrate_data: Any,
    ) -> None:
        arguments = (context, dest, instance, block_migration, migration, migrate_data)
        if not self._ours(context):
            super()._do_live_migration(*arguments)
            return
        with self._gate:
            if migration.id in self._given_up:
                return
            self._underway[migration.id] = None
        with self._noting(migration, Ending.BROKEN):
            super()._do_live_migration(*arguments)
        self._finishing.discard(migration.id)
        if ending := self._underway.pop(migration.id):
            self._adopt(migration, ending)
        self._wake("drain")

    def copying(self, migrate_data: Any) -> contextlib.AbstractContextManager[None]:
        """Around the driver's work, which can break off after the guest has left."""
        return self._noting(records.migration_in(migrate_data), Ending.BROKEN)

    def _rollback_live_migration(
        self,
        context: Any,
        instance: Any,
        dest: str,
        migrate_data: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        migration = records.migration_in(migrate_data)
        with self._noting(migration, Ending.BROKEN):
            super()._rollback_live_migration(
                context, instance, dest, migrate_data, *args, **kwargs
            )
            # Even a whole one may have left the allocation behind.
            if self._watches(migration):
                self._underway[migration.id] = Ending.ROLLBACK

    def _post_live_migration(
        self,
        context: Any,
        instance: Any,
        dest: str,
        block_migration: bool = False,
        migrate_data: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        migration = records.migration_in(migrate_data)
        if self._watches(migration):
            self._finishing.add(migration.id)
            self._wake("drain")
        # Nova would put the server into ERROR, with its ports on this host.
        with self._noting(migration, Ending.ARRIVAL):
            try:
                super()._post_live_migration(
                    context,
                    instance,
                    dest,
                    block_migration,
                    migrate_data,
                    *args,
                    **kwargs,
                )
            finally:
                if self._watches(migration):
                    self._check_taken_over(instance.obj_clone(), migration)

    def _check_taken_over(self, instance: Any, migration: Any) -> None:
        """Some releases call it completed even if the destination never heard so."""
        if migration.status != "completed":
            return
        instance.refresh()
        # Without a task, somebody has reset it on the way.
        if instance.host == self.host and instance.task_state in ("migrating", None):
            migration.status = "running"
            migration.save()
            reason = f"{migration.dest_compute} has not taken it over"
            raise exception.MigrationError(reason=reason)

    @contextlib.contextmanager
    def _noting(self, migration: Any, ending: Ending) -> Iterator[None]:
        """A failure of a migration of ours is kept from Nova, and settled later."""
        try:
            yield
        except Exception:
            if not self._watches(migration):
                raise
            server = migration.instance_uuid
            events.LOG.exception("The migration of server %s broke off.", server)
            self._underway[migration.id] = self._underway[migration.id] or ending

    def _watches(self, migration: Any) -> bool:
        return migration is not None and migration.id in self._underway

    def _ours(self, context: Any) -> bool:
        return not self._settings.dry_run and context.user_id in self.users

    def _validate_instance_group_policy(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> None:
        """Let in the first member of an affinity group that we move as a whole.

        The scheduler has seen to it that the others follow.
        """
        try:
            super()._validate_instance_group_policy(context, instance, *args, **more)
        except exception.NovaException:
            if instance.host == self.host or not self._ours(context):
                raise
            group = objects.InstanceGroup.get_by_instance_uuid(context, instance.uuid)
            if group.policies != ["affinity"]:
                raise

    def _adopt(self, migration: Any, ending: Ending) -> None:
        self._interrupted.adopt(migration, ending)
        self._wake("settle")

    def _init_instance(self, context: Any, instance: Any) -> None:
        if not self._settings.dry_run:
            self._interrupted.inherit(instance)
        if self._settings.dry_run or instance.uuid not in self._interrupted.open:
            super()._init_instance(context, instance)
        else:
            self._settle(instance.uuid)

    def _reset_live_migration(self, context: Any, instance: Any) -> None:
        if self._settings.dry_run or instance.uuid not in self._interrupted.accepted:
            super()._reset_live_migration(context, instance)

    def _settle(self, server: str) -> None:
        stayed = self._interrupted.settle(server)
        self.check_later(server)
        if stayed and server in self._interrupted.inherited:
            self._interrupted.inherited.remove(server)
            super()._init_instance(self._admin, stayed)

    def _settle_the_rest(self) -> float | None:
        if self._settings.dry_run:
            return None
        for server in list(self._interrupted.open):
            self._settle(server)
        self._arrivals.settle()
        guarded = self._overtaken.check()
        more = (
            self._interrupted.release_abandoned() or guarded or self._interrupted.open
        )
        return self._settings.retry_interval if more else None
