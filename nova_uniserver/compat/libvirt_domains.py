"""Reads from libvirt what Nova drops: why a guest has stopped, and whether it works.

It has connections of its own. libvirtd serves only five calls of a connection at a
time, so a probe that hangs holds up neither Nova nor the news of a crash.
"""

import contextlib
import enum
import errno
import functools
import os
import threading
import time
from _queue import Empty, SimpleQueue  # eventlet replaces those in queue.
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from xml.etree import ElementTree

import libvirt
import libvirt_qemu  # type: ignore[import-untyped]

from nova_uniserver import clock
from nova_uniserver.compat import threads
from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.health.guests import GuestEvent, GuestState
from nova_uniserver.policy.health.guests_watch import Probe

T = TypeVar("T")
# Seconds for which a guest's agent can keep a probe waiting.
AGENT_TIMEOUT = 2
# Seconds within which libvirt resets a guest whose panic it has seen.
_RESET_TIME = 2.0
_PING = '{"execute": "guest-ping"}'
_CHANNEL = "devices/channel/target[@name='org.qemu.guest_agent.0'][@state='connected']"
# Not received packets: others send those to a hung guest too.
_COUNTERS = (".rd.reqs", ".wr.reqs", ".fl.reqs", ".tx.pkts")
_LIFECYCLE = {
    libvirt.VIR_DOMAIN_EVENT_STARTED: GuestEvent.BOOTED,
    libvirt.VIR_DOMAIN_EVENT_STOPPED: GuestEvent.STOPPED,
    libvirt.VIR_DOMAIN_EVENT_RESUMED: GuestEvent.RESUMED,
}
_WATCHDOG = {
    libvirt.VIR_DOMAIN_EVENT_WATCHDOG_RESET: GuestEvent.WATCHDOG_RESET,
    libvirt.VIR_DOMAIN_EVENT_WATCHDOG_POWEROFF: GuestEvent.WATCHDOG_POWEROFF,
}


class _Use(enum.Enum):
    EVENTS = enum.auto()
    PROBES = enum.auto()
    RESETS = enum.auto()


