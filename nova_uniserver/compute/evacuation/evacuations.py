"""The part of the compute manager that deals with evacuations, from here or to here."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from nova import context as nova_context
from nova import objects
from nova.compute import manager as nova_manager
from oslo_service import periodic_task  # type: ignore[import-untyped]

from nova_uniserver.cloud import records
from nova_uniserver.compat.compute import ComputeManager
from nova_uniserver.compute.agent import HostAgent
from nova_uniserver.compute.evacuation.arrivals import Arrivals
from nova_uniserver.compute.evacuation.rejoin import RejoinGate
from nova_uniserver.compute.guests.boot import GuestStarter
from nova_uniserver.compute.migration import connections
from nova_uniserver.compute.migration.overtaken import Overtaken
from nova_uniserver.compute.migration.resizes import BrokenResizes
from nova_uniserver.compute.settings import HostSettings
from nova_uniserver.policy.repair.boot import STARTING
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.loop import Loop
from nova_uniserver.reporting.outage import Outage

# The requests that can start a guest which has been off since an evacuation failed.
_STARTS = ("start_instance", "reboot_instance", "rescue_instance")


def _only_at_home(name: str, task: str | None = None) -> Callable[..., Any]:
    """Return Nova's handler of a request, but dropping it if the server has moved on.

    A request sent to a dead host waits for it. If a task is given, the server must also
    still have that.
    """

    def guarded(self: Any, context: Any, instance: Any, *args: Any, **more: Any) -> Any:
        if self._has_left(instance, task):
            return self._drop(name, instance)
        if name in _STARTS:
            self._before_start(context, instance)
        nova = getattr(ComputeManager, name)
        return nova(self, context, instance, *args, **more)

    return guarded


def _unless_overtaken(name: str) -> Callable[..., Any]:
    """Return Nova's handler of a step of a resize, but dropping one that comes late."""

    # Nova marks some handlers with attributes.
    @functools.wraps(getattr(ComputeManager, name))
    def guarded(self: Any, *args: Any, **more: Any) -> Any:
        migration = among(objects.Migration, *args, *more.values())
        instance = among(objects.Instance, *args, *more.values())
        if migration and not self._settings.dry_run:
            # Waits for the removal of the server's old guest, if one is under way.
            with self.resizes.removing(migration.instance_uuid):
                late = self.resizes.overtaken(migration, reverting="revert" in name)
            if late:
                return self._drop(name, instance)
            if name == "revert_resize" and self.resizes.refuse_revert(
                instance, migration
            ):
                return None
        return getattr(ComputeManager, name)(self, *args, **more)

    return guarded


def _arrives_stopped(instance: Any, target_state: object) -> bool:
    """Return whether Nova would stop the guest again, once it had started it."""
    state = instance.vm_state
    return bool(state == "stopped" or (target_state == "stopped" and state != "error"))


def among(kind: type[Any], *arguments: Any) -> Any:
    """Return the argument of this type, whose place differs between releases."""
    return next((each for each in arguments if isinstance(each, kind)), None)


