"""Which servers are evicted, wait to be moved or are stranded. It only reads."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud import marks, times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import Marks
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.policy import migrations
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.migrations import Migration
from nova_uniserver.policy.recovery import drain, evacuation
from nova_uniserver.policy.recovery.evacuation import EvacuationNeed, Progress
from nova_uniserver.status.drains import DrainReader, HostReading
from nova_uniserver.status.evacuees import EvacueeReader
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.room import Room

_SHELVED = ("shelved", "shelved_offloaded")


class ServerStatus(enum.StrEnum):
    STRANDED = "stranded"
    WAITING = "waiting"
    MOVING = "moving"
    EVICTED = "evicted"


_STATUSES = {
    Progress.STRANDED: ServerStatus.STRANDED,
    Progress.MOVING: ServerStatus.MOVING,
    Progress.SLOW: ServerStatus.MOVING,
}


@dataclasses.dataclass(frozen=True)
class ServerRow:
    server: Server
    priority: int
    status: ServerStatus
    reason: str
    #: It is in no danger, and only has to leave for a maintenance.
    planned: bool = False


class ServerStatusReader:
    def __init__(
        self,
        compute: ComputeApi,
        stored: Marks,
        hosts: Mapping[str, HostOverview],
        options: cfg.ConfigOpts,
    ) -> None:
        self._compute, self._stored, self._hosts = compute, stored, hosts
        self._priorities = conf.priority.settings(options)
        self._environment = conf.auth.environment(options)
        user = stored.user or ""
        self._reader = DrainReader(compute, self._priorities, self._environment, user)
        self._drain = conf.drain.settings(options)
        self._evacuation = conf.evacuation.settings(options)

    def shelved(self) -> Iterator[Server]:
        """Yield all shelved servers, whoever has shelved them."""
        for state in _SHELVED:
            yield from self._compute.servers({"vm_state": state})

    def evicted(self, among: Iterable[Server] | None = None) -> Iterator[ServerRow]:
        """Yield the servers that we have shelved. Each shelved one costs a call."""
        for server in self.shelved() if among is None else among:
            records = self._compute.actions_if_any(server.id)
            shelve = next((r for r in records if r["action"] == "shelve"), None)
            if shelve and shelve["user_id"] in our_users(self._stored, records):
                until = "it is unlocked" if server.locked else "there is room"
                when = shelve["start_time"][:19]
                yield self._row(
                    server, ServerStatus.EVICTED, f"since {when}Z, until {until}"
                )

    def on_draining(self, host: HostOverview) -> tuple[list[ServerRow], int]:
        """Return the servers that must leave the host, and how many have left it."""
        reading = self._reader.read(host.name, host.state, host.summary, clock.now())
        return self.leaving(host, reading, self._reader.refusal)

    def leaving(
        self,
        host: HostOverview,
        reading: HostReading,
        refusal: Callable[[Migration], str | None],
    ) -> tuple[list[ServerRow], int]:
        """Return the same from a reading. Refusal names the scheduler's rule."""
        # Nova keeps whole seconds.
        since = (host.draining_since or 0) - 1
        departures = [each for each in reading.departures if each.created >= since]
        history = {
            each.id: _tries(each, host, reading, departures, refusal)
            for each in reading.servers
        }
        draining = drain.DrainingHost(
            host.name,
            host.state,
            reading.servers,
            history,
            paused=bool(host.paused_until),
            storage_lost=host.storage_lost,
            no_reliable_host=not any(
                h.usable and (h.status.state is State.RELIABLE or h.status.dry_run)
                for h in self._hosts.values()
            ),
            in_maintenance=bool(host.maintenance),
        )
        planned = drain.plan(draining, clock.now(), self._drain)
        steps = {each.server.id: each for each in planned}
        rows = [
            self._row(
                reading.views[server.id],
                *_drain_status(host, server, steps.get(server.id), reading),
                planned=draining.is_planned(server),
            )
            for server in reading.servers
            if server.id in steps or draining.must_lose(server)
        ]
        arrived = {e.server for e in departures if e.status in migrations.ARRIVED}
        return rows, len(arrived)

    def on_dead(self, host: HostOverview) -> Iterator[ServerRow]:
        """Yield the servers of a dead host, as the recovery service judges them."""
        evacuees = EvacueeReader(
            self._compute,
            self._priorities,
            self._environment,
            user=self._stored.user,
            thorough=True,
        )
        dead = [each.name for each in self._hosts.values() if each.fenced]
        down = [each.name for each in self._hosts.values() if not each.usable]
        room = Room(PlacementApi(self._compute.access), down)
        if host.recovery:
            found = evacuees.of(host.name, host.recovery)
        else:
            found = evacuees.of_living(host.name)
        now, settings = clock.now(), self._evacuation
        wait = evacuation.host_obstacle(
            fenced=host.fenced, paused=bool(host.paused_until)
        )
        for each in found:
            case, server = each.case, each.server
            verdict = evacuation.judge(case, dead, now, settings)
            if each.unreadable:
                text = f"its history cannot be read: {each.unreadable}"
                yield self._row(server, ServerStatus.STRANDED, text)
            elif wait and verdict.need.awaits_try:
                yield self._row(server, ServerStatus.WAITING, wait.text)
            elif verdict.need is not EvacuationNeed.NOTHING:
                due = evacuation.due(
                    case, bool(room.hosts(server)), False, now, settings
                )
                progress, why = evacuation.progress(
                    case, verdict, now, settings, is_due=due
                )
                status = _STATUSES.get(progress, ServerStatus.WAITING)
                text, blocked = why.text, host.recovery and host.recovery.blocked
                if blocked and progress is evacuation.Progress.QUEUED:
                    # Only the recovery service can read Ceph.
                    text = "its host is only blocklisted, so it moves if all its disks"
                    text += " are in that Ceph cluster; an alert says if they are not"
                yield self._row(server, status, text)

    def _row(
        self, server: Server, status: ServerStatus, reason: str, planned: bool = False
    ) -> ServerRow:
        priority = server.rank(self._priorities).priority
        return ServerRow(server, priority, status, reason, planned)


