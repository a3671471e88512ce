"""Keeps the drain from asking for a migration just after the queue has returned.

A restarted RabbitMQ has forgotten its queues, and drops what is sent to a service
that has yet to reconnect. A request that is lost in this way strands its server.
"""

import contextlib
import time
from collections.abc import Iterator

# Seconds. Nova's records take longer than this to read only in an outage.
SLOW = 5.0
# By default oslo.messaging lets up to 30 seconds pass between two tries to connect.
LONGEST = 35.0


class Lull:
    def __init__(self) -> None:
        self._asking_since: float | None = None
        self._until = 0.0
        self._slow = False

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Around calls through the queue. One that fails counts towards the next."""
        failed = self._asking_since is not None
        if self._asking_since is None:
            self._asking_since = time.monotonic()
        yield
        now = time.monotonic()
        away, self._asking_since = now - self._asking_since, None
        # Where every reading is slow, the drain must still get its turn.
        usual, self._slow = self._slow and not failed, away >= SLOW
        if self._slow and not usual:
            self._until = max(self._until, now + min(away, LONGEST))

    def left(self) -> float:
        """The seconds for which nothing should be asked."""
        return max(self._until - time.monotonic(), 0)
