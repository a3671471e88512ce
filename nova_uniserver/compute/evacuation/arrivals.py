"""Keeps an evacuation to this host from leaving a second copy, or an empty disk."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from nova import exception, objects
from nova.compute import power_state

from nova_uniserver.cloud import marks, records
from nova_uniserver.compat import abilities
from nova_uniserver.compat import records as compat
from nova_uniserver.compute.collaborator import Collaborator, logging_failure
from nova_uniserver.compute.evacuation import outages
from nova_uniserver.compute.migration import allocations, connections
from nova_uniserver.policy.migrations import EVACUATION
from nova_uniserver.policy.recovery.evacuation import POSTPONED
from nova_uniserver.policy.repair import evacuations, late_requests
from nova_uniserver.policy.repair.evacuations import ARRIVING, ArrivalStep
from nova_uniserver.reporting.events import Kind

# The statuses in which Nova may leave an evacuation that has failed here.
_AFTER_FAILURE = (ARRIVING, "failed", POSTPONED)
_REBUILD_STEP = "compute_rebuild_instance"


class Arrivals(Collaborator):
    def __init__(self, manager: Any) -> None:
        super().__init__(manager)
        #: The ids of those that have failed here, until they are ended.
        self._failed: set[int] = set()
        #: The ids of those of them that have failed in an outage.
        self._postponed: set[int] = set()

    def evacuate(self, given: Any, node: str, rebuild: Callable[..., None]) -> None:
        """Have Nova rebuild a server here, unless the request is an old one."""
        if not given:
            rebuild()
        elif move := self._admit(given, node):
            try:
                rebuild(migration=move)
            except Exception:
                self._failed.add(move.id)
                raise
            finally:
                self._manager.wake("repair")

    def _admit(self, given: Any, node: str) -> Any:
        """Return the evacuation's current record, or None if the request is dropped."""
        manager, context = self._manager, self._context
        server, own = given.instance_uuid, given
        if given.migration_type != EVACUATION:
            # The conductor takes any accepted record, even a live migration's. With
            # that one nobody could see that the evacuation has begun.
            own = records.newest_migration(context, server, migration_type=EVACUATION)
        now = own and records.migration(context, own.id)
        why = late_requests.evacuation(
            records.migration_facts(now) if now else None,
            records.server(context, server),
            # Without placement there is no retry.
            has_room=allocations.has_room_here(manager, server) is not False,
        )
        if manager.incoming.drops("evacuation", server, why):
            return None
        with logging_failure(f"set the old migration of server {server} aside"):
            manager.allocation_guard.guard(server, node)
            if own is not given:
                records.set_status(given, "error")
        return own

    @contextlib.contextmanager
    def spawning(self, context: Any, instance: Any, target: object) -> Iterator[None]:
        """Prepare for the server's guest, and keep it off if Nova would stop it."""
        manager, state = self._manager, instance.vm_state
        manager.reconciler.before_spawn(context, instance, reserve=False)
        self._require_disks(instance)
        connections.reset_pci_slots(instance)
        with manager.resizes.evacuating(instance), contextlib.ExitStack() as stack:
            if state == "stopped" or (target == "stopped" and state != "error"):
                stack.enter_context(manager.spawning_stopped(instance.uuid))
            yield

    def _require_disks(self, instance: Any) -> None:
        """Refuse a server whose disks are on a shared store that this host cannot see.

        Nova would make new disks, without a word.
        """
        server, driver = instance.uuid, self._manager.driver
        source = records.node_of(self._context, instance)
        if not (store := marks.status(source.stats or {}).store):
            return
        # The possible names of the root disk, and of the first ephemeral one.
        disks: list[tuple[str, ...]] = [("disk.eph0", "disk.local")]
        disks = disks if instance.flavor.ephemeral_gb else []
        if not records.boots_from_volume(self._context, server):
            disks.insert(0, ("disk",))
        for names in disks:
            has_disk = self._settings.disks.has_disk
            if any(has_disk(driver, instance, name, store) for name in names):
                continue
            why = f"it does not see the server's {names[0]!r} on the store {store!r}"
            text = f"refuses server {server}, because {why}"
            self._executor.report(
                Kind.EVACUATION_FAILED, text, server, reason="disk_unseen"
            )
            # With this error Nova frees the room here, and keeps the server's state.
            raise exception.RescheduledException(
                instance_uuid=server, reason=f"host {self._host} refuses, as {why}"
            )

    def fail(self, instance: Any, move: Any, error: Exception) -> None:
        """Remove the guest of a failed evacuation, and note if an outage caused it."""

        def probe_neutron() -> None:
            if compat.network_info(instance):
                network = self._manager.network_api
                network.list_ports(self._context, device_id=instance.uuid)

        probes = (probe_neutron, self._settings.disks.probe)
        if (
            move
            and move.migration_type == EVACUATION
            and outages.explains(error, probes)
        ):
            self._postponed.add(move.id)
        self._remove_guest(instance.uuid)

    def failed_status(self, move: Any) -> str:
        """Return the status that tells the recovery service why the move has failed."""
        return POSTPONED if move.id in self._postponed else "failed"

    def end_interrupted(self) -> None:
        """End the evacuations that a killed service had begun, which Nova leaves."""
        for move in records.migrations(
            self._context, host=self._host, migration_type=EVACUATION, status=ARRIVING
        ):
            self._end(move)

    def end_failed(self) -> None:
        """End those that have failed. Nova records that once, perhaps in an outage."""
        for number in list(self._failed):
            if move := records.migration(self._context, number):
                last = records.last_record(self._context, move.instance_uuid)
                if last.id == move.id and move.status in _AFTER_FAILURE:
                    self._end(move)
            self._failed.discard(number)
            self._postponed.discard(number)

    def _end(self, move: Any) -> None:
        manager, server = self._manager, move.instance_uuid
        instance = records.instance(self._context, server)
        has_guest = bool(instance and manager.driver.instance_exists(instance))
        power = manager._get_power_state(instance) if has_guest else None
        for step in evacuations.end_arrival(
            records.migration_facts(move),
            records.server_facts(instance) if instance else None,
            self._host,
            has_guest=has_guest,
            running=power == power_state.RUNNING,
            claim_stands=has_guest and self._claim_stands(instance, move),
        ):
            match step:
                case ArrivalStep.TAKE_OVER:
                    if not self._take_over(instance):
                        self._end(move)
                        return
                case ArrivalStep.MARK_DONE:
                    self._mark_done(move)
                case ArrivalStep.REMOVE_GUEST:
                    self._remove_guest(server)
                case ArrivalStep.FREE_ROOM:
                    allocations.release_destination(manager, move)
                case ArrivalStep.FAIL_SERVER:
                    # Read last, since the task may be a retry's by now.
                    retried = records.last_record(self._context, server).id > move.id
                    task = instance.task_state or ""
                    if not retried and task.startswith("rebuild"):
                        instance.vm_state, instance.task_state = "error", None
                        instance.save()
                case ArrivalStep.MARK_FAILED:
                    records.set_status(move, self.failed_status(move))

    def _claim_stands(self, instance: Any, move: Any) -> bool:
        """Return whether Nova has kept its claim, and no retry can have begun."""
        # After a failure Nova may have freed the claim's devices in its memory alone.
        claim = None if move.id in self._failed else instance.migration_context
        return bool(
            abilities.CLAIMS
            and claim
            and claim.migration_id == move.id
            and records.last_record(self._context, instance.uuid).id == move.id
            and not records.forced_down(self._context, self._host)
        )

    def _take_over(self, instance: Any) -> bool:
        """Finish as Nova would have. Return False if the server has just changed."""
        manager, context, server = self._manager, self._context, instance.uuid
        node, task = manager._get_compute_info(context, self._host), instance.task_state
        try:
            manager.resizes.end_after_evacuation(instance)
            manager._update_instance_after_spawn(instance)
            instance.apply_migration_context()
            instance.host, instance.node = self._host, node.hypervisor_hostname
            instance.compute_id = node.id
            instance.save(expected_task_state=[task])
        except (exception.UnexpectedTaskStateError, exception.InstanceNotFound):
            return False
        text = f"finishes evacuating server {server}, because its guest runs here"
        self._executor.report(Kind.REPAIRED, text, server, reason="service_restarted")
        return True

    def _mark_done(self, move: Any) -> None:
        """Close the records of an evacuation whose server has got this host."""
        context, server = self._context, move.instance_uuid
        if instance := records.instance(context, server, "migration_context"):
            claim = instance.migration_context
            if claim and claim.migration_id == move.id:
                instance.drop_migration_context()
            self._manager._update_scheduler_instance_info(context, instance)
        with logging_failure(f"finish the action that evacuated server {server}"):
            actions = records.actions(context, server)
            last = next(each for each in actions if each.action == "evacuate")
            steps = records.steps(context, last)
            if any(s.event == _REBUILD_STEP and not s.finish_time for s in steps):
                about = records.in_request(context, last.request_id)
                objects.InstanceActionEvent.event_finish(about, server, _REBUILD_STEP)
        records.set_status(move, "done")

    def _remove_guest(self, server: str) -> None:
        """Remove the guest, but not the disks, of a server that belongs elsewhere."""
        driver = self._manager.driver
        instance = records.instance(self._context, server, "info_cache")
        if (
            instance
            and instance.host != self._host
            and driver.instance_exists(instance)
        ):
            network = compat.network_info(instance)
            driver.destroy(self._context, instance, network, None, False)
            text = (
                f"removes its copy of server {server} but not the disks, because its "
                "evacuation did not finish"
            )
            self._executor.report(
                Kind.REPAIRED, text, server, reason="evacuation_failed"
            )