def _tries(
    server: drain.DrainServer,
    host: HostOverview,
    reading: HostReading,
    departures: Sequence[Migration],
    refusal: Callable[[Migration], str | None],
) -> drain.Tries:
    """Return the server's tries, as far as Nova's records show them."""
    tries, since = drain.Tries(), 0.0
    if host.maintenance:
        since = math.floor(host.maintenance.renewed)
        changed = times.seconds(reading.views[server.id].updated)
        tries = drain.Tries(busy_since=max(since, changed))
    own = [m for m in departures if m.server == server.id and m.created >= since]
    if not (failed := [each for each in own if each.status in migrations.FAILED]):
        return tries
    rule = None if failed[0].destination else refusal(failed[0])
    why = drain.why_it_stayed(server, failed[0], tries, rule)
    return dataclasses.replace(
        tries, failures=len(failed), not_before=math.inf, last_failure=why
    )


def _drain_status(
    host: HostOverview,
    server: drain.DrainServer,
    step: drain.DrainStep | None,
    reading: HostReading,
) -> tuple[ServerStatus, str]:
    if host.status.dry_run and not host.maintenance:
        return ServerStatus.WAITING, "its host is in a dry run"
    if step and step.action is drain.DrainAction.STRAND:
        return ServerStatus.STRANDED, step.reason.text
    if server.move and (last := reading.last_migration(server.id)):
        return ServerStatus.MOVING, f"to {last.destination or 'a host yet to be found'}"
    if step and step.action is drain.DrainAction.WAIT:
        return ServerStatus.WAITING, step.reason.text
    return ServerStatus.WAITING, "its turn to move has not come"


def our_users(stored: Marks | None, actions: Iterable[Mapping[str, Any]]) -> set[str]:
    """Return our user in the marks, and those of the actions that only we write."""
    own = (marks.EVICT_ACTION, marks.MAKE_ROOM_ACTION)
    users = {each["user_id"] for each in actions if each["action"] in own}
    return users | {stored.user} if stored and stored.user else users
