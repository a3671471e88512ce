"""Which servers are evicted, wait for their rescue or are stranded. It only reads."""

import collections
import dataclasses
import enum
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud import marks, times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.features import FeatureReader
from nova_uniserver.cloud.marks.aggregate import Marks
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.recovery import drain, evacuation
from nova_uniserver.policy.recovery.evacuation import EvacuationNeed
from nova_uniserver.status.evacuees import EvacueeReader
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.room import Room

_SHELVED = ("shelved", "shelved_offloaded")
_ARRIVED = ("completed", "confirmed", "finished", "done")
_FAILED = ("error", "failed", "cancelled")

Migration = Mapping[str, Any]


class ServerStatus(enum.StrEnum):
    STRANDED = "stranded"
    WAITING = "waiting"
    MOVING = "moving"
    EVICTED = "evicted"


@dataclasses.dataclass(frozen=True)
class ServerRow:
    server: Server
    priority: int
    status: ServerStatus
    reason: str


class ServerList:
    def __init__(
        self,
        compute: ComputeApi,
        board: Marks,
        hosts: Mapping[str, HostOverview],
        options: cfg.ConfigOpts,
    ) -> None:
        self._compute, self._board, self._hosts = compute, board, hosts
        self._priorities = conf.priority.settings(options)
        self._environment = conf.auth.environment(options)
        self._features = FeatureReader(compute)
        self._drain = conf.drain.settings(options)
        self._evacuation = conf.evacuation.settings(options)

    def evicted(self) -> Iterator[ServerRow]:
        for state in _SHELVED:
            for server in self._compute.servers({"vm_state": state}):
                records = list(self._compute.actions(server.id))
                shelve = next((r for r in records if r["action"] == "shelve"), None)
                if shelve and shelve["user_id"] in our_users(self._board, records):
                    until = "it is unlocked" if server.locked else "there is room"
                    when = shelve["start_time"][:19]
                    yield self._entry(
                        server, ServerStatus.EVICTED, f"since {when}Z, until {until}"
                    )

    def departures(self, hosts: Iterable[HostOverview]) -> dict[str, list[Migration]]:
        """By host, the migrations since it left Reliable. Newest first."""
        since = {h.name: h.summary.since for h in hosts if h.summary and h.draining}
        found = collections.defaultdict[str, list[Migration]](list)
        if since:
            start = time.strftime(
                "%Y-%m-%dT%H:%M:%SZ", time.gmtime(min(since.values()))
            )
            for each in self._compute.migrations(**{"changes-since": start}):
                began = times.seconds(each["created_at"])
                # Nova keeps whole seconds.
                if began + 1 >= since.get(each["source_compute"], began + 2):
                    found[each["source_compute"]].append(each)
        return found

    def on_draining(
        self,
        host: HostOverview,
        servers: Iterable[Server],
        departures: Sequence[Migration],
    ) -> list[ServerRow]:
        """As the host's own drain judges them, from what the API shows."""
        state, found = host.status.state, []
        for server in servers:
            rank = server.rank(self._priorities)
            if server.state not in drain.GONE and drain.must_leave(rank, state):
                own = [
                    each for each in departures if each["instance_uuid"] == server.id
                ]
                found.append(self._entry(server, *self._status(host, server, own)))
        return found

    def on_dead(self, host: HostOverview) -> Iterator[ServerRow]:
        evacuees = EvacueeReader.read_only(
            self._compute,
            self._priorities,
            self._board.user,
            self._environment,
            thorough=True,
        )
        dead = [each.name for each in self._hosts.values() if each.fenced]
        down = [each.name for each in self._hosts.values() if not each.usable]
        room = Room(PlacementApi(self._compute.access), down)
        if host.recovery:
            found = evacuees.of(host.name, host.recovery)
        else:
            found = evacuees.of_living(host.name)
        for each in found:
            verdict = evacuation.judge(each.case, dead, time.time(), self._evacuation)
            status, reason = (
                ServerStatus.WAITING,
                "its turn to be evacuated has not come",
            )
            if each.unreadable:
                status = ServerStatus.STRANDED
                reason = f"its history cannot be read: {each.unreadable}"
            elif verdict.need is EvacuationNeed.NOTHING:
                continue
            elif verdict.need is EvacuationNeed.STRAND:
                status, reason = ServerStatus.STRANDED, verdict.reason
            elif verdict.need in (EvacuationNeed.SCHEDULING, EvacuationNeed.STARTING):
                status, reason = ServerStatus.MOVING, "it is being evacuated"
            elif not host.fenced:
                reason = "its host is down, but is not fenced"
            elif host.paused_until:
                reason = "its host is paused"
            elif evacuation.postponed(each.case):
                reason = "Neutron, Cinder or Ceph did not answer its new host"
            elif (
                not room.hosts(each.server)
                if evacuation.waits_for_free_room(each.case)
                else evacuation.spoiled(each.case)
                and evacuation.found_no_room(each.case)
            ):
                status, reason = ServerStatus.STRANDED, evacuation.refusal(each.case)
            yield self._entry(each.server, status, reason)

    def _status(
        self, host: HostOverview, server: Server, moves: Sequence[Migration]
    ) -> tuple[ServerStatus, str]:
        if host.status.dry_run:
            return ServerStatus.WAITING, "its host is in a dry run"
        last = moves[0] if moves else None
        if server.task and last and last["status"] not in (*_ARRIVED, *_FAILED):
            return (
                ServerStatus.MOVING,
                f"to {last['dest_compute'] or 'a host yet to be found'}",
            )
        failures = sum(each["status"] in _FAILED for each in moves)
        why = "no Reliable host has room for it and passes Nova's checks"
        if last and last["dest_compute"]:
            why = f"its migration to {last['dest_compute']} failed"
        tries = drain.Tries(None, failures, 0, float(bool(failures)), why)
        nowhere = not any(
            each.usable and (each.status.state is State.RELIABLE or each.status.dry_run)
            for each in self._hosts.values()
        )
        for step in drain.plan(
            host.status.state,
            [self._as_drained(server, moves)],
            {server.id: tries},
            0,
            dataclasses.replace(self._drain, **_drain_switches(host)),
            nowhere_to_go=nowhere,
            paused=bool(host.paused_until),
        ):
            if step.action is drain.DrainAction.STRAND:
                return ServerStatus.STRANDED, step.reason
            if step.action is drain.DrainAction.WAIT:
                return ServerStatus.WAITING, step.reason
        return ServerStatus.WAITING, "its turn to move has not come"

    def _as_drained(
        self, server: Server, moves: Sequence[Migration]
    ) -> drain.DrainServer:
        has = self._features.read(server)
        live, cold = drain.obstacles(server.state, has, self._environment)
        unplugged = sum(
            each["migration_type"] == "live-migration" and each["status"] in _FAILED
            for each in moves
            if each["dest_compute"] and has.direct_ports
        )
        return drain.DrainServer(
            server.id,
            server.name,
            server.rank(self._priorities),
            server.flavor["ram"] / 1024,
            locked=server.locked,
            task=server.task or drain.PASSING.get(server.state),
            live_obstacle=live,
            cold_obstacle=cold,
            unplugged=unplugged,
        )

    def _entry(self, server: Server, status: ServerStatus, reason: str) -> ServerRow:
        return ServerRow(server, server.rank(self._priorities).priority, status, reason)


def moved(departures: Iterable[Migration]) -> int:
    return len({m["instance_uuid"] for m in departures if m["status"] in _ARRIVED})


def _drain_switches(host: HostOverview) -> dict[str, Any]:
    return conf.shared.drain_switches(host.summary.settings if host.summary else {})


def our_users(board: Marks, actions: Iterable[Mapping[str, Any]]) -> set[str]:
    """Only we can write the two actions, so they name us where the board does not."""
    own = (marks.EVICT_ACTION, marks.MAKE_ROOM_ACTION)
    users = {each["user_id"] for each in actions if each["action"] in own}
    return users | {board.user} if board.user else users
