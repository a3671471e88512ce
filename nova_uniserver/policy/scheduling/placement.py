"""Which hosts a server may go to, and which of those it prefers."""

import dataclasses
import enum
import statistics
from collections.abc import Mapping, Sequence

from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank

#: A host has this among its stats if its [cinder] cross_az_attach is false.
ZONED_VOLUMES = "uniserver_zoned_volumes"
#: Seconds for which a failed move counts against its destination.
FAILURE_WINDOW = 3600.0
# In units of a host's own report_interval.
_LATE, _OVERDUE = 1.5, 2.5
# Failures after which a host is taken to be broken.
_BROKEN = 2


class StoragePath(enum.StrEnum):
    """Whether a host reaches the shared storage that it uses."""

    OK = "ok"
    #: It has lost only a Ceph cluster that holds volumes.
    VOLUMES_LOST = "volumes lost"
    LOST = "lost"


@dataclasses.dataclass(frozen=True, slots=True)
class HostStatus:
    """What a host publishes. The defaults stand for one that publishes nothing."""

    state: State = State.RELIABLE
    margins: Margins = Margins.NOMINAL
    blind: bool = False
    dry_run: bool = False
    #: The name of the storage that it shares with others, if its disks are not local.
    store: str = ""
    #: Whether it refuses an unsigned image, such as a snapshot. None if unknown.
    verifies_images: bool | None = None
    storage: StoragePath = StoragePath.OK
    #: A part that has had an uncorrected error is still in it.
    suspect: bool = False


class Purpose(enum.StrEnum):
    """Why a server needs a host."""

    #: Also a resize or an unshelve: all that its owner asks for.
    BOOT = "boot"
    DRAIN = "drain"
    EVACUATION = "evacuation"
    #: An operator's own migration.
    MOVE = "move"
    #: Our migration for a maintenance, or back after one. It never evicts.
    MAINTENANCE = "maintenance"

    @property
    def drains(self) -> bool:
        """Whether it is one of our migrations, which go only to Reliable hosts."""
        return self in (Purpose.DRAIN, Purpose.MAINTENANCE)


class HighPriorityHosts(enum.StrEnum):
    RELIABLE = "reliable"
    NOMINAL = "nominal"


class LowPriorityHosts(enum.StrEnum):
    """The hosts that low priority takes first."""

    EXTENDED = "extended"
    #: UniServer's own rule: Unreliable hosts as well as extended ones.
    UNRELIABLE = "unreliable"


@dataclasses.dataclass(frozen=True)
class PlacementSettings:
    high_priority_hosts: HighPriorityHosts
    low_priority_hosts: LowPriorityHosts
    max_unreliable_share: float


@dataclasses.dataclass(frozen=True, slots=True)
class Census:
    """A count of the enabled hosts."""

    not_reliable: int
    hosts: int


def in_trouble(census: Census, settings: PlacementSettings) -> bool:
    """Return whether so many hosts are not Reliable that it looks fleet-wide."""
    share = census.not_reliable / census.hosts if census.hosts else 0
    return share > settings.max_unreliable_share


def suits(host: HostStatus, rank: Rank, settings: PlacementSettings) -> bool:
    """Return whether the host's state and margins are right for this priority."""
    host = _binding(host)
    if not rank.high and settings.low_priority_hosts is LowPriorityHosts.UNRELIABLE:
        return host.state is not State.UNAVAILABLE
    return host.state is State.RELIABLE and (
        not rank.high
        or settings.high_priority_hosts is HighPriorityHosts.RELIABLE
        or host.margins is Margins.NOMINAL
    )


def admits(
    host: HostStatus,
    rank: Rank,
    purpose: Purpose,
    fleet_in_trouble: bool,
    settings: PlacementSettings,
) -> bool:
    """Return whether the server may go to the host, if only as a last resort."""
    host = _binding(host)
    if host.state is State.UNAVAILABLE or host.storage is not StoragePath.OK:
        return False
    if purpose.drains:
        return host.state is State.RELIABLE and suits(host, rank, settings)
    return (
        suits(host, rank, settings)
        or not rank.high
        or purpose is Purpose.EVACUATION
        or (purpose is Purpose.BOOT and fleet_in_trouble)
    )


def has_lost_storage(host: HostStatus) -> bool:
    return _binding(host).storage is not StoragePath.OK


def despite_lost_volumes(hosts: Sequence[HostStatus]) -> list[HostStatus]:
    """Return the hosts as they are for a boot from an image, if no other host takes it.

    Where several hosts have lost only their volumes' cluster, that cluster is at fault.
    Its outage must not stop the servers that do not need it.
    """
    many = sum(each.storage is StoragePath.VOLUMES_LOST for each in hosts) > 1
    return [
        dataclasses.replace(each, storage=StoragePath.OK)
        if many and each.storage is StoragePath.VOLUMES_LOST
        else each
        for each in hosts
    ]


def weight(
    host: HostStatus, rank: Rank, settings: PlacementSettings, quarantined: bool = False
) -> float:
    """Return a weight from 0 to 1. Low priority leaves the safest hosts to high."""
    host = _binding(host)
    if not suits(host, rank, settings):
        last_resort = 0.0625 if host.suspect else 0.125
        return last_resort if host.state is State.RELIABLE else 0.0
    if rank.high:
        # Extended margins fail a host most often. A suspect part has failed already,
        # so it counts for more than blindness and a quarantine together.
        extended, doubts = host.margins is Margins.EXTENDED, host.blind + quarantined
        penalty = 0.375 + doubts / 32 if host.suspect else doubts / 8
        return 1 - 0.5 * extended - penalty
    risky = host.state is State.UNRELIABLE or host.margins is Margins.EXTENDED
    return 1.0 if risky else 0.5


def _binding(host: HostStatus) -> HostStatus:
    return HostStatus() if host.dry_run else host


class Timeliness(enum.IntEnum):
    """How timely a host's last heartbeat is. The lowest is the best."""

    ON_TIME = 0
    LATE = 1
    #: The host has missed two in a row.
    OVERDUE = 2


@dataclasses.dataclass(frozen=True)
class HeartbeatTimes:
    """Judges a heartbeat against those of the other services, as clocks may differ."""

    now: float
    newest: float
    median: float

    @classmethod
    def among(cls, stamps: Sequence[float], now: float) -> "HeartbeatTimes":
        stamps = stamps or [now]
        return cls(now, max(stamps), statistics.median_low(stamps))

    def judge(self, stamp: float, report_interval: float) -> Timeliness:
        """Return how timely a host's last heartbeat is.

        The own clock counts only as far as the other heartbeats bear it out. So no
        host is overdue through a wrong clock, or because all are silent.
        """
        now = max(self.median, min(self.now, self.newest + report_interval))
        if now - stamp > _OVERDUE * report_interval:
            return Timeliness.OVERDUE
        late = now - stamp > _LATE * report_interval
        return Timeliness.LATE if late else Timeliness.ON_TIME


def broken_host(faults: Mapping[str, int]) -> str | None:
    """Return the host that is worth an eviction to avoid, given the faults by host.

    One fault may be chance, and faults on several hosts point to the server.
    """
    if len(faults) != 1:
        return None
    ((host, count),) = faults.items()
    return host if count >= _BROKEN else None
