"""Tells a disabled host that has died from one that its operator has switched off."""

import dataclasses
import math
import time
from collections.abc import Iterable

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.service import Service
from nova_uniserver.recovery.detection.nodes import Nodes, Shutdown
from nova_uniserver.reporting.executor import Executor

# Seconds after which a host that is left alone is judged again. Nova may have failed to
# show its node or its servers.
_RECHECK = 300.0


@dataclasses.dataclass
class DisabledHosts:
    compute: ComputeApi
    nodes: Nodes
    executor: Executor

    def __post_init__(self) -> None:
        self._died: set[str] = set()
        self._judged: dict[str, float] = {}

    def left_alone(self, service: Service) -> bool:
        """Return whether this host is disabled, and not known to have died."""
        return service.disabled_by_operator and service.host not in self._died

    def judge(self, late: Iterable[Service]) -> None:
        """Find those that went down unannounced and with running servers."""
        hosts = {each.host for each in late if each.disabled_by_operator}
        self._died &= hosts
        self._judged = {h: when for h, when in self._judged.items() if h in hosts}
        for host in hosts - self._died:
            if time.monotonic() - self._judged.get(host, -math.inf) >= _RECHECK:
                with self.executor.isolating(host):
                    if self._has_died(host):
                        self._died.add(host)
                    self._judged[host] = time.monotonic()

    def _has_died(self, host: str) -> bool:
        return self.nodes.shutdown(host) is Shutdown.UNANNOUNCED and any(
            server.running for server in self.compute.servers_on(host)
        )
