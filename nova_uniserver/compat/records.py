"""What differs in Nova's records of servers, migrations and actions."""

import datetime
from typing import Any

from nova import objects
from nova.compute import utils

from nova_uniserver.compat import abilities
from nova_uniserver.policy.migrations import ACTIONS

# The database may round either time to a whole second.
_ROUNDING = datetime.timedelta(seconds=1)


def migrations(context: Any, filters: dict[str, Any], limit: int | None) -> list[Any]:
    """Return the matching records, newest first."""
    find = objects.MigrationList.get_by_filters
    if abilities.CELLS:
        order = {"sort_keys": ["id"], "sort_dirs": ["desc"]}
        return list(find(context, filters, limit=limit, **order))
    return sorted(find(context, filters), key=lambda each: -each.id)[:limit]


def requester(migration: Any) -> str | None:
    """Return the user who has requested the migration."""
    if abilities.MIGRATION_USERS:
        user: str | None = migration.user_id
        return user
    name = ACTIONS.get(migration.migration_type, migration.migration_type)
    actions = objects.InstanceActionList.get_by_instance_uuid(
        migration.obj_context, migration.instance_uuid
    )
    latest = migration.created_at + _ROUNDING
    found = (a for a in actions if a.action == name and a.start_time <= latest)
    return next((action.user_id for action in found), None)


def moves_unrecorded(context: Any, server: str) -> bool:
    """Return whether a cold migration is being scheduled, and has no record yet."""
    if abilities.CLAIMS:
        return False
    if objects.Instance.get_by_uuid(context, server, []).task_state != "resize_prep":
        return False
    actions = objects.InstanceActionList.get_by_instance_uuid(context, server)
    names = (each.action for each in actions if each.action in ("migrate", "resize"))
    return next(names, None) == "migrate"


def holder(migration: Any) -> str:
    """Return the consumer in placement that keeps the server's room on its source."""
    return str(migration.uuid if abilities.CLAIMS else migration.id)


def note_host(context: Any, server: str, action: str, host: str) -> None:
    """Add a step to an action. Where a step has no host, that is its name."""
    step = objects.InstanceActionEvent
    name, more = (action, {"host": host}) if "host" in step.fields else (host, {})
    step.event_start(context, server, name, **more)
    step.event_finish(context, server, name)


def noted_host(step: Any) -> str:
    return str(step.host if "host" in step.fields else step.event)


def network_info(instance: Any) -> Any:
    if hasattr(instance, "get_network_info"):
        return instance.get_network_info()
    return utils.get_nw_info_for_instance(instance)
