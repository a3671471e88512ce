"""Makes one of several recovery services the active one, by a lock in tooz."""

import contextlib
import math
import threading
import time
import uuid
from typing import Any
from urllib import parse

from nova_uniserver.conf import recovery
from nova_uniserver.exception import BadInput, Deposed, Unreachable
from nova_uniserver.recovery import WHO
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

_LOCK = b"nova-uniserver-recovery"
# Only their locks can be asked whether they are still ours, and are never evicted.
_BACKENDS = ("redis", "zookeeper", "kazoo", "file")
# Seconds. If all services are cut off, they must not pass the lock round all the time.
_BETWEEN_OFFERS = 600.0


class Leadership:
    """Without a backend, this service is the only one."""

    def __init__(self, url: str | None) -> None:
        self.active = not url
        self._coordinator = _coordinator(url) if url else None
        self._lock: Any = None
        self._announced = False
        self._changing = threading.Lock()
        self._offered = self._offer_ends = -math.inf

    def campaign(self, obstacle: str | None) -> None:
        """Take the lock or keep it, unless an obstacle keeps this service from working.

        tooz would renew the lock of a service that can do nothing.
        """
        if time.monotonic() < self._offer_ends:
            obstacle = "it cannot reach the hosts"
        if self._coordinator is None:
            if not self._announced:
                self._announced = True
                self._say("is the active one, as it has no coordinator")
            return
        with self._changing:
            try:
                self._set(self._try(self._coordinator, obstacle))
            except Exception as error:
                self._set(False)
                raise Unreachable(f"the coordination backend: {error}") from None

    def offer(self, seconds: float) -> None:
        """Leave the lock to a standby for this long, in case it reaches the hosts."""
        if (now := time.monotonic()) - self._offered >= _BETWEEN_OFFERS:
            self._offered, self._offer_ends = now, now + seconds

    def verify(self) -> None:
        """A lock can expire while its holder is frozen or cut off, so ask each time."""
        if self._coordinator is not None:
            with contextlib.suppress(Exception):
                if self.active and self._lock.is_still_owner():
                    return
            raise Deposed("another recovery service may be the active one")

    def resign(self) -> None:
        """So that a standby need not wait for the lock to expire."""
        if self._coordinator is not None and self._lock is not None:
            with self._changing, contextlib.suppress(Exception):
                self.active = False
                self._lock.release()
                self._coordinator.stop()

    def _try(self, coordinator: Any, obstacle: str | None) -> bool:
        if self._lock is None:
            coordinator.start(start_heart=True)
            self._lock = coordinator.get_lock(_LOCK)
            self._say("stands by")
        if self._lock.acquired:
            if not obstacle and self._lock.is_still_owner():
                return True
            self._set(False, obstacle)
            self._lock.release()
        return not obstacle and bool(self._lock.acquire(blocking=False))

    def _set(self, active: bool, obstacle: str | None = None) -> None:
        if active != self.active:
            self.active = active
            why_not = obstacle or "it can no longer prove that it holds the lock"
            self._say(
                "is now the active one, because it holds the lock"
                if active
                else f"stands by, because {why_not}"
            )

    def _say(self, predicate: str) -> None:
        role = "active" if self.active else "standby"
        events.emit(Kind.ROLE, f"{WHO} {predicate}", role=role)


def _coordinator(url: str) -> Any:
    # No other service needs it.
    from tooz import coordination

    place = f"[{recovery.GROUP}] coordination_url"
    try:
        scheme = parse.urlsplit(url).scheme
        if scheme in _BACKENDS:
            return coordination.get_coordinator(url, uuid.uuid4().hex.encode())
    except Exception as error:
        # Its text may hold the URL, and with it a password.
        missing = f" ({error})" if isinstance(error, ImportError) else ""
        raise BadInput(
            f"{place}: tooz fails with {type(error).__name__}{missing}"
        ) from None
    raise BadInput(f"{place}: must begin with one of {', '.join(_BACKENDS)}")
