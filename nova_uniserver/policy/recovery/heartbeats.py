"""How long a service has been silent.

Nova's timestamps are only compared with each other, so no two clocks need agree.
"""

import dataclasses
import math

# Any edit of a service moves its timestamp too, so one change proves nothing.
_BEATS = 2
# Seconds by which a sound host's heartbeat may be delayed on its way.
_SLACK = 1.0


@dataclasses.dataclass(frozen=True, slots=True)
class Pulse:
    #: The service's updated_at, and when we first saw that value.
    stamp: str | None
    seen: float
    #: Changes since the last silence.
    changes: int = 0
    #: When we first saw the value before it. The last heartbeat was sent after that.
    after: float = -math.inf
    #: When the last poll began that still showed the value before it.
    absent: float = -math.inf
    #: The shorter of its last two intervals, so that one lost heartbeat is no pace.
    pace: float = 0.0

    def quiet(self, now: float) -> float:
        return now - self.seen

    def missed(self, now: float, report_interval: float, silence: float) -> float:
        """Return the seconds since the next heartbeat was due, at this host's pace."""
        return self.quiet(now) - min(max(report_interval, self.pace), silence / 2)

    def overdue(self, now: float, report_interval: float, silence: float) -> bool:
        """Return whether a heartbeat is missing. A late host is always overdue."""
        missed = self.missed(now, report_interval, silence)
        return missed >= _SLACK or late(self.quiet(now), silence)

    def beating(self, now: float, silence: float) -> bool:
        return self.changes >= _BEATS and not late(self.quiet(now), silence)


def observe(
    pulse: Pulse | None,
    stamp: str | None,
    edited: bool,
    now: float,
    silence: float,
    took: float = 0.0,
    last_poll: float = -math.inf,
) -> Pulse:
    """Return the pulse after a poll, which ended now and took this many seconds.

    Edited means that it has been forced down or disabled since, or the reverse.
    """
    if pulse is None:
        return Pulse(stamp, now)
    if stamp == pulse.stamp:
        return pulse
    if edited:
        return dataclasses.replace(pulse, stamp=stamp)
    unbroken = pulse.quiet(now - took) < silence
    changes = pulse.changes + 1 if unbroken else 1
    pace = min(now - pulse.seen, pulse.seen - pulse.after)
    return Pulse(stamp, now, changes, pulse.seen, last_poll, pace)


def late(quiet: float, silence: float) -> bool:
    """Return whether a host has been quiet for so long that the guards count it.

    Of hosts that stop together, all are late by the time that one is silent.
    """
    return quiet >= silence / 2


def shortest_silence(report_interval: float, watch_interval: float) -> float:
    """Return the least silence with which a sound host is never late."""
    return 2 * (report_interval + watch_interval)
