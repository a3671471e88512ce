"""Gives up the recovery service's live migrations whose request has been lost.

Nova leaves such a server MIGRATING, and checks no task when a request arrives after
all. So only the source can make a retry safe. It first marks the request's action,
which outlasts a kill, and then clears the task. It refuses a marked request for good.
"""

import math
from typing import Any, NamedTuple

from nova import objects
from oslo_config import cfg

from nova_uniserver import clock
from nova_uniserver.cloud import records
from nova_uniserver.compat import libraries
from nova_uniserver.compute.collaborator import Collaborator
from nova_uniserver.compute.migration.interrupted import source_guest
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.migrations import ACCEPTED, LIVE, Migration
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.repair import live_migrations
from nova_uniserver.policy.repair.live_migrations import MIGRATING, Ending, SourceGuest
from nova_uniserver.reporting.events import Kind

#: The failed event that marks an action as given up.
MARK = "uniserver_give_up"
# Seconds for which a host goes on polling once it is Reliable and idle, and after its
# last migration. The members of an affinity group follow that one for an hour.
_AFTERMATH, _AFTER_MIGRATION = 300.0, 3900.0
# Seconds between two checks of a task that a late request may clear.
_TASK_INTERVAL = 1.0
# How many of a server's newest requests are searched for the mark.
_RECENT = 3


class _OpenRequest(NamedTuple):
    """A MIGRATING server's request. Its wait starts again if any of this changes."""

    request: str
    move: Migration | None
    #: When the server last changed. The API sets a task before it records the action.
    changed: Any


class LostRequests(Collaborator):
    def __init__(self, manager: Any) -> None:
        super().__init__(manager)
        #: By server, with the seconds waited.
        self._pending: dict[str, tuple[_OpenRequest, float]] = {}
        self._last_poll, self._last_trouble = clock.monotonic(), -math.inf

    def given_up(self, server: str, request: str = "") -> set[str]:
        """Return which of the server's newest requests, and this one, are marked."""
        requests = records.migration_requests(self._context, server)
        return {
            each.request_id
            for age, each in enumerate(requests)
            if each.message and (age < _RECENT or each.request_id == request)
            if any(s.event == MARK for s in records.steps(self._context, each))
        }

    def mark_newest(self, server: str) -> None:
        """Mark the server's newest request as given up, if it is ours."""
        if request := self._our_request(server):
            self._mark(server, request)

    def run(self) -> float | None:
        """Give up the lost requests. Return the seconds to the next poll, if any."""
        manager, interval = self._manager, self._settings.retry_interval
        if exposed := manager.outgoing.restore_tasks():
            interval = min(interval, _TASK_INTERVAL)
        filters = {"host": self._host, "task_state": MIGRATING, "deleted": False}
        found = objects.InstanceList.get_by_filters(self._context, filters)
        now = clock.monotonic()
        # What has kept this host from the conductor has held up the request too.
        elapsed = min(now - self._last_poll, 2 * self._settings.retry_interval)
        before, self._last_poll = self._pending, now
        self._pending = {}
        for instance in found:
            if pending := self._observe(instance):
                last, waited = before.get(instance.uuid, (None, 0.0))
                waited = waited + elapsed if pending == last else 0.0
                self._pending[instance.uuid] = pending, waited
                if why := self._judge(instance, pending, waited):
                    self._give_up(instance.uuid, pending, why)
        assert manager.agent is not None
        if (
            found
            or exposed
            or manager.agent.summary().status.state is not State.RELIABLE
        ):
            self._last_trouble = now
        if now - self._last_trouble < _AFTERMATH:
            return interval
        moves = records.migrations(self._context, 1, source_compute=self._host)
        ages = (clock.now() - records.migration_facts(each).updated for each in moves)
        return _AFTERMATH if any(age < _AFTER_MIGRATION for age in ages) else None

    def _observe(self, instance: Any) -> _OpenRequest | None:
        """Return the server's request, if it is ours and nothing here works on it."""
        manager, server = self._manager, instance.uuid
        if (instance.host, instance.task_state) != (self._host, MIGRATING):
            return None
        if manager.outgoing.is_moving(server) or server in manager.interrupted.open:
            return None
        if not (request := self._our_request(server)):
            return None
        move = records.last_move(self._context, server)
        from_here = move and (move.kind, move.source) == (LIVE, self._host)
        return _OpenRequest(request, move if from_here else None, instance.updated_at)

    def _judge(
        self, instance: Any, pending: _OpenRequest, waited: float
    ) -> Reason | None:
        up = source_guest(self._manager, instance) is SourceGuest.UP
        timeout = libraries.rpc_timeout(cfg.CONF)
        return live_migrations.lost_request(
            pending.move, waited, clock.now(), timeout, guest_up=up
        )

    def _give_up(self, server: str, pending: _OpenRequest, why: Reason) -> None:
        if not self._manager.outgoing.bar(server, pending.request):
            return
        self._mark(server, pending.request)
        instance = records.instance(self._context, server)
        # If the conductor has just come to it, the refusal makes that clear the task.
        if not instance or self._observe(instance) != pending:
            return
        if pending.move and pending.move.status == ACCEPTED:
            if not (migration := records.migration(self._context, pending.move.id)):
                return
            try:
                records.set_status(migration, "error")
            finally:
                # A write that seems to fail may still take effect.
                self._manager.interrupted.adopt(migration, Ending.BROKEN)
        else:
            instance.task_state = None
            instance.save(expected_task_state=[MIGRATING])
        text = f"gives up the migration of server {server}, because {why}"
        self._executor.report(Kind.INTERRUPTED, text, server, reason=why.code)

    def _our_request(self, server: str) -> str | None:
        newest = records.migration_requests(self._context, server)[:1]
        return next(
            (a.request_id for a in newest if a.user_id in self._manager.users), None
        )

    def _mark(self, server: str, request: str) -> None:
        about = records.in_request(self._context, request)
        objects.InstanceActionEvent.event_start(about, server, MARK)
        records.fail_step(about, server, MARK, "the request was lost")
