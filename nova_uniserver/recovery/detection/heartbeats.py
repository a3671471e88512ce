"""Follows the heartbeats, with one call whatever the number of servers.

A standby does so too, and therefore knows at once who is silent when it takes over.
"""

import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from nova_uniserver import clock
from nova_uniserver.cloud.marks.aggregate import Marks, MarkStore, RecoveryStage
from nova_uniserver.cloud.service import COMPUTE, Service
from nova_uniserver.policy.recovery import guards, heartbeats
from nova_uniserver.policy.recovery.guards import (
    FleetCondition,
    GuardSettings,
    Trouble,
    WatchedHost,
)
from nova_uniserver.policy.recovery.heartbeats import Pulse

# Seconds for which the marks are not read again while nothing is going on.
_IDLE = 30.0
# Sound hosts that are probed too, to learn whether an unanswered probe means anything.
_WITNESSES = 3


class Occupancy(NamedTuple):
    """Whether a host in maintenance had servers when its heartbeat stopped."""

    #: That heartbeat. A later one voids this.
    stamp: str | None
    has_servers: bool
    read: float


@dataclasses.dataclass(frozen=True)
class FleetSnapshot:
    """The result of one poll. The mappings are by compute host."""

    #: When the poll began, on the monotonic clock and since the epoch.
    taken: float
    time: float
    services: Mapping[str, Service]
    pulses: Mapping[str, Pulse]
    hosts: Mapping[str, WatchedHost]
    marks: Marks
    fleet: FleetCondition
    #: The seconds that the poll took, if it was slow.
    lag: float
    #: The nodes that run each of Nova's other binaries.
    controllers: Mapping[str, Sequence[WatchedHost]]

    @property
    def trouble(self) -> Trouble | None:
        return self.fleet.trouble

    @functools.cached_property
    def names(self) -> Mapping[str, str]:
        """The hosts' names, by their lower case."""
        return {name.lower(): name for name in self.hosts}