class Domains:
    def __init__(self, host: Any) -> None:
        """Take the libvirt driver's Host, which runs libvirt's event loop."""
        self._host = host
        self._connections: dict[_Use, Any] = {}
        #: Guards the connections, and is never held during a call.
        self._lock = threading.Lock()
        self._subscriptions: list[int] = []
        self._events = SimpleQueue[tuple[str, GuestEvent] | None]()

    def events(self, timeout: float) -> list[tuple[str, GuestEvent]]:
        """Wait for events, and return each with its server, oldest first."""

        def wait() -> list[tuple[str, GuestEvent]]:
            found = []
            with contextlib.suppress(Empty):
                found.append(self._events.get(timeout=timeout))
                while True:
                    found.append(self._events.get_nowait())
            return [each for each in found if each]

        return threads.in_a_real_thread(wait)

    def interrupt(self) -> None:
        """End a wait for events."""
        self._events.put(None)

    def failed(self) -> dict[str, GuestState]:
        """Return the guests that are dead or panicked. Events come from now on."""

        def read(connection: Any) -> dict[str, GuestState]:
            stopped = (
                libvirt.VIR_CONNECT_LIST_DOMAINS_SHUTOFF
                | libvirt.VIR_CONNECT_LIST_DOMAINS_PAUSED
                | libvirt.VIR_CONNECT_LIST_DOMAINS_OTHER
            )
            domains = connection.listAllDomains(stopped)
            return {each.UUIDString(): _state(each) for each in domains}

        bad = (GuestState.DEAD, GuestState.PANICKED)
        found = self._call(_Use.EVENTS, read)
        return {s: st for s, st in found.items() if st in bad and st is self.state(s)}

    def state(self, server: str) -> GuestState:
        """Return the guest's state, once libvirt has had its time to end a panic."""
        deadline = clock.monotonic() + _RESET_TIME
        while True:
            state = self._on(_Use.EVENTS, server, _state) or GuestState.OFF
            if state is not GuestState.PANICKED or clock.monotonic() > deadline:
                return state
            time.sleep(_RESET_TIME / 50)

    def probe_agent(self, server: str) -> Probe | None:
        """Ping the guest's agent. Return None unless the guest runs."""
        return self._on(_Use.PROBES, server, _probe_agent)

    def probe_output(self, server: str, log: Path) -> Probe | None:
        """Read the state of the guest's console log. Return None unless it runs."""

        def probe(domain: Any) -> Probe | None:
            if _state(domain) is not GuestState.RUNNING:
                return None
            # On a full disk the log cannot grow.
            if not os.statvfs(log).f_bavail:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(log))
            # virtlogd rotates it, so its size alone can stay the same.
            found = log.stat()
            return Probe((found.st_ino, found.st_size, found.st_mtime_ns))

        return self._on(_Use.PROBES, server, probe)

    def reset(self, server: str) -> None:
        """Press the guest's reset button. Its QEMU, and so its keys, stay."""

        def press(domain: Any) -> None:
            domain.reset()
            if _state(domain) is GuestState.PANICKED:
                domain.resume()

        self._on(_Use.RESETS, server, press)

    def _on(self, use: _Use, server: str, job: Callable[[Any], T]) -> T | None:
        """Run a job on the server's domain. Return None if it has none."""

        def run(connection: Any) -> T | None:
            with _unless_undefined():
                return job(connection.lookupByUUIDString(server))
            return None

        return self._call(use, run)

    def _call(self, use: _Use, job: Callable[[Any], T]) -> T:
        try:
            connection = self._connections.get(use)
            if not (connection and connection.isAlive()):
                connection = self._replace(use, connection)
            return threads.in_a_real_thread(functools.partial(job, connection))
        except libvirt.libvirtError as error:
            raise Unreachable(f"libvirt: {error}") from None

    def _replace(self, use: _Use, old: Any) -> Any:
        """Connect anew. Of threads that race, only one subscribes to the events."""
        new = self._host._connect(self._host._uri, False)
        # Without eventlet's proxy, since each job runs in a real thread as a whole.
        new = getattr(new, "_obj", new)
        with self._lock:
            if self._connections.get(use) is not old:
                return new
            self._connections[use] = new
        if use is _Use.EVENTS:
            try:
                threads.in_a_real_thread(functools.partial(self._subscribe, old, new))
            except libvirt.libvirtError:
                self._connections.pop(use, None)
                raise
        return new

    def _subscribe(self, old: Any, new: Any) -> None:
        # A subscription keeps its connection from being freed.
        for each in self._subscriptions if old else ():
            with contextlib.suppress(libvirt.libvirtError):
                old.domainEventDeregisterAny(each)
        self._subscriptions = [
            new.domainEventRegisterAny(None, event, callback, None)
            for event, callback in (
                (libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE, self._on_lifecycle),
                (libvirt.VIR_DOMAIN_EVENT_ID_REBOOT, self._on_reboot),
                (libvirt.VIR_DOMAIN_EVENT_ID_WATCHDOG, self._on_watchdog),
            )
        ]

    # These run in libvirt's event loop, and must neither block nor log.

    def _on_lifecycle(
        self, _: Any, domain: Any, event: int, detail: int, __: None
    ) -> None:
        if event != libvirt.VIR_DOMAIN_EVENT_CRASHED:
            self._put(domain, _LIFECYCLE.get(event))
        # With another detail, the guest's crash kernel is writing a dump.
        elif detail == libvirt.VIR_DOMAIN_EVENT_CRASHED_PANICKED:
            self._put(domain, GuestEvent.PANICKED)

    def _on_reboot(self, _: Any, domain: Any, __: None) -> None:
        self._put(domain, GuestEvent.REBOOTED)

    def _on_watchdog(self, _: Any, domain: Any, action: int, __: None) -> None:
        self._put(domain, _WATCHDOG.get(action))

    def _put(self, domain: Any, event: GuestEvent | None) -> None:
        if event:
            self._events.put((domain.UUIDString(), event))


@contextlib.contextmanager
def _unless_undefined() -> Iterator[None]:
    try:
        yield
    except libvirt.libvirtError as error:
        if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
            raise


def _state(domain: Any) -> GuestState:
    with _unless_undefined():
        match domain.state():
            case libvirt.VIR_DOMAIN_RUNNING, _:
                return GuestState.RUNNING
            # The second means that libvirtd lost track of QEMU, and killed it.
            case libvirt.VIR_DOMAIN_SHUTOFF, (
                libvirt.VIR_DOMAIN_SHUTOFF_CRASHED | libvirt.VIR_DOMAIN_SHUTOFF_DAEMON
            ):
                return GuestState.DEAD
            case libvirt.VIR_DOMAIN_SHUTOFF | libvirt.VIR_DOMAIN_SHUTDOWN, _:
                return GuestState.OFF
            case libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_CRASHED:
                return GuestState.PANICKED
            case libvirt.VIR_DOMAIN_CRASHED, _:
                return GuestState.PANICKED
        return GuestState.PAUSED
    return GuestState.OFF


def _probe_agent(domain: Any) -> Probe | None:
    if _state(domain) is not GuestState.RUNNING:
        return None
    # libvirt's own calls to an agent wait for ever for a guest that stalls them.
    with contextlib.suppress(libvirt.libvirtError):
        libvirt_qemu.qemuAgentCommand(domain, _PING, AGENT_TIMEOUT, 0)
        return Probe(answered=True)
    kinds = libvirt.VIR_DOMAIN_STATS_BLOCK | libvirt.VIR_DOMAIN_STATS_INTERFACE
    ((_, stats),) = domain.connect().domainListGetStats([domain], kinds)
    counters = {key: count for key, count in stats.items() if key.endswith(_COUNTERS)}
    # libvirt leaves the disks' counters out if QEMU does not answer.
    if not any(key.startswith("block.") for key in counters):
        return None
    channel = ElementTree.fromstring(domain.XMLDesc()).find(_CHANNEL)
    return Probe(counters, connected=channel is not None)
