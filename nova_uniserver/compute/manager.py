"""Nova's compute manager, with a host that watches its health and repairs its moves.

Each override hands its work to a collaborator in migration/, evacuation/ or guests/.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from nova import context as nova_context
from nova import exception, objects
from nova.compute import manager as nova_manager
from oslo_config import cfg
from oslo_service import periodic_task  # type: ignore[import-untyped]

from nova_uniserver import clock
from nova_uniserver.cloud import host_commands, records
from nova_uniserver.compat import abilities
from nova_uniserver.compat.compute import ComputeManager, follow_audits
from nova_uniserver.compute import driver, overrides, settings
from nova_uniserver.compute.admin_commands import AdminCommands
from nova_uniserver.compute.agent import HostAgent, LoopJob, restore_pages
from nova_uniserver.compute.collaborator import ServerClaims, logging_failure
from nova_uniserver.compute.evacuation.arrivals import Arrivals
from nova_uniserver.compute.evacuation.rejoin import RejoinGate
from nova_uniserver.compute.guests import owners
from nova_uniserver.compute.guests.boot import GuestStarter
from nova_uniserver.compute.guests.hangs import HangWatch
from nova_uniserver.compute.guests.migrations import CrashedMigrations
from nova_uniserver.compute.guests.occupants import Occupants
from nova_uniserver.compute.guests.restarts import GuestRestarts
from nova_uniserver.compute.guests.victims import VictimGuests
from nova_uniserver.compute.health import publication, startup
from nova_uniserver.compute.migration import connections, volumes
from nova_uniserver.compute.migration.allocations import AllocationGuard
from nova_uniserver.compute.migration.incoming import IncomingRequests
from nova_uniserver.compute.migration.interrupted import InterruptedMigrations
from nova_uniserver.compute.migration.lost_requests import LostRequests
from nova_uniserver.compute.migration.outgoing import OutgoingMigrations
from nova_uniserver.compute.migration.reconciler import Reconciler
from nova_uniserver.compute.migration.resizes import BrokenResizes
from nova_uniserver.compute.migration.users import RecoveryUsers
from nova_uniserver.compute.remote_commands import RemoteCommands
from nova_uniserver.compute.shutdown import Shutdown
from nova_uniserver.compute.storage.watch import StorageWatch
from nova_uniserver.reporting import events, outlets

Method = Callable[..., Any]
_DETAILS = ("info_cache", "metadata", "numa_topology")


def _hook(override: Method, name: str = "", *, supported: bool = True) -> Method:
    """Return an override in whose place a dry run calls Nova's own method."""
    name = name or override.__name__

    # Nova marks some handlers with attributes.
    @functools.wraps(getattr(ComputeManager, name, override))
    def choose(self: Any, *args: Any, **more: Any) -> Any:
        if supported and self.engaged:
            return override(self, *args, **more)
        return self._novas(name)(*args, **more)

    return choose


# For ports and volumes. Ocata has neither attachments nor several bindings for a port.
_hook_after_ocata = functools.partial(_hook, supported=abilities.CLAIMS)


def _only_here(name: str, task: str | None = None, *, starts: bool = False) -> Method:
    """Return a handler that drops a request for a server that has moved on."""

    def handle(self: Any, context: Any, instance: Any, *args: Any, **more: Any) -> Any:
        if self.incoming.drops_action(name, instance, task):
            return None
        # The API may have read the server just before an admin changed it.
        self.overrides.restore(instance)
        if starts:
            self._before_start(context, instance)
        return self._novas(name)(context, instance, *args, **more)

    return _hook(handle, name)


def _resize_step(name: str) -> Method:
    """Return a handler that drops a step of a resize that has been overtaken."""

    def handle(self: Any, context: Any, *args: Any, **more: Any) -> Any:
        instance = _among(objects.Instance, *args, *more.values())
        migration = _among(objects.Migration, *args, *more.values())
        if migration and not self.resizes.admit(name, context, instance, migration):
            return None
        if name == "resize_instance":
            self.overrides.restore(instance)
        return self._novas(name)(context, *args, **more)

    return _hook(handle, name)


