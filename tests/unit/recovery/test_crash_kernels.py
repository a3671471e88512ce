"""The listener hears the real fence_kdump_send, on loopback."""

import contextlib
import socket
import subprocess
from concurrent import futures
from pathlib import Path

import pytest

from nova_uniserver import clock
from nova_uniserver.exception import BadInput
from nova_uniserver.recovery.detection.crash_kernels import CrashKernelListener
from nova_uniserver.recovery.fencing.devices import Devices

SEND, LOOPBACK = Path("/usr/libexec/fence-agents/fence_kdump_send"), "127.0.0.1"
pytestmark = pytest.mark.skipif(not SEND.exists(), reason="needs fence-agents")


@pytest.fixture
def port():
    with socket.socket(type=socket.SOCK_DGRAM) as free:
        free.bind((LOOPBACK, 0))
        return free.getsockname()[1]


@pytest.fixture
def listening(tmp_path, port):
    """Return a listener, with the devices of hosts at 127.0.0.1 and 127.0.0.2."""
    with contextlib.ExitStack() as stack:

        def listen(more=f"ipport = {port}"):
            path = tmp_path / "devices.ini"
            path.write_text(
                f"[* dump]\nagent = fence_kdump\n{more}\n"
                "[a dump]\nnodename = 127.0.0.1\n[b dump]\nnodename = 127.0.0.2\n"
            )
            devices = Devices(path)
            listener = CrashKernelListener(devices, LOOPBACK)
            stack.callback(listener.close)
            listener.listen(0)
            return listener, *(devices.levels(host)[0].devices[0] for host in "ab")

        yield listen


def call(listener, port):
    subprocess.run([SEND, "--count=1", f"--ipport={port}", LOOPBACK], check=True)
    listener.listen(10)


def test_a_call_counts_for_its_sender_alone_and_only_after_the_last_heartbeat(
    listening, port
):
    (listener, a, b), heartbeat = listening(), clock.monotonic()
    assert not listener.has_called(a, heartbeat, wait=True)
    call(listener, port)
    assert listener.has_called(a, heartbeat)
    assert not listener.has_called(b, heartbeat)
    assert not listener.has_called(a, clock.monotonic())


def test_an_old_call_does_not_count_since_the_host_may_have_rebooted(
    listening, port, monkeypatch
):
    (listener, a, _), heartbeat = listening(), clock.monotonic()
    call(listener, port)
    monkeypatch.setattr(clock, "monotonic", lambda: listener.latest + 60)
    assert not listener.has_called(a, heartbeat)


@pytest.mark.parametrize("message", [b"", b"12345678", b"\x40\x2a\x30\x1b\x02\0\0\0"])
def test_another_message_is_no_call(listening, port, message):
    listener, a, _ = listening()
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(message, (LOOPBACK, port))
    listener.listen(10)
    assert not listener.has_called(a, 0)


def test_an_operators_timeout_is_awaited_from_the_last_heartbeat(listening, port):
    listener, a, b = listening(f"ipport = {port}\ntimeout = 600")
    assert not listener.has_called(b, clock.monotonic() - 600, wait=True)
    with futures.ThreadPoolExecutor() as pool:
        heard = pool.submit(listener.has_called, a, clock.monotonic(), wait=True)
        call(listener, port)
        assert heard.result(10)


def test_a_standby_frees_the_port(listening):
    first, *_ = listening()
    with pytest.raises(OSError, match="in use"):
        listening()
    first.close()
    listening()


@pytest.mark.parametrize("setting", ["ipport = 0", "ipport = x", "timeout = 1 min"])
def test_a_bad_number_is_refused_with_its_section(listening, setting):
    with pytest.raises(BadInput, match=rf"\[a dump\]: {setting.split()[0]} must be"):
        listening(setting)
