"""Our entries in servers' lists of actions, which no API lets anybody write.

They tell an owner what happened, and tell every scheduler what the others did.
"""

import collections
import datetime
from collections.abc import Callable, Mapping
from typing import Any

import sqlalchemy
from nova import context as nova_context
from nova import objects
from oslo_utils import timeutils

from nova_uniserver.cloud import marks, records
from nova_uniserver.cloud.api import Api
from nova_uniserver.cloud.marks import charges
from nova_uniserver.compat import cells
from nova_uniserver.compat import records as compat
from nova_uniserver.compat.cells import db, models
from nova_uniserver.policy import migrations
from nova_uniserver.policy.scheduling.budget import Account
from nova_uniserver.policy.scheduling.eviction_decision import PastEvictions
from nova_uniserver.policy.scheduling.preemption import CAP_WINDOW


class ActionEntry:
    """One new entry in a server's list of actions."""

    def __init__(self, api: Api, cell: Any, server: str, action: str) -> None:
        self._context = nova_context.RequestContext(
            api.user(), api.project(), request_id=marks.request_id(), overwrite=False
        )
        cells.aim(self._context, cell)
        self._server, self._action = server, action
        objects.InstanceAction.action_start(self._context, server, action)

    def name_host(self, host: str) -> None:
        compat.note_host(self._context, self._server, self._action, host)

    def charge(self, account: Account) -> None:
        """Record which account pays for this eviction."""
        now, request = timeutils.utcnow(), self._context.request_id
        event = {
            "instance_uuid": self._server,
            "request_id": request,
            "event": self._action,
            "start_time": now,
            "finish_time": now,
            "result": "Success",
            "traceback": charges.encode(account, request),
        }
        # Nova's object would take any traceback for a failure.
        db.action_event_start(self._context, event)

    def fail(self) -> None:
        _change_own_row(self._context, lambda row: row.update({"message": "Error"}))

    def withdraw(self) -> None:
        """Delete the entry, since nothing was done to the server after all."""
        _change_own_row(self._context, lambda row: row.soft_delete())


class EvictionHistory:
    """Reads past evictions. A lost cell's count stands for an hour after its answer."""

    def __init__(self) -> None:
        self._answers: dict[str | None, tuple[datetime.datetime, list[Any]]] = {}

    def used(self, project: str) -> Mapping[Account, int]:
        """Return only the last hour's evictions, which is the quicker query."""
        return self.read(project, with_last=False).used

    def read(self, project: str, *, with_last: bool = True) -> PastEvictions:
        """Return past evictions. All other projects count as one."""
        since, now = _an_hour_ago(), timeutils.utcnow()

        # In one question, since a cell that hangs delays each for a minute.
        def query(context: Any) -> tuple[str | None, list[Any], list[Any]]:
            cell = getattr(context, "cell_uuid", None)
            rows = _evictions_since(context, since)
            return cell, rows, _last_evictions(context) if with_last else []

        if not (found := cells.query_all(query)):
            raise ConnectionError("no cell says how many servers were evicted")
        answers = self._answers | {cell: (now, rows) for cell, rows, _ in found}
        self._answers = answers
        rows = [row for read, rows in answers.values() if read >= since for row in rows]
        used = (charges.decode(note, request, project) for *_, request, note in rows)
        failed = frozenset(server for server, message, *_ in rows if message)
        last = {
            server: when.replace(tzinfo=datetime.UTC).timestamp()
            for *_, times in found
            for server, when in times
        }
        return PastEvictions(collections.Counter(used), last, failed)


def later_arrivals(cell: Any, victim: str) -> frozenset[str]:
    """Return the servers that have taken room in a victim's cell since its eviction."""
    with cells.as_admin(cell) as context:
        actions = records.actions(context, victim)
        times = [a.start_time for a in actions if a.action == marks.EVICT_ACTION]
        if not times:
            return frozenset()
        return frozenset(_arrived_since(context, max(times).replace(tzinfo=None)))


def only_project(project: str) -> bool:
    """Return whether every cell has had only this project's servers for an hour."""
    found = cells.query_briefly(_has_other_project, project, _an_hour_ago())
    return all(answer is False for answer in found)


def unused_room(cell: Any, server: str) -> list[tuple[float, str]]:
    """Return when and where room was made for it since it last arrived anywhere."""
    with cells.as_admin(cell) as context:
        actions = records.actions(context, server)
        made = [each for each in actions if each.action == marks.MAKE_ROOM_ACTION]
        if not made:
            return []
        moves = objects.MigrationList.get_by_filters(
            context, {"instance_uuid": server, "status": list(migrations.ARRIVED)}
        )
        launched = objects.Instance.get_by_uuid(context, server, []).launched_at
        arrivals = [launched, *(each.updated_at for each in moves)]
        return [
            (action.start_time.timestamp(), compat.noted_host(event))
            for action in made
            if all(action.start_time > arrival for arrival in arrivals if arrival)
            for event in records.steps(context, action)
        ]


def _an_hour_ago() -> datetime.datetime:
    now: datetime.datetime = timeutils.utcnow()
    return now - datetime.timedelta(seconds=CAP_WINDOW)


def _evictions(context: Any, *columns: Any) -> Any:
    action = models.InstanceAction
    # Of these columns only the request id has an index.
    return (
        context.session.query(action.instance_uuid, *columns)
        .select_from(action)
        .filter(
            action.request_id.startswith(marks.REQUEST_PREFIX),
            action.action == marks.EVICT_ACTION,
            action.deleted == 0,
        )
    )


@db.pick_context_manager_reader
def _evictions_since(context: Any, since: datetime.datetime) -> list[Any]:
    action, event = models.InstanceAction, models.InstanceActionEvent
    return list(
        _evictions(context, action.message, action.request_id, event.traceback)
        .outerjoin(event, event.action_id == action.id)
        .filter(action.start_time > since)
    )


@db.pick_context_manager_reader
def _last_evictions(context: Any) -> list[Any]:
    action, server = models.InstanceAction, models.Instance
    return list(
        _evictions(context, sqlalchemy.func.max(action.start_time))
        .join(server, server.uuid == action.instance_uuid)
        .filter(server.deleted == 0, action.message.is_(None))
        .group_by(action.instance_uuid)
    )


@db.pick_context_manager_reader
def _arrived_since(context: Any, since: datetime.datetime) -> list[str]:
    """Return the servers that took room. A rebuild or a move only sets launched_at."""
    server, action = models.Instance, models.InstanceAction
    asked = sqlalchemy.exists().where(
        (action.instance_uuid == server.uuid)
        & action.action.in_(("unshelve", "resize"))
        & action.message.is_(None)
        & (action.start_time >= since)
    )
    found = context.session.query(server.uuid).filter(
        server.deleted == 0,
        server.launched_at >= since,
        (server.created_at >= since) | asked,
    )
    return [uuid for (uuid,) in found]


@db.pick_context_manager_reader
def _has_other_project(context: Any, project: str, since: datetime.datetime) -> bool:
    server = models.Instance
    query = context.session.query(server.id).filter(
        server.project_id != project,
        (server.deleted == 0) | (server.deleted_at > since),
    )
    return query.first() is not None


@db.pick_context_manager_writer
def _change_own_row(context: Any, change: Callable[[Any], object]) -> None:
    query = db.model_query(context, models.InstanceAction)
    change(query.filter_by(request_id=context.request_id))
