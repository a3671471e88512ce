"""Starts and ends maintenance, and shows how it stands, for commands and the panel.

Each function raises BadInput, Refused or Unreachable if it cannot do its work.
"""

import dataclasses
import enum
import time
from collections.abc import Collection, Sequence

from nova_uniserver import clock, conf
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import Maintenance, MaintenanceEnd, MarkStore
from nova_uniserver.cloud.marks.parking import OWNER, Parking
from nova_uniserver.cloud.marks.rolls import RollStore
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.cloud.service import COMPUTE
from nova_uniserver.exception import BadInput
from nova_uniserver.policy import migrations
from nova_uniserver.policy.migrations import Migration
from nova_uniserver.policy.recovery.drain import GONE
from nova_uniserver.policy.recovery.roll import may_reboot
from nova_uniserver.status import controls, drains
from nova_uniserver.status import hosts as fleet
from nova_uniserver.status.drains import DrainReader, HostReading
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.overview import FleetOverview
from nova_uniserver.status.servers import ServerRow, ServerStatus, ServerStatusReader

#: Seconds in which a request that passed the filter before the mark claims its room.
SETTLE_TIME = 3.0
# How many servers of a host one reading examines with calls of their own.
_EXAMINED = 5


class Stage(enum.StrEnum):
    EMPTYING = "emptying"
    #: Only servers that cannot leave remain. The recovery service goes on trying.
    BLOCKED = "blocked"
    #: No server is on the host or on its way there.
    EMPTY = "empty"
    #: The maintenance is over, and its servers are brought back.
    RETURNING = "returning"


@dataclasses.dataclass(frozen=True)
class HostMaintenance:
    host: str
    stage: Stage
    mark: Maintenance
    #: The servers that have left, or in a return have come back.
    moved: int = 0
    #: The servers that keep it from being empty, the stranded ones first.
    servers: Sequence[ServerRow] = ()
    #: In a return, how many servers are still away.
    away: int = 0


def start(
    api: ComputeApi,
    hosts: Sequence[str],
    reason: str = "",
    *,
    evict: bool = False,
    author: str | None = None,
    roll: str = "",
) -> list[str]:
    """Put hosts into maintenance, and return their names. The author is the user.

    For a host that is in maintenance already, each server gets fresh tries. An operator
    takes a maintenance over from a roll, but a roll leaves that of others as it is.
    """
    names = [each.host for each in controls.services(api, hosts)]
    author = controls.signed(api, author)
    store, now = MarkStore(api), round(clock.now(), 1)
    known = store.read()
    changes: list[tuple[type, str, object]] = []
    for host in names:
        old, ended = known.maintenance.get(host), known.maintenance_ends.get(host)
        if old and roll and old.roll != roll:
            continue
        if old and old.roll and not roll and pending_reboots(api, [host]):
            raise BadInput(
                f"a roll has started its program for host {host}, which may reboot it; "
                f"wait for that, or first run `maintenance end {host}`"
            )
        # Servers that have not returned yet still belong to this host.
        earlier = old or (ended if ended and ended.bring_back else None)
        mark = Maintenance((earlier and earlier.since) or now, reason.strip(), author)
        if old and old.reason and not mark.reason and old.roll == roll:
            mark = old
        mark = dataclasses.replace(mark, evict=evict, renewed=now, roll=roll)
        controls.check_fits(mark)
        changes += [(Maintenance, host, mark), (MaintenanceEnd, host, None)]
    store.write(*changes)
    return names


def end(
    api: ComputeApi, hosts: Sequence[str], *, bring_back: bool = False, roll: str = ""
) -> list[str]:
    """End the maintenance of these hosts, and return their names.

    For one that has just ended, this begins or cancels the return of its servers.
    A roll ends only the maintenances that are still its own. A host that is parked goes
    back to parking.
    """
    store, names = MarkStore(api), list(dict.fromkeys(hosts))
    known, now = store.read(), round(clock.now(), 1)
    if roll:
        own = {host for host, mark in known.maintenance.items() if mark.roll == roll}
        names = [host for host in names if host in own]
    changes: list[tuple[type, str, object]] = []
    for host in names:
        # A host that has been removed since still has its mark.
        if not (old := known.maintenance.get(host) or known.maintenance_ends.get(host)):
            controls.services(api, [host])
            raise BadInput(f"host {host} is not in maintenance")
        parked = known.parking_stage(host).may_be_off
        if parked or (isinstance(old, Maintenance) and old.roll == OWNER):
            if not any(s.host == host and s.binary == COMPUTE for s in api.services()):
                changes.append((Parking, host, None))
            elif isinstance(old, Maintenance) and old.roll == OWNER:
                raise BadInput(
                    f"host {host} is held by parking; run `power wake {host}`"
                )
            else:
                held = Maintenance(now, OWNER, renewed=now, roll=OWNER)
                changes.append((Maintenance, host, held))
                continue
        begun = isinstance(old, MaintenanceEnd) and (old.bring_back or old.cancelled)
        cancelled = begun and not bring_back
        ended = MaintenanceEnd(old.since or now, now, bring_back, cancelled)
        changes += [(MaintenanceEnd, host, ended), (Maintenance, host, None)]
    store.write(*changes)
    return names


def pending_reboots(api: ComputeApi, hosts: Sequence[str]) -> list[str]:
    """Return those of these hosts that a roll's program may be about to reboot."""
    rolls, now = RollStore(api).read(), clock.now()
    return [h for h in hosts if any(may_reboot(t, now) for t in rolls.turns_of(h))]


