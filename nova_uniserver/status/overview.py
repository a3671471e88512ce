"""Reads the fleet's hosts, marks and options, for the commands that show them."""

import collections
import contextlib
import functools
import logging
import socket
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud import times
from nova_uniserver.cloud.compute import MIGRATION_USERS, RECENT, ComputeApi, migration
from nova_uniserver.cloud.marks import HOLD_PROJECT, published_settings
from nova_uniserver.cloud.marks.aggregate import Marks, MarkStore, RecoveryStage
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.conf import nova, shared
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy import priority_audit
from nova_uniserver.policy.capabilities import UNPLUG_MEMORY
from nova_uniserver.policy.migrations import Migration
from nova_uniserver.policy.names import some
from nova_uniserver.policy.priority import HIGHEST, LOWEST
from nova_uniserver.status import hosts, parts, settings_in_force
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.servers import ServerRow, ServerStatus, ServerStatusReader

LOG = logging.getLogger(__name__)
_RECOVERY = {RecoveryStage.FENCING: "fencing", RecoveryStage.OFF: "fenced"}
# How many servers or hosts a sentence names.
_NAMED = 5
# Up to this many hosts, the servers of each are listed by themselves.
_FEW_HOSTS = 20


class _FleetLists(ComputeApi):
    """Answers for every host from one list of servers and one of migrations."""

    def __init__(self, api: ComputeApi, since: float | None) -> None:
        super().__init__(api.access)
        self._listed = collections.defaultdict[str | None, list[Server]](list)
        for server in api.servers({}):
            self._listed[server.host].append(server)
        self._moves: list[Migration] = []
        if since is not None:
            query = times.changes_since(since - UNPLUG_MEMORY)
            views = ComputeApi(api.access, MIGRATION_USERS).migrations(**query)
            self._moves = list(map(migration, views))

    def servers_on(self, host: str, expected: Collection[str] = ()) -> list[Server]:
        return self._listed[host]

    def departures(self, limit: int = RECENT, **filters: str) -> list[Migration]:
        host, server = filters["source_compute"], filters.get("instance_uuid")
        return [
            m for m in self._moves if m.source == host and server in (None, m.server)
        ]


