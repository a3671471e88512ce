"""Reads from a request spec who asks for a host, and why."""

from collections.abc import Sequence
from typing import Any

from nova import context as nova_context
from nova import exception, objects
from nova.scheduler import utils

from nova_uniserver.cloud import marks, records
from nova_uniserver.cloud.api import Api
from nova_uniserver.policy import priority
from nova_uniserver.policy.placement import Purpose

# The statuses of a migration that has no destination yet.
_BEING_SCHEDULED = ("accepted", "pre-migrating")


def rank(spec: Any, settings: priority.PrioritySettings) -> priority.Rank:
    flavor = spec.flavor
    return priority.rank(
        flavor.name if "name" in flavor else "",
        flavor.extra_specs if "extra_specs" in flavor else {},
        spec.project_id,
        settings,
    )


def is_rebuild(spec: Any) -> bool:
    """Nova marks one with a hint, but also forces its host, as no tenant can."""
    return bool(utils.request_is_rebuild(spec) and spec.force_hosts)


def cell(spec: Any) -> Any:
    """The cell of a server that exists already. A new one has none."""
    if "requested_destination" not in spec or spec.requested_destination is None:
        return None
    destination = spec.requested_destination
    return destination.cell if "cell" in destination else None


def purpose(spec: Any, api: Api) -> Purpose:
    """Told by the migration record, because a tenant can forge hints."""
    migration = _newest_migration(spec)
    if migration is None or migration.status not in _BEING_SCHEDULED:
        return Purpose.BOOT
    if migration.migration_type == "evacuation":
        return Purpose.EVACUATION
    if migration.migration_type == "resize":
        return Purpose.BOOT
    return Purpose.DRAIN if migration.user_id == api.user() else Purpose.MOVE


def store(spec: Any, api: Api) -> str | None:
    """The storage with the disks of a server that we evacuate, if it needs any."""
    on_volumes = "is_bfv" in spec and spec.is_bfv and not spec.flavor.ephemeral_gb
    if on_volumes or "ignore_hosts" not in spec or not spec.ignore_hosts:
        return None
    migration = _newest_migration(spec)
    if not migration or migration.migration_type != "evacuation":
        return None
    if migration.status not in _BEING_SCHEDULED or migration.user_id != api.user():
        return None
    admin = nova_context.get_admin_context()
    with nova_context.target_cell(admin, cell(spec)) as context:
        source = objects.ComputeNode.get_by_host_and_nodename(
            context, migration.source_compute, migration.source_node
        )
    return marks.status(source.stats).store or None


def ticket(spec: Any, servers: Sequence[str]) -> object:
    """A value that changes once Nova no longer waits for the answer to this request."""
    admin = nova_context.get_admin_context()
    mapping = cell(spec)
    if mapping is None:
        return any(_awaits_its_build(admin, server) for server in servers)
    with nova_context.target_cell(admin, mapping) as context:
        instance = records.instance(context, spec.instance_uuid)
    if instance is None:
        return None
    last = _newest_migration(spec)
    if last and last.status in _BEING_SCHEDULED:
        return instance.task_state, last.id
    return instance.task_state


def _awaits_its_build(context: Any, server: str) -> bool:
    try:
        objects.BuildRequest.get_by_instance_uuid(context, server)
    except exception.BuildRequestNotFound:
        return False
    return True


def _newest_migration(spec: Any) -> Any:
    mapping = cell(spec)
    if mapping is None:
        return None
    with nova_context.target_cell(nova_context.get_admin_context(), mapping) as context:
        return records.newest_migration(context, spec.instance_uuid)
