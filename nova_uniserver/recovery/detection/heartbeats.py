"""Follows the heartbeats, with one call whatever the number of servers.

A standby does so too, and therefore knows at once who is silent when it takes over.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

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
    _is_host: Callable[[str], bool]
    _is_disabled: Callable[[Service], bool]
    _is_unchecked: Callable[[Service], bool]

    def __post_init__(self) -> None:
        self._known: dict[str, tuple[Service, Pulse]] = {}
        self._marks_read = self._ended = -math.inf
        self._last: FleetSnapshot | None = None
        #: The silent hosts whose last probe has shown a sign of life.
        self.responsive: set[str] = set()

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
        services, pulses, controllers = {}, {}, dict[str, float]()
        for service, pulse in self._known.values():
            if service.binary != COMPUTE:
                least = controllers.get(service.binary, math.inf)
                controllers[service.binary] = min(least, pulse.quiet(now))
            elif self._is_host(service.host):
                services[service.host], pulses[service.host] = service, pulse
        late = [h for h, p in pulses.items() if heartbeats.late(p.quiet(now), silence)]
        if last and not (late or last.marks.records) and now - self._marks_read < _IDLE:
            marks = last.marks
        else:
            marks, self._marks_read = self._mark_store.read(), now
        hosts = {
            name: self._watched(service, pulses[name].quiet(now), marks, time)
            for name, service in services.items()
        }
        ended, late_hosts = clock.monotonic(), [hosts[name] for name in late]
        lag = ended - now if heartbeats.late(ended - now, silence) else 0.0
        # Polls that stay slow, as while a cell hangs, still show the other cells.
        gap = not last or heartbeats.late(
            now - self._ended if lag and last.lag else ended - last.taken, silence
        )
        trouble = guards.find_trouble(late_hosts, len(hosts), controllers, settings)
        before = last.fleet if last else FleetCondition()
        fleet = guards.assess_fleet(
            before, late_hosts, trouble, ended, settings, gap=gap or vanished
        )
        snapshot = FleetSnapshot(now, time, services, pulses, hosts, marks, fleet, lag)
        self._last, self._ended = snapshot, ended
        return snapshot

    def compute_services(self) -> list[str]:
        """Return the names of all compute services, even of those that are no hosts."""
        return [s.host for s, _ in self._known.values() if s.binary == COMPUTE]

    def beating(self, host: str) -> bool:
        """Return whether the host is seen to send heartbeats."""
        last, silence = self.snapshot, self._settings.silence
        pulse = last.pulses.get(host) if last else None
        return bool(last and pulse and pulse.beating(last.taken, silence))

    def beat_since(self, host: str, moment: float) -> bool:
        """Return whether the host has sent a heartbeat after this monotonic time."""
        if not (last := self.snapshot) or not (name := last.names.get(host.lower())):
            return False
        return last.pulses[name].after > moment and self.beating(name)

    def late(self, host: str) -> bool:
        return heartbeats.late(self._quiet(host), self._settings.silence)

    def silent(self, host: str) -> bool:
        return self._quiet(host) >= self._settings.silence

    def _quiet(self, host: str) -> float:
        last = self.snapshot
        return last.hosts[host].quiet if last and host in last.hosts else 0.0

    def _update_pulses(self, services: list[Service], requested: float) -> bool:
        """Return whether any service has vanished, as all do whose cell is down."""
        now, silence, known = clock.monotonic(), self._settings.silence, {}
        for each in services:
            before, pulse = self._known.get(each.id, (each, None))
            edited, took = _flags(before) != _flags(each), now - requested
            pulse = heartbeats.observe(pulse, each.stamp, edited, now, silence, took)
            known[each.id] = each, pulse
        vanished, self._known = self._known.keys() - known.keys(), known
        return bool(vanished)

    def _watched(
        self, service: Service, quiet: float, marks: Marks, time: float
    ) -> WatchedHost:
        host = service.host
        record, rack = marks.records.get(host), marks.racks.get(host)
        # A host that came back may die again, and a second fence may be unfinished.
        needs_fence = record and (
            record.stage == RecoveryStage.RETURNING
            or (record.stage != RecoveryStage.OFF and (record.forced or record.ordered))
        )
        return WatchedHost(
            host,
            quiet,
            str(rack.id) if rack else None,
            # Read first, since another thread may find the host dead in between.
            unchecked=self._is_unchecked(service),
            disabled=self._is_disabled(service),
            paused=bool(marks.pauses) and marks.paused(host),
            down=service.forced_down and not needs_fence,
            ordered=bool(
                record and record.ordered and time - record.since < guards.WINDOW
            ),
        )


def _flags(service: Service) -> object:
    return service.disabled, service.disabled_reason, service.forced_down
