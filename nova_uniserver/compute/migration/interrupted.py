"""Repairs the live migrations that a killed service or an outage left unfinished.

After a kill Nova only clears the server's task. The allocation then stays on the
destination, which makes the next migration put the server into ERROR. And if
the guest got through while the service was down, Nova takes it for stopped
here and lets it be started a second time. A migration's last steps, and its
rollback, need Neutron and placement, and Nova tries them only once.
"""

import contextlib
import dataclasses
from typing import Any

from nova import exception
from nova.compute import power_state
from oslo_config import cfg

from nova_uniserver import clock
from nova_uniserver.cloud import records
from nova_uniserver.compat import libraries, neutron
from nova_uniserver.compat import records as compat
from nova_uniserver.compute.collaborator import Collaborator, logging_failure
from nova_uniserver.compute.migration import allocations, volumes
from nova_uniserver.policy.migrations import ACCEPTED, COPYING, FAILED, LIVE, QUEUED
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.repair import live_migrations
from nova_uniserver.policy.repair.live_migrations import (
    MIGRATING,
    Ending,
    InterruptedMigration,
    RepairPlan,
    RepairStep,
    SourceGuest,
)
from nova_uniserver.reporting.events import Kind


def source_guest(manager: Any, instance: Any) -> SourceGuest:
    """Return the state of the server's guest on this host."""
    state = manager._get_power_state(instance)
    if state in (power_state.PAUSED, power_state.RUNNING):
        as_left = (state == power_state.PAUSED) == (instance.vm_state == "paused")
        return SourceGuest.UP if as_left else SourceGuest.SWITCHING
    return SourceGuest.UNDEFINED if state == power_state.NOSTATE else SourceGuest.OFF


