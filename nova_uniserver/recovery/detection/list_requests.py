"""Asks hosts to date their next lists of guests anew.

The request is one for the hypervisor's uptime, which Nova passes to the host. Its
answer proves nothing and is not awaited: only the lists count.
"""

import contextlib
import threading

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.exception import Refused, Unreachable

# Seconds before a request is repeated. It may have been lost, or the host restarted.
_REPEAT = 60.0


class ListRequests:
    def __init__(self, compute: ComputeApi) -> None:
        self._compute = compute
        self._sent: dict[str, float] = {}

    def send(self, node: str) -> None:
        """Send a request to the node with this UUID, unless one was sent lately."""
        now = clock.monotonic()
        self._sent = {n: when for n, when in self._sent.items() if now - when < _REPEAT}
        if node not in self._sent:
            self._sent[node] = now
            name = "uniserver-list-request"
            threading.Thread(None, self._call, name, (node,), daemon=True).start()

    def _call(self, node: str) -> None:
        with contextlib.suppress(Refused, Unreachable):
            # Ocata's hosts cannot be asked, and date every list.
            if self._compute.is_newer_than_ocata():
                self._compute.call("GET", f"/os-hypervisors/{node}/uptime")
