"""The check of quota that Nova's conductor repeats after the scheduler has answered.

It follows a boot, and an unshelve if usage is counted from placement. A resize has
none. Nor has Ocata, whose API reserves the quota.
"""

import collections
import dataclasses
import datetime
import importlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from nova import context as nova_context
from nova import exception, objects
from nova.scheduler import utils
from oslo_config import cfg

from nova_uniserver.compat import cells
from nova_uniserver.compat.cells import db, models

_UNIFIED_LIMITS = "nova.quota.UnifiedLimitsDriver"
_Order = tuple[datetime.datetime, int, str]


@dataclasses.dataclass(frozen=True)
class PendingServer:
    """A server that has passed the API's check, and that Nova does not count yet."""

    #: Sorts the requests as they came.
    order: _Order
    server: str
    #: The same for all servers that are booted together.
    request: str
    user: str
    flavor: str
    extra_specs: dict[str, str]
    vcpus: int
    memory_mb: int


def rechecks(*, boot: bool) -> bool:
    """Return whether the conductor may check the quota again for such a request."""
    options = cfg.CONF.quota
    return bool(getattr(options, "recheck_quota", False)) and (boot or _in_placement())


def pending(
    project: str, since: datetime.datetime, own_cell: Any
) -> list[PendingServer]:
    """Return the project's servers that await a host and a recheck, oldest first.

    Of the other cells, only the enabled ones in which it has servers are asked.
    """
    found = list(_builds(project, since))
    if _in_placement():
        admin = nova_context.get_admin_context()
        others = [
            each
            for each in objects.CellMappingList.get_by_project_id(admin, project)
            if not (each.disabled or (own_cell and each.uuid == own_cell.uuid))
        ]
        for answer in cells.query_briefly(_unshelves, project, since, among=others):
            found += answer or ()
        if own_cell:
            with cells.as_admin(own_cell) as context:
                found += _unshelves(context, project, since)
    return sorted(found, key=lambda each: each.order)


def allows(project: str, servers: Sequence[PendingServer]) -> bool:
    """Return whether the project and its users have quota for all of these too."""
    context = nova_context.get_admin_context()
    if cfg.CONF.quota.driver == _UNIFIED_LIMITS:
        return _within_limits(context, project, servers)
    limited = [
        user
        for user in {each.user for each in servers}
        if {"instances", "cores", "ram"}
        & objects.Quotas.get_all_by_project_and_user(context, project, user).keys()
    ]
    for user in (None, *limited):
        own = [each for each in servers if user in (None, each.user)]
        deltas = {
            # With placement, Nova counts a server from its request on.
            "instances": 0 if _in_placement() else len(own),
            "cores": sum(each.vcpus for each in own),
            "ram": sum(each.memory_mb for each in own),
        }
        scope = {"check_project_id": project, "check_user_id": user}
        try:
            objects.Quotas.check_deltas(context, deltas, project, user_id=user, **scope)
        except exception.OverQuota:
            return False
    return True


def _in_placement() -> bool:
    options = cfg.CONF.quota
    return bool(options.count_usage_from_placement or options.driver == _UNIFIED_LIMITS)


def _within_limits(
    context: Any, project: str, servers: Sequence[PendingServer]
) -> bool:
    """Check Keystone's unified limits. Nova's own function takes one flavor only."""
    from nova.limit import placement as limits
    from nova.limit import utils as limit_utils
    from oslo_limit.exception import ProjectOverLimit

    deltas = collections.Counter({"servers": 0})
    for each in servers:
        spec = objects.RequestSpec.get_by_instance_uuid(context, each.server)
        wanted = utils.ResourceRequest.from_request_spec(spec).merged_resources()
        deltas.update({f"class:{name}": n for name, n in wanted.items() if n})
    try:
        limits._get_enforcer(context, project).enforce(project, dict(deltas))
    except ProjectOverLimit as error:
        # Newer releases can take a limit that is not set for no limit.
        return not getattr(limit_utils, "should_enforce", bool)(error)
    return True


def _builds(project: str, since: datetime.datetime) -> Iterator[PendingServer]:
    """Read the build requests' JSON, since Nova's objects are slow to load."""
    table = importlib.import_module("nova.db.api.models").BuildRequest
    reader = importlib.import_module("nova.db.api.api").context_manager.reader
    with reader.using(nova_context.get_admin_context()) as session:
        query = session.query(table.created_at, table.id, table.instance)
        rows = query.filter(table.project_id == project, table.created_at > since).all()
    for created, number, text in rows:
        server = json.loads(text)["nova_object.data"]
        order, request = (created, number, server["uuid"]), server["reservation_id"]
        yield _pending(order, request, server["user_id"], server["flavor"])


@db.pick_context_manager_reader
def _unshelves(
    context: Any, project: str, since: datetime.datetime
) -> list[PendingServer]:
    server, extra = models.Instance, models.InstanceExtra
    query = (
        context.session.query(server.updated_at, server.uuid, server.user_id)
        .add_columns(extra.flavor)
        .select_from(server)
        .join(extra, extra.instance_uuid == server.uuid)
        .filter(
            server.project_id == project,
            server.deleted == 0,
            server.vm_state == "shelved_offloaded",
            server.task_state == "unshelving",
            server.updated_at > since,
        )
    )
    return [
        _pending((updated, 0, uuid), uuid, user, json.loads(flavors)["cur"])
        for updated, uuid, user, flavors in query
    ]


def _pending(order: _Order, request: str, user: str, flavor: Any) -> PendingServer:
    fields = flavor["nova_object.data"]
    kind = fields["name"], fields.get("extra_specs") or {}
    size = fields["vcpus"], fields["memory_mb"]
    return PendingServer(order, order[2], request, user, *kind, *size)
