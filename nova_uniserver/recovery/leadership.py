"""Makes one of several recovery services the active one, by a lock in tooz."""

import contextlib
import math
import threading
import uuid
from typing import Any
from urllib import parse

from nova_uniserver import clock
from nova_uniserver.conf import recovery
from nova_uniserver.exception import BadInput, Deposed, Unreachable
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.recovery import WHO
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

_LOCK = b"nova-uniserver-recovery"
# Only their locks can be asked whether they are still ours, and are never evicted.
_BACKENDS = ("redis", "zookeeper", "kazoo", "file")
# Seconds. If all services are cut off, they must not pass the lock round all the time.
_BETWEEN_OFFERS = 600.0


class Leadership:
    """Tells whether this service is the active one. Without a backend it always is."""

    def __init__(self, url: str | None) -> None:
        self.active = not url
        self._coordinator = _coordinator(url) if url else None
        self._lock: Any = None
        self._announced = self._campaigning = self._resigned = False
        #: Guards the last two flags, by which only one thread at a time calls tooz.
        self._state = threading.Lock()
        self._offered = self._offer_ends = -math.inf

    def campaign(self, obstacle: Reason | None) -> None:
        """Take the lock or keep it, unless an obstacle keeps this service from working.

        tooz would renew the lock of a service that can do nothing.
        """
        if clock.monotonic() < self._offer_ends:
            obstacle = Reason("probe_cut_off", "it cannot reach the hosts")
        if self._coordinator is None:
            if not self._announced:
                self._announced = True
                self._report(
                    "is the active one, as it has no coordinator", reason="alone"
                )
            return
        with self._state:
            if self._resigned:
                return
            self._campaigning = True
        try:
            self._set(self._try(self._coordinator, obstacle))
        except Exception as error:
            self._set(False)
            raise Unreachable(f"the coordination backend: {error}") from None
        finally:
            with self._state:
                self._campaigning, resigned = False, self._resigned
            if resigned:
                self.resign()

    def offer(self, seconds: float) -> None:
        """Leave the lock to a standby for this long, in case it reaches the hosts."""
        if (now := clock.monotonic()) - self._offered >= _BETWEEN_OFFERS:
            self._offered, self._offer_ends = now, now + seconds

    def verify(self) -> None:
        """Raise Deposed unless the lock is still ours. It can expire unnoticed."""
        if self._coordinator is not None:
            with contextlib.suppress(Exception):
                if self.active and self._lock.is_still_owner():
                    return
            raise Deposed("another recovery service may be the active one")

    def resign(self) -> None:
        """Give the lock up for good, so that a standby need not wait for its expiry."""
        with self._state:
            # A campaign that is under way resigns when it ends.
            self._resigned, campaigning = True, self._campaigning
        if self._coordinator is not None and self._lock is not None and not campaigning:
            with contextlib.suppress(Exception):
                self.active = False
                self._lock.release()
                self._coordinator.stop()

    def _try(self, coordinator: Any, obstacle: Reason | None) -> bool:
        if self._lock is None:
            coordinator.start(start_heart=True)
            self._lock = coordinator.get_lock(_LOCK)
            self._report("stands by", reason="started")
        if self._lock.acquired:
            if not obstacle and self._lock.is_still_owner():
                return True
            self._set(False, obstacle)
            self._lock.release()
        return not obstacle and bool(self._lock.acquire(blocking=False))

    def _set(self, active: bool, obstacle: Reason | None = None) -> None:
        was_active, self.active = self.active, active
        if active and not was_active:
            words = "is now the active one, because it holds the lock"
            self._report(words, reason="lock_taken")
        elif was_active and not active:
            lost = Reason("lock_lost", "it can no longer prove that it holds the lock")
            why = obstacle or lost
            self._report(f"stands by, because {why}", why.code)

    def _report(self, predicate: str, reason: str) -> None:
        role = "active" if self.active else "standby"
        events.emit(Kind.ROLE, f"{WHO} {predicate}", reason=reason, role=role)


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
