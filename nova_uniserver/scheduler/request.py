"""Reads from a request spec who asks for a host, and why."""

from collections.abc import Sequence
from typing import Any

from nova import objects
from nova.scheduler import utils

from nova_uniserver.cloud import marks, records
from nova_uniserver.cloud.api import Api
from nova_uniserver.compat import cells
from nova_uniserver.compat import records as compat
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


def purpose(spec: Any, api: Api) -> Purpose:
    """Told by the migration record, because a tenant can forge hints."""
    mapping = cells.of(spec)
    if mapping is None:
        return Purpose.BOOT
    with cells.as_admin(mapping) as context:
        if compat.moves_unrecorded(context, spec.instance_uuid):
            return Purpose.MOVE
        migration = records.newest_migration(context, spec.instance_uuid)
    if migration is None or migration.status not in _BEING_SCHEDULED:
        return Purpose.BOOT
    if migration.migration_type == "evacuation":
        return Purpose.EVACUATION
    if migration.migration_type == "resize":
        return Purpose.BOOT
    return Purpose.DRAIN if compat.requester(migration) == api.user() else Purpose.MOVE


def store(spec: Any, api: Api) -> str | None:
    """The storage with the disks of a server that we evacuate, if it needs any."""
    on_volumes = "is_bfv" in spec and spec.is_bfv and not spec.flavor.ephemeral_gb
    if on_volumes or "ignore_hosts" not in spec or not spec.ignore_hosts:
        return None
    migration = _newest_migration(spec)
    if not migration or migration.migration_type != "evacuation":
        return None
    if (
        migration.status not in _BEING_SCHEDULED
        or compat.requester(migration) != api.user()
    ):
        return None
    with cells.as_admin(cells.of(spec)) as context:
        source = objects.ComputeNode.get_by_host_and_nodename(
            context, migration.source_compute, migration.source_node
        )
    return marks.status(source.stats).store or None


def ticket(spec: Any, servers: Sequence[str]) -> object:
    """A value that changes once Nova no longer waits for the answer to this request."""
    mapping = cells.of(spec)
    if mapping is None:
        return any(map(cells.awaits_its_build, servers))
    with cells.as_admin(mapping) as context:
        instance = records.instance(context, spec.instance_uuid)
    if instance is None:
        return None
    last = _newest_migration(spec)
    if last and last.status in _BEING_SCHEDULED:
        return instance.task_state, last.id
    return instance.task_state


def _newest_migration(spec: Any) -> Any:
    mapping = cells.of(spec)
    if mapping is None:
        return None
    with cells.as_admin(mapping) as context:
        return records.newest_migration(context, spec.instance_uuid)
