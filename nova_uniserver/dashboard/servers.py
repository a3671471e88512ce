"""Reads the servers in trouble a few at a time, since each costs calls."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from nova_uniserver import clock, conf
from nova_uniserver.cloud.server import Server
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.overview import FleetOverview
from nova_uniserver.status.servers import ServerRow, ServerStatus, ServerStatusReader

#: Seconds after which a page begins no further host or shelved server.
TIME_LIMIT = 5.0
# A page that begins with a shelved server is named by this and the server's ID.
_SHELVED = "shelved/"


class ServerPage(NamedTuple):
    rows: Sequence[ServerRow]
    #: Where the next page begins, if there is one.
    following: str | None = None
    #: How many hosts are left for later pages.
    unread: int = 0


class Resident(NamedTuple):
    server: Server
    priority: int
    #: None if nothing is to happen to it.
    status: ServerStatus | None
    reason: str


def page(overview: FleetOverview, status: str, first: str, size: int) -> ServerPage:
    """Return the servers with this status, or any, from the place named first on.

    Dead hosts come first, then draining ones, then the evicted servers.
    """
    end = clock.monotonic() + TIME_LIMIT
    rows: list[ServerRow] = []
    following, unread = None, 0
    for done, (place, hosts, read) in enumerate(_steps(overview, status, first)):
        if done and (len(rows) >= size or clock.monotonic() >= end):
            following, unread = place, hosts
            break
        rows += [row for row in read() if status in ("", row.status)]
    rows.sort(key=lambda row: (list(ServerStatus).index(row.status), -row.priority))
    return ServerPage(rows, following, unread)


def _steps(
    overview: FleetOverview, status: str, first: str
) -> Iterator[tuple[str, int, Callable[[], Iterable[ServerRow]]]]:
    """Yield each place, the number of hosts from there on, and what reads its rows."""
    reader, past_hosts = _reader(overview), first.startswith(_SHELVED)
    if not (past_hosts or status == ServerStatus.EVICTED):
        hosts = sorted(overview.troubled, key=lambda each: each.alive)
        names = [each.name for each in hosts]
        # If that host has recovered since, starting afresh leaves nothing out.
        for index in range(names.index(first) if first in names else 0, len(hosts)):
            read = functools.partial(_of, reader, hosts[index])
            yield names[index], len(hosts) - index, read
    if status in ("", ServerStatus.EVICTED):
        priorities = conf.priority.settings(overview.options)
        for server in sorted(reader.shelved(), key=lambda each: each.id):
            place, rank = _SHELVED + server.id, server.rank(priorities)
            if rank.marked and not rank.high and not (past_hosts and place < first):
                yield place, 0, functools.partial(reader.evicted, [server])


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
