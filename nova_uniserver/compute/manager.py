"""Nova's compute manager, with a host that watches its own health."""

import contextlib
import time
from typing import Any

from nova import exception
from oslo_config import cfg

from nova_uniserver.cloud import records
from nova_uniserver.compute import driver, settings
from nova_uniserver.compute.admin_commands import AdminCommands
from nova_uniserver.compute.agent import HostAgent
from nova_uniserver.compute.guests import victims
from nova_uniserver.compute.health import fence_test, publication, startup
from nova_uniserver.compute.migration.outgoing import DeparturesManager
from nova_uniserver.reporting import events, outlets


class UniServerComputeManager(DeparturesManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._settings = settings.read(cfg.CONF, kwargs.get("host") or cfg.CONF.host)
        super().__init__(*args, **kwargs)
        self._shim = driver.extend(self.driver)
        self._shim.uniserver_copying = self.copying

    def now(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def boot_id(self) -> str:
        return startup.boot_id()

    def init_host(self, *service: Any) -> None:
        self._outlets = outlets.connect(cfg.CONF, "compute", self.host)
        super().init_host(*service)

    def pre_start_hook(self, *service: Any) -> None:
        self.agent = HostAgent(
            self.host,
            self._settings,
            self._shim,
            self.now,
            self.boot_id(),
            fenced=self.rejoin.held or records.forced_down(self._admin, self.host),
            tested=lambda: fence_test.under_way(
                self.reportclient, self._admin, self.host
            ),
            monotonic=self.monotonic,
            published=publication.last(self._admin, self.host),
        )
        self.rejoin.end()
        super().pre_start_hook(*service)

    def post_start_hook(self) -> None:
        super().post_start_hook()
        agent, ours = self.agent, self._settings
        assert agent is not None
        agent.start(
            lambda: self._publish(self._admin),
            self._settle_the_rest,
            AdminCommands(self.host, agent, ours).answer,
            self.reconcile,
            self.users.refresh,
        )

    def set_shutdown_in_progress(self) -> None:
        # Nova then waits for its tasks, and systemd may kill it before cleanup_host.
        self._stop_agent()
        super().set_shutdown_in_progress()

    def cleanup_host(self) -> None:
        self._stop_agent()
        super().cleanup_host()
        self._outlets.close()

    def _init_instance(self, context: Any, instance: Any) -> None:
        if not self._settings.dry_run:
            try:
                if self.rejoin.held:
                    # Nova read it before the wait.
                    instance.refresh()
                victims.fail_interrupted_shelve(context, instance)
            except exception.InstanceNotFound:
                return
        super()._init_instance(context, instance)

    def _shelve_instance(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> None:
        self._wake_victim(context, instance)
        super()._shelve_instance(context, instance, *args, **more)

    def _shelve_offload_instance(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> None:
        # A server that boots from a volume is shelved by this alone.
        self._wake_victim(context, instance)
        super()._shelve_offload_instance(context, instance, *args, **more)

    def _wake_victim(self, context: Any, instance: Any) -> None:
        """Let a paused or suspended victim run, so that it can shut down cleanly."""
        if self._settings.dry_run or not victims.frozen(self._admin, instance):
            return
        try:
            if instance.vm_state == "paused":
                self.driver.unpause(instance)
            else:
                network = self.network_api.get_instance_nw_info(context, instance)
                disks = self._get_instance_block_device_info(context, instance)
                self.driver.resume(context, instance, network, disks)
            instance.power_state = self._get_power_state(instance)
        except Exception:
            events.LOG.exception("Server %s is shelved as it is:", instance.uuid)

    def _unshelve_instance(
        self, context: Any, instance: Any, *args: Any, **more: Any
    ) -> None:
        with contextlib.ExitStack() as stack:
            if not self._settings.dry_run and victims.returns_stopped(
                self._admin, instance
            ):
                stack.enter_context(self.spawning_stopped(instance.uuid))
            super()._unshelve_instance(context, instance, *args, **more)

    def _get_power_off_values(self, *args: Any) -> Any:
        timeout, interval = super()._get_power_off_values(*args)
        instance, most = args[-2], self._settings.victim_shutdown
        # Or a tenant's image could keep the newcomer waiting until it gives up.
        too_long = timeout > most and not self._settings.dry_run
        if too_long and victims.eviction(self._admin, instance):
            return most, interval
        return timeout, interval

    def _stop_agent(self) -> None:
        if self.agent:
            self.agent.stop()

    def _publish(self, context: Any) -> None:
        # In a reboot libvirt may stop first, and the driver needs it for the names.
        for node in list(self.rt.compute_nodes) or self.driver.get_available_nodes():
            publication.publish(self.rt, context, node, self._shim.uniserver_summary)