def _among(kind: type[Any], *arguments: Any) -> Any:
    """Return the argument of this type, whose place differs between releases."""
    return next((each for each in arguments if isinstance(each, kind)), None)


class UniServerComputeManager(ComputeManager):
    agent: HostAgent | None = None

    def __init__(self, *args: Any, **more: Any) -> None:
        self.settings = settings.read(cfg.CONF, more.get("host") or cfg.CONF.host)
        super().__init__(*args, **more)
        self.admin_context = nova_context.get_admin_context()
        self.executor = self.settings.executor
        #: Whether the collaborators take part in Nova's work.
        self.engaged = not self.executor.dry_run
        self.storage = StorageWatch(self)
        self.users = RecoveryUsers(self.placement_reader)
        #: The servers whose old guest is being removed. Their arrival waits for that.
        self.removals = ServerClaims()
        self.incoming = IncomingRequests(self)
        self.outgoing = OutgoingMigrations(self)
        self.interrupted = InterruptedMigrations(self)
        self.lost_requests = LostRequests(self)
        self.allocation_guard = AllocationGuard(self)
        self.source_connections = volumes.SourceConnections(self)
        self.reconciler = Reconciler(self)
        self.resizes = BrokenResizes(self)
        self.arrivals = Arrivals(self)
        self.rejoin = RejoinGate(self)
        self.starter = GuestStarter(self)
        self.victims = VictimGuests(self)
        self.overrides = overrides.ServerOverrides(self)
        self.remote_commands = RemoteCommands(self.overrides)
        self._shim = driver.extend(self.driver)
        self._shim.uniserver_engaged = self.engaged
        self._shim.uniserver_require_storage = self.storage.require_file_system
        self._shim.uniserver_copying = self.outgoing.copying
        self._shim.uniserver_may_resume = self.starter.leaves_to_nova
        self._shim.uniserver_reports_panics = self._reports_panics
        self._domains = domains = self._shim.uniserver_domains
        self.restarts = GuestRestarts(self, domains)
        self.hangs = HangWatch(self, domains)
        rules = self.settings.guests
        self._restarts_crashed = bool(
            domains and self.engaged and rules.restart_crashed
        )
        self._watches_hangs = bool(domains and rules.reset_hung)
        if self._restarts_crashed:
            self._shim.uniserver_crashes = CrashedMigrations(self, domains)
        if self._watches_hangs:
            follow_audits(self.rt, self.hangs.audit)

    def now(self) -> float:
        return clock.now()

    def monotonic(self) -> float:
        return clock.monotonic()

    def boot_id(self) -> str:
        return startup.boot_id()

    def wake(self, loop: str) -> None:
        if self.agent:
            self.agent.wake(loop)

    def _novas(self, name: str) -> Any:
        """Return Nova's own method of this name."""
        return getattr(super(), name)

    # The service's start and stop, in the order in which Nova calls them.

    def init_host(self, *service: Any) -> None:
        gauges = self.settings.gauges
        self._outlets = outlets.connect(cfg.CONF, "compute", self.host, gauges)
        self._outlets.enter_context(events.describing(owners.describer(self.settings)))
        restore_pages(self.settings, self.boot_id())
        self.settings.disks.start()
        self.storage.start()
        if self.engaged:
            self.interrupted.collect()
            self.allocation_guard.note_start()
            self.rejoin.begin(*service)
        super().init_host(*service)
        self.starter.start_all()

    @_hook
    def _destroy_evacuated_instances(self, *args: Any) -> Any:
        """Repair what a predecessor has left, as soon as Nova's driver is ready."""
        with logging_failure("look for interrupted restores"):
            self.victims.end_interrupted_restores()
        self.arrivals.end_interrupted()
        if booted := self.starter.is_due():
            self.rejoin.check_forced_down()
        clean_up = super()._destroy_evacuated_instances
        evacuated = self.rejoin.clean_up(lambda: clean_up(*args))
        if booted:
            self.starter.collect(evacuated)
        return evacuated

    @_hook
    def _init_instance(self, context: Any, instance: Any) -> None:
        try:
            if self.rejoin.held:
                # Nova read it before the wait.
                instance.refresh()
            self.victims.fail_interrupted_shelve(instance)
        except exception.InstanceNotFound:
            return
        self.starter.inherit(instance)
        self._note_action(instance)
        if not self.interrupted.inherit(instance):
            self.initialize_server(instance)

    def initialize_server(self, instance: Any) -> None:
        """Let Nova deal with a server that has no interrupted migration."""
        if abilities.CLAIMS and instance.vm_state == "shelved_offloaded":
            # Nova read it before its interrupted restore was ended.
            instance = records.instance(self.admin_context, instance.uuid, *_DETAILS)
        if self.starter.booted and not self.agent:
            self.rejoin.beat_if_due()
        if instance and not self.starter.initializes(instance):
            super()._init_instance(self.admin_context, instance)

    def _reset_live_migration(self, context: Any, instance: Any) -> None:
        if instance.uuid not in self.interrupted.awaited:
            super()._reset_live_migration(context, instance)

    def _resume_guests_state(self, context: Any, instance: Any, network: Any) -> None:
        if self.starter.leaves_to_nova(instance.uuid):
            super()._resume_guests_state(context, instance, network)

    def pre_start_hook(self, *service: Any) -> None:
        admin = self.admin_context
        self.agent = HostAgent(
            self.host,
            self.settings,
            self._shim,
            self.now,
            self.boot_id(),
            fenced=self.rejoin.held or records.forced_down(admin, self.host),
            tested=lambda: publication.in_fence_test(self),
            monotonic=self.monotonic,
            published=publication.last(admin, self.host),
            storage=self.storage,
        )
        self.rejoin.end()
        super().pre_start_hook(*service)

    def post_start_hook(self) -> None:
        super().post_start_hook()
        assert self.agent is not None
        repairs = [
            LoopJob("users", "read the recovery service's users", self.users.refresh),
            LoopJob("repair", "repair old migrations", self._repair),
            LoopJob("requests", "look for lost requests", self.lost_requests.run),
            LoopJob("reconcile", "check its moved servers", self.reconciler.run),
            LoopJob("starts", "start its guests", self.starter.retry),
        ]
        check = LoopJob("overrides", "check its changed servers", self.overrides.check)
        commands = AdminCommands(
            self.host, self.agent, self.settings, Shutdown(self), Occupants(self)
        )
        self.agent.start(
            lambda: publication.publish(self, self._shim.uniserver_summary),
            commands.answer,
            [*(repairs if self.engaged else []), check, *self._guest_jobs()],
        )
        self.remote_commands.local = commands.answer

    def _guest_jobs(self) -> Iterator[LoopJob]:
        if self._domains:
            yield LoopJob("guests", "look for crashed guests", self.restarts.run)
        if self._watches_hangs:
            yield LoopJob("hangs", "look for hung guests", self.hangs.run)
            yield LoopJob("metadata", "read its watches", self.hangs.read_metadata)

    def _repair(self) -> float | None:
        """Repair what moves have left. Return the seconds until the next round."""
        self.interrupted.repair_all()
        self.arrivals.end_failed()
        more = self.allocation_guard.run() or self.interrupted.open
        return self.settings.retry_interval if more else None

    @periodic_task.periodic_task
    def _end_broken_resizes(self, context: Any) -> None:
        if self.engaged:
            self.resizes.sweep()

    def set_shutdown_in_progress(self) -> None:
        # Nova then waits for its tasks, and systemd may kill it before cleanup_host.
        self._stop_threads()
        super().set_shutdown_in_progress()

    def cleanup_host(self) -> None:
        self._stop_threads()
        super().cleanup_host()
        self._outlets.close()

    def _stop_threads(self) -> None:
        self.rejoin.abandoned.set()
        if self._domains:
            self._domains.interrupt()
        if self.agent:
            self.agent.stop()
        self.settings.disks.stop()
        self.storage.stop()

    # An admin's commands from a controller. These work in a dry run too.

    @functools.wraps(ComputeManager.get_host_uptime)
    def get_host_uptime(self, context: Any) -> Any:
        if answer := self.remote_commands.answer(context):
            return answer
        # That is how the recovery service asks for a current list of guests.
        self.driver.uniserver_lister.request()
        return super().get_host_uptime(context)

    @functools.wraps(ComputeManager.get_diagnostics)
    def get_diagnostics(self, context: Any, instance: Any) -> Any:
        if answer := self.remote_commands.answer(context, instance.uuid):
            return {host_commands.ANSWER: answer}
        return super().get_diagnostics(context, instance=instance)

    def _set_instance_info(self, instance: Any, flavor: Any) -> None:
        """Nova changes a server's flavor only here, in a resize and in its revert."""
        super()._set_instance_info(instance, overrides.carried_over(instance, flavor))

    # Actions on a server.

    # All that start a guest or remove its disks without checking its task first.
    start_instance = _only_here("start_instance", starts=True)
    reboot_instance = _only_here("reboot_instance", starts=True)
    rescue_instance = _only_here("rescue_instance", starts=True)
    # The saved memory does not match the disks once any host has started the guest.
    resume_instance = _only_here("resume_instance", "resuming")
    restore_instance = _only_here("restore_instance")
    unrescue_instance = _only_here("unrescue_instance")
    power_update = _only_here("power_update")
    shelve_instance = _only_here("shelve_instance")
    shelve_offload_instance = _only_here("shelve_offload_instance")
    # These would put a server that has left into ERROR, or clear its task.
    pause_instance = _only_here("pause_instance", "pausing")
    unpause_instance = _only_here("unpause_instance", "unpausing")
    suspend_instance = _only_here("suspend_instance", "suspending")
    # These would do that too, or take its ports and volumes.
    prep_resize = _resize_step("prep_resize")
    resize_instance = _resize_step("resize_instance")
    finish_resize = _resize_step("finish_resize")
    confirm_resize = _resize_step("confirm_resize")
    revert_resize = _resize_step("revert_resize")
    finish_revert_resize = _resize_step("finish_revert_resize")

    @_hook
    def stop_instance(self, context: Any, instance: Any, *args: Any, **kw: Any) -> None:
        """Drop an old request. Nova also calls this for a server that is arriving."""
        here = instance.host == self.host
        if not (here and self.incoming.drops_action("stop_instance", instance)):
            super().stop_instance(context, instance, *args, **kw)

    def _before_start(self, context: Any, instance: Any, volumes: bool = True) -> None:
        """Take back what a failed move has left elsewhere, unless the guest is up."""
        shelve = connections.failed_shelve(instance)
        if (
            shelve
            or connections.failed_moves(instance)
            or self.resizes.pending(instance)
        ):
            self._reconnect(context, instance, volumes)

    @nova_manager.reverts_task_state
    @nova_manager.wrap_instance_fault
    def _reconnect(self, context: Any, instance: Any, volumes: bool) -> None:
        if self._get_power_state(instance) in connections.DOWN:
            self.resizes.end_here(context, instance)
            connections.connect_here(self, context, instance, volumes)

    def _sync_instance_power_state(
        self, context: Any, instance: Any, power: int, *args: Any, **kw: Any
    ) -> None:
        """Skip a guest that waits for its start. Nova would stop its server."""
        server = instance.uuid
        crashed = self._restarts_crashed and self.restarts.keeps_active(server, power)
        if not (crashed or server in self.starter.pending):
            super()._sync_instance_power_state(context, instance, power, *args, **kw)

    def _reports_panics(self, instance: Any) -> bool:
        return self._restarts_crashed and not self.settings.rank(instance).exempt

    def _notify_about_instance_usage(
        self, context: Any, instance: Any, *args: Any, **kw: Any
    ) -> None:
        """Nova calls this at the start and the end of each action on a server."""
        super()._notify_about_instance_usage(context, instance, *args, **kw)
        self._note_action(instance)

    def _note_action(self, instance: Any) -> None:
        if self._watches_hangs:
            with logging_failure(f"read the watch of server {instance.uuid}"):
                self.hangs.note_action(instance)

    # Live migrations from this host.

    @_hook
    def check_can_live_migrate_source(
        self, ctxt: Any, instance: Any, *args: Any, **kw: Any
    ) -> Any:
        self.outgoing.check(ctxt, instance)
        self.reconciler.before_live_migration(instance)
        return super().check_can_live_migrate_source(ctxt, instance, *args, **kw)

    @_hook
    def live_migration(
        self, context: Any, instance: Any, migration: Any, **kw: Any
    ) -> None:
        begin = functools.partial(
            super().live_migration,
            context,
            instance=instance,
            migration=migration,
            **kw,
        )
        self.outgoing.take_order(context, migration, begin)

    @_hook
    def _do_live_migration(self, context: Any, *args: Any) -> None:
        migrate = functools.partial(super()._do_live_migration, context, *args)
        self.outgoing.run(context, _among(objects.Migration, *args), migrate)

    @_hook
    def _rollback_live_migration(
        self,
        context: Any,
        instance: Any,
        dest: str,
        migrate_data: Any = None,
        *args: Any,
        **kw: Any,
    ) -> None:
        with self.outgoing.rolling_back(migrate_data):
            super()._rollback_live_migration(
                context, instance, dest, migrate_data, *args, **kw
            )

    @_hook_after_ocata
    def _rollback_volume_bdms(
        self, context: Any, bdms: Any, original_bdms: Any, instance: Any
    ) -> None:
        """Restore the mappings, and let the rollback go on, even if Cinder is down."""
        with logging_failure(f"roll back the volumes of server {instance.uuid}"):
            super()._rollback_volume_bdms(context, bdms, original_bdms, instance)
        self.source_connections.restore(instance.uuid)

    @_hook
    def _post_live_migration(
        self,
        context: Any,
        instance: Any,
        dest: str,
        block_migration: bool = False,
        migrate_data: Any = None,
        *args: Any,
        **kw: Any,
    ) -> None:
        with self.outgoing.handing_over(instance, migrate_data):
            super()._post_live_migration(
                context, instance, dest, block_migration, migrate_data, *args, **kw
            )

    # Live migrations to this host.

    @_hook_after_ocata
    def check_can_live_migrate_destination(
        self, ctxt: Any, instance: Any, *args: Any, **kw: Any
    ) -> Any:
        self.incoming.check(ctxt, instance)
        return super().check_can_live_migrate_destination(ctxt, instance, *args, **kw)

    @_hook
    def _validate_instance_group_policy(
        self, context: Any, instance: Any, *args: Any, **kw: Any
    ) -> None:
        try:
            super()._validate_instance_group_policy(context, instance, *args, **kw)
        except exception.NovaException:
            if not self.incoming.leads_its_group(context, instance):
                raise

    @_hook
    def pre_live_migration(
        self, context: Any, instance: Any, *args: Any, **kw: Any
    ) -> Any:
        with self.incoming.preparing(context, instance):
            return super().pre_live_migration(context, instance, *args, **kw)

    @_hook
    def rollback_live_migration_at_destination(
        self, context: Any, instance: Any, destroy_disks: bool, migrate_data: Any
    ) -> None:
        with self.removals.claim(instance.uuid):
            if not self.incoming.drops_rollback(context, instance, migrate_data):
                super().rollback_live_migration_at_destination(
                    context, instance, destroy_disks, migrate_data
                )

    @_hook_after_ocata
    def post_live_migration_at_destination(
        self, context: Any, instance: Any, *args: Any, **kw: Any
    ) -> None:
        self.incoming.check_completion(instance)
        try:
            super().post_live_migration_at_destination(context, instance, *args, **kw)
        finally:
            self.reconciler.check_later(instance.uuid)

    # Evacuations and rebuilds.

    @_hook
    def rebuild_instance(self, context: Any, instance: Any, **kw: Any) -> None:
        rebuild = functools.partial(super().rebuild_instance, context, instance, **kw)
        if kw.get("recreate"):
            self.arrivals.evacuate(kw.get("migration"), kw["scheduled_node"], rebuild)
        elif not self.incoming.drops_action("rebuild_instance", instance):
            # A rebuild replaces the attachments itself.
            self._before_start(context, instance, volumes=False)
            rebuild()

    @_hook
    def _do_rebuild_instance_with_claim(self, *args: Any, **kw: Any) -> None:
        try:
            super()._do_rebuild_instance_with_claim(*args, **kw)
        except Exception as error:
            # Before Nova marks it as failed, which invites the next try.
            instance = _among(objects.Instance, *args)
            self.arrivals.fail(instance, _among(objects.Migration, *args), error)
            raise

    @_hook
    def _do_rebuild_instance(
        self, context: Any, instance: Any, *args: Any, **kw: Any
    ) -> None:
        """Prepare after Nova's claim, and before it touches a port or a volume."""
        with contextlib.ExitStack() as stack:
            if instance.host == self.host:
                # A rebuild replaces the attachments that have been recorded.
                self.source_connections.restore(instance.uuid)
            else:
                # Where Nova has a target state, that is the last argument.
                target = args[-1] if args else None
                stack.enter_context(self.arrivals.spawning(context, instance, target))
            super()._do_rebuild_instance(context, instance, *args, **kw)

    def _set_migration_status(self, migration: Any, status: str) -> None:
        if migration and status == "failed":
            status = self.arrivals.failed_status(migration)
        super()._set_migration_status(migration, status)

    def _is_instance_storage_shared(self, *args: Any, **kw: Any) -> bool:
        """Trust our own store. On a wrong no, Nova would delete the disks in use."""
        known = self.settings.disks.name
        return bool(known or super()._is_instance_storage_shared(*args, **kw))

    # Evictions and restores.

    @_hook
    def _shelve_instance(
        self, context: Any, instance: Any, *args: Any, **kw: Any
    ) -> None:
        self.victims.resume(context, instance)
        super()._shelve_instance(context, instance, *args, **kw)

    @_hook
    def _shelve_offload_instance(
        self, context: Any, instance: Any, *args: Any, **kw: Any
    ) -> None:
        # A server that boots from a volume is shelved by this alone.
        self.victims.resume(context, instance)
        super()._shelve_offload_instance(context, instance, *args, **kw)

    @_hook
    def _get_power_off_values(self, *args: Any) -> Any:
        timeout, interval = super()._get_power_off_values(*args)
        return self.victims.shutdown_timeout(args[-2], timeout), interval

    @_hook_after_ocata
    def _terminate_volume_connections(
        self, context: Any, instance: Any, bdms: Any
    ) -> None:
        rest = self.victims.release_volumes(context, instance, bdms)
        super()._terminate_volume_connections(context, instance, rest)

    @_hook
    def _unshelve_instance(
        self, context: Any, instance: Any, *args: Any, **kw: Any
    ) -> None:
        with contextlib.ExitStack() as stack:
            if self.victims.returns_stopped(instance):
                stack.enter_context(self.spawning_stopped(instance.uuid))
            self.source_connections.forget(instance.uuid)
            self.reconciler.before_spawn(context, instance, reserve=True)
            super()._unshelve_instance(context, instance, *args, **kw)
