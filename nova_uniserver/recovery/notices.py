"""The recovery service's notices: before a drain, and after an evacuation or a restart.

It also removes every notice that does not apply, whoever wrote it. The deadline of a
drain's notice is a mark in our aggregate, where a successor finds it and no tenant can
write. The scheduler gives the notices of evictions.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from nova_uniserver import clock
from nova_uniserver.cloud import notices as metadata
from nova_uniserver.cloud import times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.marks.aggregate import Marks, MarkStore
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy import notices
from nova_uniserver.policy.notices import Notice, NoticeSettings, PastAction
from nova_uniserver.policy.recovery import drain
from nova_uniserver.policy.recovery.drain import DrainingHost, DrainStep
from nova_uniserver.policy.recovery.restore import Requester
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status import notices as status


def waiting_newcomers(compute: ComputeApi, placement: PlacementApi) -> set[str]:
    """Return the servers whose room is held on a host where victims wait.

    If that cannot be read, none is known.
    """
    found: set[str] = set()
    with contextlib.suppress(Refused, Unreachable):
        victims = compute.servers({"task_state": notices.TASK})
        hosts = {each.host for each in victims if each.host}
        for provider in filter(None, map(compute.provider_of, hosts)):
            notes = (holds.read(placement, c) for c in placement.consumers(provider))
            found.update(note.newcomer for note in notes if note)
    return found


@dataclasses.dataclass
class NoticeUpkeep:
    """Writes the notices of what has happened, and removes those that do not apply."""

    compute: ComputeApi
    placement: PlacementApi
    mark_store: MarkStore
    executor: Executor

    def __post_init__(self) -> None:
        #: By server, when to check it although it has not changed.
        self._due: dict[str, float] = {}
        #: By server, the last notice. It is not repeated if the owner deletes it.
        self._given: dict[str, Notice] = {}

    def check_soon(self, servers: Iterable[str]) -> None:
        """Check these servers in the next round. Any thread may call this."""
        self._due.update(dict.fromkeys(servers, 0.0))

    def run(self, changed: Iterable[Server]) -> None:
        """Check the servers that are due, and the changed ones that need it."""
        now = clock.now()
        self._given = {
            server: each
            for server, each in self._given.items()
            if now < each.not_before + notices.KEPT
        }
        self.check_soon(
            [
                each.id
                for each in changed
                if each.notice
                or each.wants_notices
                or notices.has_our_task(each.state, each.task)
            ]
        )
        for server in [s for s, due in self._due.copy().items() if due <= now]:
            del self._due[server]
            again: float | None = now
            try:
                again = self._check(server, now)
            except (Refused, Unreachable) as error:
                events.LOG.warning("Cannot check the notice of %s: %s", server, error)
            finally:
                if again is not None:
                    self._due.setdefault(server, again)

    def _check(self, server_id: str, now: float) -> float | None:
        """Make the server's notice true. Return when to check it again, if ever."""
        server = self.compute.server(server_id)
        if server and notices.has_our_task(server.state, server.task):
            self._end_abandoned_wait(server)
            return now
        # The end of a task or of a state is a change.
        if not server or server.task or server.state not in notices.WRITABLE:
            return None
        actions = self._actions(server)
        if notices.eviction_begins(actions, now):
            return now
        notice = None
        if server.wants_notices:
            notice = notices.afterwards(actions, now, runs=server.running)
        if notice:
            deleted = not server.notice and self._given.get(server.id) == notice
            up_to_date = deleted or notice.is_shown(server.notice)
        else:
            up_to_date = not server.notice
        if not (up_to_date or self._is_taken_over(server)):
            if notice:
                status.give(self.compute, self.executor, server, notice)
                self._given[server.id] = notice
            else:
                self.executor.write(lambda: metadata.remove(self.compute, server.id))
        return notice.not_before + notices.KEPT if notice else None

    def _is_taken_over(self, server: Server) -> bool:
        """Return whether a drain has a notice for it, or it has changed meanwhile."""
        mark = self.mark_store.read().notices.get(server.id)
        if mark and mark.host == server.host:
            return True
        now = self.compute.server(server.id)
        return not now or bool(now.task) or now.notice != server.notice

    def _end_abandoned_wait(self, server: Server) -> None:
        """Clear the task of a victim whose scheduler was killed during its wait.

        A victim has an allocation only once the hold of its eviction has ended.
        """
        if not self.placement.claim(server.id):
            return
        if self.compute.server(server.id) == server:
            label = events.server_label(server.name, server.id)
            self.executor.run(
                functools.partial(self.compute.reset_state, server.id),
                Kind.RESET,
                "reset",
                f"{label}, because the eviction for which it waited was broken off",
                server.id,
                reason="notice_abandoned",
            )

    def _actions(self, server: Server) -> list[PastAction]:
        us = self.compute.user()
        return [
            PastAction(
                each["action"],
                Requester.US if each["user_id"] == us else Requester.SOMEONE,
                times.seconds(each["start_time"]),
                each["request_id"],
                failed=bool(each["message"]),
            )
            for each in self.compute.actions_if_any(server.id)
        ]


