"""Which hosts are too doubtful for an evacuation or a drain, despite their room."""

import dataclasses
import enum
import statistics
from collections.abc import Mapping, Sequence

#: Seconds for which a failed move counts against its destination.
FAILURE_WINDOW = 3600.0
# In units of a host's own report_interval.
_LATE, _OVERDUE = 1.5, 2.5
# Failures after which a host is taken to be broken.
_BROKEN = 2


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
