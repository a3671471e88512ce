"""All that a host reads and repairs of the allocations in placement after a move."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nova import objects
from nova.compute import power_state
from oslo_config import cfg

from nova_uniserver import clock
from nova_uniserver.cloud import records
from nova_uniserver.compat import abilities, libraries
from nova_uniserver.compat import records as compat
from nova_uniserver.compute import files
from nova_uniserver.compute.collaborator import Collaborator
from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.migrations import ACCEPTED, LIVE, UNDONE
from nova_uniserver.policy.repair import evacuations
from nova_uniserver.reporting.events import Kind


def give_back(manager: Any, migration: Any) -> None:
    """Return to a server the room that its failed migration holds on the source.

    Nova's own way takes an outage for nothing to do.
    """
    placement, context = manager.reportclient, manager.admin_context
    holder, server = compat.holder(migration), migration.instance_uuid
    try:
        held = placement.get_allocs_for_consumer(context, holder)["allocations"]
        moved = held and placement.move_allocations(context, holder, server)
    except Exception as error:
        raise Unreachable(f"placement: {error}") from error
    if held and not moved:
        raise Unreachable("placement does not give it its allocation back")


def release(manager: Any, migration: Any, instance: Any = None) -> None:
    """Free the room of a migration whose server does not need it on the source."""
    context, holder = manager.admin_context, compat.holder(migration)
    if instance:
        manager._delete_allocation_after_move(context, instance, migration)
    else:
        manager.reportclient.delete_allocation_for_instance(
            context, holder, consumer_type="migration", force=False
        )


def release_destination(manager: Any, evacuation: Any) -> None:
    """Free the room that a failed evacuation has claimed for its server."""
    context, server = manager.admin_context, evacuation.instance_uuid
    node = objects.ComputeNode.get_by_host_and_nodename(
        context, evacuation.dest_compute, evacuation.dest_node
    )
    manager.reportclient.remove_provider_tree_from_instance_allocation(
        context, server, node.uuid
    )


def has_room_here(manager: Any, server: str) -> bool | None:
    """Return whether the server has an allocation here, or None if none can be read."""
    context = manager.admin_context
    if held := manager.reportclient.get_allocations_for_consumer(context, server):
        return any(node.uuid in held for node in records.nodes(context, manager.host))
    return None


def consumers(manager: Any) -> list[str]:
    """Return all that hold room on this host."""
    placement, context = manager.reportclient, manager.admin_context
    return [
        consumer
        for node in records.nodes(context, manager.host)
        for consumer in placement.get_allocations_for_resource_provider(
            context, node.uuid
        ).allocations
    ]


@dataclasses.dataclass(frozen=True)
class _RightfulAllocation:
    #: The id of the server's newest migration when its evacuation began here.
    migration: int
    #: In placement's form.
    allocations: Mapping[str, Any]
    until: float


class AllocationGuard(Collaborator):
    """Frees the room that departed servers have left, and guards that of evacuees."""

    def __init__(self, manager: Any) -> None:
        super().__init__(manager)
        #: Placement may lose the rightful allocation, so only time ends a guard.
        self._guards = files.ServerFile(self._settings, ".guards", _RightfulAllocation)
        #: The id of the newest migration that may have abandoned an allocation here.
        self._last_old: int | None = None

    def note_start(self) -> None:
        """Note which migrations are a predecessor's, before any request is taken."""
        context = self._context.elevated(read_deleted="yes")
        newest = records.migrations(context, 1, source_compute=self._host)
        self._last_old = newest[0].id if newest and abilities.CLAIMS else None

    def guard(self, server: str, node: str) -> None:
        """Guard a server whose evacuation to this host overtakes a live migration.

        If the old host dies while the conductor still schedules that migration, the
        conductor goes on. It adds each host that it tries to the server's allocation,
        and removes each that it gives up, even the one where the server runs. If it
        then fails, it puts the server into ERROR.
        """
        client, timeout = self._manager.reportclient, libraries.rpc_timeout(cfg.CONF)
        moves, now = records.history(self._context, server), clock.now()
        # An earlier try of the evacuation may have set its record to error.
        if not any(
            m.status == ACCEPTED or (m.status == "error" and now - m.updated < timeout)
            for m in moves
            if m.kind == LIVE
        ):
            return
        if not (held := client.get_allocations_for_consumer(self._context, server)):
            return
        provider = self._manager.rt.get_node_by_name(node).uuid
        tree = client.get_provider_tree_and_ensure_root(self._context, provider)
        own = {p: {"resources": held[p]["resources"]} for p in held if tree.exists(p)}
        if own:
            self._guards.put(
                server, _RightfulAllocation(moves[0].id, own, now + timeout)
            )

    def run(self) -> bool:
        """Repair the allocations, and return whether to check them again."""
        for server, guard in self._guards.items():
            self._restore(server, guard)
            self._reset_state(server, guard)
            if clock.now() > guard.until:
                self._guards.pop(server, only=guard)
        return self._release_abandoned() or bool(self._guards.items())

    def _release_abandoned(self) -> bool:
        """Free the room of servers that left while this service was down.

        Only the source frees it, in a migration's last step. The server may have moved
        on since, and the record then tells nothing. Return whether any was found.
        """
        manager, last_old, found = self._manager, self._last_old, False
        if last_old is None or not (holders := consumers(manager)):
            self._last_old = None
            return False
        for each in records.migrations(
            self._context.elevated(read_deleted="yes"),
            uuid=holders,
            source_compute=self._host,
            migration_type=LIVE,
        ):
            server = each.instance_uuid
            busy = (
                server in manager.interrupted.open.keys() | manager.interrupted.awaited
            )
            if each.id > last_old or busy:
                continue
            now = records.server(self._context, server)
            if now is None or now.host != self._host:
                found = True
                release(manager, each)
                text = f"frees the room of server {server}, because the server has left"
                self._executor.report(
                    Kind.REPAIRED, text, server, reason="room_abandoned"
                )
        if not found:
            self._last_old = None
        return found

    def _restore(self, server: str, guard: _RightfulAllocation) -> None:
        client, context = self._manager.reportclient, self._context
        # Read first: if Nova acts on the server afterwards, the write fails.
        claim = client.get_allocs_for_consumer(context, server)
        if claim["allocations"].keys() == guard.allocations.keys():
            return
        instance = records.instance(context, server)
        if not instance or instance.host != self._host or instance.task_state:
            return
        moves = records.history(context, server)
        if any(
            move.id > guard.migration and move.status not in UNDONE for move in moves
        ):
            return
        rightful = {
            "allocations": guard.allocations,
            "project_id": instance.project_id,
            "user_id": instance.user_id,
            "consumer_generation": claim.get("consumer_generation"),
        }
        if client.put_allocations(context, server, rightful):
            text = (
                f"leaves server {server} its allocation here and no other, because its "
                "evacuation overtook a live migration"
            )
            self._executor.report(Kind.REPAIRED, text, server, reason="move_overtaken")

    def _reset_state(self, server: str, guard: _RightfulAllocation) -> None:
        """Take back the ERROR that the overtaken migration's conductor has set."""
        context, driver = self._context, self._manager.driver
        instance = records.instance(context, server)
        if not instance or instance.host != self._host or instance.vm_state != "error":
            return
        fault = objects.InstanceFault.get_latest_for_instance(context, server)
        last = records.last_move(context, server)
        if instance.task_state or not (fault and driver.instance_exists(instance)):
            return
        actions = [each.action for each in records.actions(context, server)]
        if not evacuations.failed_by_conductor(
            last, guard.migration, fault.created_at.timestamp(), actions
        ):
            return
        states = {power_state.RUNNING: "active", power_state.SHUTDOWN: "stopped"}
        if state := states.get(driver.get_info(instance).state):
            instance.vm_state = state
            instance.save(expected_vm_state=["error"], expected_task_state=[None])
            text = (
                f"resets server {server} to {state}, because only a live migration "
                "that its evacuation overtook has failed"
            )
            self._executor.report(Kind.RESET, text, server, reason="move_overtaken")
