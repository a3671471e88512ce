"""Nova's compute manager, with a host that watches its own health."""

import contextlib
import time
from pathlib import Path
from typing import Any

from nova import context as nova_context
from nova import exception
from oslo_config import cfg

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.fleet import Fleet
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.compute import driver, settings, victims
from nova_uniserver.compute.agent import Agent
from nova_uniserver.compute.drain import Drain
from nova_uniserver.compute.evacuations import EvacuationsManager
from nova_uniserver.compute.interrupted import Ending, Interrupted
from nova_uniserver.compute.servers import Servers
from nova_uniserver.exception import Unreachable
from nova_uniserver.reporting import events
from nova_uniserver.reporting.fleet import FleetReporter


class UniServerComputeManager(EvacuationsManager):
    agent: Agent | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._settings = settings.read(cfg.CONF, kwargs.get("host") or cfg.CONF.host)
        super().__init__(*args, **kwargs)
        self._shim = driver.extend(self.driver)
        self._api = ComputeApi(self._settings.access)

    def now(self) -> float:
        return time.time()

    def boot_id(self) -> str:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()

    def init_host(self, service_ref: Any) -> None:
        self._interrupted = Interrupted(self, nova_context.get_admin_context())
        super().init_host(service_ref)

    def pre_start_hook(self, service_ref: Any) -> None:
        self.agent = Agent(
            self.host,
            self._settings,
            self._shim,
            self.now,
            self.boot_id(),
            fenced=self.comeback.held or bool(service_ref.forced_down),
        )
        self.comeback.end()
        super().pre_start_hook(service_ref)

    def post_start_hook(self) -> None:
        super().post_start_hook()
        agent, ours = self.agent, self._settings
        assert agent is not None
        context = nova_context.get_admin_context()
        api = self._api
        drain = Drain(
            self.host,
            lambda: agent.status().state,
            Servers(self.host, context, ours.priorities, api.user, self.reportclient),
            api,
            Fleet(
                PlacementApi(ours.access),
                ours.placement,
                ours.fleet_cache_time,
                FleetReporter(f"Host {self.host}"),
            ),
            ours.drain,
            ours.dry_run,
        )
        agent.start(
            lambda: self._publish(context),
            drain.run,
            lambda: self._settle_the_rest(context),
        )

    def set_shutdown_in_progress(self) -> None:
        # Nova then waits for its tasks, and systemd may kill it before cleanup_host.
        self._stop_agent()
        super().set_shutdown_in_progress()

    def cleanup_host(self) -> None:
        self._stop_agent()
        super().cleanup_host()

    def _init_instance(self, context: Any, instance: Any) -> None:
        if not self._settings.dry_run:
            try:
                if self.comeback.held:
                    # Nova read it before the wait.
                    instance.refresh()
                victims.fail_interrupted_shelve(context, instance)
                self._interrupted.inherit(instance)
            except exception.InstanceNotFound:
                return
        if self._settings.dry_run or instance.uuid not in self._interrupted.open:
            super()._init_instance(context, instance)
        else:
            self._settle(context, instance.uuid)

    def _reset_live_migration(self, context: Any, instance: Any) -> None:
        if self._settings.dry_run or instance.uuid not in self._interrupted.accepted:
            super()._reset_live_migration(context, instance)

    def _rollback_live_migration(
        self,
        context: Any,
        instance: Any,
        dest: str,
        migrate_data: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        roll_back = super()._rollback_live_migration
        if not self._ours(context, migrate_data):
            roll_back(context, instance, dest, migrate_data, *args, **kwargs)
            return
        try:
            roll_back(context, instance, dest, migrate_data, *args, **kwargs)
        except Exception:
            events.LOG.exception("The rollback for server %s broke off.", instance.uuid)
            self._adopt(migrate_data.migration, Ending.BROKEN_ROLLBACK)
        else:
            # Even this one may have left the allocation behind.
            self._adopt(migrate_data.migration, Ending.ROLLBACK)

    def _post_live_migration_update_host(
        self,
        context: Any,
        instance: Any,
        dest: str,
        block_migration: bool = False,
        migrate_data: Any = None,
        **kwargs: Any,
    ) -> None:
        arguments = (context, instance, dest, block_migration, migrate_data)
        if not self._ours(context, migrate_data):
            super()._post_live_migration_update_host(*arguments, **kwargs)
            return
        try:
            self._post_live_migration(*arguments, **kwargs)
        except Exception:
            # Nova would put the server into ERROR, with its ports on this host.
            events.LOG.exception("The arrival of server %s broke off.", instance.uuid)
            self._adopt(migrate_data.migration, Ending.ARRIVAL)

    def _ours(self, context: Any, migrate_data: Any) -> bool:
        with contextlib.suppress(Unreachable):
            recorded = migrate_data is not None and "migration" in migrate_data
            acts = recorded and not self._settings.dry_run
            return acts and context.user_id == self._api.user()
        return False

    def _adopt(self, migration: Any, ending: Ending) -> None:
        self._interrupted.adopt(migration, ending)
        if self.agent:
            self.agent.wake("settle")

    def _get_power_off_values(self, instance: Any, clean_shutdown: bool) -> Any:
        timeout, interval = super()._get_power_off_values(instance, clean_shutdown)
        most, admin = self._settings.victim_shutdown, nova_context.get_admin_context()
        # Or a tenant's image could keep the newcomer waiting until it gives up.
        too_long = timeout > most and not self._settings.dry_run
        return most if too_long and victims.eviction(
            admin, instance
        ) else timeout, interval

    def _settle(self, context: Any, server: str) -> None:
        stayed = self._interrupted.settle(server)
        if stayed and server in self._interrupted.inherited:
            self._interrupted.inherited.remove(server)
            super()._init_instance(context, stayed)

    def _settle_the_rest(self, context: Any) -> float | None:
        if self._settings.dry_run:
            return None
        for server in list(self._interrupted.open):
            self._settle(context, server)
        return self._settings.drain.retry_interval if self._interrupted.open else None

    def _stop_agent(self) -> None:
        if self.agent:
            self.agent.stop()

    def _publish(self, context: Any) -> None:
        # The manager's own method hides failures, and ours must be tried again.
        for node in self.driver.get_available_nodes():
            self.rt.update_available_resource(context, node)
