"""Recognises a request about a live migration to this host that has come too late.

A request to a dead host waits in the queue. It can be delivered a minute after the host
has returned, when the server has been sent there again.
"""

from typing import Any

from nova_uniserver.cloud import records


def leads_to(migration: Any, host: str) -> bool:
    """Return whether the record is that of a live migration to the host."""
    live = migration.migration_type == "live-migration"
    return bool(live and migration.dest_compute == host)


def rollback_is_late(context: Any, server: str, migration: Any, host: str) -> bool:
    """Return whether the server lives on the host, or a later move may bring it there.

    The rollback would destroy that guest, and its local disks. Ocata does not always
    name the migration.
    """
    instance = records.instance(context, server)
    if instance and instance.host == host:
        return True
    return migration is not None and any(
        move.dest_compute == host
        or (move.dest_compute is None and move.status not in records.FAILED)
        for move in records.migrations(context, instance_uuid=server)
        if move.id > migration.id
    )
