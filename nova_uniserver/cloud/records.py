"""Questions to Nova's own records, for the services that run inside Nova."""

from typing import Any

from nova import exception, objects

from nova_uniserver.compat import records as compat

#: The statuses of a migration that has ended without moving its server.
FAILED = ("error", "failed", "cancelled", "reverted")
#: In post-copy the guest runs on the destination already.
POST_COPY = "running (post-copy)"


def migrations(context: Any, limit: int | None = None, **filters: Any) -> list[Any]:
    """Newest first."""
    return compat.migrations(context, filters, limit)


def migration(context: Any, number: int) -> Any:
    """None if its server has been deleted."""
    try:
        found = objects.Migration.get_by_id(context, number)
    except exception.MigrationNotFound:
        return None
    return None if found.deleted else found


def migration_in(migrate_data: Any) -> Any:
    """Return the record that a live migration's data carries, or None."""
    recorded = migrate_data is not None and "migration" in migrate_data
    return migrate_data.migration if recorded else None


def newest_migration(context: Any, server: str, **filters: Any) -> Any:
    """Only the newest record counts: an older one can stay unfinished for good."""
    return next(iter(migrations(context, 1, instance_uuid=server, **filters)), None)


def instance(context: Any, server: str, *details: str) -> Any:
    """None if the server has been deleted."""
    try:
        return objects.Instance.get_by_uuid(context, server, list(details))
    except exception.InstanceNotFound:
        return None


def service(context: Any, host: str) -> Any:
    """None before the host's first start."""
    return objects.Service.get_by_host_and_binary(context, host, "nova-compute")


def nodes(context: Any, host: str) -> list[Any]:
    """Return the host's compute nodes. It has none before its first report."""
    try:
        return list(objects.ComputeNodeList.get_all_by_host(context, host))
    except exception.ComputeHostNotFound:
        return []


def forced_down(context: Any, host: str) -> bool:
    return bool(objects.Service.get_by_compute_host(context, host).forced_down)
