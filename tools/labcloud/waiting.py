"""Waits for a condition."""

import time
from collections.abc import Callable
from typing import TypeVar

from tools.labcloud.plan import LabError

T = TypeVar("T")


def until(
    condition: Callable[[], T | None],
    what: str,
    timeout: float = 240,
    pause: float = 0.05,
) -> T:
    """Poll until the condition holds. A pause other than 0 grows to a second."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout:g} s in vain for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 1)
    return result
