"""What a host does so that a server's owner learns of its events.

A host writes no notice. The recovery service does, for a server that has changed and
has a restart among its actions.
"""

from typing import Any

from nova import context as nova_context
from nova import exception, objects

from nova_uniserver.compute.collaborator import logging_failure
from nova_uniserver.compute.settings import HostSettings
from nova_uniserver.policy import notices
from nova_uniserver.reporting import events


def record_start_after_boot(instance: Any) -> None:
    """List the start in the actions of a server that gets notices."""
    with logging_failure(f"record the start of server {instance.uuid}"):
        if _wants_notices(instance):
            # A new context gives the entry its own request.
            objects.InstanceAction.action_start(
                nova_context.get_admin_context(), instance.uuid, notices.BOOT_ENTRY
            )


def mark_changed(instance: Any) -> None:
    """Let a server that gets notices count as changed, which a reset does not do."""
    with logging_failure(f"mark server {instance.uuid} as changed"):
        if _wants_notices(instance):
            instance.progress = instance.progress
            instance.save()


def describer(settings: HostSettings) -> events.Describer:
    """Return the function that looks up a notification's server in Nova's records."""

    def describe(server: str) -> events.ServerFacts | None:
        context = nova_context.get_admin_context(read_deleted="yes")
        try:
            found = objects.Instance.get_by_uuid(context, server, ["flavor"])
        except exception.InstanceNotFound:
            return None
        priority = settings.rank(found).priority
        return events.ServerFacts(found.project_id, priority, found.host)

    return describe


def _wants_notices(instance: Any) -> bool:
    by_owner = notices.is_true(instance.metadata.get(notices.OPT_IN, ""))
    return notices.wanted(instance.flavor.extra_specs, by_owner=by_owner)
