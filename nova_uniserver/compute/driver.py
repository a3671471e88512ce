"""The shim over Nova's virt driver: errors come in, the host's status goes out.

It is mixed into the driver that Nova has loaded. compute_driver therefore stays
as it is, which matters because Nova and its tools compare that option's value.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from oslo_config import cfg

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.compat import abilities, compute, libvirt_events
from nova_uniserver.compute.guests import folders, panic_device, partial_disks
from nova_uniserver.compute.guests.listing import GuestLister
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.scheduling.placement import ZONED_VOLUMES
from nova_uniserver.sources.reader import PollResult, Reader

# libvirt.VIR_ERR_NO_SUPPORT. That module is absent beside other drivers.
_NO_SUPPORT = 3


class UniServerDriver(compute.ComputeDriver):
    uniserver_reader: Reader
    uniserver_require_storage: Callable[[], None]
    uniserver_summary: Callable[[], host_summary.HostSummary]
    uniserver_copying: Callable[[Any], contextlib.AbstractContextManager[Any]]
    #: False in a dry run.
    uniserver_engaged = True
    #: None where the host cannot tell why a guest has stopped.
    uniserver_domains: Any = None
    #: The manager's CrashedMigrations, if it restarts crashed guests.
    uniserver_crashes: Any = None
    #: Takes a server, and returns whether its guest gets a panic device.
    uniserver_reports_panics: Callable[[Any], bool]

    @functools.cached_property
    def uniserver_lister(self) -> GuestLister:
        return GuestLister(can_be_asked=abilities.CLAIMS)

    def getErrorsUniserver(self, now: float) -> PollResult:
        """Return the errors that are new since the last call, from all sources."""
        return self.uniserver_reader.read(now)

    def uniserver_hypervisor_call(self) -> Callable[[], Any] | None:
        """Return the libvirt connection's own getErrorsUniserver, if it has one."""
        connect = getattr(getattr(self, "_host", None), "get_connection", None)
        if connect is None or not hasattr(connect(), "getErrorsUniserver"):
            return None

        def call() -> Any:
            # Nova replaces the connection when libvirtd restarts.
            return connect().getErrorsUniserver()

        try:
            call()
        except Exception as error:
            # The binding may know a call that the daemon does not. Any other
            # failure is the source's to report.
            if getattr(error, "get_error_code", lambda: None)() == _NO_SUPPORT:
                return None
        return call

    def live_migration(
        self,
        context: Any,
        instance: Any,
        dest: str,
        post_method: Callable[..., None],
        recover_method: Callable[..., None],
        block_migration: bool = False,
        migrate_data: Any = None,
    ) -> None:
        migrate = super().live_migration

        def copy(hand_over: Callable[..., None]) -> None:
            rest = (hand_over, recover_method, block_migration, migrate_data)
            migrate(context, instance, dest, *rest)

        def roll_back() -> None:
            recover_method(context, instance, dest, migrate_data)

        with self.uniserver_copying(migrate_data):
            if crashes := self.uniserver_crashes:
                crashes.migrate(instance, dest, copy, post_method, roll_back)
            else:
                copy(post_method)

    def _live_migration_operation(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> None:
        with contextlib.ExitStack() as stack:
            if crashes := self.uniserver_crashes:
                stack.enter_context(crashes.transfers.claim(instance.uuid))
            super()._live_migration_operation(context, instance, *args, **more)

    def _get_guest_xml(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> str:
        xml: str = super()._get_guest_xml(context, instance, *args, **more)
        if not self.uniserver_reports_panics(instance):
            return xml
        return panic_device.add(xml, self._host.get_capabilities().host.cpu.arch)

    def pre_live_migration(
        self,
        context: Any,
        instance: Any,
        block_device_info: Any,
        network_info: Any,
        disk_info: Any,
        migrate_data: Any,
    ) -> Any:
        """Remove the folder of the server's last stay, at which Nova would give up."""
        # With a test file, Nova has just seen that the guest does not use that folder.
        apart = "is_shared_instance_path" in migrate_data and (
            not migrate_data.is_shared_instance_path
        )
        if apart and self.uniserver_engaged:
            folders.remove_unused(folders.of(instance.uuid))
        rest = (block_device_info, network_info, disk_info, migrate_data)
        return super().pre_live_migration(context, instance, *rest)

    def _create_image(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> Any:
        with contextlib.ExitStack() as stack:
            shelved = instance.vm_state == "shelved_offloaded"
            if shelved and self.uniserver_engaged:
                stack.enter_context(partial_disks.marked(self, context, instance))
            return super()._create_image(context, instance, *args, **more)

    def _cleanup_rbd(self, instance: Any) -> None:
        """Remove the server's RBD images, unless it is being evacuated to this host.

        If a spawn fails that has made any disk, such as a missing swap disk, libvirt's
        driver removes all of the server's images, its root disk among them.
        """
        arriving = (instance.task_state or "").startswith("rebuild")
        if not (arriving and instance.host != cfg.CONF.host):
            super()._cleanup_rbd(instance)

    def get_available_resource(self, nodename: str) -> Any:
        self.uniserver_require_storage()
        resources = super().get_available_resource(nodename)
        summary = self.uniserver_summary()
        guests = self.uniserver_lister.dated(self.list_instance_uuids())
        cpu_info = host_summary.attach_guests(resources.get("cpu_info"), guests)
        stats = {**(resources.get("stats") or {}), **marks.stats(summary.status)}
        if not cfg.CONF.cinder.cross_az_attach:
            stats[ZONED_VOLUMES] = "True"
        return {
            **resources,
            "stats": stats,
            "cpu_info": host_summary.attach(cpu_info, summary),
        }

    def update_provider_tree(
        self, provider_tree: Any, nodename: str, allocations: Any = None
    ) -> None:
        super().update_provider_tree(provider_tree, nodename, allocations=allocations)
        others = provider_tree.data(nodename).traits - marks.HOST_TRAITS
        provider_tree.update_traits(nodename, others | self.uniserver_summary().traits)


def extend(driver: Any) -> UniServerDriver:
    """Mix the shim into a driver that Nova has loaded, and return that driver."""
    if compute.manages_other_machines(driver):
        raise BadInput(
            f"[DEFAULT] compute_driver: {type(driver).__name__} manages other "
            "machines than this one, whose errors we cannot see; run nova-compute"
        )
    if not isinstance(driver, UniServerDriver):
        stock = type(driver)
        driver.__class__ = type(stock.__name__, (UniServerDriver, stock), {})
        libvirt_events.prevent_deadlock(driver)
        if abilities.CLAIMS and compute.runs_qemu(stock):
            # It imports libvirt, which is absent beside other drivers.
            from nova_uniserver.compat import libvirt_domains

            driver.uniserver_domains = libvirt_domains.Domains(driver._host)
    assert isinstance(driver, UniServerDriver)
    return driver