@dataclasses.dataclass
class HeartbeatMonitor:
    _services: Callable[[], list[Service]]
    _mark_store: MarkStore
    _settings: GuardSettings
    _report_interval: float
    _is_host: Callable[[str], bool]
    _is_disabled: Callable[[Service], bool]
    _is_unchecked: Callable[[Service], bool]

    def __post_init__(self) -> None:
        self._known: dict[str, tuple[Service, Pulse]] = {}
        self._marks_read = self._ended = -math.inf
        self._last: FleetSnapshot | None = None
        self._polled = threading.Condition()
        #: When our own fence last confirmed each host off, and then forced it down.
        self._confirmed_off: dict[str, float] = {}
        self._forced_down: dict[str, float] = {}
        #: The silent hosts whose last probe has shown a sign of life.
        self.responsive: set[str] = set()
        #: By host, what the loop that checks the hosts in maintenance has found.
        self.occupancy: dict[str, Occupancy] = {}

    @property
    def snapshot(self) -> FleetSnapshot | None:
        """The last poll's snapshot, or None if it is too old to act on."""
        last, age = self._last, clock.monotonic() - self._ended
        return last if last and age < self._settings.silence + last.lag else None

    def poll(self) -> FleetSnapshot:
        """Read the heartbeats and the marks, and assess the fleet."""
        settings, silence, last = self._settings, self._settings.silence, self._last
        # Silence is counted from after one answer until before the next request.
        now, time = clock.monotonic(), clock.now()
        vanished = self._update_pulses(self._services(), now)
        services, pulses, controllers = {}, {}, dict[str, list[WatchedHost]]()
        for service, pulse in self._known.values():
            if service.binary != COMPUTE:
                node = self._timed(service.host, pulse, now)
                controllers.setdefault(service.binary, []).append(node)
            elif self._is_host(service.host):
                services[service.host], pulses[service.host] = service, pulse
        late = [h for h, p in pulses.items() if heartbeats.late(p.quiet(now), silence)]
        beat = self._report_interval
        overdue = any(each.overdue(now, beat, silence) for each in pulses.values())
        idle = now - self._marks_read < _IDLE and not overdue
        if last and idle and not last.marks.records:
            marks = last.marks
        else:
            marks, self._marks_read = self._mark_store.read(), now
        # Heartbeats from before a fence must not pass for the host's return.
        for host in pulses.keys() & _fenced(marks) - _fenced(
            last.marks if last else marks
        ):
            pulses[host] = dataclasses.replace(pulses[host], changes=0)
            self._known[services[host].id] = services[host], pulses[host]
        hosts = {
            name: self._watched(service, pulses[name], marks, now, time)
            for name, service in services.items()
        }
        ended, late_hosts = clock.monotonic(), [hosts[name] for name in late]
        lag = ended - now if heartbeats.late(ended - now, silence) else 0.0
        # Polls that stay slow, as while a cell hangs, still show the other cells.
        gap = not last or heartbeats.late(
            now - self._ended if lag and last.lag else ended - last.taken, silence
        )
        quiet = {b: min(n.quiet for n in nodes) for b, nodes in controllers.items()}
        awake = [each for each in late_hosts if not marks.parking_stage(each.name).off]
        total = len(hosts) - len(late_hosts) + len(awake)
        trouble = guards.find_trouble(awake, total, quiet, settings)
        before = last.fleet if last else FleetCondition()
        fleet = guards.assess_fleet(
            before, late_hosts, trouble, ended, settings, gap=gap or vanished
        )
        snapshot = FleetSnapshot(
            now, time, services, pulses, hosts, marks, fleet, lag, controllers
        )
        with self._polled:
            self._last, self._ended = snapshot, ended
            self._polled.notify_all()
        return snapshot

    def compute_services(self) -> list[str]:
        """Return the names of all compute services, even of those that are no hosts."""
        return [s.host for s, _ in self._known.values() if s.binary == COMPUTE]

    def beating(self, host: str) -> bool:
        """Return whether the host is seen to send heartbeats."""
        last, silence = self.snapshot, self._settings.silence
        pulse = last.pulses.get(host) if last else None
        if not (last and pulse and pulse.beating(last.taken, silence)):
            return False
        return (
            host not in self._confirmed_off or pulse.after > self._confirmed_off[host]
        )

    def witnesses(self) -> list[str]:
        """Return a few sound hosts, which show how a sound host replies to a probe."""
        hosts = last.hosts.values() if (last := self.snapshot) else ()
        sound = (h.name for h in hosts if not (h.down or h.overdue))
        return list(itertools.islice(filter(self.beating, sound), _WITNESSES))

    def record_power_off(self, host: str) -> None:
        """Record that the fence has just confirmed the host off."""
        self._confirmed_off[host] = clock.monotonic()

    def record_forced_down(self, host: str) -> None:
        """Record that the fence has just forced the host down."""
        self._forced_down[host] = clock.monotonic()

    def service(self, host: str, snapshot: FleetSnapshot) -> Service:
        """Return the host's service, with what our fence has done since that poll."""
        service = snapshot.services[host]
        if self._forced_down.get(host, -math.inf) >= snapshot.taken:
            return dataclasses.replace(service, forced_down=True)
        return service

    def read_service(self, known: Service) -> Service | None:
        """Return a service as it is at this moment, or None if it is gone."""
        return next((each for each in self._services() if each.id == known.id), None)

    def beat_since(self, host: str, moment: float) -> bool:
        """Return whether the host has sent a heartbeat after this monotonic time."""
        if not (last := self.snapshot) or not (name := last.names.get(host.lower())):
            return False
        return last.pulses[name].after > moment and self.beating(name)

    def await_late(self, host: str) -> bool:
        """Wait for a host's heartbeats to stop, and return whether they have."""
        with self._polled:
            return self._polled.wait_for(
                lambda: self.late(host), self._settings.silence
            )

    def late(self, host: str) -> bool:
        return heartbeats.late(self._quiet(host), self._settings.silence)

    def silent(self, host: str) -> bool:
        """Return whether the host is silent, or has been quiet since our fence."""
        pulse = last.pulses.get(host) if (last := self.snapshot) else None
        if pulse and pulse.seen <= self._confirmed_off.get(host, -math.inf):
            return True
        return self._quiet(host) >= self._settings.silence

    def _quiet(self, host: str) -> float:
        last = self.snapshot
        return last.hosts[host].quiet if last and host in last.hosts else 0.0

    def _update_pulses(self, services: list[Service], requested: float) -> bool:
        """Return whether any service has vanished, as all do whose cell is down."""
        now, silence, known = clock.monotonic(), self._settings.silence, {}
        last_poll = self._last.taken if self._last else -math.inf
        for each in services:
            before, pulse = self._known.get(each.id, (each, None))
            edited, took = _flags(before) != _flags(each), now - requested
            pulse = heartbeats.observe(
                pulse, each.stamp, edited, now, silence, took, last_poll
            )
            known[each.id] = each, pulse
        vanished, self._known = self._known.keys() - known.keys(), known
        return bool(vanished)

    def _timed(self, host: str, pulse: Pulse, now: float) -> WatchedHost:
        timing = now, self._report_interval, self._settings.silence
        return WatchedHost(
            host,
            pulse.quiet(now),
            overdue=pulse.overdue(*timing),
            missed=pulse.missed(*timing),
            sent_within=now - pulse.absent,
        )

    def _watched(
        self, service: Service, pulse: Pulse, marks: Marks, now: float, time: float
    ) -> WatchedHost:
        host = service.host
        record, rack = marks.records.get(host), marks.racks.get(host)
        # A host that came back may die again, and a second fence may be unfinished.
        needs_fence = record and (
            record.stage == RecoveryStage.RETURNING
            or (record.stage != RecoveryStage.OFF and (record.forced or record.ordered))
        )
        # It may still be booting when its maintenance ends.
        in_maintenance = host in marks.maintenance or host in marks.maintenance_ends
        found = self.occupancy.get(host)
        found = found if found and found.stamp == service.stamp else None
        if marks.parking_stage(host).off:
            in_maintenance, found = True, Occupancy(service.stamp, False, now)
        return self._timed(host, pulse, now)._replace(
            in_maintenance=in_maintenance,
            presumed_empty=in_maintenance and not (found and found.has_servers),
            rack=str(rack.id) if rack else None,
            # Read first, since another thread may find the host dead in between.
            unchecked=self._is_unchecked(service) or (in_maintenance and not found),
            disabled=self._is_disabled(service),
            paused=bool(marks.pauses) and marks.paused(host),
            down=service.forced_down and not needs_fence,
            ordered=bool(
                record and record.ordered and time - record.since < guards.WINDOW
            ),
        )


def _fenced(marks: Marks) -> set[str]:
    return {h for h, each in marks.records.items() if each.stage == RecoveryStage.OFF}


def _flags(service: Service) -> object:
    return service.disabled, service.disabled_reason, service.forced_down
