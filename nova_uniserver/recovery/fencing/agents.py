"""Drives the fence agents. Their settings go through standard input alone."""

import contextlib
import re
import subprocess
from collections.abc import Iterable, Iterator

from nova_uniserver import programs
from nova_uniserver.recovery.fencing.devices import Device, Level
from nova_uniserver.recovery.fencing.targets import SECRET

_OFF = 2


class AgentFailed(Exception):
    """A device has not done or confirmed what was requested. The message says why."""


def switch_off(level: Level, timeout: float) -> None:
    """Switch off each device of a level, and return only once all of them read off.

    They are read after the last has been switched, since one may have come back on.
    """
    for device in level.devices:
        with _naming(device, level):
            _switch(device, "off", timeout)
    confirm_off(level, timeout)


def confirm_off(level: Level, timeout: float) -> None:
    """Raise AgentFailed unless each device of a level reads off. Switch nothing."""
    for device in level.devices:
        with _naming(device, level):
            if is_on(device, timeout):
                raise AgentFailed("the power is on")


def level_that_is_off(levels: Iterable[Level], timeout: float) -> Level:
    """Return the first level whose power reads off, or raise AgentFailed."""
    causes = []
    for level in filter(lambda each: each.switches_power, levels):
        try:
            confirm_off(level, timeout)
        except AgentFailed as cause:
            causes.append(f"{level.label}: {cause}")
        else:
            return level
    lack = "it has no fence device that has been seen to work"
    raise AgentFailed("; ".join(causes) or lack)


def switch_on(device: Device, timeout: float) -> None:
    """Switch a device on, and return only once it reads on."""
    _switch(device, "on", timeout)
    if not is_on(device, timeout):
        raise AgentFailed("the power is still off")


@contextlib.contextmanager
def _naming(device: Device, level: Level) -> Iterator[None]:
    """Add the device to a failure's message, if its level has several."""
    try:
        yield
    except AgentFailed as cause:
        if len(level.devices) == 1:
            raise
        raise AgentFailed(f"{cause} ({device.label})") from None


def _switch(device: Device, action: str, timeout: float) -> None:
    if (done := _call(device, action, timeout)).returncode:
        raise AgentFailed(_error_message(device, done))


def is_on(device: Device, timeout: float) -> bool:
    """Read a device's power. Raise AgentFailed if it gives no clear answer."""
    done = _call(device, "status", timeout)
    if done.returncode == 0:
        return True
    # A program that cannot even start may exit with 2 as well.
    if done.returncode != _OFF or "status: off" not in done.stdout.lower():
        raise AgentFailed(_error_message(device, done))
    return False


def _call(
    device: Device, action: str, timeout: float
) -> subprocess.CompletedProcess[str]:
    # Without an action an agent reboots, so that line must not be the one cut off.
    settings = {"action": action, **device.settings}
    lines = "".join(f"{name}={value}\n" for name, value in settings.items())
    try:
        done = programs.run([device.agent.program], timeout, lines)
    except OSError as error:
        raise AgentFailed(f"the agent cannot be run: {error.strerror}") from None
    if done is None:
        raise AgentFailed(f"the agent gave no answer in {timeout:g} s")
    return done


def _error_message(device: Device, done: subprocess.CompletedProcess[str]) -> str:
    text = done.stderr or done.stdout
    secrets = (v.strip('"') for k, v in device.settings.items() if SECRET.search(k))
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    lines = [line for line in text.splitlines() if line.strip()]
    first = next((line for line in lines if "ERROR" in line), "".join(lines[-1:]))
    # Times and addresses would make each repeat a new alert.
    words = re.sub(r"0x[0-9a-f]+", "", first.rpartition("ERROR: ")[2])[:200]
    return f"the agent exits with {done.returncode}: {words or 'no message'}"
