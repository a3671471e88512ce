"""What a host does for a server that is being evicted from it, or restored to it."""

from typing import Any

from nova import objects
from nova.compute import power_state

from nova_uniserver.cloud import actions as action_list
from nova_uniserver.cloud import marks, records
from nova_uniserver.compat import abilities
from nova_uniserver.compute.collaborator import Collaborator, logging_failure
from nova_uniserver.compute.guests import partial_disks
from nova_uniserver.compute.migration import allocations, volumes
from nova_uniserver.policy.recovery import restore
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

_WHY = "its service was restarted meanwhile"
_UNSHELVE_STEP = "compute_unshelve_instance"
_SHELVE_KEYS = ("shelved_at", "shelved_image_id", "shelved_host")


class VictimGuests(Collaborator):
    def resume(self, context: Any, instance: Any) -> None:
        """Let a paused or suspended victim run, so that it can shut down cleanly."""
        manager, state = self._manager, instance.vm_state
        if state not in ("paused", "suspended"):
            return
        # The request may have lain in the queue until it was given up.
        now = records.instance(self._context, instance.uuid)
        if not (now and now.vm_state == state and self._eviction(now)):
            return
        with logging_failure(f"resume server {instance.uuid} before it is shelved"):
            if state == "paused":
                manager.driver.unpause(instance)
            else:
                network = manager.network_api.get_instance_nw_info(context, instance)
                disks = manager._get_instance_block_device_info(context, instance)
                manager.driver.resume(context, instance, network, disks)
            instance.power_state = manager._get_power_state(instance)

    def shutdown_timeout(self, instance: Any, wanted: int) -> int:
        """Limit a victim's shutdown, or its image could keep the newcomer waiting."""
        most = self._settings.victim_shutdown
        return most if wanted > most and self._eviction(instance) else wanted

    def release_volumes(self, context: Any, instance: Any, mappings: Any) -> Any:
        """Release a victim's attachments, and return the mappings that are left.

        The offload must end while Cinder is down, since the guest is gone. The restore
        replaces an attachment that is still connected to this host.
        """
        if not self._eviction(instance):
            return mappings
        attached = [each for each in mappings if each.is_volume and each.attachment_id]
        for mapping in attached:
            with logging_failure(f"release volume {mapping.volume_id}"):
                volumes.release(self._manager, context, mapping)
        return [each for each in mappings if each not in attached]

    def returns_stopped(self, instance: Any) -> bool:
        """Return whether the unshelve under way restores a victim that was off."""
        found = records.actions(self._context, instance.uuid)
        us = next((a.user_id for a in found if a.action == marks.EVICT_ACTION), None)
        return bool(us and restore.keep_stopped(action_list.read(found, us)))

    def fail_interrupted_shelve(self, instance: Any) -> None:
        """Clear the task of an eviction that a predecessor had begun. Nova leaves it.

        The recovery service then restarts the server, or finishes its offload.
        """
        broken = [
            (action.request_id, step.event)
            for action in self._eviction(instance)
            for step in records.steps(self._context, action)
            if step.finish_time is None
        ]
        # Otherwise the request has not been taken up, and may still be in the queue.
        if not broken:
            return
        for request, step in broken:
            about = records.in_request(self._context, request)
            records.fail_step(about, instance.uuid, step, _WHY)
        instance.task_state = None
        instance.save()
        self._report(Kind.EVICTION_FAILED, "gives up shelving", instance)

    def end_interrupted_restores(self) -> None:
        """Finish or undo each restore that a predecessor had begun on this host.

        Call it before Nova initialises the servers. Nova would put one into ERROR,
        where it cannot be unshelved, and leave one without a host spawning for ever.
        """
        if not (abilities.CLAIMS and (held := allocations.consumers(self._manager))):
            return
        filters = {
            "uuid": held,
            "vm_state": "shelved_offloaded",
            "task_state": "spawning",
            "deleted": False,
        }
        details = ["system_metadata", "info_cache", "flavor"]
        for instance in objects.InstanceList.get_by_filters(
            self._context, filters, expected_attrs=details
        ):
            since = self._since_our("unshelve", instance)
            if since and instance.host in (None, self._host):
                self._end_restore(instance, since[-1].request_id)

    def _eviction(self, instance: Any) -> list[Any]:
        """Return our shelve and the later actions, if that shelve is under way."""
        shelving = (instance.task_state or "").startswith("shelving")
        return self._since_our("shelve", instance) if shelving else []

    def _since_our(self, name: str, instance: Any) -> list[Any]:
        """Return the actions back to the last of this name, if we have requested it."""
        actions = records.actions(self._context, instance.uuid)
        # Only we write that entry, so it tells who our user is without Keystone.
        ours = {each.user_id for each in actions if each.action == marks.EVICT_ACTION}
        for age, each in enumerate(actions):
            if each.action == name:
                return actions[: age + 1] if each.user_id in ours else []
        return []

    def _end_restore(self, instance: Any, request: str) -> None:
        """Keep a guest that has been defined, since its snapshot may be gone already.

        Nova defines it once the disk is complete. Only a partial disk is deleted.
        """
        manager, server, stored = self._manager, instance.uuid, instance.system_metadata
        if instance.image_ref and instance.image_ref == stored.get("shelved_image_id"):
            instance.image_ref = stored.get("image_base_image_ref", "")
        about = records.in_request(self._context, request)
        if instance.host and manager.driver.instance_exists(instance):
            self._finish_restore(instance)
            objects.InstanceActionEvent.event_finish(about, server, _UNSHELVE_STEP)
            self._report(Kind.REPAIRED, "finishes restoring", instance)
            return
        with logging_failure(f"discard the partial disk of server {server}"):
            partial_disks.discard(manager.driver, self._context, instance)
        # The recovery service frees the allocation, and tries again.
        manager._nil_out_instance_obj_host_and_node(instance)
        instance.task_state = None
        instance.save(expected_task_state="spawning")
        records.fail_step(about, server, _UNSHELVE_STEP, _WHY)
        self._report(Kind.INTERRUPTED, "gives up restoring", instance)

    def _finish_restore(self, instance: Any) -> None:
        """Record the server as restored. The host then starts it if it should run."""
        self._manager._update_instance_after_spawn(instance)
        if instance.power_state == power_state.PAUSED:
            # It was waiting for its ports, and has never run.
            self._manager.driver.unpause(instance)
        if self.returns_stopped(instance):
            instance.vm_state = "stopped"
        else:
            instance.power_state = power_state.RUNNING
        for key in _SHELVE_KEYS:
            instance.system_metadata.pop(key, None)
        instance.save(expected_task_state="spawning")

    def _report(self, kind: Kind, verb: str, instance: Any) -> None:
        label = events.server_label(instance.display_name, instance.uuid)
        text = f"{verb} {label}, because {_WHY}"
        self._executor.report(kind, text, instance.uuid, reason="service_restarted")