class Progress:
    """Reads how each maintenance stands. Keep one for as long as you poll.

    Some obstacles and the scheduler's words for a refusal cost calls for each server.
    Each reading learns them for a few more servers of a host, and remembers them.
    """

    def __init__(self, overview: FleetOverview) -> None:
        self._api, self._options = overview.api, overview.options
        #: As of the last reading.
        self.marks, self._hosts = overview.marks, overview.hosts
        self._priorities = conf.priority.settings(self._options)
        self._readers: dict[str, DrainReader] = {}
        self._rules: dict[str, str | None] = {}
        self._examined = self._allowance = 0

    def read(
        self,
        hosts: Collection[str] | None = None,
        *,
        refresh: bool = True,
        examine: bool = True,
    ) -> list[HostMaintenance]:
        """Return the maintenances and returns of these hosts, or of all.

        Without refresh, the marks and the hosts' services are those last read. Without
        examine, no server costs a call.
        """
        self._examined = _EXAMINED if examine else 0
        if refresh:
            self.marks = MarkStore(self._api).read()
            self._hosts = fleet.hosts(self._api, self.marks)
        found = [
            self._emptying(host, mark)
            for host, mark in self.marks.maintenance.items()
            if (mark.roll != OWNER if hosts is None else host in hosts)
        ]
        found += [
            self._returning(host, ended)
            for host, ended in self.marks.maintenance_ends.items()
            if ended.bring_back and host not in self.marks.maintenance
            if hosts is None or host in hosts
        ]
        return sorted(found, key=lambda each: each.host)

    def _emptying(self, name: str, mark: Maintenance) -> HostMaintenance:
        host = self._hosts.get(name)
        if host and host.alive:
            rows, moved, busy = self._leaving(host)
        else:
            servers = (s for s in self._api.servers_on(name) if s.state not in GONE)
            why = "its host is down"
            rows = [self._row(each, ServerStatus.STRANDED, why) for each in servers]
            moved, busy = 0, False
        if not (rows or busy):
            # In this order, a server that takes over a hold is seen as one of the two.
            busy = bool(host and self._has_hold(host))
            rows = [
                self._row(each, ServerStatus.WAITING, "it is on its way to the host")
                for each in drains.allocated_servers(self._api, name)
            ]
        busy |= 0 <= self.marks.read_at - mark.renewed < SETTLE_TIME
        stage = Stage.BLOCKED if rows else Stage.EMPTY
        if busy or any(row.status is not ServerStatus.STRANDED for row in rows):
            stage = Stage.EMPTYING
        rows.sort(key=lambda row: (list(ServerStatus).index(row.status), -row.priority))
        return HostMaintenance(name, stage, mark, moved, rows)

    def _leaving(self, host: HostOverview) -> tuple[list[ServerRow], int, bool]:
        """Return the servers that remain, how many have left, and whether any moves."""
        reader = self._reader()
        reading = reader.read(host.name, host.state, host.summary, clock.now())
        if not reading.busy:
            # An obstacle that no list shows may be why nothing moves.
            unknown = [s for s in reading.views.values() if not reader.has_inspected(s)]
            if sum(map(reader.inspect, unknown[: self._examined])):
                reading = reader.read(host.name, host.state, host.summary, clock.now())
        self._allowance = self._examined
        status = ServerStatusReader(self._api, self.marks, self._hosts, self._options)
        rows, moved = status.leaving(host, reading, self._refusal)
        rows = [self._with_notice(each) for each in rows]
        return [*rows, *self._revertible(reading)], moved, reading.busy

    def _with_notice(self, row: ServerRow) -> ServerRow:
        notice = self.marks.notices.get(row.server.id)
        if not notice or row.status is not ServerStatus.WAITING:
            return row
        if notice.is_over(row.server.notice, clock.now()):
            return row
        until = time.strftime("%H:%M:%SZ", time.gmtime(notice.not_before))
        why = f"its notice has promised it time until {until}"
        return dataclasses.replace(row, reason=why)

    def _revertible(self, reading: HostReading) -> list[ServerRow]:
        """Return the servers that others have resized away, and may yet send back."""
        resized = {
            each.server
            for each in reading.departures
            if each.status in migrations.UNCONFIRMED
            and not self._reader().is_ours(each)
            if each == reading.last_migration(each.server)
        }
        why = "its resize awaits confirmation, and its old disks are on the host"
        return [
            self._row(
                each, ServerStatus.WAITING if each.task else ServerStatus.STRANDED, why
            )
            for each in map(self._api.server, sorted(resized - reading.views.keys()))
            if each and (each.task or each.state == "resized")
        ]

    def _has_hold(self, host: HostOverview) -> bool:
        """Return whether an eviction is making room on the host for a server."""
        consumers = PlacementApi(self._api.access).consumers(host.provider)
        return any(map(marks.is_hold_id, consumers))

    def _returning(self, host: str, ended: MaintenanceEnd) -> HostMaintenance:
        found = drains.moved_servers(
            self._api, host, ended.since, self.marks.user or ""
        )
        mark, away = Maintenance(ended.since), len(found.away)
        return HostMaintenance(host, Stage.RETURNING, mark, len(found.back), away=away)

    def _reader(self) -> DrainReader:
        """Return the reader for the recovery service's user, which may come later."""
        if (user := self.marks.user or "") not in self._readers:
            environment = conf.auth.environment(self._options)
            self._readers[user] = DrainReader(
                self._api, self._priorities, environment, user, brief=True
            )
        return self._readers[user]

    def _refusal(self, migration: Migration) -> str | None:
        if migration.uuid not in self._rules and self._allowance:
            self._allowance -= 1
            if (rule := self._reader().refusal(migration)) != drains.PENDING:
                self._rules[migration.uuid] = rule
        return self._rules.get(migration.uuid)

    def _row(self, server: Server, status: ServerStatus, reason: str) -> ServerRow:
        return ServerRow(server, server.rank(self._priorities).priority, status, reason)
