"""Decides which hosts run at extended margins, and which one a request switches back.

decide() keeps enough free room at nominal margins for the high-priority demand that
forecast() expects, and extends the other hosts. switch_back() is for the request that
finds no room all the same. A host follows only if policy/health/margins.py lets it.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.scheduling import placement
from nova_uniserver.policy.scheduling.eviction_plan import Resources, total
from nova_uniserver.policy.scheduling.placement import (
    HighPriorityHosts,
    HostStatus,
    PlacementSettings,
    StoragePath,
)

#: A host is extended only if so many times the expected demand still fits. It is
#: switched back only when that demand no longer fits once, so noise switches nothing.
HEADROOM = 1.5
#: Seconds in which a past rise of the demand loses half of its weight.
HALF_LIFE = 86400.0

SPARE_ROOM = Reason("spare_room", "enough room stays free at nominal margins")
RESERVE = Reason("nominal_reserve", "high priority needs more room at nominal margins")
PROTECTED = Reason("high_priority", "it has a high-priority or an exempt server")
UNFIT = Reason("unfit_host", "it is not Reliable, or is blind, suspect, hot or closed")


@dataclasses.dataclass(frozen=True)
class GovernorSettings:
    #: The least share of the hosts' capacity that stays free at nominal margins.
    min_reserve: float = 0.05
    #: Seconds. The largest rise of the demand within this time is expected again.
    horizon: float = 3600.0
    #: The most hosts that one round extends.
    max_extensions: int = 10
    extend_high_priority: bool = False


@dataclasses.dataclass(frozen=True, slots=True)
class Host:
    """A host that is switched on."""

    name: str
    status: HostStatus
    capacity: Resources
    free: Resources
    #: It has opted in.
    governed: bool = True
    #: It has a high-priority or an exempt server.
    protected: bool = False
    #: What extended margins save on it, in any unit that all hosts share.
    saving: float = 1.0
    #: Until then it refuses extended margins.
    nominal_until: float = 0.0
    #: It takes new servers.
    usable: bool = True
    paused: bool = False


@dataclasses.dataclass(frozen=True)
class Forecast:
    #: When and how much high priority has used, within the horizon. Oldest first.
    samples: tuple[tuple[float, Resources], ...] = ()
    #: The largest rise within a horizon, which fades by HALF_LIFE.
    rise: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    now: float
    hosts: Sequence[Host]
    forecast: Forecast
    rule: PlacementSettings
    #: Trouble looks fleet-wide, or that is not known.
    trouble: bool = False


class Switch(NamedTuple):
    host: str
    margins: Margins
    reason: Reason


class Decision(NamedTuple):
    #: Those to nominal margins come first.
    switches: list[Switch]
    #: The extended hosts whose lease is renewed. Any other lease runs out.
    renewals: list[str]


def forecast(
    past: Forecast, now: float, used: Resources, settings: GovernorSettings
) -> Forecast:
    """Return the forecast, given what high-priority servers use now."""
    recent = [each for each in past.samples if 0 <= now - each[0] <= settings.horizon]
    elapsed = max(0.0, now - past.samples[-1][0]) if past.samples else 0.0
    rise = {k: v * 0.5 ** (elapsed / HALF_LIFE) for k, v in past.rise.items()}
    for name, amount in used.items():
        lowest = min((then.get(name, 0) for _, then in recent), default=amount)
        rise[name] = max(rise.get(name, 0), amount - lowest)
    return Forecast((*recent, (now, used)), rise)


def extends_protected(rule: PlacementSettings, settings: GovernorSettings) -> bool:
    """Return whether a host with a high-priority server may be extended."""
    allowed = rule.high_priority_hosts is HighPriorityHosts.RELIABLE
    return allowed and settings.extend_high_priority


def decide(snapshot: Snapshot, settings: GovernorSettings) -> Decision:
    """Return the switches that save the most while the expected demand still fits."""
    hosts, regardless = snapshot.hosts, extends_protected(snapshot.rule, settings)
    rooms = _rooms(snapshot, settings)
    room = sum(rooms[each.name] for each in hosts if not _extended(each))

    def objection(host: Host) -> Reason | None:
        if host.protected and not regardless:
            return PROTECTED
        doubtful = host.status.blind or host.status.suspect
        return UNFIT if doubtful or not _takes_high_priority(host) else None

    def room_per_saving(host: Host) -> tuple[float, float]:
        return rooms[host.name] / max(host.saving, 1e-9), -host.saving

    governed = [each for each in hosts if each.governed and not each.status.dry_run]
    governed.sort(key=room_per_saving)
    # A host that is told to switch back may fail to, so no extension relies on it.
    switches, kept, coming = [], [], 0.0
    for host in filter(_extended, governed):
        if reason := objection(host):
            switches.append(Switch(host.name, Margins.NOMINAL, reason))
            coming += rooms[host.name]
        else:
            kept.append(host)
    while room + coming < 1 and kept and rooms[kept[-1].name]:
        host = kept.pop()
        switches.append(Switch(host.name, Margins.NOMINAL, RESERVE))
        coming += rooms[host.name]
    if snapshot.trouble:
        return Decision(switches, [])

    most = len(switches) + settings.max_extensions
    for host in governed:
        waits = host.paused or snapshot.now < host.nominal_until
        if _extended(host) or waits or objection(host) or len(switches) >= most:
            continue
        if room - rooms[host.name] >= (HEADROOM if rooms[host.name] else 1):
            switches.append(Switch(host.name, Margins.EXTENDED, SPARE_ROOM))
            room -= rooms[host.name]
    return Decision(switches, [each.name for each in kept if not each.paused])


def _rooms(snapshot: Snapshot, settings: GovernorSettings) -> dict[str, float]:
    """Return the share of the expected demand that each host has free room for."""
    able = list(filter(_takes_high_priority, snapshot.hosts))
    expected = {
        name: max(snapshot.forecast.rise.get(name, 0), settings.min_reserve * amount, 1)
        for name, amount in total(each.capacity for each in able).items()
    }
    rooms = {each.name: 0.0 for each in snapshot.hosts}
    for host in able:
        shares = (max(host.free.get(n, 0), 0) / each for n, each in expected.items())
        rooms[host.name] = min(shares, default=0.0)
    return rooms


def _extended(host: Host) -> bool:
    return host.status.margins is Margins.EXTENDED


def _takes_high_priority(host: Host) -> bool:
    sound = host.status.state is State.RELIABLE
    return host.usable and sound and host.status.storage is StoragePath.OK


class Opening(NamedTuple):
    """A host that would take a request's servers if its margins did not matter."""

    host: str
    status: HostStatus
    #: How many of them.
    servers: float
    governed: bool = True
    #: The share of its capacity that is free. The emptiest host saves the least.
    free: float = 0.0


def may_switch_back(rank: Rank, rule: PlacementSettings) -> bool:
    """Return whether extended margins can be why such a request is refused."""
    return rank.high and rule.high_priority_hosts is HighPriorityHosts.NOMINAL


def switch_back(
    openings: Iterable[Opening],
    rank: Rank,
    rule: PlacementSettings,
    count: int = 1,
    *,
    together: bool = False,
) -> list[str] | None:
    """Return the fewest hosts to switch back so that a request's servers all fit.

    The list is empty if they fit as things are. None means that no switch would help.
    """
    if not may_switch_back(rank, rule):
        return None
    lacking, switchable = float(count), []
    for each in openings:
        nominal = dataclasses.replace(each.status, margins=Margins.NOMINAL)
        if each.servers < (count if together else 1):
            continue
        if placement.suits(each.status, rank, rule):
            lacking -= math.floor(min(each.servers, count))
        elif each.governed and placement.suits(nominal, rank, rule):
            switchable.append(each)
    switchable.sort(key=lambda each: (-min(each.servers, count), -each.free, each.host))
    chosen = []
    for each in switchable:
        if lacking > 0:
            chosen.append(each.host)
            lacking -= math.floor(min(each.servers, count))
    return None if lacking > 0 else chosen
