"""Drives the fence agents. Their settings go through standard input alone."""

import re
import subprocess
import threading

from nova_uniserver import programs
from nova_uniserver.recovery.devices import Device

_SECRET = re.compile("pass|secret|token|key|community|credential")
_OFF = 2
# Each call would listen on the same port.
_KDUMP_PORT = threading.Lock()


class Failed(Exception):
    """The power is not known to be off. The message says why."""


def switch_off(device: Device, timeout: float) -> None:
    """Returns only once the device has confirmed it."""
    if not device.switches_power:
        with _KDUMP_PORT:
            done = _call(device, "off", timeout)
        if done.returncode:
            raise Failed("no crash kernel has called")
        return
    if (done := _call(device, "off", timeout)).returncode:
        raise Failed(_complaint(device, done))
    confirm_off(device, timeout)


def confirm_off(device: Device, timeout: float) -> None:
    if is_on(device, timeout):
        raise Failed("the power is on")


def is_on(device: Device, timeout: float) -> bool:
    done = _call(device, "status", timeout)
    if done.returncode == 0:
        return True
    # A program that cannot even start may exit with 2 as well.
    if done.returncode != _OFF or "status: off" not in done.stdout.lower():
        raise Failed(_complaint(device, done))
    return False


def _call(
    device: Device, action: str, timeout: float
) -> subprocess.CompletedProcess[str]:
    # Without an action an agent reboots, so that line must not be the one cut off.
    settings = {"action": action, **device.settings}
    lines = "".join(f"{name}={value}\n" for name, value in settings.items())
    try:
        done = programs.run([device.program], timeout, lines)
    except OSError as error:
        raise Failed(f"the agent cannot be run: {error.strerror}") from None
    if done is None:
        raise Failed(f"the agent gave no answer in {timeout:g} s")
    return done


def _complaint(device: Device, done: subprocess.CompletedProcess[str]) -> str:
    text = done.stderr or done.stdout
    secrets = (v.strip('"') for k, v in device.settings.items() if _SECRET.search(k))
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    lines = [line for line in text.splitlines() if line.strip()]
    first = next((line for line in lines if "ERROR" in line), "".join(lines[-1:]))
    # Times and addresses would make each repeat a new alert.
    words = re.sub(r"0x[0-9a-f]+", "", first.rpartition("ERROR: ")[2])[:200]
    return f"the agent exits with {done.returncode}: {words or 'no message'}"
