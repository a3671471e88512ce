"""Reads every fence device regularly, and records which ones can be believed.

An outlet that does not exist reads "off". So a device is trusted only once it has
read "on" while its host had a heartbeat.
"""

import collections
import dataclasses
import math
import random
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures

from nova_uniserver.cloud.marks.aggregate import Marks, MarkStore, Trust
from nova_uniserver.recovery.fencing import agents
from nova_uniserver.recovery.fencing.devices import Device, Devices, Level
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor

#: Seconds between two readings of a device that works.
INTERVAL = 3600.0
# Seconds until a device is read again after a fault. The wait doubles each time,
# since a BMC may lock an account after many wrong passwords.
_FIRST_RETRY, _LAST_RETRY = 5.0, 900.0
# Seconds after a reading within which a heartbeat shows that the host ran meanwhile.
_FRESH = 120.0
# A host may have sent its last heartbeat as it went off, or may have booted since.
# Neither explains this many readings of "off" with a heartbeat between each two.
_OFF_READINGS = 3
# Agents that run at once. One that has taken _SLOW seconds gives up its place.
_AT_ONCE, _SLOW, _MAX_AGENTS = 8, 3.0, 64
# Seconds between two rounds, and between two comparisons with the marks in Nova.
_BUSY, _IDLE, _COMPARE = 0.1, 1.0, 60.0


def trusted(level: Level, host: str, marks: Marks) -> bool:
    """Return whether a level's "off" can be believed. A crash kernel's call can."""
    known = _fingerprints(marks.trust, host)
    return not level.switches_power or all(
        device.fingerprint in known for device in level.devices
    )


def _fingerprints(stored: Mapping[str, Trust], host: str) -> set[str]:
    mark = stored.get(host.lower())
    return set(mark.devices) if mark else set()


@dataclasses.dataclass
class _Watched:
    """What is known of one device. Its times are those of the monitor's clock."""

    host: str
    device: Device
    due: float = -math.inf
    #: The reading that is under way, and when it began.
    reading: futures.Future[bool] | None = None
    begun: float = 0.0
    #: The last reading, or None if it failed, and when it ended.
    on: bool | None = None
    ended: float = 0.0
    awaits_heartbeat: bool = False
    #: Whether no heartbeat came between the last two readings.
    was_silent: bool = False
    #: Whether the last reading was "on", and a heartbeat has followed it.
    proven: bool = False
    off_readings: int = 0
    retry: float = _FIRST_RETRY
    #: The first interval is random, which spreads the later readings over the hour.
    interval: float = dataclasses.field(
        default_factory=lambda: random.uniform(_FRESH, INTERVAL)
    )

    @property
    def name(self) -> str:
        return f"fence device {self.device.label} of host {self.host}"

    def retry_soon(self) -> None:
        self.due = self.ended + self.retry
        self.retry = min(2 * self.retry, _LAST_RETRY)


