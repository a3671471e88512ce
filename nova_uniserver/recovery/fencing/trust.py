"""Reads every fence device regularly, and stores which ones are trusted."""

import collections
import dataclasses
import math
import random
import threading
from collections.abc import Callable, Mapping
from concurrent import futures

from nova_uniserver import clock
from nova_uniserver.cloud.marks.aggregate import Marks, MarkStore, Trust
from nova_uniserver.policy.recovery import trust
from nova_uniserver.policy.recovery.trust import FRESH, INTERVAL, DeviceHistory
from nova_uniserver.recovery.fencing import agents
from nova_uniserver.recovery.fencing.devices import Device, Devices, Level
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor

# Agents that run at once. One that has taken _SLOW seconds gives up its place.
_AT_ONCE, _SLOW, _MAX_AGENTS = 8, 3.0, 64
# Seconds between two rounds, and between two comparisons with the marks in Nova.
_BUSY, _IDLE, _COMPARE = 0.1, 1.0, 60.0
# Seconds between two looks for an empty host's first guest. A large fleet takes longer.
_FIRST_GUEST = 60.0


def trusted(level: Level, host: str, marks: Marks) -> bool:
    """Return whether a level's "off" can be believed. A crash kernel's call can."""
    known = _fingerprints(marks.trust, host)
    return level.hears_crash_kernel or _has_all(level, known)


def _has_all(level: Level, fingerprints: set[str]) -> bool:
    return all(device.fingerprint in fingerprints for device in level.devices)


def _fingerprints(stored: Mapping[str, Trust], host: str) -> set[str]:
    mark = stored.get(host.lower())
    return set(mark.devices) if mark else set()


@dataclasses.dataclass
class _WatchedDevice:
    host: str
    device: Device
    history: DeviceHistory
    #: The reading that is under way, and when it began.
    reading: futures.Future[bool | None] | None = None
    begun: float = 0.0

    @property
    def name(self) -> str:
        return f"fence device {self.device.label} of host {self.host}"


