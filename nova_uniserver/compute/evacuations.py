"""The part of the compute manager that deals with evacuations, from here or to here."""

from collections.abc import Callable
from typing import Any

from nova import context as nova_context
from nova import objects
from nova.compute import power_state

from nova_uniserver.cloud import records
from nova_uniserver.compat import records as compat
from nova_uniserver.compat.compute import ComputeManager
from nova_uniserver.compute.agent import Agent
from nova_uniserver.compute.arrivals import Arrivals
from nova_uniserver.compute.comeback import Comeback
from nova_uniserver.compute.overtaken import Overtaken
from nova_uniserver.compute.settings import HostSettings
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind


def _only_at_home(name: str) -> Callable[..., Any]:
    """A request sent to a dead host waits for it, while its server moves away."""

    def guarded(self: Any, context: Any, instance: Any, *args: Any, **more: Any) -> Any:
        if self._has_left(instance):
            return self._drop(name, instance)
        nova = getattr(ComputeManager, name)
        return nova(self, context, instance, *args, **more)

    return guarded


class EvacuationsManager(ComputeManager):
    _settings: HostSettings
    agent: Agent | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._admin = nova_context.get_admin_context()
        note = self._settings.state_file.with_suffix(".held")
        self.comeback = Comeback(self, self._admin, note)
        self._arrivals = Arrivals(self, self._admin)
        self._overtaken = Overtaken(self, self._admin)

    # All that start a guest or remove its disks without checking its task first.
    start_instance = _only_at_home("start_instance")
    reboot_instance = _only_at_home("reboot_instance")
    resume_instance = _only_at_home("resume_instance")
    restore_instance = _only_at_home("restore_instance")
    rescue_instance = _only_at_home("rescue_instance")
    unrescue_instance = _only_at_home("unrescue_instance")
    power_update = _only_at_home("power_update")
    shelve_instance = _only_at_home("shelve_instance")
    shelve_offload_instance = _only_at_home("shelve_offload_instance")
    revert_resize = _only_at_home("revert_resize")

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
            self._overtaken.note(own, node)
            if own is not given:
                given.status = "error"
                given.save()
        except Exception:
            events.LOG.exception("Cannot set the old migration of %s aside.", server)
        return own

    def _do_rebuild_instance_with_claim(self, *args: Any, **more: Any) -> None:
        instance = next(each for each in args if isinstance(each, objects.Instance))
        try:
            super()._do_rebuild_instance_with_claim(*args, **more)
        except Exception:
            # Before Nova marks it as failed, which invites the next try.
            if not self._settings.dry_run:
                self._arrivals.remove_copy(instance.uuid)
            raise

    def init_host(self, *service: Any) -> None:
        if not self._settings.dry_run:
            # Nova goes on with its own record, whose count of heartbeats must be right.
            own = service[0] if service else records.service(self._admin, self.host)
            self.comeback.begin(own)
        super().init_host(*service)

    def set_shutdown_in_progress(self) -> None:
        self.comeback.abandoned.set()
        super().set_shutdown_in_progress()

    def cleanup_host(self) -> None:
        self.comeback.abandoned.set()
        super().cleanup_host()

    def _destroy_evacuated_instances(self, *args: Any) -> Any:
        """Nova calls it once its driver is ready, and before it touches a server."""
        clean_up = super()._destroy_evacuated_instances
        if not self._settings.dry_run:
            self._arrivals.undo_interrupted()
        if not self.comeback.held:
            return clean_up(*args)
        return self.comeback.wait(lambda: clean_up(*args))

    def _is_instance_storage_shared(self, *args: Any, **more: Any) -> bool:
        """On a wrong no from the other host, Nova would delete the disks in use."""
        known = self._settings.store
        return bool(known or super()._is_instance_storage_shared(*args, **more))

    def _init_instance(self, context: Any, instance: Any) -> None:
        super()._init_instance(context, instance)
        # Nova would only find it off, and mark it as stopped.
        ran = instance.power_state != power_state.SHUTDOWN
        idle = (instance.vm_state, instance.task_state) == ("active", None)
        if not (self.comeback.held and ran and idle and instance.host == self.host):
            return
        if self._get_power_state(instance) != power_state.RUNNING:
            self._resume_guests_state(context, instance, compat.network_info(instance))
            # Nova's own heartbeat begins only once all have started.
            self.comeback.beat()

    def _wake(self, loop: str) -> None:
        if self.agent:
            self.agent.wake(loop)

    def _has_left(self, instance: Any) -> bool:
        if self._settings.dry_run:
            return False
        now = records.instance(self._admin, instance.uuid)
        return now is None or now.host != self.host

    def _drop(self, request: str, instance: Any) -> None:
        events.emit(
            Kind.REFUSED,
            f"Host {self.host} drops an old request ({request}) for server "
            f"{instance.uuid}, because the server has moved on since",
            host=self.host,
            server=instance.uuid,
        )
