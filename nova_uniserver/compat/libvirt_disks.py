"""Reads from libvirt where the guests' disks are, and how their requests fare.

It has a connection of its own, since libvirtd serves only five calls of a connection
at a time. While no guest changes, it makes no call.
"""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from xml.etree import ElementTree

import libvirt
import libvirt_qemu  # type: ignore[import-untyped]

from nova_uniserver import clock
from nova_uniserver.compat import threads
from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.health.storage import Disk, Guest

T = TypeVar("T")
_PAUSED_BY_ERROR = [libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_IOERROR]
_CHANGES = (
    libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE,
    libvirt.VIR_DOMAIN_EVENT_ID_DEVICE_ADDED,
    libvirt.VIR_DOMAIN_EVENT_ID_DEVICE_REMOVED,
    # A volume has been swapped for another.
    libvirt.VIR_DOMAIN_EVENT_ID_BLOCK_JOB,
)
_MONITOR_PORT = "6789"
_RUN = Path("/run/libvirt/qemu")


class LibvirtDisks:
    def __init__(self, host: Any) -> None:
        """Take the libvirt driver's Host, which runs libvirt's event loop."""
        self._host = host
        self._connection: Any = None
        self._closing = contextlib.ExitStack()
        self._guests: dict[str, Guest] = {}
        #: The servers whose guests must be read again.
        self._changed: set[str] = set()
        #: By server and alias, when each disk last had an I/O error.
        self._errors: dict[str, dict[str, float]] = {}

    def guests(self) -> Mapping[str, Guest]:
        """Return the guests that have a QEMU, by server."""
        if not (self._connection and self._connection.isAlive()):
            self._connect()
        for server in list(self._changed):
            self._changed.remove(server)
            try:
                guest = self._on(server, _read)
            except Unreachable:
                self._changed.add(server)
                raise
            if guest:
                self._guests[server] = guest
            else:
                self._guests.pop(server, None)
                self._errors.pop(server, None)
        return dict(self._guests)

    def defined(self, server: str) -> Guest | None:
        """Return a guest even if it has no QEMU, or None if libvirt cannot show it."""
        with contextlib.suppress(Unreachable):
            if self._connection:
                return self._on(server, lambda d: Guest(disks(d.XMLDesc())))
        return None

    def last_error(self, server: str, disk: Disk) -> float:
        """Return when the disk last had an I/O error, on the monotonic clock."""
        return self._errors.get(server, {}).get(disk.alias, -math.inf)

    def blocked(self, server: str) -> float:
        """Return the seconds for which QEMU has owed libvirt an answer."""
        state, _, milliseconds = self._on(server, lambda d: d.controlInfo()) or (
            0,
            0,
            0,
        )
        return (
            milliseconds / 1000 if state == libvirt.VIR_DOMAIN_CONTROL_OCCUPIED else 0
        )

    def completed(self, server: str, disks: Collection[Disk]) -> int | None:
        """Return how many reads and writes have succeeded. QEMU counts no others."""

        def count(domain: Any) -> int:
            stats = (domain.blockStats(each.target) for each in disks)
            return sum(reads + writes for reads, _, writes, *_ in stats)

        return self._on(server, count)

    def waiting(
        self, server: str, disks: Collection[Disk]
    ) -> frozenset[tuple[str, int]]:
        """Return each queue that holds requests, with the number it has finished."""
        devices = {each.virtio for each in disks if each.virtio}

        def read(domain: Any) -> frozenset[tuple[str, int]]:
            in_files = all(each.file for each in disks)
            # The first query to QEMU makes libvirt wait for virtlogd, which may hang
            # on a console log in the same file system.
            if in_files and (process := _process(domain)):
                return frozenset(blocked_threads(process))
            return frozenset(q for device in devices for q in _waiting(domain, device))

        return self._on(server, read) or frozenset()

    def waiting_threads(self, server: str) -> frozenset[tuple[str, int]]:
        """Return QEMU's threads that wait for I/O. QEMU itself is not asked."""
        process = self._on(server, _process)
        return frozenset(blocked_threads(process) if process else ())

    def resume(self, server: str) -> bool:
        """Resume the guest if an I/O error still keeps it paused. Return whether so."""

        def resume(domain: Any) -> bool:
            if paused := domain.state() == _PAUSED_BY_ERROR:
                domain.resume()
            return bool(paused)

        return bool(self._on(server, resume))

    def pause(self, server: str) -> None:
        self._on(server, lambda domain: domain.suspend())

    def _on(self, server: str, job: Callable[[Any], T]) -> T | None:
        """Run a job on the server's domain. Return None if it does not run."""
        connection = self._connection
        try:
            return threads.in_a_real_thread(
                lambda: job(connection.lookupByUUIDString(server))
            )
        except libvirt.libvirtError as error:
            gone = libvirt.VIR_ERR_NO_DOMAIN, libvirt.VIR_ERR_OPERATION_INVALID
            if error.get_error_code() in gone:
                return None
            raise Unreachable(f"libvirt: {error}") from None

    def _connect(self) -> None:
        self._connection = None
        with contextlib.suppress(libvirt.libvirtError):
            self._closing.close()
        callbacks: dict[int, Any] = dict.fromkeys(_CHANGES, self._on_change)
        callbacks[libvirt.VIR_DOMAIN_EVENT_ID_IO_ERROR] = self._on_error
        try:
            connection = self._host._connect(self._host._uri, False)
            self._closing.callback(connection.close)
            for event, callback in callbacks.items():
                # A callback keeps its connection from being freed.
                number = connection.domainEventRegisterAny(None, event, callback, None)
                self._closing.callback(connection.domainEventDeregisterAny, number)
            domains = connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE)
        except libvirt.libvirtError as error:
            raise Unreachable(f"libvirt: {error}") from None
        self._changed.update(self._guests, [each.UUIDString() for each in domains])
        # Without eventlet's proxy, since each job runs in a real thread as a whole.
        self._connection = getattr(connection, "_obj", connection)

    # These run in libvirt's event loop, and must neither block nor log.

    def _on_change(self, _: Any, domain: Any, *details: Any) -> None:
        self._changed.add(domain.UUIDString())

    def _on_error(self, _: Any, domain: Any, path: str, alias: str, *more: Any) -> None:
        self._errors.setdefault(domain.UUIDString(), {})[alias] = clock.monotonic()


