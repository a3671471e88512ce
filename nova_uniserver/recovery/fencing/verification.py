"""Establishes, anew for each evacuation, that no other copy of a server can run."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures

from nova_uniserver.cloud.marks.aggregate import RecoveryRecord
from nova_uniserver.conf.fencing import FencingSettings
from nova_uniserver.policy.migrations import EVACUATION
from nova_uniserver.policy.recovery import evacuation
from nova_uniserver.policy.recovery.evacuation import EvacuationCase
from nova_uniserver.policy.recovery.probes import Reply
from nova_uniserver.recovery.detection import probe
from nova_uniserver.recovery.detection.guest_lists import GuestLists
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.fencing import agents, trust
from nova_uniserver.recovery.fencing.devices import Devices
from nova_uniserver.reporting import events

# Seconds for which a reading holds. No machine boots that fast.
FRESH = 5.0
PENDING = "a reading of its power is under way"
_LEFT_THERE = "its guest is on {}, where a move has left it"


@dataclasses.dataclass(frozen=True)
class _Reading:
    #: Why the host may be on, or None if it is off.
    doubt: str | None
    taken: float = dataclasses.field(default_factory=time.monotonic)


@dataclasses.dataclass
class PowerVerifier:
    heartbeat_monitor: HeartbeatMonitor
    devices: Devices
    guest_lists: GuestLists
    settings: FencingSettings
    #: Called when a reading ends, so that a slow one is used while it is fresh.
    on_reading: Callable[[], None]

    def __post_init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(64, "uniserver-power")
        self._readings: dict[str, futures.Future[_Reading]] = {}

    def confirmed(self, host: str) -> None:
        """Just now, by its fence."""
        reading = futures.Future[_Reading]()
        reading.set_result(_Reading(None))
        self._readings[host] = reading

    def doubts(
        self, hosts: Iterable[str], dead: Mapping[str, RecoveryRecord]
    ) -> dict[str, str]:
        """Why each of these fenced hosts may be on, for those that may."""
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

    def copies(
        self, dead: Mapping[str, RecoveryRecord]
    ) -> Callable[[str, EvacuationCase], str | None]:
        """For one round: why another host than its own may run a server."""
        guests = functools.cache(lambda host: probe.guests(host, self.settings))

        def doubt(server: str, case: EvacuationCase) -> str | None:
            for host, needs_proof in evacuation.possible_copies(case).items():
                if host in dead and not self.doubts([host], dead):
                    continue
                if (found := guests(host)) is None:
                    if why := self._by_its_reports(host, server, case, needs_proof):
                        return why
                elif server in found:
                    return _LEFT_THERE.format(host)
            return None

        return doubt

    def _by_its_reports(
        self, host: str, server: str, case: EvacuationCase, needs_proof: bool
    ) -> str | None:
        """Return why a host that the probe cannot ask may run the server."""
        moves = evacuation.open_moves(case)
        # A host removes its copy before it lets an evacuation fail.
        endings = {
            move.status
            for move in moves
            if move.kind != EVACUATION and host in (move.source, move.destination)
        }
        if not (needs_proof or endings):
            return None
        report = self.guest_lists.report(host, server, moves[0].uuid)
        if report and report.has_guest:
            return _LEFT_THERE.format(host)
        if report and report.current:
            return None
        if report and self.heartbeat_monitor.beating(host):
            return f"{host} cannot be asked, and has yet to report its guests to Nova"
        # A migration that was rolled back is failed or cancelled. One in error may have
        # broken off after its guest had arrived.
        sight = self.heartbeat_monitor.sight
        if needs_proof or ("error" in endings and (not sight or host in sight.hosts)):
            return f"a move to {host} is unfinished, and that host cannot be asked"
        return None

    def _stale(self, host: str) -> bool:
        reading = self._readings.get(host)
        if reading is None or not reading.done():
            return reading is None
        result = reading.result()
        return time.monotonic() - result.taken > (
            self.settings.retry_interval if result.doubt else FRESH
        )

    def _read(self, host: str, record: RecoveryRecord) -> _Reading:
        try:
            return _Reading(self._unseen(host) if record.vouched else self._power(host))
        except Exception as error:
            # It concerns this host alone, and the reading is tried again.
            events.LOG.exception("Cannot tell whether host %s is off.", host)
            return _Reading(f"reading its power fails with {type(error).__name__}")

    def _unseen(self, host: str) -> str | None:
        """Its compute service would start no guest, and would say that it is back."""
        # A crash kernel refuses connections, so only an answer counts.
        if Reply.ANSWER in probe.replies([host], self.settings)[0].values():
            return "it answers the probe"
        return (
            None
            if self.heartbeat_monitor.silent(host)
            else "it may have sent a heartbeat"
        )

    def _power(self, host: str) -> str | None:
        if not (sight := self.heartbeat_monitor.sight):
            return "the heartbeats cannot be read"
        causes = []
        for level in self.devices.levels(host):
            if level.switches_power and trust.trusted(level, host, sight.marks):
                try:
                    agents.confirm_off(level, self.settings.agent_timeout)
                except agents.AgentFailed as cause:
                    causes.append(f"{level.label}: {cause}")
                else:
                    return None
        return "; ".join(causes) or "it has no fence device that has been seen to work"
