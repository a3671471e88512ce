"""The part of the compute manager that keeps ports and volumes right through a move.

Before each move it removes what an earlier one has left, which would make it fail.
After each move the reconciler checks the server.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from nova import exception, objects

from nova_uniserver.cloud import records
from nova_uniserver.compat import abilities
from nova_uniserver.compute.evacuation import outages
from nova_uniserver.compute.evacuation.evacuations import EvacuationsManager, among
from nova_uniserver.compute.guests import victims
from nova_uniserver.compute.migration import connections, incoming, volumes
from nova_uniserver.compute.migration.reconciler import Reconciler
from nova_uniserver.reporting import events

_DETAILS = ("info_cache", "metadata", "numa_topology")
# The statuses of a live migration that needs its bindings on the destination.
_BOUND = ("queued", "preparing", "running", records.POST_COPY)


class MovesManager(EvacuationsManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Ocata has neither attachments nor several bindings for a port.
        self._reconciles = abilities.CLAIMS and not self._settings.dry_run
        path = self._settings.state_file.with_suffix(".volumes")
        self.source_connections = volumes.SourceConnections(
            self.host, self._admin, path
        )
        self._reconciler = Reconciler(self, self._admin, self.source_connections)

    def _destroy_evacuated_instances(self, *args: Any) -> Any:
        """Settle interrupted restores, now that the driver is ready."""
        if self._reconciles:
            with _logging_failure("look for interrupted restores"):
                victims.settle_interrupted_restores(self, self._admin)
        return super()._destroy_evacuated_instances(*args)

    def _init_instance(self, context: Any, instance: Any) -> None:
        if self._reconciles and instance.vm_state == "shelved_offloaded":
            # Nova read it before its restore was settled.
            instance = records.instance(context, instance.uuid, *_DETAILS)
        if instance:
            super()._init_instance(context, instance)

    def reconcile(self) -> float | None:
        """Check the servers that have moved. Return the seconds until the next try."""
        more = self._reconciles and self._reconciler.run()
        return self._settings.retry_interval if more else None

    def check_later(self, server: str) -> None:
        if self._reconciles:
            self._reconciler.check_later(server)
            self._wake("reconcile")

    def delete_inactive_bindings(self, instance: Any) -> None:
        if self._reconciles:
            self._reconciler.before_move(instance)

    def check_can_live_migrate_source(
        self, ctxt: Any, instance: Any, *args: Any, **more: Any
    ) -> Any:
        """Clear the way for the bindings that the conductor makes after this check."""
        if self._reconciles and self._reconciler.is_due(instance.uuid):
            with _logging_failure(f"check the ports of server {instance.uuid}"):
                # A check that comes late must leave a later migration's bindings.
                last = records.newest_migration(self._admin, instance.uuid)
                if last.status not in _BOUND:
                    self._reconciler.before_move(instance)
        if self._reconciles:
            self._drop_old_claim(instance)
        # If the conductor fails, this host hears no more of the migration.
        self.check_later(instance.uuid)
        return super().check_can_live_migrate_source(ctxt, instance, *args, **more)

    def _drop_old_claim(self, instance: Any) -> None:
        """Drop the claim that a destination has left by dying during a move.

        While it exists, Nova's audit of resources marks each later move as failed.
        """
        claim = instance.migration_context
        last = records.newest_migration(self._admin, instance.uuid)
        if claim and claim.migration_id != last.id:
            instance.drop_migration_context()

    def _do_live_migration(
        self,
        context: Any,
        dest: str,
        instance: Any,
        block_migration: bool,
        migration: Any,
        migrate_data: Any,
    ) -> None:
        if self._reconciles:
            with _logging_failure(f"record the volumes of server {instance.uuid}"):
                self.source_connections.remember(instance.uuid, migration.id)
        try:
            super()._do_live_migration(
                context, dest, instance, block_migration, migration, migrate_data
            )
        finally:
            self.check_later(instance.uuid)

    def pre_live_migration(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> Any:
        """Prepare this destination, and undo that if the source gives up meanwhile."""
        self._await_removal(instance)
        if not self._reconciles:
            return super().pre_live_migration(context, instance, *args, **more)
        server = instance.uuid
        before = volumes.connections(self._admin, server)
        migration = records.newest_migration(self._admin, server)
        if incoming.preparation_is_late(
            self._admin, context.request_id, migration, self.host
        ):
            self._refuse("pre_live_migration", instance)
        self._delete_leftovers(context, instance)
        failed = False
        try:
            prepared = super().pre_live_migration(context, instance, *args, **more)
        finally:
            with _logging_failure(f"undo the preparations for server {server}"):
                last = records.newest_migration(self._admin, server)
                failed = last.id == migration.id and last.status in records.FAILED
                if failed:
                    volumes.write_back(self.host, self._admin, server, before)
                    self._delete_leftovers(context, instance)
                    self.network_api.setup_networks_on_host(
                        context, instance, self.host, teardown=True
                    )
        if failed:
            # Somebody else may have set that status, and the source would then go on.
            raise exception.MigrationError(reason="it has been marked as failed")
        return prepared

    def rollback_live_migration_at_destination(
        self, context: Any, instance: Any, destroy_disks: bool, migrate_data: Any
    ) -> None:
        migration = records.migration_in(migrate_data)
        with self.resizes.removing(instance.uuid):
            if not self._settings.dry_run and incoming.rollback_is_late(
                self._admin, context.request_id, instance.uuid, migration, self.host
            ):
                self._drop("rollback_live_migration_at_destination", instance)
                return
            super().rollback_live_migration_at_destination(
                context, instance, destroy_disks, migrate_data
            )

    def _await_removal(self, instance: Any) -> None:
        """Wait for a rollback that began before the arriving move had a record."""
        with self.resizes.removing(instance.uuid):
            pass

    def _refuse(self, request: str, instance: Any) -> None:
        """Drop an old request with an error, in case its sender still waits."""
        self._drop(request, instance)
        raise exception.MigrationError(reason="the server has moved on")

    def _rollback_volume_bdms(
        self, context: Any, bdms: Any, original_bdms: Any, instance: Any
    ) -> None:
        """Restore the mappings, and let the rollback go on, even if Cinder is down."""
        if not self._reconciles:
            super()._rollback_volume_bdms(context, bdms, original_bdms, instance)
            return
        with _logging_failure(f"roll back the volumes of server {instance.uuid}"):
            super()._rollback_volume_bdms(context, bdms, original_bdms, instance)
        self.source_connections.restore(instance.uuid)

    def _post_live_migration(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> None:
        self.source_connections.forget(instance.uuid)
        super()._post_live_migration(context, instance, *args, **more)

    def post_live_migration_at_destination(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> None:
        if self._reconciles and incoming.completion_is_late(
            self._admin, instance, self.host, self.driver.instance_exists(instance)
        ):
            self._refuse("post_live_migration_at_destination", instance)
        try:
            super().post_live_migration_at_destination(context, instance, *args, **more)
        finally:
            self.check_later(instance.uuid)

    def resize_instance(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> None:
        migration = among(objects.Migration, *args, *more.values())
        # A request that comes late must not touch what a later move has made.
        if self._reconciles and not (
            self._has_left(instance, "resize_prep")
            or self.resizes.overtaken(migration, reverting=False)
        ):
            self._delete_leftovers(context, instance)
            if self._reconciler.is_due(instance.uuid):
                with _logging_failure(f"check the ports of server {instance.uuid}"):
                    self._reconciler.before_move(instance)
        super().resize_instance(context, instance, *args, **more)

    def _do_rebuild_instance(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> None:
        if instance.host == self.host:
            # A rebuild replaces the attachments that have been recorded.
            self.source_connections.restore(instance.uuid)
        else:
            self._prepare_arrival(context, instance, reserve=False)
        super()._do_rebuild_instance(context, instance, *args, **more)

    def _unshelve_instance(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> None:
        self.source_connections.forget(instance.uuid)
        self._prepare_arrival(context, instance, reserve=True)
        super()._unshelve_instance(context, instance, *args, **more)

    def _terminate_volume_connections(
        self, context: Any, instance: Any, bdms: Any
    ) -> None:
        """Let a victim's offload end while Cinder is down. Its guest is gone by now.

        Its restore replaces an attachment that is still connected to this host.
        """
        if not (self._reconciles and victims.eviction(self._admin, instance)):
            super()._terminate_volume_connections(context, instance, bdms)
            return
        for mapping in bdms:
            if not (mapping.is_volume and mapping.attachment_id):
                super()._terminate_volume_connections(context, instance, [mapping])
                continue
            with _logging_failure(f"release volume {mapping.volume_id}"):
                volumes.release(self, context, mapping)

    def _before_start(self, context: Any, instance: Any, volumes: bool = True) -> None:
        if self._reconciles and connections.failed_shelve(instance):
            self._reconnect(context, instance, volumes)
        else:
            super()._before_start(context, instance, volumes)

    def _prepare_arrival(self, context: Any, instance: Any, *, reserve: bool) -> None:
        """Remove the leftovers of a server that is about to be started on this host."""
        self._await_removal(instance)
        if not self._reconciles or self.driver.instance_exists(instance):
            return
        with _logging_failure(f"check the ports of server {instance.uuid}"):
            self._reconciler.before_move(instance)
        try:
            volumes.prepare_to_attach(self, context, instance, reserve=reserve)
        except Exception as error:
            # If Cinder came back just now, Nova would connect the attachment to this
            # host while the volume is still exported to the last one.
            if reserve and outages.explains(error, probes=()):
                raise
            events.LOG.exception("Cannot check the volumes of %s:", instance.uuid)
        self.check_later(instance.uuid)

    def _delete_leftovers(self, context: Any, instance: Any) -> None:
        with _logging_failure(f"check the volumes of server {instance.uuid}"):
            volumes.delete_leftovers(self, context, instance)


@contextlib.contextmanager
def _logging_failure(job: str) -> Iterator[None]:
    """Let Nova go on after a failure. If the cause lasts, Nova meets it as well."""
    try:
        yield
    except Exception:
        events.LOG.exception("Cannot %s:", job)
