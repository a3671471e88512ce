"""Establishes, anew for each evacuation, that no other copy of a server can run."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from typing import NamedTuple

from nova_uniserver import clock
from nova_uniserver.cloud.marks.aggregate import RecoveryRecord
from nova_uniserver.conf.fencing import FencingSettings
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import evacuation, verification
from nova_uniserver.policy.recovery.evacuation import EvacuationCase
from nova_uniserver.policy.recovery.verification import GuestReport
from nova_uniserver.recovery.detection import probe
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.detection.nodes import Nodes
from nova_uniserver.recovery.fencing import agents, trust
from nova_uniserver.recovery.fencing.devices import Devices
from nova_uniserver.reporting import events

# Seconds for which a reading holds. No machine boots that fast.
FRESH = 5.0
PENDING = "a reading of its power is under way"


class _Reading(NamedTuple):
    #: Why the host may be on, or None if it is off.
    doubt: str | None
    taken: float


@dataclasses.dataclass
class PowerVerifier:
    heartbeat_monitor: HeartbeatMonitor
    devices: Devices
    nodes: Nodes
    settings: FencingSettings
    #: Called when a reading ends, so that a slow one is used while it is fresh.
    on_reading: Callable[[], None]

    def __post_init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(64, "uniserver-power")
        self._readings: dict[str, futures.Future[_Reading]] = {}

    def record_power_off(self, host: str) -> None:
        """Record that the fence has just confirmed the host off."""
        reading = futures.Future[_Reading]()
        reading.set_result(_Reading(None, clock.monotonic()))
        self._readings[host] = reading

    def unconfirmed_hosts(
        self, hosts: Iterable[str], dead: Mapping[str, RecoveryRecord]
    ) -> dict[str, str]:
        """Return those of these fenced hosts that may be on, each with the cause."""
        readings, begun = {}, []
        for host in set(hosts):
            if self._stale(host):
                self._readings[host] = self._pool.submit(self._read, host, dead[host])
                begun.append(self._readings[host])
            readings[host] = self._readings[host]
        # A BMC that hangs holds up the other hosts only once, and briefly.
        for slow in futures.wait(begun, FRESH / 2).not_done:
            slow.add_done_callback(lambda _: self.on_reading())
        found = {
            h: r.result().doubt if r.done() else PENDING for h, r in readings.items()
        }
        return {host: doubt for host, doubt in found.items() if doubt}

    def copy_finder(
        self, dead: Mapping[str, RecoveryRecord]
    ) -> Callable[[str, EvacuationCase], Reason | None]:
        """Return a function that tells why another host may run a server.

        It probes each host once, so it is good for one round.
        """
        guests = functools.cache(lambda host: probe.guests(host, self.settings))

        def find_copy(server: str, case: EvacuationCase) -> Reason | None:
            for host in evacuation.possible_copies(case):
                if host in dead and not self.unconfirmed_hosts([host], dead):
                    continue
                report: GuestReport | None
                if (probed := guests(host)) is not None:
                    report = GuestReport(server in probed, current=True)
                elif verification.needs_report(case, host):
                    move = evacuation.open_moves(case)[0].uuid
                    report = self.nodes.guest_report(host, server, move)
                else:
                    continue
                snapshot = self.heartbeat_monitor.snapshot
                exists = not snapshot or host in snapshot.hosts
                beating = self.heartbeat_monitor.beating(host)
                if reason := verification.possible_copy(
                    case, host, report, beating=beating, exists=exists
                ):
                    return reason
            return None

        return find_copy

    def _stale(self, host: str) -> bool:
        reading = self._readings.get(host)
        if reading is None or not reading.done():
            return reading is None
        result = reading.result()
        return clock.monotonic() - result.taken > (
            self.settings.retry_interval if result.doubt else FRESH
        )

    def _read(self, host: str, record: RecoveryRecord) -> _Reading:
        doubt: str | None
        try:
            doubt = self._probe(host) if record.vouched else self._power(host)
        except agents.AgentFailed as cause:
            doubt = str(cause)
        except Exception as error:
            # It concerns this host alone, and the reading is tried again.
            events.LOG.exception("Cannot tell whether host %s is off.", host)
            doubt = f"reading its power fails with {type(error).__name__}"
        return _Reading(doubt, clock.monotonic())

    def _probe(self, host: str) -> str | None:
        (replies,) = probe.replies([host], self.settings)
        silent = self.heartbeat_monitor.silent(host)
        return verification.vouched_host_may_run(replies, silent=silent)

    def _power(self, host: str) -> str | None:
        if not (snapshot := self.heartbeat_monitor.snapshot):
            return "the heartbeats cannot be read"
        levels = self.devices.levels(host)
        trusted = (each for each in levels if trust.trusted(each, host, snapshot.marks))
        agents.level_that_is_off(trusted, self.settings.agent_timeout)
        return None
