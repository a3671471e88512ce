"""Nova's compute manager, with a host that watches its own health."""

import contextlib
import time
from typing import Any

from nova import exception
from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud import records
from nova_uniserver.cloud.fleet import Fleet
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.compute import (
    driver,
    fence_test,
    publication,
    settings,
    startup,
    victims,
)
from nova_uniserver.compute.agent import Agent
from nova_uniserver.compute.departures import DeparturesManager
from nova_uniserver.compute.desk import Desk
from nova_uniserver.compute.drain import Drain
from nova_uniserver.compute.servers import Servers, note_start_of_copy
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.reporting import events, outlets
from nova_uniserver.reporting.fleet import FleetReporter


class UniServerComputeManager(DeparturesManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._settings = settings.read(cfg.CONF, kwargs.get("host") or cfg.CONF.host)
        self._environment = conf.auth.environment(cfg.CONF)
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
        self.agent = Agent(
            self.host,
            self._settings,
            self._shim,
            self.now,
            self.boot_id(),
            fenced=self.comeback.held or records.forced_down(self._admin, self.host),
            tested=lambda: fence_test.under_way(
                self.reportclient, self._admin, self.host
            ),
            monotonic=self.monotonic,
            published=publication.last(self._admin, self.host),
        )
        self.comeback.end()
        super().pre_start_hook(*service)

    def post_start_hook(self) -> None:
        super().post_start_hook()
        agent, ours = self.agent, self._settings
        assert agent is not None
        context, api = self._admin, self._api

        def state() -> tuple[State, bool]:
            told = agent.bulletin()
            return told.status.state, told.drill_ends is not None

        drain = Drain(
            self.host,
            state,
            Servers(
                self.host,
                context,
                ours.priorities,
                api.user,
                self.reportclient,
                self._interrupted.open,
                self._finishing,
                self._environment,
            ),
            api,
            Fleet(
                PlacementApi(ours.access),
                ours.placement,
                ours.fleet_cache_time,
                FleetReporter(f"Host {self.host}"),
            ),
            ours.drain,
            ours.dry_run,
            self.give_up,
            agent.await_publication,
        )
        agent.start(
            lambda: self._publish(context),
            drain.run,
            self._settle_the_rest,
            Desk(self.host, agent, ours).answer,
            self.reconcile,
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
                if self.comeback.held:
                    # Nova read it before the wait.
                    instance.refresh()
                victims.fail_interrupted_shelve(context, instance)
            except exception.InstanceNotFound:
                return
        super()._init_instance(context, instance)

    def copying(self, migrate_data: Any) -> contextlib.AbstractContextManager[None]:
        note_start_of_copy(migrate_data)
        return super().copying(migrate_data)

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
            publication.publish(self.rt, context, node, self._shim.uniserver_bulletin)
