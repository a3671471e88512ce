"""Tells a loop that hangs from one that waits for an API.

A round may take any time, as long as it makes progress. The end of each request is
progress, even of one that fails: a restart would not bring Nova back.

A slow request excuses all loops, since they may be queueing behind it for
keystoneauth's lock on the login.
"""

import dataclasses
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

from nova_uniserver.clock import monotonic
from nova_uniserver.reporting.loop import Loop


@dataclasses.dataclass(eq=False)
class _Request:
    loop: str
    slow_from: float
    deadline: float


class Watchdog:
    def __init__(
        self,
        loops: Iterable[Loop],
        hang_timeout: float,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._loops, self._hang_timeout, self._clock = list(loops), hang_timeout, clock
        self._open: set[_Request] = set()
        #: When each loop's last request ended, and when the last slow one of any did.
        self._ended = {loop.name: -math.inf for loop in self._loops}
        self._slow_ended = -math.inf

    def follow_requests(self, session: Any) -> None:
        """Count the requests of this keystoneauth session as their loops' progress."""
        send = session.request

        def send_and_record(*args: Any, **kwargs: Any) -> Any:
            began, timeout = self._clock(), kwargs.get("timeout") or session.timeout
            name = threading.current_thread().name
            # The timeout applies to the connection, and again to the answer.
            request = _Request(name, began + timeout / 2, began + 2 * timeout)
            self._open.add(request)
            try:
                return send(*args, **kwargs)
            finally:
                self._record_end(request)

        session.request = send_and_record

    def hanging(self) -> list[str]:
        """Return the names of the loops that are more than hang_timeout behind."""
        now = self._clock()
        return [
            loop.name
            for loop in self._loops
            if now - self._progress_due(loop, now) > self._hang_timeout
        ]

    def _record_end(self, request: _Request) -> None:
        now = self._clock()
        if request.loop in self._ended:
            self._ended[request.loop] = now
        if now >= request.slow_from:
            self._slow_ended = now
        self._open.remove(request)

    def _progress_due(self, loop: Loop, now: float) -> float:
        awaited = [
            each.deadline
            for each in self._open.copy()
            if each.loop == loop.name or now >= each.slow_from
        ]
        return max(loop.due, self._ended[loop.name], self._slow_ended, *awaited)