class DeviceMonitor:
    def __init__(
        self,
        devices: Devices,
        board: MarkStore,
        executor: Executor,
        beating: Callable[[str, float], bool],
        timeout: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """beating(host, since) tells whether a heartbeat has followed that time."""
        self._devices, self._board, self._executor = devices, board, executor
        self._beating, self._timeout, self._clock = beating, timeout, clock
        self._watched = [
            _Watched(host, device)
            for host in devices.hosts
            for device in devices.switches(host)
        ]
        #: By host and fingerprint, whether to trust a device, until that is stored.
        self._verdicts: dict[str, dict[str, bool]] = collections.defaultdict(dict)
        self._stored: Mapping[str, Trust] = {}
        self._compared = -math.inf
        self._closed = False

    def run(self) -> float:
        """Judge finished readings, begin due ones, and return the seconds to wait."""
        if self._closed or not self._watched:
            return INTERVAL
        for each in self._watched:
            if each.reading and each.reading.done():
                self._take_reading(each, each.reading)
            if each.awaits_heartbeat and self._beating(each.host, each.ended):
                self._take_heartbeat(each)
        self._begin_readings()
        self._store()
        now = self._clock()
        busy = any(
            each.reading or (each.awaits_heartbeat and now - each.ended < _FRESH)
            for each in self._watched
        )
        # Each write sends the whole aggregate to the schedulers, so a large fleet
        # gathers more verdicts for one.
        return min(_IDLE, max(_BUSY, len(self._watched) / 500)) if busy else _IDLE

    def close(self) -> None:
        """Begin no more readings. Those under way switch nothing, and are dropped."""
        self._closed = True

    def _take_reading(self, each: _Watched, reading: futures.Future[bool]) -> None:
        each.reading, each.ended = None, self._clock()
        each.awaits_heartbeat, each.proven = True, False
        if error := reading.exception():
            each.on, each.off_readings = None, 0
            each.retry_soon()
            # Another kind of error might quote a setting.
            cause = (
                error if isinstance(error, agents.AgentFailed) else type(error).__name__
            )
            self._alert(each, f"cannot read {each.name}: {cause}")
            return
        each.on = reading.result()
        each.off_readings = 0 if each.on else each.off_readings + 1
        each.due = each.begun + each.interval
        each.interval = INTERVAL
        if each.on:
            each.retry = _FIRST_RETRY
            self._executor.clear_alerts(each.name)
        elif each.off_readings >= _OFF_READINGS:
            self._verdicts[each.host][each.device.fingerprint] = False
            each.retry_soon()
            self._alert(
                each,
                f"does not trust {each.name}, because it reads off while the host "
                "has a heartbeat; check its address and plug",
            )

    def _take_heartbeat(self, each: _Watched) -> None:
        each.awaits_heartbeat = False
        fresh = self._clock() - each.ended < _FRESH
        if each.on and fresh:
            each.proven = self._verdicts[each.host][each.device.fingerprint] = True
        elif not fresh or each.was_silent or 0 < each.off_readings < _OFF_READINGS:
            each.due = -math.inf

    def _alert(self, each: _Watched, predicate: str) -> None:
        self._executor.report_once(
            Kind.FENCE_DEVICE, predicate, host=each.host, topic=each.name
        )

    def _begin_readings(self) -> None:
        now = self._clock()
        running = [each for each in self._watched if each.reading]
        recent = sum(now - each.begun < _SLOW for each in running)
        room = min(_AT_ONCE - recent, _MAX_AGENTS - len(running))
        in_use = {each.device.endpoint for each in running}
        due = [each for each in self._watched if not each.reading and each.due <= now]
        for each in sorted(due, key=lambda each: (self._is_stored(each), each.due)):
            if room > 0 and each.device.endpoint not in in_use:
                room -= 1
                in_use.add(each.device.endpoint)
                self._begin(each, now)

    def _begin(self, each: _Watched, now: float) -> None:
        reading = futures.Future[bool]()

        def read() -> None:
            try:
                reading.set_result(agents.is_on(each.device, self._timeout))
            except Exception as error:
                reading.set_exception(error)

        # A pool's threads would keep a stopping service waiting for a hung agent.
        threading.Thread(target=read, name="uniserver-device", daemon=True).start()
        each.was_silent = each.awaits_heartbeat
        if each.was_silent:
            each.off_readings = 0
        each.reading, each.begun, each.awaits_heartbeat = reading, now, False

    def _is_stored(self, each: _Watched) -> bool:
        return each.device.fingerprint in _fingerprints(self._stored, each.host)

    def _store(self) -> None:
        """Write the verdicts that change a mark. A failed write is tried again."""
        now = self._clock()
        if self._executor.dry_run:
            self._verdicts.clear()
        elif self._changes() or now - self._compared >= _COMPARE:
            self._stored = stored = dict(self._board.read().trust)
            if changes := self._changes():
                marks = [(Trust, host, mark) for host, mark in changes.items()]
                self._executor.write(lambda: self._board.write(*marks))
            merged = (stored | changes).items()
            self._stored = {host: mark for host, mark in merged if mark}
            self._compared = now
            self._verdicts.clear()
            for each in self._watched:
                # Its mark has been lost, or another service has seen it read off.
                if each.proven and not self._is_stored(each):
                    each.proven, each.due = False, -math.inf

    def _changes(self) -> dict[str, Trust | None]:
        changes: dict[str, Trust | None] = {
            host: None for host in self._stored if not self._devices.levels(host)
        }
        for host, verdicts in self._verdicts.items():
            before = _fingerprints(self._stored, host)
            present = {each.fingerprint for each in self._devices.switches(host)}
            after = {each for each in present if verdicts.get(each, each in before)}
            if after != before:
                changes[host] = Trust(tuple(sorted(after))) if after else None
        return changes