def _read(domain: Any) -> Guest | None:
    if not domain.isActive():
        return None
    return Guest(disks(domain.XMLDesc()), domain.state() == _PAUSED_BY_ERROR)


def disks(xml: str) -> tuple[Disk, ...]:
    """Return the disks in a domain's XML, with the root disk first."""
    found = ElementTree.fromstring(xml).findall("devices/disk[source]")

    def order(element: ElementTree.Element) -> tuple[bool, int, str]:
        letters = _attribute(element, "target", "dev")[2:]
        return element.get("device") == "cdrom", len(letters), letters

    return tuple(map(_disk, sorted(found, key=order)))


def _disk(element: ElementTree.Element) -> Disk:
    alias, monitors, pool = _attribute(element, "alias", "name"), [], ""
    if _attribute(element, "source", "protocol") == "rbd":
        pool = _attribute(element, "source", "name").partition("/")[0]
        for each in element.findall("source/host"):
            host = each.get("name", "").strip("[]")
            monitors.append(f"{host}:{each.get('port', _MONITOR_PORT)}")
    controller = f"scsi{_attribute(element, 'address', 'controller')}"
    bus = _attribute(element, "target", "bus")
    return Disk(
        _attribute(element, "target", "dev"),
        alias,
        {"virtio": alias, "scsi": controller}.get(bus, ""),
        _attribute(element, "source", "file"),
        pool,
        frozenset(monitors),
    )


def _attribute(element: ElementTree.Element, child: str, name: str) -> str:
    found = element.find(child)
    return "" if found is None else found.get(name, "")


def _process(domain: Any) -> Path | None:
    """Return QEMU's folder in /proc, or None if a container hides it."""
    with contextlib.suppress(OSError, ValueError):
        process = Path("/proc", str(int((_RUN / f"{domain.name()}.pid").read_text())))
        if domain.UUIDString().encode() in (process / "cmdline").read_bytes():
            return process
    return None


def blocked_threads(process: Path) -> Iterator[tuple[str, int]]:
    """Yield each thread that waits for I/O in the kernel, with how often it has run."""
    for status in process.glob("task/*/status"):
        with contextlib.suppress(OSError):
            text = status.read_text()
            if "\nState:\tD" in text:
                switches = re.findall(r"ctxt_switches:\s+(\d+)", text)
                yield f"thread/{status.parent.name}", sum(map(int, switches))


def _waiting(domain: Any, device: str) -> Iterator[tuple[str, int]]:
    """Ask QEMU itself, since libvirt shows only the requests that have ended.

    QEMU has this query from 7.2. It answers with an error after the last queue.
    """
    path = f"/machine/peripheral/{device}/virtio-backend"
    for queue in itertools.count():
        request = {
            "execute": "x-query-virtio-queue-status",
            "arguments": {"path": path, "queue": queue},
        }
        answer = json.loads(
            libvirt_qemu.qemuMonitorCommand(domain, json.dumps(request), 0)
        )
        if not (status := answer.get("return")):
            return
        if status.get("inuse"):
            yield f"{device}/{queue}", status["used-idx"]