class InterruptedMigrations(Collaborator):
    def __init__(self, manager: Any) -> None:
        super().__init__(manager)
        #: By server, the migration to repair, and how it ended if this service saw it.
        self.open: dict[str, tuple[Any, Ending | None]] = {}
        #: The servers whose migration had not reached this host when it started.
        self.awaited: set[str] = set()
        #: The servers that Nova has yet to initialise.
        self._inherited: set[str] = set()

    def collect(self) -> None:
        """Find a predecessor's migrations, before the service takes requests."""
        for each in records.migrations(
            self._context,
            source_compute=self._host,
            migration_type=LIVE,
            status=[ACCEPTED, *QUEUED, *COPYING],
        ):
            server = each.instance_uuid
            moves = records.history(self._context, server)
            if live_migrations.is_superseded(each.id, moves):
                continue
            if each.id in self.being_scheduled(server):
                self.awaited.add(server)
            else:
                self.open[server] = each, None
                # The order to begin it may still wait in the queue.
                self._manager.outgoing.bar(server, each.id)

    def being_scheduled(self, server: str) -> list[int]:
        """Return the ids of the server's live migrations that a conductor works on."""
        now, timeout = clock.now(), libraries.rpc_timeout(cfg.CONF)
        moves = records.history(self._context, server)
        return [
            m.id for m in moves if live_migrations.is_being_scheduled(m, now, timeout)
        ]

    def adopt(self, migration: Any, ending: Ending) -> None:
        """Take over a migration on which Nova has stopped working."""
        self.open[migration.instance_uuid] = migration, ending
        self._manager.wake("repair")

    def inherit(self, instance: Any) -> bool:
        """Begin to repair a server at the start. Return False if it needs no repair."""
        server, migrating = instance.uuid, instance.task_state == MIGRATING
        if migrating and server not in self.open:
            self._adopt_closed(instance)
        migration, _ = self.open.get(server, (None, None))
        begun = migration and migration.status in (*QUEUED, *COPYING)
        if migrating and not (begun or server in self.awaited):
            # Nova or the repair clears the task, whose request may still arrive.
            self._manager.lost_requests.mark_newest(server)
        if migration:
            self._inherited.add(server)
            self._try(server)
        return bool(migration)

    def repair_all(self) -> None:
        """Try each open repair once. One that fails or must wait stays open."""
        for server in list(self.open):
            self._try(server)

    def _adopt_closed(self, instance: Any) -> None:
        """Adopt a migration whose rollback or last step a predecessor has left."""
        last = records.newest_migration(self._context, instance.uuid)
        if not last or last.source_compute != instance.host:
            return
        gone = source_guest(self._manager, instance) is SourceGuest.UNDEFINED
        # A late request may have failed after the migration that took the guest.
        move = records.last_move(self._context, instance.uuid)
        if gone and move and (move.status, move.source) == ("completed", instance.host):
            # Nova has closed it, but the destination never took the server over.
            last = records.migration(self._context, move.id)
            records.set_status(last, "running")
        elif last.status not in FAILED:
            return
        self.adopt(last, Ending.BROKEN)

    def _try(self, server: str) -> None:
        entry, topic = self.open[server], f"repair of {server}"
        try:
            instance, plan = self._repair(*entry)
        except Exception as error:
            plan = RepairPlan(reason=Reason("repair_failed", str(error)), waits=True)
        if plan.reason and (not plan.waits or self._executor.is_new(topic)):
            self._report(entry[0], plan, plan.reason)
        self._manager.reconciler.check_later(server)
        if plan.waits:
            return
        if self.open[server] is entry:
            del self.open[server]
        self._executor.clear_alerts(topic)
        if plan.stays and server in self._inherited:
            self._inherited.remove(server)
            self._manager.initialize_server(instance)

    def _repair(self, migration: Any, ending: Ending | None) -> tuple[Any, RepairPlan]:
        """Observe, plan and act. Return the server, and the plan that was followed."""
        manager, context, server = self._manager, self._context, migration.instance_uuid
        instance = records.instance(context, server, "flavor", "info_cache")
        moves, destination = records.history(context, server), migration.dest_compute
        case = InterruptedMigration(
            records.migration_facts(migration),
            records.server_facts(instance) if instance else None,
            ending,
            superseded=live_migrations.is_superseded(migration.id, moves),
            contested=any(n > migration.id for n in self.being_scheduled(server)),
            request_given_up=bool(instance and manager.lost_requests.given_up(server)),
            destination_down=records.known_forced_down(context, destination) is True,
        )
        while True:
            plan = live_migrations.repair(case)
            if RepairStep.ABORT_COPY in plan.steps:
                # This fails if the copy is over, one way or the other.
                with contextlib.suppress(Exception):
                    manager.driver.live_migration_abort(instance)
                case = dataclasses.replace(case, guest=source_guest(manager, instance))
            elif RepairStep.QUERY_DESTINATION in plan.steps:
                runs = self._runs_on(instance, destination)
                case = dataclasses.replace(case, runs_on_destination=runs)
            else:
                for step in plan.steps:
                    self._take(step, instance, migration)
                return instance, plan

    def _take(self, step: RepairStep, instance: Any, migration: Any) -> None:
        manager, context = self._manager, self._context
        destination = migration.dest_compute
        match step:
            case RepairStep.GIVE_BACK_ROOM:
                allocations.give_back(manager, migration)
            case RepairStep.MARK_FAILED:
                records.set_status(migration, "error")
            case RepairStep.RECONNECT:
                manager.source_connections.restore(instance.uuid)
                manager.network_api.setup_networks_on_host(
                    context, instance, host=destination, teardown=True
                )
            case RepairStep.CLEAR_TASK:
                instance.drop_migration_context()
                if instance.task_state:
                    instance.task_state = None
                instance.save()
            case RepairStep.SET_TASK:
                instance.task_state = MIGRATING
                instance.save(expected_task_state=[None])
            case RepairStep.SWITCH_PORTS:
                self._switch_ports(instance, migration)
            case RepairStep.DISCONNECT:
                self._disconnect(instance)
            case RepairStep.TELL_DESTINATION:
                manager.compute_rpcapi.post_live_migration_at_destination(
                    context, instance, False, destination
                )
            case RepairStep.RECORD_DESTINATION:
                self._record_host(instance, destination)
            case RepairStep.RELEASE_ROOM:
                allocations.release(manager, migration, instance)
            case RepairStep.MARK_COMPLETED:
                records.set_status(migration, "completed")

    def _runs_on(self, instance: Any, host: str) -> bool:
        there = instance.obj_clone()
        there.host = host
        try:
            self._manager.compute_rpcapi.get_instance_diagnostics(self._context, there)
        except (exception.InstanceInvalidState, exception.InstanceNotFound):
            return False
        return True

    def _switch_ports(self, instance: Any, migration: Any) -> None:
        """Switch each of the server's ports to the destination.

        Nova passes over a binding that it fails to read. The destination's update of
        that port would then hang in Neutron for minutes.
        """
        context, destination = self._context, migration.dest_compute
        self._manager.network_api.migrate_instance_start(context, instance, migration)
        for port in self._manager.reconciler.ports(instance):
            if destination in port.inactive:
                neutron.activate(context, port.id, destination)

    def _disconnect(self, instance: Any) -> None:
        """Remove the devices of a guest that has left, if Nova has not begun to.

        Once an attachment is deleted, its device may belong to another volume.
        """
        manager, context = self._manager, self._context
        before = manager.source_connections.forget(instance.uuid)
        with logging_failure(f"disconnect server {instance.uuid} here"):
            if before:
                old = volumes.reverted_mappings(context, instance.uuid, before)
                disks = manager._get_instance_block_device_info(
                    context, instance, bdms=old
                )
                manager.driver.post_live_migration(context, instance, disks)
            with contextlib.suppress(NotImplementedError):
                manager.driver.post_live_migration_at_source(
                    context, instance, compat.network_info(instance)
                )

    def _record_host(self, instance: Any, host: str) -> None:
        node = self._manager._get_compute_info(self._context, host)
        instance.apply_migration_context()
        instance.drop_migration_context()
        instance.host, instance.node = host, node.hypervisor_hostname
        instance.compute_id, instance.task_state, instance.progress = node.id, None, 0
        instance.save(expected_task_state=MIGRATING)

    def _report(self, migration: Any, plan: RepairPlan, why: Reason) -> None:
        server, destination = migration.instance_uuid, migration.dest_compute
        kind, verb, rest = Kind.REPAIRED, "undid" if plan.stays else "finished", ""
        if plan.waits:
            kind, verb = Kind.STRANDED, "cannot yet repair"
            rest = "; the server stays MIGRATING, so that nobody starts a second copy"
        elif destination:
            kind, other = Kind.LEFTOVERS, destination if plan.stays else self._host
            rest = f"; {other} may keep files and devices of it"
        text = (
            f"{verb} the interrupted migration of server {server} to "
            f"{destination or 'another host'}, because {why}{rest}"
        )
        self._executor.report(kind, text, server, reason=why.code)
