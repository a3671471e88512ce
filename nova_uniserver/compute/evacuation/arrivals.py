"""Keeps an evacuation to this host from leaving a second copy, or an empty disk."""

import dataclasses
from typing import Any

from nova import exception, objects

from nova_uniserver.cloud import marks, records
from nova_uniserver.compat import records as compat
from nova_uniserver.compute.evacuation import outages
from nova_uniserver.compute.guests.store import DiskStore
from nova_uniserver.policy.recovery.evacuation import POSTPONED
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

# Unlike rebuilding, these are never the task of a retry that has only been asked for.
_AT_WORK = ("rebuild_block_device_mapping", "rebuild_spawning")
_FAILED = ("failed", POSTPONED)


@dataclasses.dataclass(frozen=True)
class Arrivals:
    manager: Any
    context: Any
    store: DiskStore
    #: The ids of those that have failed here, until they are settled.
    broken: set[int] = dataclasses.field(default_factory=set)
    #: The ids of those of them that have failed in an outage.
    postponed: set[int] = dataclasses.field(default_factory=set)

    def awaited(self, migration: Any) -> bool:
        """A request can lie in the queue of a dead host until long after its retry."""
        now = records.migration(self.context, migration.id)
        instance = self._instance(migration.instance_uuid)
        return bool(
            now
            and now.status == "accepted"
            and instance
            and (instance.host, instance.task_state)
            == (now.source_compute, "rebuilding")
            and self._allocated_here(instance.uuid)
        )

    def _allocated_here(self, server: str) -> bool:
        """Nova gives a retry the same record. Without placement there is no retry."""
        client = self.manager.reportclient
        held = client.get_allocations_for_consumer(self.context, server)
        nodes = objects.ComputeNodeList.get_all_by_host(self.context, self.manager.host)
        return not held or any(node.uuid in held for node in nodes)

    def require_disks(self, instance: Any) -> None:
        """Refuse a server whose disks are on a shared store that this host cannot see.

        Nova would make new disks, without a word.
        """
        source = objects.ComputeNode.get_by_host_and_nodename(
            self.context, instance.host, instance.node
        )
        store = marks.status(source.stats or {}).store
        if not store:
            return
        host, driver = self.manager.host, self.manager.driver
        for names in self._disks(instance):
            if any(self.store.has_disk(driver, instance, n, store) for n in names):
                continue
            why = f"it does not see the server's {names[0]!r} on the store {store!r}"
            events.emit(
                Kind.EVACUATION_FAILED,
                f"Host {host} refuses server {instance.uuid}, because {why}",
                host=host,
                server=instance.uuid,
            )
            # With this error Nova frees the room here, and keeps the server's state.
            raise exception.RescheduledException(
                instance_uuid=instance.uuid, reason=f"host {host} refuses, as {why}"
            )

    def _disks(self, instance: Any) -> list[tuple[str, ...]]:
        """Return the possible names of the root disk and the first ephemeral one."""
        root = objects.BlockDeviceMappingList.get_by_instance_uuid(
            self.context, instance.uuid
        ).root_bdm()
        disks: list[tuple[str, ...]] = [] if root and root.is_volume else [("disk",)]
        if instance.flavor.ephemeral_gb:
            disks.append(("disk.eph0", "disk.local"))
        return disks

    def note_failure(self, instance: Any, move: Any, error: Exception) -> None:
        """Note whether an outage has made the evacuation fail, and not a fault."""

        def ask_neutron() -> None:
            if compat.network_info(instance):
                network = self.manager.network_api
                network.list_ports(self.context, device_id=instance.uuid)

        if outages.explains(error, (ask_neutron, self.store.probe)):
            self.postponed.add(move.id)

    def failed_status(self, move: Any) -> str:
        return POSTPONED if move.id in self.postponed else "failed"

    def undo_interrupted(self) -> None:
        """Nova leaves those that a killed service had begun as they are, for good."""
        filters = {
            "host": self.manager.host,
            "migration_type": "evacuation",
            "status": "pre-migrating",
        }
        for move in objects.MigrationList.get_by_filters(self.context, filters):
            self._undo(move)

    def settle(self) -> None:
        """Nova tries to record a failure only once, and the outage may be its cause."""
        for number in list(self.broken):
            if move := records.migration(self.context, number):
                last = records.newest_migration(self.context, move.instance_uuid)
                if last.id == move.id and move.status in ("pre-migrating", *_FAILED):
                    self._undo(move)
            self.broken.discard(number)
            self.postponed.discard(number)

    def _undo(self, move: Any) -> None:
        if move.dest_compute != self.manager.host:
            return
        instance = self._instance(move.instance_uuid)
        if instance and instance.host == self.manager.host:
            move.status = "done"
        else:
            if instance and (move.status not in _FAILED or self._untidy(instance)):
                self.remove_copy(instance.uuid)
                self._give_up(instance, move)
            # Only now may the recovery service try again.
            move.status = self.failed_status(move)
        move.save()

    def _untidy(self, instance: Any) -> bool:
        spawning = instance.task_state in _AT_WORK
        return spawning or bool(self.manager.driver.instance_exists(instance))

    def remove_copy(self, server: str) -> None:
        """An evacuation can fail after its guest has started. The disks are kept."""
        manager, instance = self.manager, self._instance(server)
        if not instance or instance.host == manager.host:
            return
        if manager.driver.instance_exists(instance):
            manager.driver.destroy(
                self.context, instance, compat.network_info(instance), None, False
            )
            events.emit(
                Kind.REPAIRED,
                f"Host {manager.host} removes its copy of server {instance.uuid} but "
                "not the disks, because its evacuation did not finish",
                host=manager.host,
                server=instance.uuid,
            )

    def _give_up(self, instance: Any, move: Any) -> None:
        self.manager.reportclient.remove_provider_tree_from_instance_allocation(
            self.context, instance.uuid, self._provider(move)
        )
        retried = records.newest_migration(self.context, instance.uuid).id > move.id
        if not retried and (instance.task_state or "").startswith("rebuild"):
            instance.vm_state, instance.task_state = "error", None
            instance.save()

    def _provider(self, move: Any) -> Any:
        return objects.ComputeNode.get_by_host_and_nodename(
            self.context, move.dest_compute, move.dest_node
        ).uuid

    def _instance(self, server: str) -> Any:
        return records.instance(self.context, server, "info_cache")
