"""A thread that does one job again and again, and reports what goes wrong.

Nova's periodic tasks share one timer and stall for many seconds under load.
"""

import math
import threading
from collections.abc import Callable

from nova_uniserver import clock
from nova_uniserver.reporting.outage import Outage


class Loop:
    def __init__(
        self,
        name: str,
        job: Callable[[], float | None],
        outage: Outage,
        retry_interval: float,
    ) -> None:
        """Take a job that returns the seconds to its next run, or None for wake()."""
        self._job, self._outage, self._retry_interval = job, outage, retry_interval
        self.name = name
        #: When the current round began or the next will, on the monotonic clock.
        self.due = math.inf
        #: Whether its last round has raised an exception.
        self.failing = False
        self._woken = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self.wake()

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _run(self) -> None:
        while not self._stopped:
            self.due = clock.monotonic()
            try:
                pause = self._job()
            except Exception as error:
                self.failing = True
                self._outage.failed(error)
                pause = self._retry_interval
            else:
                self.failing = False
                self._outage.worked()
            self.due = math.inf if pause is None else clock.monotonic() + pause
            if self._woken.wait(pause):
                self._woken.clear()
