"""Ends the resizes and cold migrations that a dead host has broken off.

Nova leaves their records open, and keeps RBD's snapshot, the source's guest and its
folder. The next resize would fail at that snapshot, or roll the disk back to it.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from nova import exception, objects, utils

from nova_uniserver import clock
from nova_uniserver.cloud import records
from nova_uniserver.compat import abilities
from nova_uniserver.compat import records as compat
from nova_uniserver.compute.collaborator import Collaborator, logging_failure
from nova_uniserver.compute.guests import folders
from nova_uniserver.compute.health import publication
from nova_uniserver.compute.migration import allocations, connections, volumes
from nova_uniserver.policy.migrations import EVACUATION, RESIZES, SUCCEEDED, Migration
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.repair import late_requests, live_migrations, resizes
from nova_uniserver.policy.repair.boot import STARTING
from nova_uniserver.policy.repair.late_requests import REVERTING
from nova_uniserver.reporting.events import Kind

_SNAPSHOT = "nova-resize"
_DETAILS = ("flavor", "info_cache", "system_metadata")
# Seconds for which an audit's list is used. By default Nova audits every minute.
_AUDIT_AGE = 90.0


class BrokenResizes(Collaborator):
    def __init__(self, manager: Any) -> None:
        super().__init__(manager)
        #: By node and server, the repair that Nova's last audit has shown it to need.
        self._audited: dict[str, dict[str, Callable[[str], None] | None]] = {}
        self._audited_at = -math.inf
        if abilities.CLAIMS and manager.engaged:
            tracker = manager.rt
            tracker._update_usage_from_instances = functools.partial(
                self._note_servers, tracker._update_usage_from_instances
            )

    def admit(self, step: str, context: Any, instance: Any, migration: Any) -> bool:
        """Return whether Nova may take this step of a resize, and clear its way."""
        manager, server = self._manager, migration.instance_uuid
        manager.removals.await_release(server)
        newest = records.last_move(self._context, server)
        now, revert = records.server(self._context, server), "revert" in step
        why = late_requests.resize_step(migration.id, newest, now, revert=revert)
        if manager.incoming.drops(step, server, why):
            return False
        if step == "revert_resize":
            return not self._refuse_revert(instance, migration)
        late = late_requests.action(now, self._host, "resize_prep")
        if step == "resize_instance" and abilities.CLAIMS and not late:
            volumes.delete_leftovers(manager, context, instance)
            manager.reconciler.before_departure(instance)
        return True

    def _refuse_revert(self, instance: Any, migration: Any) -> bool:
        """Call off a revert to a host that is forced down, and return whether it is.

        Nova would destroy the guest here, and then wait for that host.
        """
        if not (abilities.CLAIMS and self._forced_down(migration.source_compute)):
            return False
        records.set_status(migration, "finished")
        instance.task_state = None
        instance.save(expected_task_state=[REVERTING])
        why = Reason("source_down", f"host {migration.source_compute} is forced down")
        self._emit(Kind.REFUSED, instance, "does not revert the resize of {}", why)
        return True

    @contextlib.contextmanager
    def evacuating(self, instance: Any) -> Iterator[None]:
        """Prepare for the server's evacuation to this host, and then end its resize."""
        move, resize = self._last_resize(instance)
        if move:
            # Nova refuses a server whose old guest is still defined here.
            self._manager.removals.await_release(instance.uuid)
            self._remove_guest(instance)
            if not resizes.needs_its_snapshot(resize):
                self._remove_snapshot(instance, resize)
        yield
        self._end_broken(instance, move, resize)

    def end_after_evacuation(self, instance: Any) -> None:
        """End the resize of a server whose guest a killed service has started here."""
        self._end_broken(instance, *self._last_resize(instance))

    def _end_broken(self, instance: Any, move: Any, resize: Any) -> None:
        if move and resizes.broken_off(resize):
            # The guest runs by now, and a folder that stays is no reason to end it.
            with logging_failure(f"remove the old folder of server {instance.uuid}"):
                folders.remove_unused(folders.of(instance.uuid, folders.RESIZE_SUFFIX))
            self._close(instance, move, resizes.final_status(resize))

    def pending(self, instance: Any) -> bool:
        """Return whether end_here() has anything to do for the server."""
        if instance.vm_state == "resized":
            return False
        if (instance.task_state or "").startswith("resize"):
            return False
        move, resize = self._last_resize(instance)
        broken = bool(move) and resizes.broken_off(resize)
        return broken and self._disks_outside_folder(instance)

    def end_here(self, context: Any, instance: Any) -> None:
        """End the resize of a server that has stayed here. Its guest must be off."""
        if not self.pending(instance):
            return
        move, resize = self._last_resize(instance)
        self._remove_snapshot(instance, resize)
        if resize.at_source:
            folders.undo_rename(instance.uuid)
        folders.remove_unused(folders.of(instance.uuid, folders.RESIZE_SUFFIX))
        if resize.at_source and instance.flavor.id == move.old_instance_type_id:
            allocations.give_back(self._manager, move)
            status = resizes.final_status(resize)
        else:
            self._keep_new_flavor(instance, move)
            status = "confirmed"
        if move.status != "pre-migrating":
            connections.reconnect(self._manager, context, instance, move.id)
        self._close(instance, move, status)

    def sweep(self) -> None:
        """Deal with the resizes for which no request will ever reach this host.

        It goes by a recent audit of resources, so that a healthy host makes no call.
        """
        if not abilities.CLAIMS:
            return
        own = {s: r for node in list(self._audited.values()) for s, r in node.items()}
        if clock.monotonic() - self._audited_at > _AUDIT_AGE:
            found = objects.InstanceList.get_by_host(
                self._context, self._host, ["flavor"]
            )
            own = {each.uuid: self._repair_for(each) for each in found}
        for server, repair in own.items():
            if repair:
                with logging_failure(f"end the resize of server {server}"):
                    repair(server)
        here = {*self._manager.driver.list_instance_uuids(), *folders.renamed()}
        for server in here.difference(own):
            removal = self._manager.removals.claim(server)
            with logging_failure(f"end the resize of server {server}"), removal:
                self._remove_leftovers(server)

    def _note_servers(
        self, count: Callable[..., Any], context: Any, instances: Any, nodename: str
    ) -> Any:
        """Note the servers that Nova's audit has read, and let it count their usage."""
        self._audited[nodename] = {e.uuid: self._repair_for(e) for e in instances}
        self._audited_at = clock.monotonic()
        return count(context, instances, nodename)

    def _repair_for(self, instance: Any) -> Callable[[str], None] | None:
        if instance.task_state == REVERTING:
            return self._take_back
        broken = instance.vm_state == "stopped" and instance.new_flavor
        return self._end_stopped if broken else None

    def _keep_new_flavor(self, instance: Any, move: Any) -> None:
        """Match the server to its allocation here, which is for the new flavor."""
        if instance.new_flavor and instance.flavor.id != instance.new_flavor.id:
            self._manager._set_instance_info(instance, instance.new_flavor)
            claim = instance.migration_context
            if claim and claim.migration_id == move.id:
                instance.apply_migration_context()
            instance.save()
        allocations.release(self._manager, move, instance)

    def _end_stopped(self, server: str) -> None:
        @utils.synchronized(server)
        def end() -> None:
            found = records.instance(self._context, server, *_DETAILS)
            idle = (self._host, "stopped", None)
            if found and (found.host, found.vm_state, found.task_state) == idle:
                self.end_here(self._context, found)

        end()

    def _take_back(self, server: str) -> None:
        """Keep a server whose guest a revert has destroyed here, for a dead source."""
        instance = records.instance(self._context, server, *_DETAILS)
        move = records.last_record(self._context, server)
        if not (instance and move and move.status == "reverted"):
            return
        reverting = (instance.host, instance.task_state) == (self._host, REVERTING)
        if not (reverting and self._disks_outside_folder(instance)):
            return
        if not self._forced_down(move.source_compute):
            return
        source = publication.last(self._context, move.source_compute)
        if not (source and source.drops_late_requests):
            # That host would record the server as its own when it returns.
            if self._executor.is_new("blocked reverts", str(move.id)):
                text = f"host {move.source_compute} would still finish its revert"
                why = Reason("source_would_revert", text)
                self._emit(Kind.STRANDED, instance, "cannot start {}", why)
            return
        # First, so that an outage leaves the server as it is for the next sweep.
        if not self._reconnect(instance, move):
            return
        ran = instance.system_metadata.get("old_vm_state") != "stopped"
        # If this service is killed now, Nova's own start-up goes on with this task.
        instance.vm_state, instance.task_state = "stopped", STARTING if ran else None
        instance.save(expected_task_state=[REVERTING])
        why = Reason("source_down", f"host {move.source_compute} is forced down")
        self._emit(Kind.REPAIRED, instance, "keeps {} with its new flavor", why)
        if ran:
            self._manager.start_instance(self._context, instance)
        else:
            self._end_stopped(server)

    def _reconnect(self, instance: Any, move: Any) -> bool:
        """Connect the server here, or leave it stopped if that is refused.

        A start brings its owner's token, with which end_here() connects it.
        """
        try:
            connections.reconnect(self._manager, self._context, instance, move.id)
        except connections.ServiceOutage:
            raise
        except Exception as error:
            instance.vm_state, instance.task_state = "stopped", None
            instance.save(expected_task_state=[REVERTING])
            why = Reason("connection_refused", f"it cannot connect it: {error}")
            self._emit(Kind.STRANDED, instance, "leaves {} for its owner to start", why)
            return False
        return True

    def _remove_leftovers(self, server: str) -> None:
        """Remove what is here of a server whose resize was never confirmed."""
        moves = records.history(self._context, server)
        instance = records.instance(self._context, server, *_DETAILS)
        if not instance or instance.host == self._host:
            return
        if instance.task_state or instance.vm_state == "resized":
            return
        move = next(
            (m for m in moves if m.kind in RESIZES and m.source == self._host), None
        )
        if move and (move.status == "confirmed" or _evacuated_since(move.id, moves)):
            self._remove_guest(instance)
            folders.remove_unused(folders.of(server, folders.RESIZE_SUFFIX))

    def _remove_guest(self, instance: Any) -> None:
        manager = self._manager
        if not manager.driver.instance_exists(instance):
            return
        if manager._get_power_state(instance) in connections.DOWN:
            network = compat.network_info(instance)
            manager.driver.destroy(self._context, instance, network, None, False)
            why = Reason("resize_unfinished", "its resize was never finished here")
            self._emit(Kind.REPAIRED, instance, "removes its old guest of {}", why)

    def _remove_snapshot(self, instance: Any, resize: resizes.Resize) -> None:
        # Only the libvirt driver has these, and only its RBD disks have snapshots.
        backend = getattr(self._manager.driver, "image_backend", None)
        disk = backend.by_name(instance, "disk") if backend else None
        if not (disk and disk.SUPPORTS_CLONE and disk.exists()):
            return
        actions = records.actions(self._context, instance.uuid)
        if resizes.may_be_half_rolled_back(resize, (a.action for a in actions)):
            # The source removes it only once its rollback is complete.
            with contextlib.suppress(exception.SnapshotNotFound):
                disk.rollback_to_snap(_SNAPSHOT)
        disk.remove_snap(_SNAPSHOT, ignore_errors=True)

    def _close(self, instance: Any, move: Any, status: str) -> None:
        records.set_status(move, status)
        self._manager._delete_stashed_flavor_info(instance)
        text = f"it has broken off with the flavor {instance.flavor.name}"
        why = Reason("resize_broken", text)
        self._emit(Kind.REPAIRED, instance, "ends the resize of {}", why)

    def _last_resize(self, instance: Any) -> tuple[Any, Any]:
        """Return its record and the facts about it, or two times None."""
        moves = records.migrations(self._context, instance_uuid=instance.uuid)
        move = next((m for m in moves if m.migration_type in RESIZES), None)
        if move is None or not abilities.CLAIMS:
            return None, None
        later = [records.migration_facts(each) for each in moves if each.id > move.id]
        later = [each for each in later if not live_migrations.came_to_nothing(each)]
        evacuations = [each for each in later if each.kind == EVACUATION]
        return move, resizes.Resize(
            move.status,
            flavors_kept=bool(instance.old_flavor or instance.new_flavor),
            at_source=instance.host == move.source_compute,
            evacuated=bool(evacuations),
            superseded=len(later) > len(evacuations)
            or _evacuated_since(move.id, later),
        )

    def _disks_outside_folder(self, instance: Any) -> bool:
        return self._settings.disks.in_rbd or (
            records.boots_from_volume(self._context, instance.uuid)
            and not instance.flavor.ephemeral_gb
        )

    def _forced_down(self, host: str) -> bool:
        return bool(
            host != self._host and records.known_forced_down(self._context, host)
        )

    def _emit(self, kind: Kind, instance: Any, predicate: str, why: Reason) -> None:
        """Report a predicate in which {} stands for the server."""
        text = f"{predicate.format(f'server {instance.uuid}')}, because {why}"
        self._executor.report(kind, text, instance.uuid, reason=why.code)


def _evacuated_since(resize: int, moves: list[Migration]) -> bool:
    return any(
        m.id > resize and m.kind == EVACUATION and m.status in SUCCEEDED for m in moves
    )