class EvacuationsManager(ComputeManager):
    _settings: HostSettings
    agent: HostAgent | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._admin = nova_context.get_admin_context()
        ours, admin = self._settings, self._admin
        self.rejoin = RejoinGate(self, admin, ours.state_file.with_suffix(".held"))
        self._arrivals = Arrivals(self, admin, ours.disks)
        self.resizes = BrokenResizes(self, admin, ours.disks)
        self._overtaken = Overtaken(self, admin, ours.state_file.with_suffix(".guards"))
        self._starter = GuestStarter(self, admin, ours, self.rejoin)
        #: Whether this start of the service starts guests.
        self._booted = False
        self._late_starts = Loop(
            "uniserver-starts",
            self._starter.retry,
            Outage(f"Host {self.host}", "start its guests", host=self.host),
            ours.retry_interval,
        )

    # All that start a guest or remove its disks without checking its task first.
    start_instance = _only_at_home("start_instance")
    reboot_instance = _only_at_home("reboot_instance")
    # The saved memory no longer matches the disks once any host has started the guest.
    resume_instance = _only_at_home("resume_instance", "resuming")
    restore_instance = _only_at_home("restore_instance")
    rescue_instance = _only_at_home("rescue_instance")
    unrescue_instance = _only_at_home("unrescue_instance")
    power_update = _only_at_home("power_update")
    shelve_instance = _only_at_home("shelve_instance")
    shelve_offload_instance = _only_at_home("shelve_offload_instance")
    # These would put a server that has left into ERROR, or clear its task.
    pause_instance = _only_at_home("pause_instance", "pausing")
    unpause_instance = _only_at_home("unpause_instance", "unpausing")
    suspend_instance = _only_at_home("suspend_instance", "suspending")
    # These would do that too, or take its ports and volumes.
    prep_resize = _unless_overtaken("prep_resize")
    resize_instance = _unless_overtaken("resize_instance")
    finish_resize = _unless_overtaken("finish_resize")
    confirm_resize = _unless_overtaken("confirm_resize")
    revert_resize = _unless_overtaken("revert_resize")
    finish_revert_resize = _unless_overtaken("finish_revert_resize")

    @periodic_task.periodic_task
    def _end_broken_resizes(self, context: Any) -> None:
        if not self._settings.dry_run:
            self.resizes.sweep()

    def stop_instance(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> Any:
        """Drop an old request. Nova also calls this for a server that is arriving."""
        if instance.host == self.host and self._has_left(instance):
            return self._drop("stop_instance", instance)
        return super().stop_instance(context, instance, *args, **more)

    def rebuild_instance(self, context: Any, instance: Any, **more: Any) -> None:
        migration = more.get("migration") if more.get("recreate") else None
        if migration and not self._settings.dry_run:
            more["migration"] = migration = self._admit(
                migration, more["scheduled_node"]
            )
            if migration is None:
                self._drop("evacuation", instance)
                return
        elif not more.get("recreate") and self._has_left(instance):
            self._drop("rebuild_instance", instance)
            return
        elif not more.get("recreate"):
            # A rebuild replaces the attachments itself.
            self._before_start(context, instance, volumes=False)
        try:
            super().rebuild_instance(context, instance, **more)
        except Exception:
            if migration and not self._settings.dry_run:
                self._arrivals.broken.add(migration.id)
            raise
        finally:
            self._wake("settle")

    def _admit(self, given: Any, node: str) -> Any:
        """The evacuation's record, or None if the request is an old one."""
        server, own = given.instance_uuid, given
        if given.migration_type != "evacuation":
            # The conductor takes any accepted record, even a live migration's. With
            # that one nobody could see that the evacuation has begun.
            own = records.newest_migration(
                self._admin, server, migration_type="evacuation"
            )
        if not (own and self._arrivals.awaited(own)):
            return None
        try:
            self._overtaken.note(server, node)
            if own is not given:
                given.status = "error"
                given.save()
        except Exception:
            events.LOG.exception("Cannot set the old migration of %s aside.", server)
        return own

    def _do_rebuild_instance_with_claim(self, *args: Any, **more: Any) -> None:
        instance = among(objects.Instance, *args)
        try:
            super()._do_rebuild_instance_with_claim(*args, **more)
        except Exception as error:
            # Before Nova marks it as failed, which invites the next try.
            if not self._settings.dry_run:
                migration = among(objects.Migration, *args)
                if migration and migration.migration_type == "evacuation":
                    self._arrivals.note_failure(instance, migration, error)
                self._arrivals.remove_copy(instance.uuid)
            raise

    def _set_migration_status(self, migration: Any, status: str) -> None:
        if migration and status == "failed":
            status = self._arrivals.failed_status(migration)
        super()._set_migration_status(migration, status)

    def _do_rebuild_instance(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> None:
        """Nova calls it after its claim, and before it touches a port or a volume."""
        with contextlib.ExitStack() as stack:
            if instance.host != self.host and not self._settings.dry_run:
                self._arrivals.require_disks(instance)
                connections.reset_pci_slots(instance)
                stack.enter_context(self.resizes.evacuating(instance))
                # Where Nova has a target state, that is the last argument.
                if _arrives_stopped(instance, args[-1] if args else None):
                    stack.enter_context(self.spawning_stopped(instance.uuid))
            super()._do_rebuild_instance(context, instance, *args, **more)

    def _before_start(self, context: Any, instance: Any, volumes: bool = True) -> None:
        """Take back what a failed move has left elsewhere, unless the guest is up."""
        if self._settings.dry_run:
            return
        if connections.failed_moves(instance) or self.resizes.pending(instance):
            self._reconnect(context, instance, volumes)

    @nova_manager.reverts_task_state
    @nova_manager.wrap_instance_fault
    def _reconnect(self, context: Any, instance: Any, volumes: bool) -> None:
        if self._get_power_state(instance) in connections.DOWN:
            self.resizes.end_here(context, instance)
            connections.bring_home(self, context, instance, volumes)

    def init_host(self, *service: Any) -> None:
        self._settings.disks.start()
        if not self._settings.dry_run:
            # Nova goes on with its own record, whose count of heartbeats must be right.
            own = service[0] if service else records.service(self._admin, self.host)
            self.rejoin.begin(own)
        super().init_host(*service)
        if self._booted:
            self._starter.start_all()

    def post_start_hook(self) -> None:
        super().post_start_hook()
        if self._starter.pending:
            self._late_starts.start()

    def set_shutdown_in_progress(self) -> None:
        self._stop_starting()
        super().set_shutdown_in_progress()

    def cleanup_host(self) -> None:
        self._stop_starting()
        super().cleanup_host()

    def _stop_starting(self) -> None:
        self.rejoin.abandoned.set()
        self._late_starts.stop()
        self._settings.disks.stop()

    def _destroy_evacuated_instances(self, *args: Any) -> Any:
        """Nova calls it once its driver is ready, and before it touches a server."""
        clean_up = super()._destroy_evacuated_instances
        if self._settings.dry_run:
            return clean_up(*args)
        self._arrivals.undo_interrupted()
        self._booted = self._starter.due()
        if self._booted:
            self.rejoin.check_forced_down()
        evacuated = self.rejoin.clean_up(lambda: clean_up(*args))
        if self._booted:
            self._starter.collect(evacuated)
        return evacuated

    def _is_instance_storage_shared(self, *args: Any, **more: Any) -> bool:
        """On a wrong no from the other host, Nova would delete the disks in use."""
        known = self._settings.store
        return bool(known or super()._is_instance_storage_shared(*args, **more))

    def _init_instance(self, context: Any, instance: Any) -> None:
        if self._booted and not self.agent:
            self.rejoin.keep_beating()
        # Nova would plug its ports as they were on another host, and fail at that.
        pending = instance.uuid in self._starter.pending
        if not (pending and instance.task_state in (None, STARTING)):
            super()._init_instance(context, instance)

    def _resume_guests_state(self, context: Any, instance: Any, network: Any) -> None:
        if instance.uuid not in {*self._starter.pending, *self._starter.withheld}:
            super()._resume_guests_state(context, instance, network)

    def _sync_instance_power_state(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> None:
        """Nova would find the guest off before its turn, and stop the server."""
        if instance.uuid not in self._starter.pending:
            super()._sync_instance_power_state(context, instance, *args, **more)

    def _wake(self, loop: str) -> None:
        if self.agent:
            self.agent.wake(loop)

    def _has_left(self, instance: Any, task: str | None = None) -> bool:
        if self._settings.dry_run:
            return False
        now = records.instance(self._admin, instance.uuid)
        return not (now and now.host == self.host and task in (None, now.task_state))

    def _drop(self, request: str, instance: Any) -> None:
        events.emit(
            Kind.REFUSED,
            f"Host {self.host} drops an old request ({request}) for server "
            f"{instance.uuid}, because the server has moved on since",
            host=self.host,
            server=instance.uuid,
        )
