"""What a host does for a server that is being evicted from it, or restored to it."""

from typing import Any

from nova import objects
from nova.compute import power_state

from nova_uniserver.cloud import actions as action_list
from nova_uniserver.cloud import marks, records
from nova_uniserver.compute.guests import partial_disks
from nova_uniserver.policy.recovery import restore
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

_WHY = "its service was restarted meanwhile"
_UNSHELVE_STEP = "compute_unshelve_instance"
_SHELVE_KEYS = ("shelved_at", "shelved_image_id", "shelved_host")


def eviction(context: Any, instance: Any) -> list[Any]:
    """Our shelve and the actions since. Empty unless that shelve is under way."""
    if not (instance.task_state or "").startswith("shelving"):
        return []
    actions = objects.InstanceActionList.get_by_instance_uuid(context, instance.uuid)
    names = [each.action for each in actions]
    if "shelve" not in names:
        return []
    since = actions[: names.index("shelve") + 1]
    # Only we write that entry, so it tells who our user is without Keystone.
    ours = {each.user_id for each in actions if each.action == marks.EVICT_ACTION}
    return list(since) if since[-1].user_id in ours else []


def frozen(context: Any, instance: Any) -> bool:
    """Return whether we are shelving the server while it is paused or suspended."""
    if instance.vm_state not in ("paused", "suspended"):
        return False
    # The request may have lain in the queue until it was given up.
    now = records.instance(context, instance.uuid)
    return bool(now and now.vm_state == instance.vm_state and eviction(context, now))


def returns_stopped(context: Any, instance: Any) -> bool:
    """Return whether the unshelve under way is our restore of a victim that was off."""
    found = objects.InstanceActionList.get_by_instance_uuid(context, instance.uuid)
    us = next((a.user_id for a in found if a.action == marks.EVICT_ACTION), None)
    return bool(us and restore.keep_stopped(action_list.read(found, us)))


def fail_interrupted_shelve(context: Any, instance: Any) -> None:
    """Call it as the service starts, when Nova would leave the task for ever.

    The recovery service then restarts the server, or finishes its offload.
    """
    broken = [
        (action, event)
        for action in eviction(context, instance)
        for event in objects.InstanceActionEventList.get_by_action(context, action.id)
        if event.finish_time is None
    ]
    # Otherwise the request has not been taken up, and may still be in the queue.
    if not broken:
        return
    for action, event in broken:
        about = context.elevated()
        about.request_id = action.request_id
        objects.InstanceActionEvent.event_finish_with_failure(
            about, instance.uuid, event.event, exc_val=_WHY, exc_tb=_WHY
        )
    instance.task_state = None
    instance.save()
    label = events.server_label(instance.display_name, instance.uuid)
    events.emit(
        Kind.EVICTION_FAILED,
        f"Host {instance.host} gives up shelving {label}, because {_WHY}",
        host=instance.host,
        server=instance.uuid,
    )


def settle_interrupted_restores(manager: Any, context: Any) -> None:
    """Finish or undo each restore that a predecessor had begun on this host.

    Call it before Nova initialises the servers. Nova would put one into ERROR, where it
    cannot be unshelved, and would leave one that has no host yet spawning for ever.
    """
    placement = manager.reportclient
    for node in records.nodes(context, manager.host):
        held = placement.get_allocations_for_resource_provider(context, node.uuid)
        if not held.allocations:
            continue
        filters = {
            "uuid": list(held.allocations),
            "vm_state": "shelved_offloaded",
            "task_state": "spawning",
            "deleted": False,
        }
        details = ["system_metadata", "info_cache", "flavor"]
        for instance in objects.InstanceList.get_by_filters(
            context, filters, expected_attrs=details
        ):
            action = _our_unshelve(context, instance)
            if action and instance.host in (None, manager.host):
                _settle_restore(manager, context, instance, action)


def _our_unshelve(context: Any, instance: Any) -> Any:
    """Return the server's last unshelve, if we have asked for it."""
    actions = objects.InstanceActionList.get_by_instance_uuid(context, instance.uuid)
    ours = {each.user_id for each in actions if each.action == marks.EVICT_ACTION}
    last = next((each for each in actions if each.action == "unshelve"), None)
    return last if last and last.user_id in ours else None


def _settle_restore(manager: Any, context: Any, instance: Any, action: Any) -> None:
    """Keep a guest that has been defined, since its snapshot may be gone already.

    Nova defines it once the disk is complete. Only a partial disk is deleted.
    """
    stored = instance.system_metadata
    if instance.image_ref and instance.image_ref == stored.get("shelved_image_id"):
        instance.image_ref = stored.get("image_base_image_ref", "")
    about = context.elevated()
    about.request_id = action.request_id
    step = objects.InstanceActionEvent
    if instance.host and manager.driver.instance_exists(instance):
        _finish_restore(manager, context, instance)
        step.event_finish(about, instance.uuid, _UNSHELVE_STEP)
        kind, verb = Kind.REPAIRED, "finishes"
    else:
        try:
            partial_disks.discard(manager.driver, context, instance)
        except Exception:
            events.LOG.exception("The next restore of %s must clean up.", instance.uuid)
        # The recovery service frees the allocation, and tries again.
        manager._nil_out_instance_obj_host_and_node(instance)
        instance.task_state = None
        instance.save(expected_task_state="spawning")
        step.event_finish_with_failure(
            about, instance.uuid, _UNSHELVE_STEP, exc_val=_WHY, exc_tb=_WHY
        )
        kind, verb = Kind.INTERRUPTED, "gives up"
    label = events.server_label(instance.display_name, instance.uuid)
    events.emit(
        kind,
        f"Host {manager.host} {verb} restoring {label}, because {_WHY}",
        host=manager.host,
        server=instance.uuid,
    )


def _finish_restore(manager: Any, context: Any, instance: Any) -> None:
    """Record the server as restored. The host then starts a guest that should run."""
    manager._update_instance_after_spawn(instance)
    if instance.power_state == power_state.PAUSED:
        # It was waiting for its ports, and has never run.
        manager.driver.unpause(instance)
    if returns_stopped(context, instance):
        instance.vm_state = "stopped"
    else:
        instance.power_state = power_state.RUNNING
    for key in _SHELVE_KEYS:
        instance.system_metadata.pop(key, None)
    instance.save(expected_task_state="spawning")
