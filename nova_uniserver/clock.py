"""The clocks. A loop reads them as it observes, and passes the time to its policy."""

import time


def now() -> float:
    """Return the seconds since the epoch, to compare with Nova's times and to store."""
    return time.time()


def monotonic() -> float:
    """Return seconds that never step back, to measure a duration in this process."""
    return time.monotonic()
