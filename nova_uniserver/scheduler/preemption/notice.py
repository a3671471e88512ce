"""Gives a victim notice of its eviction, and keeps it evictable while it waits.

The deadline is in this process alone. If the scheduler is killed, the eviction does not
take place: the recovery service ends the hold, clears the task and removes the notice.
"""

import contextlib
from typing import Any

from nova import exception

from nova_uniserver import clock
from nova_uniserver.cloud import notices as metadata
from nova_uniserver.cloud import records
from nova_uniserver.cloud.server import Server
from nova_uniserver.compat import cells
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy import capabilities, notices
from nova_uniserver.policy.notices import Notice, What
from nova_uniserver.scheduler.dependencies import Dependencies
from nova_uniserver.status import notices as status

_CHANGED = (exception.InstanceUpdateConflict, exception.InstanceNotFound)
_ACTIVE = {"expected_vm_state": ["active"]}


def cut_short(deps: Dependencies, host: Any) -> None:
    """End the waits of a host's victims, whichever worker evicts them."""
    for server in deps.compute.servers({"host": host.host, "task_state": notices.TASK}):
        with cells.as_admin(deps.cells[host.cell_uuid]) as context:
            if instance := records.instance(context, server.id):
                instance.task_state = notices.TASK_DUE
                with contextlib.suppress(*_CHANGED):
                    instance.save(expected_task_state=[notices.TASK], **_ACTIVE)


class VictimNotice:
    """One victim's notice. The steps in order: set_task, give, is_over, end_wait."""

    def __init__(
        self, deps: Dependencies, cell: Any, server: Server, what: What, seconds: float
    ) -> None:
        self._deps, self._cell, self._server = deps, cell, server
        self._what, self.seconds = what, seconds
        self._notice: Notice | None = None
        #: Whether the server may have our task.
        self.has_task = False
        #: Whether Nova has failed to answer the last write of the notice.
        self._in_doubt = False

    def set_task(self) -> None:
        """Give the server our task, if it is active and has no other."""
        with cells.as_admin(self._cell) as context:
            if not (instance := records.instance(context, self._server.id)):
                return
            instance.task_state, self.has_task = notices.TASK, True
            try:
                instance.save(expected_task_state=[None], **_ACTIVE)
            except _CHANGED:
                self.has_task = False

    def give(self) -> bool:
        """Write the notice if it is wanted, and return whether the server waits."""
        if not self._server.wants_notices:
            return False
        waits = bool(self.seconds) and self.has_task
        end = clock.now() + (self.seconds if waits else 0)
        self._notice = Notice(metadata.new_id(), self._what, "room_needed", end)
        return self._write(self._notice) and waits

    def is_over(self) -> bool:
        """Return whether the time is up, acknowledged, or of no more use."""
        assert self._notice
        try:
            found = self._deps.compute.server(self._server.id)
        except (Refused, Unreachable):
            return self._notice.is_over("", clock.now())
        if not found or (found.state, found.task) != ("active", notices.TASK):
            return True
        if self._in_doubt and not self._notice.is_shown(found.notice):
            self._write(self._notice)
        return self._notice.is_over(found.notice, clock.now())

    def end_wait(self) -> bool:
        """Make the server ready for its eviction. Return False if it has been taken.

        Only a deletion or an evacuation replaces our task.
        """
        return not self.has_task or self._clear_task(shorten_name=True)

    def withdraw(self) -> None:
        """Undo all, since the server is not evicted."""
        if self.has_task:
            self._clear_task(shorten_name=False)
        if self._notice:
            # The recovery service removes it otherwise.
            with contextlib.suppress(Refused, Unreachable):
                metadata.remove(self._deps.compute, self._server.id)

    def _write(self, notice: Notice) -> bool:
        """Write the notice, and return False if Nova turns it down for good."""
        deps, self._in_doubt = self._deps, False
        try:
            return status.give(deps.compute, deps.executor, self._server, notice)
        except (Refused, Unreachable):
            self._in_doubt = True
            return True

    def _clear_task(self, *, shorten_name: bool) -> bool:
        with cells.as_admin(self._cell) as context:
            instance = records.instance(context, self._server.id)
            ours = bool(instance) and notices.has_our_task(
                instance.vm_state, instance.task_state
            )
            if ours:
                instance.task_state = None
                # Nova allows a new name in any task, and cannot shelve with a long one.
                long = len(instance.display_name or "") > capabilities.LONGEST_NAME
                if long and shorten_name:
                    instance.display_name = self._server.name
                try:
                    instance.save(
                        expected_task_state=[notices.TASK, notices.TASK_DUE], **_ACTIVE
                    )
                except _CHANGED:
                    ours = False
        self.has_task = False
        return ours
