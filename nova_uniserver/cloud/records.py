"""Questions to Nova's own records, for the services that run inside Nova."""

from typing import Any

from nova import exception, objects

#: The statuses of a migration that has ended without moving its server.
FAILED = ("error", "failed", "cancelled", "reverted")
#: In post-copy the guest runs on the destination already.
POST_COPY = "running (post-copy)"


def migrations(context: Any, limit: int | None = None, **filters: Any) -> list[Any]:
    """Newest first."""
    return list(
        objects.MigrationList.get_by_filters(
            context, filters, sort_keys=["id"], sort_dirs=["desc"], limit=limit
        )
    )


def newest_migration(context: Any, server: str, **filters: Any) -> Any:
    """Only the newest record counts: an older one can stay unfinished for good."""
    return next(iter(migrations(context, 1, instance_uuid=server, **filters)), None)


def instance(context: Any, server: str, *details: str) -> Any:
    """None if the server has been deleted."""
    try:
        return objects.Instance.get_by_uuid(context, server, list(details))
    except exception.InstanceNotFound:
        return None


def forced_down(context: Any, host: str) -> bool:
    return bool(objects.Service.get_by_compute_host(context, host).forced_down)
