"""Finds out whether a host in maintenance that has gone quiet is empty.

An empty one is being worked on. One with servers has died, and is fenced as any other.
"""

import dataclasses

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.policy.recovery.drain import GONE
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor, Occupancy
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status import drains

# Seconds after which a host that stays quiet is read again.
_RECHECK = 60.0


@dataclasses.dataclass
class OccupancyCheck:
    _compute: ComputeApi
    _monitor: HeartbeatMonitor
    _executor: Executor
    _interval: float

    def run(self) -> float:
        """Read the hosts that are due, and return the seconds until the next round."""
        if not (snapshot := self._monitor.snapshot):
            return self._interval
        known = self._monitor.occupancy
        hosts = {name for name, each in snapshot.hosts.items() if each.in_maintenance}
        hosts -= {name for name in hosts if snapshot.marks.parking_stage(name).off}
        for host in known.keys() - hosts:
            del known[host]
        for host in hosts:
            stamp, last = snapshot.services[host].stamp, known.get(host)
            now = clock.monotonic()
            fresh = last and last.stamp == stamp and now - last.read < _RECHECK
            if snapshot.hosts[host].overdue and not fresh:
                with self._executor.isolating(host):
                    known[host] = Occupancy(stamp, self._has_servers(host), now)
        return self._interval

    def _has_servers(self, host: str) -> bool:
        """Return whether a server is on the host, or its guest may have arrived."""
        allocated = drains.allocated_servers(self._compute, host)
        servers = [*self._compute.servers_on(host), *allocated]
        return any(each.host and each.state not in GONE for each in servers)