@dataclasses.dataclass
class DrainNotices:
    """Gives notice before a drain moves a server, in the thread of the drains."""

    upkeep: NoticeUpkeep
    settings: NoticeSettings

    def __post_init__(self) -> None:
        self._executor, self._store = self.upkeep.executor, self.upkeep.mark_store
        #: The marks as they were last polled, which costs no call.
        self._polled: Marks | None = None
        #: The marks by server, once this round has needed them.
        self._marks: dict[str, Notice] | None = None
        #: By server, the ID of its last notice, which is not repeated.
        self._written: dict[str, str] = {}

    def begin_round(self, hosts: Collection[str], polled: Marks | None) -> None:
        """Withdraw the notices of all hosts but these, which are being drained."""
        self._polled, self._marks = polled, None
        try:
            self._withdraw(lambda _, mark: mark.host not in hosts)
        except (Refused, Unreachable) as error:
            events.LOG.warning("Cannot withdraw the notices of drains: %s", error)

    def hold_back(
        self,
        host: DrainingHost,
        steps: Sequence[DrainStep],
        views: Mapping[str, Server],
    ) -> list[DrainStep]:
        """Give notice of the departures, and return the steps that may be taken now."""
        departures = [
            step
            for step in steps
            if step.action in drain.DEPARTURES and views[step.server.id].wants_notices
        ]
        leaving = notices.leaving(host, steps)
        try:
            self._withdraw(lambda s, mark: mark.host == host.name and s not in leaving)
            waiting = self._give(host.name, departures, views)
        except (Refused, Unreachable) as error:
            # Only a server that was promised time depends on its notice.
            events.LOG.warning("Cannot give the notices of %s: %s", host.name, error)
            servers = (views[step.server.id] for step in departures)
            waiting = {each.id for each in servers if self._promise(each)}
        return notices.hold_back(steps, waiting)

    def _give(
        self, host: str, departures: Sequence[DrainStep], views: Mapping[str, Server]
    ) -> set[str]:
        """Write the notices that are new, and return the servers that still wait."""
        now, due = clock.now(), {}
        for step in departures:
            view = views[step.server.id]
            mark, end = self._read().get(view.id), now + self._promise(view)
            due[view.id] = notices.for_departure(
                step, host, mark, metadata.new_id(), end
            )
        # The deadline is stored first, so that no successor starts the wait anew.
        self._save(due)
        for server, notice in due.items():
            view = views[server]
            if self._written.get(server) == notice.id or notice.is_shown(view.notice):
                continue
            try:
                given = status.give(self.upkeep.compute, self._executor, view, notice)
            except Refused as error:
                # The fault may be this server's alone, so its deadline still counts.
                events.LOG.warning("Cannot give notice to %s: %s", server, error)
                continue
            if not given:
                due[server] = dataclasses.replace(notice, not_before=now)
            self._written[server] = notice.id
        self._save(due)
        return {s for s, each in due.items() if not each.is_over(views[s].notice, now)}

    def _promise(self, server: Server) -> float:
        limit = self.settings.max_seconds
        return notices.promise(server.extra_specs, limit, runs=server.running)

    def _withdraw(self, is_obsolete: Callable[[str, Notice], bool]) -> None:
        polled = self._polled
        if polled and any(is_obsolete(*each) for each in polled.notices.items()):
            ended = [s for s, mark in self._read().items() if is_obsolete(s, mark)]
            self._save(dict.fromkeys(ended))
            self.upkeep.check_soon(ended)

    def _read(self) -> dict[str, Notice]:
        if self._marks is None:
            self._marks = dict(self._store.read().notices)
        return self._marks

    def _save(self, marks: Mapping[str, Notice | None]) -> None:
        new = {s: mark for s, mark in marks.items() if self._read().get(s) != mark}
        changes = [(Notice, server, mark) for server, mark in new.items()]
        if changes and self._executor.write(lambda: self._store.write(*changes)):
            for server, mark in new.items():
                if mark:
                    self._read()[server] = mark
                else:
                    del self._read()[server]
                    self._written.pop(server, None)
