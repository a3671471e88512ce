"""Lets one request at a time do work that spans remote calls, as Ocata's claims do."""

import contextlib
import threading
from collections.abc import Iterator

from nova_uniserver import clock


class Turns:
    """One turn for each subject. Unlike with a lock, nobody waits for a hung holder."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._changed = seconds, threading.Condition()
        self._overdue_at: dict[str, float] = {}

    @contextlib.contextmanager
    def take(self, subject: str = "") -> Iterator[bool]:
        """Wait for the turn and yield True, or yield False if its holder is overdue."""
        with self._changed:
            while (left := self._overdue_at.get(subject, 0) - clock.monotonic()) > 0:
                self._changed.wait(left)
            if free := subject not in self._overdue_at:
                self._overdue_at[subject] = clock.monotonic() + self._seconds
        try:
            yield free
        finally:
            if free:
                with self._changed:
                    del self._overdue_at[subject]
                    self._changed.notify_all()
