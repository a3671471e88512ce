"""Settles the live migrations that a killed service or an outage left unfinished.

After a kill Nova only clears the server's task. The allocation then stays on the
destination, which makes the next migration put the server into ERROR. And if
the guest got through while the service was away, Nova takes it for stopped
here and lets it be started a second time. A migration's last steps, and its
rollback, need Neutron and placement, and Nova tries them only once.

Nothing here destroys a guest or a disk.
"""

import contextlib
import enum
import time
from typing import Any

from nova import exception
from nova.compute import power_state
from oslo_config import cfg

from nova_uniserver.cloud import records
from nova_uniserver.compat import abilities, libraries, neutron
from nova_uniserver.compat import records as compat
from nova_uniserver.compute.migration import allocations, volumes
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

_COPYING = ("running", records.POST_COPY)


class Undecided(Exception):
    """Where the guest runs cannot be told now."""


class Ending(enum.Enum):
    ARRIVAL = enum.auto()
    ROLLBACK = enum.auto()
    #: At any other point.
    BROKEN = enum.auto()


class Interrupted:
    def __init__(self, manager: Any, context: Any) -> None:
        """Make it before the service takes requests, so that all it finds is old."""
        self._manager, self._context = manager, context
        unfinished = records.migrations(
            context,
            source_compute=manager.host,
            migration_type="live-migration",
            status=["accepted", "queued", "preparing", *_COPYING],
        )
        #: Migrations by server.
        self.open: dict[str, Any] = {}
        #: The servers whose migration has not reached this host, and may still do so.
        self.accepted: set[str] = set()
        patience = libraries.rpc_timeout(cfg.CONF)
        for each in filter(self._is_last, unfinished):
            age = time.time() - each.created_at.timestamp()
            if each.status == "accepted" and age < patience:
                self.accepted.add(each.instance_uuid)
            else:
                self.open[each.instance_uuid] = each
        #: Those of them that Nova has yet to initialise.
        self.inherited = set(self.open)
        self._endings: dict[int, Ending] = {}
        self._reported: set[str] = set()
        newest = records.migrations(
            context.elevated(read_deleted="yes"), 1, source_compute=manager.host
        )
        #: The id of the newest migration that may have abandoned an allocation here.
        self._last_old = newest[0].id if newest and abilities.CLAIMS else None

    def adopt(self, migration: Any, ending: Ending) -> None:
        """One that Nova has stopped working on while this service ran."""
        self._endings[migration.id] = ending
        self.open[migration.instance_uuid] = migration

    def inherit(self, instance: Any) -> None:
        """At the start: one whose rollback or last step a predecessor has left."""
        if instance.task_state != "migrating" or instance.uuid in self.open:
            return
        last = records.newest_migration(self._context, instance.uuid)
        if not last or last.source_compute != instance.host:
            return
        if last.status == "completed" and self._has_left(instance):
            # Nova has closed it, although the destination never took the server over.
            last.status = "running"
            last.save()
        elif last.status not in records.FAILED:
            return
        self.adopt(last, Ending.BROKEN)
        self.inherited.add(instance.uuid)

    def settle(self, server: str) -> Any:
        """Returns the server if it has stayed. One that fails remains open."""
        migration = self.open[server]
        try:
            stayed = self._settle(migration)
        except Exception as error:
            if server not in self._reported:
                self._reported.add(server)
                self._emit(
                    Kind.STRANDED,
                    migration,
                    "cannot settle",
                    "and leaves it MIGRATING, so that nobody starts a second copy, "
                    f"while it keeps trying: {error}",
                )
            return None
        if self.open[server] is migration:
            del self.open[server]
        self._reported.discard(server)
        self._endings.pop(migration.id, None)
        return stayed

    def release_abandoned(self) -> bool:
        """Free the room of servers that left while this service was away.

        Only the source frees it, in a migration's last step. The server may have moved
        on since, and the record then tells nothing. Return whether to look again.
        """
        if self._last_old is None:
            return False
        placement, context = self._manager.reportclient, self._context
        found = False
        for each in allocations.holders(placement, context, self._manager.host):
            if each.id <= self._last_old and self._is_abandoned(each):
                found = True
                allocations.release(placement, context, each)
                why = "and frees its room here, because the server has left"
                self._emit(Kind.REPAIRED, each, "ends", why)
        if not found:
            self._last_old = None
        return found

    def _is_abandoned(self, migration: Any) -> bool:
        server = migration.instance_uuid
        if server in self.open or server in self.accepted:
            return False
        instance = records.instance(self._context, server)
        return instance is None or instance.host != self._manager.host

    def _is_last(self, migration: Any) -> bool:
        last = records.newest_migration(self._context, migration.instance_uuid)
        return bool(last.id == migration.id)

    def _has_left(self, instance: Any) -> bool:
        return bool(self._manager._get_power_state(instance) == power_state.NOSTATE)

    def _settle(self, migration: Any) -> Any:
        here = self._manager.host
        server = migration.instance_uuid
        instance = records.instance(self._context, server, "flavor", "info_cache")
        if instance is None:
            allocations.release(self._manager.reportclient, self._context, migration)
            return None
        if instance.host == migration.dest_compute:
            self._close(instance, migration)
            return None
        if instance.host != here:
            return None
        if not self._is_last(migration):
            # An operator has taken over.
            return instance
        ending = self._endings.get(migration.id)
        reset_is_harmless = ending or migration.status == "accepted"
        tasks = ("migrating", None) if reset_is_harmless else ("migrating",)
        # After a whole rollback, a task is the next migration's.
        if instance.task_state not in tasks or ending is Ending.ROLLBACK:
            if migration.status in records.FAILED:
                self._give_back(migration)
            return instance
        if ending is Ending.ARRIVAL or (
            migration.status in _COPYING and self._got_through(instance, migration)
        ):
            self._finish(instance, migration)
            self._report(migration, "finished", "runs there", here)
            return None
        self._undo(instance, migration)
        if destination := migration.dest_compute:
            self._report(migration, "undid", "did not get there", destination)
        else:
            self._emit(Kind.REPAIRED, migration, "undid", "because it was never placed")
        return instance

    def _got_through(self, instance: Any, migration: Any) -> bool:
        # The copy outlives the service. This fails if it is over, one way or the other.
        with contextlib.suppress(Exception):
            self._manager.driver.live_migration_abort(instance)
        state = self._manager._get_power_state(instance)
        paused_by_owner = instance.vm_state == "paused"
        if state == (power_state.PAUSED if paused_by_owner else power_state.RUNNING):
            return False
        if state in (power_state.PAUSED, power_state.RUNNING):
            raise Undecided("the guest may be in its switchover, or in post-copy")
        if state == power_state.NOSTATE and records.forced_down(
            self._context, migration.dest_compute
        ):
            return True
        # Shut off here proves nothing: the host may have died after the switchover.
        if self._runs_on(instance, migration.dest_compute):
            return True
        if paused_by_owner:
            raise Undecided("the destination cannot be asked about a paused guest")
        if state == power_state.NOSTATE:
            raise Undecided("the guest is not here, and does not run there")
        return False

    def _runs_on(self, instance: Any, host: str) -> bool:
        there = instance.obj_clone()
        there.host = host
        try:
            self._manager.compute_rpcapi.get_instance_diagnostics(self._context, there)
        except (exception.InstanceInvalidState, exception.InstanceNotFound):
            return False
        return True

    def _undo(self, instance: Any, migration: Any) -> None:
        self._give_back(migration)
        # Before the mappings: a destination that is still at work looks at the status.
        migration.status = "error"
        migration.save()
        self._manager.source_connections.restore(instance.uuid)
        self._manager.network_api.setup_networks_on_host(
            self._context, instance, host=migration.dest_compute, teardown=True
        )
        instance.drop_migration_context()
        if instance.task_state:
            instance.task_state = None
        instance.save()

    def _give_back(self, migration: Any) -> None:
        allocations.give_back(self._manager.reportclient, self._context, migration)

    def _finish(self, instance: Any, migration: Any) -> None:
        manager, context = self._manager, self._context
        if instance.task_state is None:
            # Somebody has reset it, but its guest has left all the same.
            instance.task_state = "migrating"
            instance.save(expected_task_state=[None])
        self._activate_bindings(instance, migration)
        self._disconnect(instance)
        if records.forced_down(context, migration.dest_compute):
            self._hand_over(instance, migration.dest_compute)
        else:
            manager.compute_rpcapi.post_live_migration_at_destination(
                context, instance, False, migration.dest_compute
            )
        self._close(instance, migration)

    def _activate_bindings(self, instance: Any, migration: Any) -> None:
        """Switch each of the server's ports to the destination.

        Nova passes over a binding that it fails to read. The destination's update of
        that port would then hang in Neutron for minutes.
        """
        context, destination = self._context, migration.dest_compute
        self._manager.network_api.migrate_instance_start(context, instance, migration)
        if not (abilities.CLAIMS and compat.network_info(instance)):
            return
        for port in neutron.ports(context, instance.uuid):
            if destination in port.inactive:
                neutron.activate(context, port.id, destination)

    def _disconnect(self, instance: Any) -> None:
        """Remove the devices of a guest that has left, if Nova has not begun to.

        Once an attachment is deleted, its device may belong to another volume.
        """
        manager, context = self._manager, self._context
        before = manager.source_connections.forget(instance.uuid)
        try:
            if before:
                old = volumes.as_they_were(context, instance.uuid, before)
                disks = manager._get_instance_block_device_info(
                    context, instance, bdms=old
                )
                manager.driver.post_live_migration(context, instance, disks)
            with contextlib.suppress(NotImplementedError):
                manager.driver.post_live_migration_at_source(
                    context, instance, compat.network_info(instance)
                )
        except Exception:
            events.LOG.exception("Cannot disconnect server %s here:", instance.uuid)

    def _hand_over(self, instance: Any, host: str) -> None:
        """It has died with that host, and is recovered only from there."""
        node = self._manager._get_compute_info(self._context, host)
        instance.apply_migration_context()
        instance.drop_migration_context()
        instance.host, instance.node = host, node.hypervisor_hostname
        instance.compute_id, instance.task_state, instance.progress = node.id, None, 0
        instance.save(expected_task_state="migrating")

    def _close(self, instance: Any, migration: Any) -> None:
        self._manager._delete_allocation_after_move(self._context, instance, migration)
        migration.status = "completed"
        migration.save()

    def _report(self, migration: Any, verb: str, why: str, other: str) -> None:
        rest = f"because the guest {why}; {other} may keep files and devices of it"
        self._emit(Kind.LEFTOVERS, migration, verb, rest)

    def _emit(self, kind: Kind, migration: Any, verb: str, rest: str) -> None:
        host, server = self._manager.host, migration.instance_uuid
        events.emit(
            kind,
            f"Host {host} {verb} the interrupted migration of server {server} to "
            f"{migration.dest_compute or 'another host'}, {rest}",
            host=host,
            server=server,
        )
