"""Probes one store again and again, in a thread of its own."""

import math
import threading

from nova_uniserver import clock
from nova_uniserver.compute.storage.probes import MonitorProbe, Probe
from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.health.storage import LostStore
from nova_uniserver.reporting.loop import Loop
from nova_uniserver.reporting.outage import Outage


class WatchedStore:
    """What the probes of a store have shown. Times are on the monotonic clock."""

    def __init__(self, probe: Probe, host: str, interval: float) -> None:
        self.probe, self._interval = probe, interval
        #: It is not the host's own store, but a cluster that holds volumes.
        self.for_volumes = isinstance(probe, MonitorProbe)
        #: When the last probe began that has succeeded, also by the wall clock.
        self.answered, self.answered_at = -math.inf, 0.0
        #: When the first probe began that has not succeeded.
        self._failing_since = math.inf
        self.cause = ""
        #: The last probe could not be made, and so shows nothing.
        self.faulty = False
        #: Its guests work although these monitors do not answer.
        self.outdated = False
        #: When a guest last had a disk on it.
        self.used = clock.monotonic()
        self.loss: LostStore | None = None
        #: The last answer before that loss.
        self.lost_after = -math.inf
        self._probed = threading.Event()
        job = f"probe store {probe.name}"
        outage = Outage(f"Host {host}", job, reason="storage_probe", host=host)
        self.loop = Loop("uniserver-storage-probe", self._check, outage, interval)

    @property
    def informative(self) -> bool:
        """False for monitors that may have been replaced, and so may stay silent."""
        known = self.answered_at and not self.outdated
        return bool(known or self.loss or not self.for_volumes)

    def failing_for(self, now: float) -> float:
        return max(0.0, now - self._failing_since)

    def await_probe(self, timeout: float) -> bool:
        """Probe now, and return whether the store has not failed to answer in time."""
        self._probed.clear()
        self.loop.wake()
        return self._probed.wait(timeout) and (self.faulty or not self.cause)

    def _check(self) -> float:
        began, wall = clock.monotonic(), clock.now()
        self._failing_since = min(self._failing_since, began)
        try:
            self.probe.check()
        except Unreachable as error:
            self.cause, self.faulty = str(error), False
        except Exception:
            self._failing_since, self.faulty = math.inf, True
            raise
        else:
            self.answered, self.answered_at, self.outdated = began, wall, False
            self._failing_since, self.cause, self.faulty = math.inf, "", False
        finally:
            self._probed.set()
        return self._interval
