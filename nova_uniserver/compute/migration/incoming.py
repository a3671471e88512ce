"""Recognises a request about a live migration to this host that has come too late.

A request to a dead host waits in the queue. It can be delivered a minute after the host
has returned, when the server has been sent there again.
"""

import itertools
from typing import Any

from nova import objects

from nova_uniserver.cloud import records


def preparation_is_late(context: Any, request: str, newest: Any, host: str) -> bool:
    """Return whether the server's newest migration does not wait for this request."""
    if newest.status != "preparing" or not _leads_to(newest, host):
        return True
    return _was_repeated(context, newest.instance_uuid, request)


def completion_is_late(context: Any, sent: Any, host: str, has_guest: bool) -> bool:
    """Return whether the server has moved on since the source sent this copy of it.

    The completion would take the ports from the host that runs the server now, and
    record the server as this host's.
    """
    now = records.instance(context, sent.uuid)
    if now and (now.host not in (sent.host, host) or _launch(now) != _launch(sent)):
        return True
    if _leads_to(records.newest_migration(context, sent.uuid), host):
        return False
    return not has_guest or bool(now and now.host == host)


def rollback_is_late(
    context: Any, request: str, server: str, migration: Any, host: str
) -> bool:
    """Return whether the server lives on the host, or a later move may bring it there.

    The rollback would destroy that guest, and its local disks. Ocata does not always
    name the migration.
    """
    now = records.instance(context, server)
    # An unshelve has no migration record, and names no host before its claim.
    unshelving = now and now.host is None and now.task_state
    if unshelving or (now and now.host == host):
        return True
    moves = records.migrations(context, instance_uuid=server)
    if migration is not None:
        later = [move for move in moves if move.id > migration.id]
    elif _was_repeated(context, server, request):
        later = moves[:1]
    else:
        later = list(itertools.takewhile(lambda move: not _is_live(move), moves))
    return any(
        move.dest_compute == host
        or (move.dest_compute is None and move.status not in records.FAILED)
        for move in later
    )


def _is_live(migration: Any) -> bool:
    return bool(migration.migration_type == "live-migration")


def _leads_to(migration: Any, host: str) -> bool:
    return _is_live(migration) and migration.dest_compute == host


def _was_repeated(context: Any, server: str, request: str) -> bool:
    """Return whether a live migration has been asked for since the one with this id."""
    actions = objects.InstanceActionList.get_by_instance_uuid(context, server)
    newest_first = [a.request_id for a in actions if a.action == "live-migration"]
    return request in newest_first[1:]


def _launch(instance: Any) -> Any:
    """Return when it was last built, evacuated or resized. RPC drops microseconds."""
    return instance.launched_at and instance.launched_at.replace(microsecond=0)
