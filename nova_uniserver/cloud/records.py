"""Questions to Nova's own records, for the services that run inside Nova."""

from typing import Any

from nova import exception, objects

from nova_uniserver.compat import records as compat
from nova_uniserver.policy.migrations import LIVE, Migration
from nova_uniserver.policy.repair.late_requests import ServerRecord
from nova_uniserver.policy.repair.live_migrations import came_to_nothing


def migrations(context: Any, limit: int | None = None, **filters: Any) -> list[Any]:
    """Return the matching records, newest first."""
    return compat.migrations(context, filters, limit)


def migration(context: Any, number: int) -> Any:
    """Return the record, or None if its server has been deleted."""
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
    """Return the server's newest record. An older one can stay unfinished for good."""
    return next(iter(migrations(context, 1, instance_uuid=server, **filters)), None)


def history(context: Any, server: str) -> list[Migration]:
    """Return all of the server's migrations, newest first."""
    return [migration_facts(m) for m in migrations(context, instance_uuid=server)]


def last_record(context: Any, server: str) -> Any:
    """Return the server's newest record, apart from requests that came to nothing.

    A request that arrives late gets a newer record than the move under way.
    """
    newest = newest_migration(context, server)
    if newest is None or not came_to_nothing(migration_facts(newest)):
        return newest
    found = migrations(context, instance_uuid=server)
    return next((m for m in found if not came_to_nothing(migration_facts(m))), None)


def last_move(context: Any, server: str) -> Migration | None:
    """Return the facts of the server's last_record."""
    record = last_record(context, server)
    return migration_facts(record) if record else None


def migration_facts(record: Any) -> Migration:
    return Migration(
        record.id,
        compat.holder(record),
        record.migration_type,
        record.status,
        record.source_compute,
        record.dest_compute,
        server=record.instance_uuid,
        created=record.created_at.timestamp(),
        updated=(record.updated_at or record.created_at).timestamp(),
    )


def set_status(record: Any, status: str) -> None:
    record.status = status
    record.save()


def server(context: Any, uuid: str) -> ServerRecord | None:
    """Return the server's host, task and state, or None if it has been deleted."""
    found = instance(context, uuid)
    return server_facts(found) if found else None


def server_facts(record: Any) -> ServerRecord:
    # RPC drops microseconds.
    launched = int(record.launched_at.timestamp()) if record.launched_at else None
    return ServerRecord(record.host, record.task_state, record.vm_state, launched)


def boots_from_volume(context: Any, server: str) -> bool:
    mappings = objects.BlockDeviceMappingList.get_by_instance_uuid(context, server)
    return bool((root := mappings.root_bdm()) and root.is_volume)


def actions(context: Any, server: str) -> list[Any]:
    """Return the server's actions, newest first."""
    return list(objects.InstanceActionList.get_by_instance_uuid(context, server))


def steps(context: Any, action: Any) -> list[Any]:
    """Return the events of one of a server's actions."""
    return list(objects.InstanceActionEventList.get_by_action(context, action.id))


def migration_requests(context: Any, server: str) -> list[Any]:
    """Return the server's actions that are live migrations, newest first."""
    return [each for each in actions(context, server) if each.action == LIVE]


def in_request(context: Any, request: str) -> Any:
    """Return a copy of the context that writes its events to this request's action."""
    copy = context.elevated()
    copy.request_id = request
    return copy


def fail_step(context: Any, server: str, step: str, why: str) -> None:
    """Finish an event of the context's action as failed."""
    objects.InstanceActionEvent.event_finish_with_failure(
        context, server, step, exc_val=why, exc_tb=why
    )


def instance(context: Any, server: str, *details: str) -> Any:
    """Return the server, or None if it has been deleted."""
    try:
        return objects.Instance.get_by_uuid(context, server, list(details))
    except exception.InstanceNotFound:
        return None


def service(context: Any, host: str) -> Any:
    """Return the host's compute service, or None before its first start."""
    return objects.Service.get_by_host_and_binary(context, host, "nova-compute")


def nodes(context: Any, host: str) -> list[Any]:
    """Return the host's compute nodes. It has none before its first report."""
    try:
        return list(objects.ComputeNodeList.get_all_by_host(context, host))
    except exception.ComputeHostNotFound:
        return []


def node_of(context: Any, instance: Any) -> Any:
    """Return the compute node that the server is on."""
    find = objects.ComputeNode.get_by_host_and_nodename
    return find(context, instance.host, instance.node)


def forced_down(context: Any, host: str) -> bool:
    return bool(objects.Service.get_by_compute_host(context, host).forced_down)


def known_forced_down(context: Any, host: str | None) -> bool | None:
    """Return whether the host is forced down, or None if this cell does not know it."""
    try:
        return forced_down(context, host) if host else None
    except exception.ComputeHostNotFound:
        return None
