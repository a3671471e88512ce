"""Reads the servers in trouble a few hosts at a time, since each costs calls."""

from collections.abc import Sequence
from typing import NamedTuple

from nova_uniserver import clock, conf
from nova_uniserver.cloud.server import Server
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.overview import FleetOverview
from nova_uniserver.status.servers import ServerRow, ServerStatus, ServerStatusReader

#: Seconds after which a page begins no further host.
TIME_LIMIT = 5.0


class ServerPage(NamedTuple):
    rows: Sequence[ServerRow]
    #: The hosts that are left for later pages.
    unread: Sequence[str]


class Resident(NamedTuple):
    server: Server
    priority: int
    #: None if nothing is to happen to it.
    status: ServerStatus | None
    reason: str


def page(overview: FleetOverview, status: str, first: str, size: int) -> ServerPage:
    """Return the servers with this status, or any, from the host named first on.

    Dead hosts come before draining ones. The first page has the evicted servers too.
    """
    reader, end = _reader(overview), clock.monotonic() + TIME_LIMIT
    hosts = [h for h in overview.hosts.values() if h.draining or not h.alive]
    hosts.sort(key=lambda each: each.alive)
    names = [each.name for each in hosts]
    # If that host has recovered since, starting afresh leaves nothing out.
    start = names.index(first) if first in names else 0
    left = [] if status == ServerStatus.EVICTED else hosts[start:]
    rows: list[ServerRow] = []
    while left:
        rows += [r for r in _of(reader, left.pop(0)) if status in ("", r.status)]
        if len(rows) >= size or clock.monotonic() >= end:
            break
    if status in ("", ServerStatus.EVICTED) and not start:
        rows += reader.evicted()
    rows.sort(key=lambda row: (list(ServerStatus).index(row.status), -row.priority))
    return ServerPage(rows, [each.name for each in left])


def on_host(overview: FleetOverview, host: HostOverview) -> list[Resident]:
    """Return all of a host's servers, the highest priority first."""
    priorities = conf.priority.settings(overview.options)
    found = {
        each.id: Resident(each, each.rank(priorities).priority, None, "")
        for each in overview.api.servers_on(host.name)
    }
    for row in _of(_reader(overview), host):
        found[row.server.id] = Resident(
            row.server, row.priority, row.status, row.reason
        )
    return sorted(found.values(), key=lambda each: (-each.priority, each.server.name))


def _reader(overview: FleetOverview) -> ServerStatusReader:
    return ServerStatusReader(
        overview.api, overview.marks, overview.hosts, overview.options
    )


def _of(reader: ServerStatusReader, host: HostOverview) -> list[ServerRow]:
    if host.draining:
        return reader.on_draining(host)[0]
    return [] if host.alive else list(reader.on_dead(host))
