"""What ends or refuses a voltage test: guests, signals, another test."""

import contextlib
import re
import signal
import socket
from collections.abc import Iterator
from pathlib import Path

from nova_uniserver.exception import BadInput

PROCESSES = Path("/proc")
#: An abstract socket's name. The kernel frees it however its holder ends.
LOCK = "\0nova-uniserver-margins"

_HYPERVISOR = re.compile(rb"qemu-system.*|qemu-kvm|kvm|libvirt_lxc|cloud-hyperviso.*")
# Ctrl-Z would leave the voltage low with nobody watching, so it ends the run too.
_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGTSTP,
)


class Stopped(Exception):
    """The run must end, through no fault of the level under test."""


class Guard:
    """Notes signals without raising, so that none interrupts the return to nominal."""

    def __init__(self) -> None:
        self._signal: signal.Signals | None = None

    def note(self, number: int, _frame: object) -> None:
        self._signal = signal.Signals(number)

    def check_signals(self) -> None:
        if self._signal:
            raise Stopped(
                f"stopped by {self._signal.name}; run the command again to go on"
            )

    def check(self) -> None:
        """Raise Stopped after a signal, or if the host runs a guest."""
        self.check_signals()
        if found := guests():
            raise Stopped(
                f"this host runs guests, such as process {found[0]}, and a low voltage "
                "can damage them; empty the host and run the command again"
            )


@contextlib.contextmanager
def guarded() -> Iterator[Guard]:
    """Be this host's only voltage test, and catch the signals that would end it."""
    with contextlib.ExitStack() as stack:
        lock = stack.enter_context(socket.socket(socket.AF_UNIX))
        try:
            lock.bind(LOCK)
        except OSError:
            raise BadInput("another margins command is running on this host") from None
        guard = Guard()
        for each in _SIGNALS:
            # nohup asks for the run to outlast its terminal.
            if each is not signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN:
                stack.callback(signal.signal, each, signal.signal(each, guard.note))
        yield guard


def guests() -> list[int]:
    """Return the guests' processes. They run on while libvirt and Nova are stopped."""
    found = []
    for folder in PROCESSES.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (folder / "cmdline").read_bytes().split(b"\0")
            names = words[0].split(b"/")[-1], (folder / "comm").read_bytes().strip()
            # libvirt starts a QEMU without a machine to ask what it can do.
            probe = any(word.startswith(b"none,accel=") for word in words)
            if words[0] and not probe and any(map(_HYPERVISOR.fullmatch, names)):
                found.append(int(folder.name))
    return found
