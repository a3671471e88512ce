"""Nova's compute manager and driver, with what a release lacks of the newest."""

import contextlib
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any

from nova import utils
from nova.compute import manager, resource_tracker
from nova.virt import driver as nova_driver
from oslo_config import cfg

from nova_uniserver.compat import abilities, records

#: A host's provider in placement has traits.
TRAITS = abilities.CLAIMS
#: A decorator. A fair lock is another one than the plain lock of the same name.
with_the_trackers_lock: Callable[[Callable[[], None]], Callable[[], None]] = (
    utils.synchronized(
        resource_tracker.COMPUTE_RESOURCE_SEMAPHORE,
        **({"fair": True} if abilities.CLAIMS else {}),
    )
)


def manages_other_machines(driver: Any) -> bool:
    return bool(getattr(driver, "rebalances_nodes", "Ironic" in type(driver).__name__))


def runs_qemu(driver: type[Any]) -> bool:
    """Return whether this is libvirt's driver, and its guests are QEMU's."""
    libvirt = hasattr(driver, "_get_guest_xml")
    return libvirt and cfg.CONF.libvirt.virt_type in ("kvm", "qemu")


def follow_audits(tracker: Any, listener: Callable[[Any], None]) -> None:
    """Give the listener the host's servers each time that the tracker has read them."""
    count = tracker._update_usage_from_instances

    def count_and_tell(context: Any, instances: Any, *args: Any) -> Any:
        listener(instances)
        return count(context, instances, *args)

    tracker._update_usage_from_instances = count_and_tell


class _RaisingManager:
    """A manager that raises the error for which Nova would put a server into ERROR."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def _set_instance_obj_error_state(self, *_: Any) -> None:
        raise sys.exception() or RuntimeError("Nova gives no cause")


class _Driver(nova_driver.ComputeDriver):
    #: The servers whose guest is defined, but not started, when it is spawned.
    uniserver_keep_off: Container[str] = ()

    def spawn(self, context: Any, instance: Any, *args: Any, **more: Any) -> None:
        if instance.uuid in self.uniserver_keep_off:
            more["power_on"] = False
        super().spawn(context, instance, *args, **more)


class _ClaimingComputeManager(manager.ComputeManager):
    def __init__(self, *args: Any, **more: Any) -> None:
        super().__init__(*args, **more)
        self._keep_off: set[str] = set()
        self.driver.uniserver_keep_off = self._keep_off
        self.placement_reader = self.reportclient

    @contextlib.contextmanager
    def spawning_stopped(self, server: str) -> Iterator[None]:
        """Have a server that is spawned meanwhile end stopped, without ever running."""
        self._keep_off.add(server)
        try:
            yield
        finally:
            self._keep_off.discard(server)

    def _update_instance_after_spawn(
        self, instance: Any, *args: Any, **more: Any
    ) -> None:
        super()._update_instance_after_spawn(instance, *args, **more)
        if instance.uuid in self._keep_off:
            instance.vm_state = "stopped"

    def start_guest(self, context: Any, instance: Any) -> None:
        """Start a guest as Nova does after a boot, but raise if that fails."""
        manager.ComputeManager._resume_guests_state(
            _RaisingManager(self), context, instance, records.network_info(instance)
        )

    def set_shutdown_in_progress(self) -> None:
        getattr(super(), "set_shutdown_in_progress", lambda: None)()

    def graceful_shutdown(self, *args: Any, **more: Any) -> None:
        """Call the method above first, which some releases do not."""
        if not hasattr(manager.ComputeManager, "set_shutdown_in_progress"):
            self.set_shutdown_in_progress()
        super().graceful_shutdown(*args, **more)


class _NoClaims:
    """Stands in for Nova's client where no move holds an allocation to repair."""

    def get_allocs_for_consumer(self, *_: Any) -> dict[str, Any]:
        return {"allocations": {}}

    def get_allocations_for_consumer(self, *_: Any) -> dict[str, Any]:
        return {}

    def delete_allocation_for_instance(self, *_: Any, **more: Any) -> None:
        pass

    def remove_provider_tree_from_instance_allocation(self, *_: Any) -> None:
        pass


class _Old(manager.ComputeManager):
    reportclient = _NoClaims()

    def __init__(self, *args: Any, **more: Any) -> None:
        self._dry_run = cfg.CONF.uniserver.dry_run
        super().__init__(*args, **more)
        self.placement_reader = self.scheduler_client.reportclient

    @property
    def rt(self) -> Any:
        return self._get_resource_tracker()

    def set_shutdown_in_progress(self) -> None:
        pass

    def spawning_stopped(self, server: str) -> contextlib.AbstractContextManager[None]:
        """Do nothing: this driver starts each guest. The recovery service stops it."""
        return contextlib.nullcontext()

    def rebuild_instance(self, context: Any, instance: Any, **more: Any) -> None:
        """Rebuild, and write an evacuation's allocation without Nova's next report.

        Until then the room looks free, and servers would try in no order of priority.
        """
        super().rebuild_instance(context, instance, **more)
        if more.get("recreate") and instance.host == self.host and not self._dry_run:
            # A bare write would race with the tracker, and outlast the server.
            self.rt.update_available_resource(context, instance.node)

    def _delete_allocation_after_move(self, *_: Any) -> None:
        pass

    def _get_power_state(self, *args: Any) -> Any:
        return super()._get_power_state(None, args[-1])

    def _destroy_evacuated_instances(self, context: Any) -> dict[str, Any]:
        super()._destroy_evacuated_instances(context)
        return {}

    def _init_instance(self, context: Any, instance: Any) -> None:
        if instance.task_state == "migrating":
            self._reset_live_migration(context, instance)
        else:
            super()._init_instance(context, instance)

    def _reset_live_migration(self, context: Any, instance: Any) -> None:
        super()._init_instance(context, instance)

    def start_guest(self, context: Any, instance: Any) -> None:
        network = records.network_info(instance)
        disks = self._get_instance_block_device_info(context, instance)
        self.driver.uniserver_start_guest(context, instance, network, disks)


class _OldDriver(nova_driver.ComputeDriver):
    #: Takes a server's ID, and returns whether Nova may start its guest after a boot.
    uniserver_may_resume: Callable[[str], bool]

    def resume_state_on_host_boot(
        self, context: Any, instance: Any, *args: Any
    ) -> None:
        """Check Nova's own start of a guest, for which Ocata's manager has no hook."""
        if self.uniserver_may_resume(instance.uuid):
            self.uniserver_start_guest(context, instance, *args)

    def uniserver_start_guest(self, *args: Any) -> None:
        super().resume_state_on_host_boot(*args)

    def _cleanup_failed_start(
        self,
        context: Any,
        instance: Any,
        network_info: Any,
        block_device_info: Any,
        guest: Any,
        destroy_disks: bool,
    ) -> None:
        """Clean up, but keep the shared disks of a server that is being evacuated."""
        own = instance.host == cfg.CONF.host
        super()._cleanup_failed_start(
            context,
            instance,
            network_info,
            block_device_info,
            guest,
            destroy_disks and own,
        )


ComputeManager: Any = _ClaimingComputeManager if abilities.CLAIMS else _Old
ComputeDriver: Any = _Driver if abilities.CLAIMS else _OldDriver
