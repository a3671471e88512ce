"""Picks the moments between two heartbeats at which a host fails."""

import random
import time

from tools.labcloud.client import Client
from tools.labcloud.waiting import until

#: Nova's default report_interval.
NOVA_BEAT = 10


def draw(chance: random.Random, count: int) -> list[float]:
    """Return shares of the time between two heartbeats, in random order.

    One lies in each of `count` equal parts, so a few are not all early or all late.
    """
    shares = [(part + chance.random()) / count for part in range(count)]
    return chance.sample(shares, count)


def await_heartbeat(admin: Client, host: str) -> float:
    """Wait until Nova records the host's next heartbeat, and return that time."""
    last = admin.service(host)["updated_at"]

    def has_come() -> bool:
        time.sleep(0.2)
        return bool(admin.service(host)["updated_at"] != last)

    until(has_come, f"a heartbeat of {host}", pause=0)
    return time.time()


def await_moment(admin: Client, host: str, seconds: float) -> float:
    """Wait until this long after a heartbeat, and return that heartbeat's time."""
    beat = await_heartbeat(admin, host)
    time.sleep(seconds)
    return beat
