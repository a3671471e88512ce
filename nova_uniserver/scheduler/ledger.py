"""Our entries in servers' lists of actions, which no API lets anybody write.

They tell an owner what happened, and tell every scheduler what the others did.
"""

import dataclasses
import datetime
from typing import Any

from nova import context as nova_context
from nova import objects
from oslo_utils import timeutils

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.api import Api
from nova_uniserver.compat import cells
from nova_uniserver.compat import records as compat
from nova_uniserver.compat.cells import db, models
from nova_uniserver.policy.preemption import CAP_WINDOW

_ARRIVED = ("completed", "done", "finished", "confirmed")


@dataclasses.dataclass(frozen=True)
class Recent:
    """The evictions of the last hour, in the cells that answer."""

    count: int
    #: The victims that did not go.
    failed: frozenset[str]


class Entry:
    def __init__(self, api: Api, cell: Any, server: str, action: str) -> None:
        self._context = nova_context.RequestContext(
            api.user(), api.project(), request_id=marks.request_id(), overwrite=False
        )
        cells.aim(self._context, cell)
        self._server, self._action = server, action
        objects.InstanceAction.action_start(self._context, server, action)

    def name_host(self, host: str) -> None:
        compat.note_host(self._context, self._server, self._action, host)

    def fail(self) -> None:
        _mark_failed(self._context)

    def withdraw(self) -> None:
        """Nothing was done to the server after all."""
        _withdraw(self._context)


def recent() -> Recent:
    since = timeutils.utcnow() - datetime.timedelta(seconds=CAP_WINDOW)
    found = cells.ask_all(_evictions_since, since)
    if not found:
        raise ConnectionError("no cell's database says how many servers were evicted")
    rows = [row for rows in found for row in rows]
    return Recent(len(rows), frozenset(server for server, message in rows if message))


def in_vain(cell: Any, server: str) -> list[tuple[float, str]]:
    """When and where room was made for the server since it last arrived anywhere."""
    with cells.as_admin(cell) as context:
        actions = objects.InstanceActionList.get_by_instance_uuid(context, server)
        made = [each for each in actions if each.action == marks.MAKE_ROOM_ACTION]
        if not made:
            return []
        moves = objects.MigrationList.get_by_filters(
            context, {"instance_uuid": server, "status": list(_ARRIVED)}
        )
        launched = objects.Instance.get_by_uuid(context, server, []).launched_at
        arrivals = [launched, *(each.updated_at for each in moves)]
        return [
            (action.start_time.timestamp(), compat.noted_host(event))
            for action in made
            if all(action.start_time > arrival for arrival in arrivals if arrival)
            for event in objects.InstanceActionEventList.get_by_action(
                context, action.id
            )
        ]


@db.pick_context_manager_reader
def _evictions_since(context: Any, since: datetime.datetime) -> list[Any]:
    action = models.InstanceAction
    # Of these columns only the request id has an index.
    query = db.model_query(context, action, (action.instance_uuid, action.message))
    return list(
        query.filter(
            action.request_id.startswith(marks.REQUEST_PREFIX),
            action.action == marks.EVICT_ACTION,
            action.start_time > since,
        )
    )


@db.pick_context_manager_writer
def _mark_failed(context: Any) -> None:
    _own_row(context).update({"message": "Error"})


@db.pick_context_manager_writer
def _withdraw(context: Any) -> None:
    _own_row(context).soft_delete()


def _own_row(context: Any) -> Any:
    query = db.model_query(context, models.InstanceAction)
    return query.filter_by(request_id=context.request_id)
