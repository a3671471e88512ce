"""Listens for the crash kernels that run fence_kdump_send, in place of fence_kdump.

That agent hears one host, and only once it is called. Each death would wait for it.
"""

import math
import select
import socket
import struct
import threading
from collections.abc import Iterable

from nova_uniserver import clock
from nova_uniserver.exception import BadInput
from nova_uniserver.recovery.fencing import targets
from nova_uniserver.recovery.fencing.devices import Device, Devices

# The magic number and the version, in the byte order of the sender.
_MESSAGES = {struct.pack(f"{order}II", 0x1B302A40, 1) for order in "<>"}
_DEFAULT_PORT = 7410
# Seconds for which a call counts. The sender repeats it every 10 s, and the host
# reboots when its dump is written.
_FRESH = 25.0
# The most senders that are remembered at once.
_MAX_SENDERS = 2**16
_MAX_TIMEOUT = 3600


class CrashKernelListener:
    def __init__(self, devices: Devices, address: str | None) -> None:
        self._address, self._ports = address, set[int]()
        for host in devices.hosts:
            for level in devices.levels(host):
                if level.hears_crash_kernel:
                    try:
                        self._ports.add(_port(level.devices[0]))
                        _timeout(level.devices[0])
                    except BadInput as error:
                        raise BadInput(f"[{host} {level.label}]: {error}") from None
        self._sockets: dict[int, socket.socket] = {}
        self._changed = threading.Condition()
        #: By port and sender, when the last call came. The oldest is first.
        self._calls: dict[tuple[int, str], float] = {}
        #: When the last call from anywhere came.
        self.latest = -math.inf

    @property
    def needed(self) -> bool:
        return bool(self._ports)

    def listen(self, seconds: float) -> None:
        """Open the ports if they are closed, and take a call or wait this long."""
        for port in self._ports - self._sockets.keys():
            self._sockets[port] = _bind(self._address, port)
        for each in select.select(self._sockets.values(), [], [], seconds)[0]:
            message, sender = each.recvfrom(64)
            if message in _MESSAGES:
                self._record(each.getsockname()[1], _plain(sender[0]))

    def close(self) -> None:
        """Free the ports, for the service that is active."""
        while self._sockets:
            self._sockets.popitem()[1].close()

    def has_called(self, device: Device, since: float, *, wait: bool = False) -> bool:
        """Return whether the device's host has called lately, and after this time.

        It may wait until the device's timeout has passed, counted from that time.
        """
        keys = [(_port(device), address) for address in _addresses(device)]

        def called() -> bool:
            start = max(since, clock.monotonic() - _FRESH)
            return any(self._calls.get(key, -math.inf) > start for key in keys)

        left = since + _timeout(device) - clock.monotonic() if wait else 0
        with self._changed:
            return self._changed.wait_for(called, max(0, left))

    def _record(self, port: int, sender: str) -> None:
        with self._changed:
            self._calls.pop((port, sender), None)
            self._calls[port, sender] = self.latest = clock.monotonic()
            if len(self._calls) > _MAX_SENDERS:
                del self._calls[next(iter(self._calls))]
            self._changed.notify_all()


def _bind(address: str | None, port: int) -> socket.socket:
    address = address or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    opened = socket.socket(family, socket.SOCK_DGRAM)
    try:
        if family == socket.AF_INET6:
            opened.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        opened.bind((address, port))
    except OSError:
        opened.close()
        raise
    return opened


def _addresses(device: Device) -> Iterable[str]:
    name = targets.unquoted(device.settings["nodename"])
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return ()
    return {_plain(str(each[4][0])) for each in found}


def _plain(address: str) -> str:
    """Return an address without the prefix that an IPv6 socket puts before IPv4."""
    return address.removeprefix("::ffff:")


def _port(device: Device) -> int:
    return _number(device, "ipport", _DEFAULT_PORT, range(1, 2**16))


def _timeout(device: Device) -> int:
    return _number(device, "timeout", 0, range(_MAX_TIMEOUT + 1))


def _number(device: Device, name: str, default: int, allowed: range) -> int:
    text = targets.unquoted(device.settings.get(name, str(default)))
    if not (text.isdecimal() and int(text) in allowed):
        span = f"from {allowed.start} to {allowed.stop - 1}"
        raise BadInput(f"{name} must be a whole number {span}")
    return int(text)
