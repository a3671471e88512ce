"""Decides which fence devices are trusted, and when each is read again.

An outlet that does not exist reads "off". So a device is trusted only once it has
read "on" and a heartbeat of its host has followed. It loses that trust if it keeps
reading "off" while its host sends heartbeats. For a device that blocklists, "on" means
that the host's guests watch their RBD images from its address, and "off" from another.
"""

import math
from typing import NamedTuple

from nova_uniserver.policy.reasons import Reason

#: Seconds between two readings of a device that works.
INTERVAL = 3600.0
#: Seconds after a reading within which a heartbeat shows that the host ran meanwhile.
FRESH = 120.0
# Seconds until a device is read again after a fault. The wait doubles each time,
# since a BMC may lock an account after many wrong passwords.
_FIRST_RETRY, _LAST_RETRY = 5.0, 900.0
# A host may have sent its last heartbeat as it went off, or may have booted since.
# Neither explains this many readings of "off" with a heartbeat between each two.
_OFF_READINGS = 3


class DeviceHistory(NamedTuple):
    #: Seconds from the start of the next good reading to the one after it.
    interval: float
    due: float = -math.inf
    #: The last reading, or None if it failed, and when it ended.
    on: bool | None = None
    ended: float = 0.0
    awaits_heartbeat: bool = False
    #: No heartbeat came between the last two readings.
    was_silent: bool = False
    #: The last reading was "on", and a heartbeat has followed it. That earns trust.
    proven: bool = False
    off_readings: int = 0
    retry: float = _FIRST_RETRY


def distrust(history: DeviceHistory, *, blocklists: bool = False) -> Reason | None:
    """Return why the device loses its trust. A reading that fails is no reason."""
    if history.off_readings < _OFF_READINGS:
        return None
    if blocklists:
        return Reason("wrong_address", "the host's guests use another address")
    return Reason("device_reads_off", "it reads off while the host has a heartbeat")


def after_reading(
    before: DeviceHistory, on: bool | None, begun: float, now: float
) -> DeviceHistory:
    """Return the history after a reading, which is None if it has failed."""
    was_silent = before.awaits_heartbeat
    earlier = 0 if was_silent else before.off_readings
    after = DeviceHistory(
        interval=before.interval if on is None else INTERVAL,
        due=begun + before.interval,
        on=on,
        ended=now,
        awaits_heartbeat=True,
        was_silent=was_silent,
        off_readings=earlier + 1 if on is False else 0,
        retry=_FIRST_RETRY if on else before.retry,
    )
    if on is None or distrust(after):
        retry = min(2 * before.retry, _LAST_RETRY)
        return after._replace(due=now + before.retry, retry=retry)
    return after


def after_no_evidence(
    before: DeviceHistory, longest: float, now: float
) -> DeviceHistory:
    """Return the history after a reading of Ceph that has found no guest's watch."""
    pause = min(before.retry, longest, INTERVAL)
    return DeviceHistory(before.interval, due=now + pause, retry=2 * pause)


def after_heartbeat(before: DeviceHistory, now: float) -> DeviceHistory:
    """Return the history after the first heartbeat that has followed a reading."""
    after, fresh = before._replace(awaits_heartbeat=False), now - before.ended < FRESH
    if before.on and fresh:
        return after._replace(proven=True)
    if not fresh or before.was_silent or 0 < before.off_readings < _OFF_READINGS:
        return after._replace(due=-math.inf)
    return after
