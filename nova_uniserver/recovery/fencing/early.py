"""Gathers evidence about the hosts whose heartbeat is overdue. It switches nothing.

policy/recovery/evidence.py says which hosts are checked, and what is conclusive. Each
check has a thread of its own, so that a hung BMC cannot delay the fence after silence.
"""

import dataclasses
import math
import threading
from collections.abc import Callable
from typing import NamedTuple

from nova_uniserver import clock
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import evidence, probes
from nova_uniserver.policy.recovery.evidence import Evidence
from nova_uniserver.policy.recovery.fencing import Shutdown
from nova_uniserver.recovery.detection import probe
from nova_uniserver.recovery.detection.heartbeats import FleetSnapshot
from nova_uniserver.recovery.fencing import agents
from nova_uniserver.recovery.fencing.devices import Level
from nova_uniserver.recovery.fencing.fence import Fence
from nova_uniserver.reporting import events

# Seconds for the probe of a host that reads off. A lost packet is sent again within it.
_PROBE_TIMEOUT = 2.0
# The most other hosts that are probed. A larger fleet's heartbeats are awaited instead.
_MAX_OTHERS = 512


class CertainDeath(NamedTuple):
    reason: Reason
    #: The level of devices that has shown it.
    level: Level


@dataclasses.dataclass
class _Check:
    #: The host's last heartbeat, as of the check.
    stamp: str | None
    began: float
    ended: float = math.inf
    found: tuple[Evidence, Level] | None = None


class EarlyChecks:
    def __init__(self, fence: Fence, on_evidence: Callable[[], None]) -> None:
        self._fence, self._on_evidence = fence, on_evidence
        self._settings = fence.settings
        self._checks: dict[str, _Check] = {}

    def certain_deaths(self, snapshot: FleetSnapshot) -> dict[str, CertainDeath]:
        """Begin the checks that are due, and return the hosts to fence at once."""
        services, hosts = snapshot.services, snapshot.hosts.values()
        self._checks = {
            host: check
            for host, check in self._checks.items()
            if check.ended == math.inf
            or (host in services and services[host].stamp == check.stamp)
        }
        if snapshot.fleet.unstable or snapshot.lag:
            return {}
        overdue, deaths = [each for each in hosts if each.overdue], {}
        for host in evidence.hosts_to_check(overdue, len(hosts), self._settings.guards):
            check, stamp = self._checks.get(host.name), services[host.name].stamp
            if check and check.found and check.stamp == stamp:
                found, level = check.found
                if evidence.is_conclusive(host, found, hosts, snapshot.controllers):
                    deaths[host.name] = CertainDeath(found.reason, level)
            elif self._is_due(check):
                self._begin(host.name, snapshot)
        return deaths

    def _is_due(self, last: _Check | None) -> bool:
        if not last or last.ended == math.inf:
            return not last
        waited = clock.monotonic() - last.ended > self._settings.retry_interval
        return waited or self._fence.crash_kernels.latest > last.began

    def _begin(self, host: str, snapshot: FleetSnapshot) -> None:
        check = _Check(snapshot.services[host].stamp, clock.monotonic())
        self._checks[host] = check

        def run() -> None:
            try:
                check.found = self._gather(host, snapshot)
            except Exception:
                # The fence after silence meets the same fault, and reports it.
                events.LOG.exception("Cannot check the overdue host %s.", host)
            finally:
                check.ended = clock.monotonic()
            if check.found:
                self._on_evidence()
                self._test_queue(check, *check.found)

        threading.Thread(
            target=run, name=f"uniserver-check-{host}", daemon=True
        ).start()

    def _test_queue(self, check: _Check, found: Evidence, level: Level) -> None:
        """Call a sound host, since the next heartbeat may be a whole interval away."""
        for host in self._fence.heartbeat_monitor.witnesses()[:1]:
            if self._fence.nodes.answers_through_queue(host):
                check.found = found._replace(queue_works=True), level
                self._on_evidence()

    def _gather(
        self, host: str, snapshot: FleetSnapshot
    ) -> tuple[Evidence, Level] | None:
        death = self._read_devices(host, snapshot)
        # A host that reboots may read off for a moment.
        if not death or self._fence.nodes.shutdown(host) is Shutdown.ANNOUNCED:
            return None
        if not self._settings.probe_command:
            return Evidence(death.reason), death.level
        timeout = min(self._settings.probe_timeout, _PROBE_TIMEOUT)
        settings = dataclasses.replace(self._settings, probe_timeout=timeout)
        witnesses = self._fence.heartbeat_monitor.witnesses()
        own, *usual = probe.replies([host, *witnesses], settings)
        if evidence.refutes(probes.sign_of_life(own, usual), death.reason):
            return None
        hosts = snapshot.hosts
        nodes = [node for each in snapshot.controllers.values() for node in each]
        others = [*{*evidence.unaccounted(hosts[host], [*hosts.values(), *nodes])}]
        few = len(others) <= _MAX_OTHERS
        responsive = probe.responsive(others, usual, settings) if few else ()
        return Evidence(death.reason, frozenset(responsive)), death.level

    def _read_devices(self, host: str, snapshot: FleetSnapshot) -> CertainDeath | None:
        levels = self._fence.trusted_levels(host, snapshot.marks)
        for level in levels:
            if level.hears_crash_kernel and self._fence.crash_kernels.has_called(
                level.devices[0], snapshot.pulses[host].seen
            ):
                return CertainDeath(evidence.CRASHED, level)
        if not (switches := [each for each in levels if each.switches_power]):
            return None
        try:
            level = agents.level_that_is_off(switches, self._settings.agent_timeout)
        except agents.AgentFailed as cause:
            events.LOG.info(
                "Host %s is overdue, but is not known to be off: %s.", host, cause
            )
            return None
        return CertainDeath(evidence.POWER_OFF, level)
