"""Follows the heartbeats, with one call whatever the number of servers.

A standby does so too, and therefore knows at once who is silent when it takes over.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping

from nova_uniserver.cloud.marks.aggregate import Marks, MarkStore, RecoveryStage
from nova_uniserver.cloud.service import COMPUTE, Service
from nova_uniserver.policy.recovery import guards, heartbeats
from nova_uniserver.policy.recovery.guards import GuardSettings, Trouble, Watched
from nova_uniserver.policy.recovery.heartbeats import Pulse

# Seconds for which the marks are not read again while nothing is going on.
_IDLE = 30.0


@dataclasses.dataclass(frozen=True)
class FleetSnapshot:
    """One look. All but the marks are by compute host."""

    taken: float
    services: Mapping[str, Service]
    pulses: Mapping[str, Pulse]
    hosts: Mapping[str, Watched]
    marks: Marks
    trouble: Trouble | None
    #: No host is fenced unless an operator orders it.
    unsettled: bool
    #: The seconds that the poll took, if it was slow.
    lag: float

    @functools.cached_property
    def names(self) -> Mapping[str, str]:
        """The hosts' names, by their lower case."""
        return {name.lower(): name for name in self.hosts}


class HeartbeatMonitor:
    def __init__(
        self,
        services: Callable[[], list[Service]],
        board: MarkStore,
        settings: GuardSettings,
        is_host: Callable[[str], bool],
        left_alone: Callable[[Service], bool],
    ) -> None:
        self._is_host, self._left_alone = is_host, left_alone
        self._services, self._board, self._settings = services, board, settings
        self._known: dict[str, tuple[Service, Pulse]] = {}
        self._marks_read = self._troubled = -math.inf
        self._last: FleetSnapshot | None = None
        self._ended = -math.inf
        #: The silent hosts that have last shown the probe a sign of life.
        self.responsive: set[str] = set()

    @property
    def sight(self) -> FleetSnapshot | None:
        """The last look, or None if it is too old to act on."""
        last, age = self._last, time.monotonic() - self._ended
        return last if last and age < self._settings.silence + last.lag else None

    def look(self) -> FleetSnapshot:
        settings, last = self._settings, self._last
        # Silence is counted from after one answer until before another is asked for.
        now = time.monotonic()
        vanished = self._follow(self._services(), now)
        hosts = {
            service.host: (service, pulse)
            for service, pulse in self._known.values()
            if service.binary == COMPUTE and self._is_host(service.host)
        }
        pulses = {name: pulse for name, (_, pulse) in hosts.items()}
        marks = self._marks(now, pulses)
        watched = {
            name: _watched(service, pulse.quiet(now), marks, self._left_alone(service))
            for name, (service, pulse) in hosts.items()
        }
        trouble = guards.trouble(
            list(watched.values()), self._controllers(now), settings
        )
        ended = time.monotonic()
        lag = ended - now if heartbeats.late(ended - now, settings.silence) else 0.0
        # Polls that stay slow, as while a cell hangs, still show the other cells.
        steady = last and lag and last.lag
        blind = not last or heartbeats.late(
            now - self._ended if steady else ended - last.taken, settings.silence
        )
        if trouble or blind or vanished or (last and self._stragglers(last, watched)):
            self._troubled = time.monotonic()
        self._last = FleetSnapshot(
            now,
            {name: service for name, (service, _) in hosts.items()},
            pulses,
            watched,
            marks,
            trouble,
            bool(trouble)
            or guards.settling(time.monotonic() - self._troubled, settings),
            lag,
        )
        self._ended = ended
        return self._last

    def compute_services(self) -> list[str]:
        """Return the names of all, including those that are no hosts."""
        return [s.host for s, _ in self._known.values() if s.binary == COMPUTE]

    def beating(self, host: str) -> bool:
        sight = self.sight
        pulse = sight.pulses.get(host) if sight else None
        return bool(
            sight and pulse and pulse.beating(sight.taken, self._settings.silence)
        )

    def beat_since(self, host: str, moment: float) -> bool:
        """Whether the host has sent a heartbeat after this time.monotonic()."""
        sight = self.sight
        name = sight.names.get(host.lower()) if sight else None
        return bool(
            sight and name and sight.pulses[name].after > moment and self.beating(name)
        )

    def late(self, host: str) -> bool:
        return heartbeats.late(self._quiet(host), self._settings.silence)

    def silent(self, host: str) -> bool:
        return self._quiet(host) >= self._settings.silence

    def _quiet(self, host: str) -> float:
        sight = self.sight
        return sight.hosts[host].quiet if sight and host in sight.hosts else 0.0

    def _follow(self, services: list[Service], asked: float) -> bool:
        """Returns whether any has vanished, as all do whose cell is down."""
        now, silence, known = time.monotonic(), self._settings.silence, {}
        for each in services:
            before, pulse = self._known.get(each.id, (each, None))
            edited = _flags(before) != _flags(each)
            known[each.id] = (
                each,
                heartbeats.observe(
                    pulse, each.stamp, edited, now, silence, now - asked
                ),
            )
        vanished, self._known = self._known.keys() - known.keys(), known
        return bool(vanished)

    def _marks(self, now: float, pulses: Mapping[str, Pulse]) -> Marks:
        silence, last = self._settings.silence, self._last
        quiet = any(heartbeats.late(p.quiet(now), silence) for p in pulses.values())
        if (
            last
            and not (quiet or last.marks.records)
            and now - self._marks_read < _IDLE
        ):
            return last.marks
        marks, self._marks_read = self._board.read(), now
        return marks

    def _controllers(self, now: float) -> dict[str, float]:
        quiet: dict[str, float] = {}
        for service, pulse in self._known.values():
            least = quiet.get(service.binary, math.inf)
            quiet[service.binary] = min(least, pulse.quiet(now))
        return quiet

    def _stragglers(self, last: FleetSnapshot, watched: Mapping[str, Watched]) -> bool:
        """Whether hosts are still returning from an outage."""
        return last.unsettled and any(
            before.quiet >= self._settings.silence > watched[name].quiet
            for name, before in last.hosts.items()
            if name in watched and not (before.down or before.disabled or before.paused)
        )


def _flags(service: Service) -> object:
    return service.disabled, service.disabled_reason, service.forced_down


def _watched(service: Service, quiet: float, marks: Marks, disabled: bool) -> Watched:
    host = service.host
    record, rack = marks.records.get(host), marks.racks.get(host)
    # These two are forced down, and yet need a fence.
    again = record and (
        record.stage == RecoveryStage.RETURNING
        or (record.stage == RecoveryStage.FENCING and (record.forced or record.ordered))
    )
    return Watched(
        host,
        quiet,
        str(rack.id) if rack else None,
        disabled=disabled,
        paused=marks.paused(host),
        down=service.forced_down and not again,
        ordered=bool(
            record and record.ordered and time.time() - record.since < guards.WINDOW
        ),
    )
