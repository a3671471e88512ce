"""The requests by which a host learns whether its shared storage answers.

A probe may hang for as long as an outage lasts, so each store has a thread of its own.
It raises Unreachable if the store does not answer. Any other error proves nothing.
"""

import collections
import contextlib
import errno
import json
import math
import mmap
import os
import re
import socket
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Protocol

from nova_uniserver.compat import ceph, threads
from nova_uniserver.compute.guests.store import IDENTITY_FILE
from nova_uniserver.compute.guests.store import is_network_mount as is_network_mount
from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.health.storage import Disk

#: It begins the name of a cluster that is known only by its monitors.
CLUSTER = "ceph:"
# They do not exist, and an OSD has to say so. All hosts ask for the same ones, so that
# a placement group that is down cannot pass for the fault of one host.
_OBJECTS = ("uniserver-probe-1", "uniserver-probe-2", "uniserver-probe-3")
_DENIED = (errno.EPERM, errno.EACCES)
# ESHUTDOWN means that Ceph has blocklisted the client.
_CEPH_DOWN = (errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN)
_BANNER = b"ceph v"


class Probe(Protocol):
    #: The same on all hosts that use the store.
    @property
    def name(self) -> str: ...

    def check(self) -> None: ...

    def holds(self, disk: Disk) -> bool: ...


class FileSystemProbe:
    """Asks the server of the network file system that holds a folder."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self._folder = name, folder
        #: The mount that is known to be a network file system.
        self._device: int | None = None

    def check(self) -> None:
        try:
            threads.in_a_real_thread(self._read)
        except OSError as error:
            if error.errno in (*_DENIED, errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise
            raise Unreachable(f"{self._folder}: {error.strerror}") from None

    def holds(self, disk: Disk) -> bool:
        return bool(disk.file) and Path(disk.file).is_relative_to(self._folder)

    def _read(self) -> None:
        # No client answers this from its cache.
        os.statvfs(self._folder)
        if (device := self._folder.stat().st_dev) != self._device:
            if not is_network_mount(self._folder):
                raise Unreachable(f"{self._folder} is not mounted")
            self._device = device
        # Another server may hold the data. The file, or O_DIRECT, may be missing.
        try:
            file = os.open(self._folder / IDENTITY_FILE, os.O_RDONLY | os.O_DIRECT)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EINVAL, *_DENIED):
                return
            raise
        try:
            with mmap.mmap(-1, mmap.PAGESIZE) as aligned:
                os.preadv(file, [aligned], 0)
        finally:
            os.close(file)


class MissingMount(FileSystemProbe):
    """Stands for a store that was not mounted when the service named its store."""

    def check(self) -> None:
        raise Unreachable(
            f"{self._folder} was not mounted when the service started; mount it, and "
            "restart the service"
        )


class PoolProbe:
    """Asks the OSDs of Nova's RBD pool, with Nova's own user.

    It stays connected, as QEMU does. A new connection would cost far more, and would
    need the monitors, without which guests go on working.
    """

    def __init__(
        self, name: Callable[[], str], pool: ceph.Pool, timeout: float
    ) -> None:
        self._name, self._pool, self._timeout = name, pool, timeout
        self._cluster: Any = None
        self._context: Any = None
        self._monitors = frozenset[str]()

    @property
    def name(self) -> str:
        return self._name()

    def check(self) -> None:
        # It is installed only on hosts that use Ceph.
        import rados

        try:
            threads.in_a_real_thread(lambda: self._ask(rados))
        except rados.Error as error:
            if getattr(error, "errno", None) in _CEPH_DOWN:
                raise Unreachable(f"Ceph: {error}") from None
            raise

    def holds(self, disk: Disk) -> bool:
        return disk.pool == self._pool.name or bool(disk.monitors & self._monitors)

    def _ask(self, rados: Any) -> None:
        try:
            if self._context is None:
                self._connect(rados)
            for name in _OBJECTS[:-1]:
                with contextlib.suppress(rados.TimedOut):
                    return self._stat(rados, name)
            return self._stat(rados, _OBJECTS[-1])
        except Exception:
            # A client that has been blocklisted never works again.
            self._disconnect()
            raise

    def _stat(self, rados: Any, name: str) -> None:
        with contextlib.suppress(rados.ObjectNotFound):
            self._context.stat(name)

    def _connect(self, rados: Any) -> None:
        pool, seconds = self._pool, str(math.ceil(self._timeout))
        timeouts = (
            "client_mount_timeout",
            "rados_mon_op_timeout",
            "rados_osd_op_timeout",
        )
        self._cluster = rados.Rados(
            rados_id=pool.user,
            conffile=pool.configuration,
            conf=dict.fromkeys(timeouts, seconds),
        )
        self._cluster.connect()
        self._context = self._cluster.open_ioctx(pool.name)
        command = json.dumps({"prefix": "mon dump", "format": "json"})
        failed, answer, _ = self._cluster.mon_command(command, b"")
        if not failed:
            self._monitors = _addresses(json.loads(answer))

    def _disconnect(self) -> None:
        context, cluster = self._context, self._cluster
        self._context = self._cluster = None
        if context:
            context.close()
        if cluster:
            cluster.shutdown()


class MonitorProbe:
    """Awaits the greeting of any monitor of a cluster that holds volumes.

    Only QEMU logs in to such a cluster. The host may have no ceph.conf and no keyring.
    """

    def __init__(self, monitors: Collection[str], timeout: float) -> None:
        self.name = CLUSTER + ",".join(sorted(monitors))
        self._monitors, self._timeout = frozenset(monitors), timeout
        self._order = collections.deque(sorted(monitors))

    def check(self) -> None:
        cause = "it closes the connection"
        for _ in self._monitors:
            host, _, port = self._order[0].rpartition(":")
            timeout = self._timeout / len(self._monitors)
            try:
                with socket.create_connection((host, int(port)), timeout) as connection:
                    if connection.recv(len(_BANNER)) == _BANNER:
                        return
            except OSError as error:
                cause = str(error)
            self._order.rotate()
        raise Unreachable(f"no monitor answers: {cause}")

    def holds(self, disk: Disk) -> bool:
        return disk.monitors == self._monitors


def _addresses(monitor_map: Any) -> frozenset[str]:
    """Return the monitors' addresses as host:port, for each protocol."""
    found = set()
    for monitor in monitor_map["mons"]:
        for each in (monitor, *monitor.get("public_addrs", {}).get("addrvec", ())):
            found.add(re.sub(r"[][]|/.*", "", each["addr"]))
    return frozenset(found)
