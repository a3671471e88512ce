"""Reads and changes Ceph's blocklist for a fence device. Failures raise AgentFailed."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from nova_uniserver import programs
from nova_uniserver.cloud import codec
from nova_uniserver.policy.recovery.blocklist import CephView, Entry
from nova_uniserver.recovery.fencing.agents import AgentFailed
from nova_uniserver.recovery.fencing.blocklist import librados
from nova_uniserver.recovery.fencing.devices import Device

#: Seconds after which a change of the blocklist has been made or given up.
CHANGE_TIMEOUT = 20.0


def view(device: Device, images: Iterable[str], timeout: float) -> CephView:
    """Return the host's entry in the blocklist, and who uses these images."""
    return codec.decode(CephView, _call("view", device, images, timeout))


def add(device: Device) -> None:
    """Blocklist the host's address for good. Somebody else's entry is left as it is."""
    _require_ours(_call("add", device, (), CHANGE_TIMEOUT), device)


def spread(device: Device, images: Iterable[str], timeout: float) -> None:
    """Return only once each OSD that serves these images refuses the host."""
    _require_ours(_call("spread", device, images, timeout), device)


def remove(device: Device) -> bool:
    """Lift the host's block if it is ours, and return whether it was."""
    return Entry(_call("remove", device, (), CHANGE_TIMEOUT)) is Entry.OURS


def check_rights(device: Device, timeout: float) -> None:
    """Raise unless the device's user may both add and remove an entry."""
    if not _call("rights", device, (), timeout):
        user = device.settings["user"]
        raise AgentFailed(f'client.{user} may not run the command "osd blocklist"')


def _require_ours(entry: str, device: Device) -> None:
    if entry != Entry.OURS:
        raise AgentFailed(f"{device.target.address} is {entry}")


def _call(action: str, device: Device, images: Iterable[str], timeout: float) -> Any:
    login = {key: device.settings.get(key, "") for key in ("conf", "user", "keyring")}
    request = json.dumps([action, login, device.target.address, list(images), timeout])
    try:
        done = programs.run([sys.executable, "-m", librados.__name__], timeout, request)
    except OSError as error:
        raise AgentFailed(f"Python cannot be run: {error.strerror}") from None
    if done is None or done.returncode < 0:
        raise AgentFailed(f"Ceph gave no answer in {timeout:g} s")
    if done.returncode:
        raise AgentFailed(done.stderr.strip().rpartition("\n")[2][:200])
    return json.loads(done.stdout.splitlines()[-1])
