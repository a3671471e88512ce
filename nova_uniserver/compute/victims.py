"""What a host does for a server that is being evicted from it, or restored to it."""

from typing import Any

from nova import objects

from nova_uniserver.cloud import actions as action_list
from nova_uniserver.cloud import marks, records
from nova_uniserver.policy import aftercare
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

_WHY = "its service was restarted meanwhile"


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
    return bool(us and aftercare.keep_stopped(action_list.read(found, us)))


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
