"""Gives each host one status to show, and groups the hosts by rack."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nova_uniserver.status import pauses, summary
from nova_uniserver.status.capacity import CapacityReader
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.overview import FleetOverview
from nova_uniserver.status.summary import HostTrouble


class Status(NamedTuple):
    slug: str
    name: str
    #: The names of a colour in Horizon's theme, and of a Font Awesome icon.
    colour: str
    icon: str = ""


_DOWN = Status("down", "Down", "danger", "times")
_TROUBLES = {
    HostTrouble.UNFENCED: _DOWN,
    HostTrouble.DOWN: _DOWN,
    HostTrouble.FENCED: Status("fenced", "Fenced", "danger", "power-off"),
    HostTrouble.STORAGE_LOST: Status("storage", "Storage lost", "danger", "database"),
    HostTrouble.UNAVAILABLE: Status("unavailable", "Unavailable", "danger", "ban"),
    HostTrouble.UNRELIABLE: Status("unreliable", "Unreliable", "warning", "warning"),
    HostTrouble.RETURNING: Status("returning", "Returning", "warning", "undo"),
    HostTrouble.DRILL: Status("drill", "Drill", "warning", "bullhorn"),
    HostTrouble.BLIND: Status("blind", "Blind", "warning", "eye-slash"),
}
_MAINTENANCE = Status("maintenance", "Maintenance", "primary", "wrench")
_PARKED = Status("parked", "Parked", "default", "leaf")
_PAUSED = Status("paused", "Paused", "info", "pause")
_DISABLED = Status("disabled", "Disabled", "default", "minus")
_STOCK = Status("stock", "Stock Nova", "default")
_RELIABLE = Status("reliable", "Reliable", "success")
#: The worst comes first.
STATUSES = (
    *dict.fromkeys(_TROUBLES.values()),
    *(_MAINTENANCE, _PAUSED, _DISABLED, _PARKED, _STOCK, _RELIABLE),
)


@dataclasses.dataclass(frozen=True)
class HostRow:
    host: HostOverview
    status: Status
    #: Its own pause. The fleet's pause is shown once, not for each host.
    pause: pauses.Pause | None

    @property
    def name(self) -> str:
        return self.host.name

    @property
    def needs_attention(self) -> bool:
        return self.status not in (_DISABLED, _PARKED, _STOCK, _RELIABLE)

    @property
    def cause(self) -> tuple[str, float | None]:
        """Why the host has its status, and since when if that is known."""
        host, published = self.host, self.host.summary
        if host.parking and self.status in (_PARKED, _DOWN) and not host.recovery:
            return f"it is {host.parking.label}", host.parking.since
        if self.status is _DOWN:
            doing = "is being fenced" if host.recovery else "is not fenced"
            return f"it has no heartbeat, and {doing}", None
        if host.recovery and host.fenced:
            how = "blocklisted in Ceph" if host.recovery.blocked else "confirmed off"
            return f"it stopped answering, and is {how}", host.recovery.since
        if self.status.slug == "returning":
            return "it is back after a fence, and is not yet released", None
        if self.status.slug == "storage":
            return host.storage or "", None
        if self.status.slug == "blind":
            return "no source of hardware errors works on it", None
        if self.status is _MAINTENANCE and host.maintenance:
            return host.maintenance.reason, host.maintenance.since
        if self.status is _PAUSED and self.pause:
            return self.pause.reason, None
        if self.status is _DISABLED:
            return host.service.disabled_reason or "", None
        return (published.reason, published.since) if published else ("", None)


class Rack(NamedTuple):
    name: str | None
    quarantined_until: float | None
    hosts: Sequence[HostRow]


def rows(overview: FleetOverview, hosts: Iterable[HostOverview]) -> list[HostRow]:
    """Return the rows of these hosts, the worst first."""
    must_run = CapacityReader(overview).must_run
    paused = {each.host: each for each in pauses.in_force(overview.marks)}
    troubles = {
        each.name: summary.trouble_of(
            each, occupied=False, planned=bool(each.maintenance)
        )
        for each in hosts
    }
    # A host that is down on purpose is in trouble only if it still has servers.
    off = {
        n for n, trouble in troubles.items() if not (trouble or overview.hosts[n].alive)
    }
    doubtful = off and off.intersection(each.name for each in overview.troubled)
    for name, servers in overview.servers_by_host(doubtful).items():
        if any(map(must_run, servers)):
            troubles[name] = HostTrouble.UNFENCED
    found = []
    for name, trouble in troubles.items():
        host, pause = overview.hosts[name], paused.get(name)
        status = _TROUBLES[trouble] if trouble else _untroubled(host, bool(pause))
        found.append(HostRow(host, status, pause))
    return sorted(found, key=lambda r: (STATUSES.index(r.status), _natural(r.name)))


def racks(found: Iterable[HostRow]) -> list[Rack]:
    """Return the racks and their hosts by name. The hosts without a rack come last."""
    members = collections.defaultdict(list)
    for row in sorted(found, key=lambda each: _natural(each.name)):
        members[row.host.rack].append(row)
    return [
        Rack(name, members[name][0].host.quarantined_until, members[name])
        for name in sorted(members, key=lambda n: (n is None, _natural(n or "")))
    ]


def matching(found: Iterable[HostRow], text: str, status: str) -> list[HostRow]:
    """Return the rows with this text in their host or rack, and with this status."""
    text = text.strip().casefold()
    return [
        row
        for row in found
        if status in ("", row.status.slug)
        and any(text in name.casefold() for name in (row.name, row.host.rack or ""))
    ]


def _untroubled(host: HostOverview, paused: bool) -> Status:
    if host.maintenance:
        return _PARKED if host.held_by_parking else _MAINTENANCE
    if paused:
        return _PAUSED
    if host.service.disabled:
        return _DISABLED
    return _RELIABLE if host.summary else _STOCK


def _natural(name: str) -> str:
    """Return a key by which host2 comes before host10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)