@dataclasses.dataclass
class DeviceMonitor:
    _devices: Devices
    _mark_store: MarkStore
    _executor: Executor
    #: Tells whether a host has sent a heartbeat after a monotonic time.
    _beat_since: Callable[[str, float], bool]
    _timeout: float
    #: Reads a host's device that blocklists. It returns None if no guest uses Ceph.
    _proves_address: Callable[[str, Device], bool | None]

    def __post_init__(self) -> None:
        # The first interval is random, which spreads the later readings over the hour.
        self._watched = [
            _WatchedDevice(host, device, DeviceHistory(random.uniform(FRESH, INTERVAL)))
            for host in self._devices.hosts
            for device in self._devices.readable(host)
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
        now, busy = clock.monotonic(), False
        for each in self._watched:
            if each.reading and each.reading.done():
                self._take_reading(each, each.reading)
            if each.history.awaits_heartbeat and not each.reading:
                if self._beat_since(each.host, each.history.ended):
                    each.history = trust.after_heartbeat(each.history, now)
                    if each.history.proven:
                        self._verdicts[each.host][each.device.fingerprint] = True
                else:
                    busy |= now - each.history.ended < FRESH
        self._begin_readings(now)
        busy |= any(each.reading for each in self._watched)
        if self._changes() or now - self._compared >= _COMPARE:
            self._executor.write(lambda: self._store(now))
            self._verdicts.clear()
        # Each write sends the whole aggregate to the schedulers, so a large fleet
        # gathers more verdicts for one.
        return min(_IDLE, max(_BUSY, len(self._watched) / 500)) if busy else _IDLE

    def close(self) -> None:
        """Begin no more readings. Those under way switch nothing, and are dropped."""
        self._closed = True

    def _take_reading(
        self, each: _WatchedDevice, done: futures.Future[bool | None]
    ) -> None:
        error, now, each.reading = done.exception(), clock.monotonic(), None
        on = None if error else done.result()
        if on is None and not error:
            untrusted = max(_FIRST_GUEST, len(self._watched))
            longest = INTERVAL if self._is_stored(each) else untrusted
            each.history = trust.after_no_evidence(each.history, longest, now)
            return
        each.history = trust.after_reading(each.history, on, each.begun, now)
        if error:
            # Another kind of error might quote a setting.
            known = isinstance(error, agents.AgentFailed)
            words = (
                f"cannot read {each.name}: {error if known else type(error).__name__}"
            )
            self._alert(each, words, reason="device_unreadable")
        elif on:
            self._executor.clear_alerts(each.name)
        elif why := trust.distrust(each.history, blocklists=each.device.blocklists):
            self._verdicts[each.host][each.device.fingerprint] = False
            words = f"does not trust {each.name}, because {why}"
            settings = "ip" if each.device.blocklists else "address and plug"
            self._alert(each, f"{words}; check its {settings}", why.code)

    def _alert(self, each: _WatchedDevice, predicate: str, reason: str) -> None:
        self._executor.report_once(
            Kind.FENCE_DEVICE, predicate, host=each.host, topic=each.name, reason=reason
        )

    def _begin_readings(self, now: float) -> None:
        running = [each for each in self._watched if each.reading]
        recent = sum(now - each.begun < _SLOW for each in running)
        room = min(_AT_ONCE - recent, _MAX_AGENTS - len(running))
        in_use = {each.device.endpoint for each in running}
        due = [e for e in self._watched if not e.reading and e.history.due <= now]
        for each in sorted(due, key=lambda e: (self._is_stored(e), e.history.due)):
            if room > 0 and each.device.endpoint not in in_use:
                room -= 1
                in_use.add(each.device.endpoint)
                self._begin(each, now)

    def _begin(self, each: _WatchedDevice, now: float) -> None:
        reading = futures.Future[bool | None]()

        def read() -> None:
            try:
                if each.device.blocklists:
                    reading.set_result(self._proves_address(each.host, each.device))
                else:
                    reading.set_result(agents.is_on(each.device, self._timeout))
            except Exception as error:
                reading.set_exception(error)

        # A pool's threads would keep a stopping service waiting for a hung agent.
        threading.Thread(target=read, name="uniserver-device", daemon=True).start()
        each.reading, each.begun = reading, now

    def _is_stored(self, each: _WatchedDevice) -> bool:
        return each.device.fingerprint in _fingerprints(self._stored, each.host)

    def _store(self, now: float) -> None:
        """Write the verdicts that change a mark. A failed write is tried again."""
        self._stored = stored = dict(self._mark_store.read().trust)
        if changes := self._changes():
            marks = [(Trust, host, mark) for host, mark in changes.items()]
            self._executor.write(lambda: self._mark_store.write(*marks))
        self._stored = {host: mark for host, mark in (stored | changes).items() if mark}
        self._compared = now
        for each in self._watched:
            # Its mark has been lost, or another service has seen it read off.
            if each.history.proven and not self._is_stored(each):
                each.history = each.history._replace(proven=False, due=-math.inf)

    def _changes(self) -> dict[str, Trust | None]:
        marks = {host: self._mark(host) for host in (*self._stored, *self._verdicts)}
        return {h: mark for h, mark in marks.items() if mark != self._stored.get(h)}

    def _mark(self, host: str) -> Trust | None:
        """Return the host's mark, given the stored one and the verdicts since."""
        known, levels = _fingerprints(self._stored, host), self._devices.levels(host)
        if verdicts := self._verdicts.get(host):
            present = {each.fingerprint for each in self._devices.readable(host)}
            known = {each for each in present if verdicts.get(each, each in known)}
        # A crash kernel's call covers only a panic.
        whole = any(not e.hears_crash_kernel and _has_all(e, known) for e in levels)
        return Trust(tuple(sorted(known)), whole) if known and levels else None
