"""Establishes, anew for each evacuation, that no other copy of a server can run."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from typing import NamedTuple

from nova_uniserver import clock
from nova_uniserver.cloud.marks.aggregate import RecoveryRecord
from nova_uniserver.conf.fencing import FencingSettings
from nova_uniserver.exception import Deposed, Refused, Unreachable
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import evacuation, verification
from nova_uniserver.policy.recovery.evacuation import EvacuationCase
from nova_uniserver.policy.recovery.verification import GuestReport
from nova_uniserver.recovery.detection import probe
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.detection.nodes import Nodes
from nova_uniserver.recovery.fencing import agents, trust
from nova_uniserver.recovery.fencing.blocklist.blocks import Blocklist
from nova_uniserver.recovery.fencing.devices import Devices
from nova_uniserver.reporting import events

# Seconds for which a reading holds. No machine boots that fast.
FRESH = 5.0
PENDING = "a reading of its power is under way"
#: The code of a reason that concerns a whole host.
MAY_BE_ON = "host_may_be_on"


class _Reading(NamedTuple):
    #: Why the host may be on, or None if it is off.
    doubt: str | None
    taken: float
    #: In a reading of a block: by server, why the block does not count for it, if so.
    obstacles: Mapping[str, Reason | None] = {}


_Readings = dict[str, futures.Future[_Reading]]


@dataclasses.dataclass
class PowerVerifier:
    heartbeat_monitor: HeartbeatMonitor
    devices: Devices
    nodes: Nodes
    settings: FencingSettings
    #: Called when a reading ends, so that a slow one is used while it is fresh.
    on_reading: Callable[[], None]
    blocklist: Blocklist

    def __post_init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(64, "uniserver-power")
        self._readings: _Readings = {}
        self._blocks: _Readings = {}

    def record_power_off(self, host: str) -> None:
        """Record that the fence has just confirmed the host off."""
        reading = futures.Future[_Reading]()
        reading.set_result(_Reading(None, clock.monotonic()))
        self._readings[host] = reading

    def unconfirmed_hosts(
        self, hosts: Iterable[str], dead: Mapping[str, RecoveryRecord]
    ) -> dict[str, str]:
        """Return those of these fenced hosts that may be on, each with the cause."""
        found = self._current(self._readings, hosts, lambda h: self._read(h, dead[h]))
        return {host: each.doubt for host, each in found.items() if each.doubt}

    def unconfirmed_servers(
        self, servers: Mapping[str, str], dead: Mapping[str, RecoveryRecord]
    ) -> dict[str, Reason]:
        """Return those servers that may still write to a disk, each with the cause.

        They are given with their fenced hosts. A blocklisted host's power is read only
        for the servers for which its block does not count.
        """
        blocked = (host for host in servers.values() if dead[host].blocked)
        blocks = self._current(self._blocks, blocked, self._read_block)
        found: dict[str, Reason] = {}
        need_power: dict[str, Reason | None] = {}
        for server, host in servers.items():
            if not (block := blocks.get(host)):
                need_power[server] = None
            elif block.doubt and block.doubt != PENDING:
                need_power[server] = Reason(MAY_BE_ON, block.doubt)
            elif server not in block.obstacles:
                found[server] = Reason(MAY_BE_ON, PENDING)
            elif obstacle := block.obstacles[server]:
                need_power[server] = obstacle
        doubts = self.unconfirmed_hosts((servers[each] for each in need_power), dead)
        for server, cause in need_power.items():
            if doubt := doubts.get(servers[server]):
                found[server] = cause or Reason(MAY_BE_ON, doubt)
        return found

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

    def _current(
        self, kept: _Readings, hosts: Iterable[str], read: Callable[[str], _Reading]
    ) -> dict[str, _Reading]:
        """Return a current reading for each host, or one whose doubt is PENDING."""
        readings, begun = {}, []
        for host in set(hosts):
            if self._stale(kept.get(host)):
                kept[host] = self._pool.submit(read, host)
                begun.append(kept[host])
            readings[host] = kept[host]
        # A BMC that hangs holds up the other hosts only once, and briefly.
        for slow in futures.wait(begun, FRESH / 2).not_done:
            slow.add_done_callback(lambda _: self.on_reading())
        pending = _Reading(PENDING, clock.monotonic())
        return {h: r.result() if r.done() else pending for h, r in readings.items()}

    def _stale(self, reading: futures.Future[_Reading] | None) -> bool:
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

    def _read_block(self, host: str) -> _Reading:
        try:
            obstacles = self.blocklist.verify(host)
        except (agents.AgentFailed, Deposed, Refused, Unreachable) as cause:
            return _Reading(str(cause), clock.monotonic())
        except Exception as error:
            events.LOG.exception("Cannot tell whether host %s is blocklisted.", host)
            doubt = f"reading its block fails with {type(error).__name__}"
            return _Reading(doubt, clock.monotonic())
        return _Reading(None, clock.monotonic(), obstacles)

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
