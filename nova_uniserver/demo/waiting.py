"""Waits for a condition."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_SLOWEST_POLL = 0.12


def wait_until(condition: Callable[[], T | None], what: str, timeout: float = 60) -> T:
    deadline = time.monotonic() + timeout
    pause, quickest = 0.02, _SLOWEST_POLL
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        now = time.monotonic()
        if now > deadline:
            raise TimeoutError(f"waited {timeout:g} s in vain for {what}")
        # Each poll takes the processor from the services that we wait for.
        quickest = min(quickest, now - began)
        time.sleep(max(pause, 5 * quickest))
        pause = min(pause * 2, 0.25)