class FleetOverview:
    """The fleet, judged by the services' published options, or else by nova.conf."""

    def __init__(
        self,
        api: ComputeApi,
        config_files: Sequence[str] = (),
        *,
        options: cfg.ConfigOpts | None = None,
    ) -> None:
        """Given options, it reads no file. It overrides them with the published."""
        self.api = api
        self.options = (
            conf.load(nova.files(config_files)) if options is None else options
        )
        self.marks = self._adopt_published_options()
        self.hosts = hosts.hosts(api, self.marks)
        self._servers = ServerStatusReader(api, self.marks, self.hosts, self.options)
        self._priorities = conf.priority.settings(self.options)
        if options is None:
            self._warn_of_other_rules()

    @functools.cached_property
    def troubled(self) -> list[HostOverview]:
        """The hosts that are down or draining, except those emptied on purpose."""
        found = [
            each for each in self.hosts.values() if each.draining or not each.alive
        ]
        planned = {
            each.provider
            for each in found
            if (each.maintenance or each.service.disabled) and not each.recovery
        }
        # Nova's own count of a host's servers stays as it was when the host stopped.
        with contextlib.suppress(Refused, Unreachable):
            usages = (
                PlacementApi(self.api.access).usages("MEMORY_MB") if planned else {}
            )
            empty = {
                p for p in planned & usages.keys() if not any(usages[p].used.values())
            }
            return [each for each in found if each.provider not in empty]
        return found

    def servers_by_host(self, names: Collection[str]) -> dict[str, list[Server]]:
        """Return these hosts' servers, from a few of Nova's lists and no other API."""
        found: dict[str, list[Server]] = {name: [] for name in names}
        for only in names if len(names) <= _FEW_HOSTS else [None]:
            for server in self.api.servers({"host": only} if only else {}):
                # Nova takes the filter for a pattern.
                if server.host in found and only in (None, server.host):
                    found[server.host].append(server)
        return found

    def describe_all(self) -> list[dict[str, Any]]:
        """Return the fields of all hosts, worst first, without a call for each host."""
        found = self.hosts.values()
        drains = (h.draining_since or 0 for h in found if h.draining)
        api = _FleetLists(self.api, min(drains, default=None))
        order = sorted(
            found,
            key=lambda h: (
                h.alive or bool(h.parking and not h.parking.overdue),
                not h.storage_lost,
                not h.draining,
                not h.status.blind,
                not h.status.suspect,
            ),
        )
        reader = ServerStatusReader(api, self.marks, self.hosts, self.options)
        return [self._fields(host, api, reader) for host in order]

    def describe(self, host: HostOverview) -> dict[str, Any]:
        """Return the fields of one host. Times are in seconds."""
        return self._fields(host, self.api, self._servers)

    def _fields(
        self, host: HostOverview, api: ComputeApi, reader: ServerStatusReader
    ) -> dict[str, Any]:
        servers = api.servers_on(host.name)
        summary, status = host.summary, host.status
        counts = collections.Counter(s.rank(self._priorities).priority for s in servers)
        return {
            "host": host.name,
            "service": _service(host),
            "state": summary and status.state.value,
            "since": summary and summary.since,
            "reason": summary.reason if summary else "it runs stock Nova",
            "part": (summary and summary.part) or None,
            "suspect": ", ".join(parts.suspects(host)) or None,
            "drill_ends": summary and summary.drill_ends,
            "margins": summary and status.margins.value,
            "blind": summary and status.blind,
            "dry_run": summary and status.dry_run,
            "store": status.store or None,
            "storage": host.storage,
            "paused": host.paused_until,
            "maintenance": None
            if host.held_by_parking
            else host.maintenance and host.maintenance.since,
            "rack": host.rack,
            "quarantined": host.quarantined_until,
            "servers": {
                f"priority {each}": counts[each]
                for each in range(HIGHEST, LOWEST - 1, -1)
                if counts[each]
            },
            "drain": _progress(*reader.on_draining(host)) if host.draining else None,
        }

    def servers(self, status: str | None = None) -> list[ServerRow]:
        """Return the servers that have this status, or any, with the worst first."""
        rows: list[ServerRow] = []
        if status in (None, ServerStatus.EVICTED):
            rows += self._servers.evicted()
        if status != ServerStatus.EVICTED:
            rows += self.servers_to_move()
        rows.sort(key=lambda row: (list(ServerStatus).index(row.status), -row.priority))
        return [row for row in rows if status in (None, row.status)]

    def servers_to_move(self) -> Iterator[ServerRow]:
        """Yield the servers that have to leave a host that is drained or dead."""
        for host in self.troubled:
            if host.draining:
                yield from self._servers.on_draining(host)[0]
            else:
                yield from self._servers.on_dead(host)

    def obstacles_to_uninstall(self) -> Iterator[str]:
        """Yield each reason to keep our marks, with what the operator can do."""
        if victims := [each.server.id for each in self._servers.evicted()]:
            yield (
                f"evicted servers wait to be restored ({some(victims, _NAMED)}): make "
                "room for them, or unshelve or delete them yourself"
            )
        if PlacementApi(self.api.access).uses_anything(HOLD_PROJECT):
            yield (
                "an eviction holds room: let it end, or the recovery service repair it"
            )
        if dead := [host for host in self.marks.records if host in self.hosts]:
            yield (
                f"hosts are being recovered ({some(dead, _NAMED)}): power them on, or "
                "delete their services"
            )
        if blocked := list(self.marks.blocks.keys() & self.hosts.keys()):
            yield (
                f"hosts are blocklisted in Ceph ({some(blocked, _NAMED)}): boot them "
                "while the recovery service runs"
            )
        parked = (h for h in self.hosts.values() if h.parking)
        if off := [h.name for h in parked if not h.alive]:
            yield (
                f"hosts are parked ({some(off, _NAMED)}): turn [uniserver_power] "
                "enabled off and let the recovery service wake them, or power them on"
            )
        if ours := [h.name for h in self.hosts.values() if h.summary and h.alive]:
            yield (
                "hosts still run nova-uniserver-compute and would mark themselves "
                f"again ({some(ours, _NAMED)}): start nova-compute in its place"
            )

    def _adopt_published_options(self) -> Marks:
        fencing = self.options.uniserver_fencing
        rack_key = fencing.rack_key
        marks = MarkStore(self.api, rack_key).read()
        settings_in_force.adopt(self.options, marks)
        # A service in a dry run publishes nothing, so only its own node can tell.
        active = settings_in_force.running(marks, published_settings.RECOVERY)
        if any(each.host != socket.gethostname() for each in active):
            self.options.set_override("dry_run", False, "uniserver")
        if fencing.rack_key == rack_key:
            return marks
        return MarkStore(self.api, fencing.rack_key).read()

    def _warn_of_other_rules(self) -> None:
        """Warn if a service ranks servers otherwise than this command does."""
        own = shared.summary(shared.values(self.options, shared.PRIORITY))
        others = settings_in_force.of_fleet(self.marks, self.hosts)
        for each in priority_audit.differences({"this command": own, **others}):
            LOG.warning("What is shown may be wrong, because %s.", each.cause)


def _progress(rows: Sequence[ServerRow], moved: int) -> dict[str, int]:
    counts = collections.Counter(each.status for each in rows)
    left = {s.value: counts[s] for s in reversed(ServerStatus) if counts[s]}
    return {"moved": moved, **left}


def _service(host: HostOverview) -> str:
    if host.recovery:
        return _RECOVERY.get(host.recovery.stage, "returning")
    life = "forced down" if host.service.forced_down else "up" if host.alive else "down"
    life = host.parking.label if host.parking else life
    return f"{life}, disabled" if host.service.disabled else life
