"""The thread in which a benchmark watches the lab while something else runs."""

import abc
import threading
from typing import Self


class PollingWatch(abc.ABC):
    """Polls while it is entered. If its thread has died, leaving it raises an error."""

    def __init__(self, interval: float) -> None:
        self._interval, self._done = interval, threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        alive = self._thread.is_alive()
        self._done.set()
        self._thread.join()
        if not alive:
            raise RuntimeError(f"{type(self).__name__} has ended early")

    @abc.abstractmethod
    def _poll(self) -> None: ...

    def _run(self) -> None:
        while not self._done.wait(self._interval):
            self._poll()
