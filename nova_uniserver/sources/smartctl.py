"""Queries disks with smartctl, and tells a sleeping disk from a dead one."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nova_uniserver import programs
from nova_uniserver.sources import smart_data, sysfs
from nova_uniserver.sources.base import NothingToRead, SourceError
from nova_uniserver.sources.smart_data import Disk

TIMEOUT = 60.0
# The lines for sudoers in the manual allow exactly these arguments.
_READ_ARGUMENTS = ("-i", "-H", "-A", "-l", "error", "-n", "standby,255")
# Bits of the exit status: a bad command line, and a device that does not open. The
# others tell of the disk's health or its past, which the JSON tells better.
_NO_ANSWER, _NO_IDENTITY = 0b11, 0b10
_POWER_MODE = re.compile(r"Device is in (.+) mode, exit")
# smartctl's answers for a RAID volume, and for a disk behind an unknown bridge.
_NEEDS_A_TYPE = re.compile(r"try adding '-d|requires option '-d|Unknown USB bridge")
_IO_ERROR = re.compile(
    r"NVME_IOCTL_ADMIN_CMD: (Input/output error|Interrupted system call|No such device)"
    r"|INQUIRY failed"
)
_NO_DEVICE = re.compile(r"open device: .* failed: No such (device|file)")
_NVME = re.compile(r"nvme\d+")
_SBIN = ("/usr/local/sbin", "/usr/sbin", "/sbin")


class NotAllowed(NothingToRead):
    """sudo refuses to run smartctl, and writes that to its log."""


class NoSmartData(SourceError):
    """The device has no SMART data, as is usual for a RAID or SAN volume."""


class Unresponsive(SourceError):
    """A command that every disk knows has failed, in the disk or on the way to it."""


class NoDevice(SourceError):
    """There is no device behind the name, as with a stale path."""


def scan(command: Sequence[str]) -> list[list[str]]:
    """Return the arguments that name each disk."""
    _, answer = _run(command, ["--scan"])
    try:
        found = [_arguments(each) for each in answer.get("devices", ())]
    except (KeyError, TypeError):
        raise SourceError(
            "smartctl --scan: its list of disks is not understood"
        ) from None
    if not found:
        raise NothingToRead(
            "smartctl --scan finds no disk; name each in "
            "[uniserver_sources] smart_device"
        )
    return found


def _arguments(device: Mapping[str, str]) -> list[str]:
    """Return a device's arguments, without "-d scsi": the scan takes SATA for SCSI."""
    name, kind = device["name"], device["type"]
    return [name] if kind == "scsi" else [name, "-d", kind]


def read_disk(command: Sequence[str], device: Sequence[str]) -> Disk | None:
    """Return the disk's SMART data, or None if it is in standby. It is not woken."""
    place = f"smartctl {' '.join(device)}"
    status, answer = _run(command, [*_READ_ARGUMENTS, *device], place)
    try:
        messages = answer.get("smartctl", {}).get("messages", ())
        said = "; ".join(each["string"] for each in messages)
        if mode := _POWER_MODE.search(said):
            # SLEEP is smartctl's guess when CHECK POWER MODE fails. Linux wakes a disk
            # that really is in that mode, so this one does not answer.
            if mode[1] == "SLEEP":
                raise Unresponsive(f"{place}: the disk does not answer")
            return None
        if _NEEDS_A_TYPE.search(said):
            raise NoSmartData(f"{place}: {said}")
        cause = f"{place}: {said or 'the disk does not answer'}"
        # The JSON has no message for a failed INQUIRY or IDENTIFY DEVICE. Nor has it
        # one for a SCSI disk that is only stopped, but that tells its serial number.
        nameless = status == _NO_IDENTITY and not (said or "serial_number" in answer)
        if nameless or _IO_ERROR.search(said):
            raise Unresponsive(cause)
        if status & _NO_ANSWER:
            raise (NoDevice if _NO_DEVICE.search(said) else SourceError)(cause)
        if disk := smart_data.interpret(answer, device):
            return disk
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise SourceError(f"{place}: its output is not understood: {error!r}") from None
    raise NoSmartData(f"{place}: {said or 'it has no SMART data'}")


def _run(
    command: Sequence[str], arguments: Sequence[str], place: str = "smartctl --scan"
) -> tuple[int, Mapping[str, Any]]:
    command = _runnable(command)
    try:
        done = programs.run([*command, "-j", *arguments], TIMEOUT)
    except FileNotFoundError:
        raise NothingToRead(f"{command[0]} is not installed") from None
    except OSError as error:
        raise SourceError(f"{command[0]} cannot be run: {error.strerror}") from None
    if done is None:
        raise SourceError(f"{place}: no answer within {TIMEOUT:g} s")
    if not done.stdout.strip():
        why = done.stderr.strip()[:200] or f"it exits with {done.returncode}"
        if Path(command[0]).name == "sudo" and done.returncode == 1:
            raise NotAllowed(f"{place}: {why}; allow smartctl in sudoers")
        raise SourceError(f"{place}: its output is empty: {why}")
    try:
        answer = json.loads(done.stdout)
    except ValueError:
        if "UNRECOGNIZED OPTION" in done.stdout:
            raise NothingToRead("smartctl lacks -j; install 7.0 or later") from None
        answer = None
    if not isinstance(answer, dict):
        raise SourceError(f"{place}: its output is cut short, or is not JSON")
    return done.returncode, answer


def _runnable(command: Sequence[str]) -> Sequence[str]:
    """Return the command to run. sudo is not asked for a smartctl that is missing."""
    if list(command) != ["sudo", "-n", "smartctl"]:
        return command
    path = os.pathsep.join([*os.get_exec_path(), *_SBIN])
    if not (program := shutil.which("smartctl", path=path)):
        raise NothingToRead("smartctl is not installed; install smartmontools")
    return [program] if os.geteuid() == 0 and not shutil.which("sudo") else command


class Attachment:
    """How a device, given as smartctl's arguments, is attached according to sysfs."""

    def __init__(self, sysfs_root: Path, device: Sequence[str]) -> None:
        name = Path(os.path.realpath(device[0])).name
        controller = _NVME.match(name)
        self._nvme, self._typed = bool(controller), len(device) > 1
        self._folder = sysfs_root / (
            f"class/nvme/{controller[0]}" if controller else f"block/{name}/device"
        )

    def is_remote(self) -> bool:
        """Tell whether it is a volume over iSCSI, Fibre Channel or NVMe-oF."""
        transport = sysfs.text_or_empty(self._folder / "transport")
        fabric = transport in ("tcp", "rdma", "fc", "loop")
        return fabric or self._is_below(r"session\d+|rport-[^/]+")

    def is_offline(self) -> bool:
        """Tell whether the kernel has given the device up."""
        return sysfs.text_or_empty(self._folder / "state") in ("offline", "dead")

    def is_direct(self) -> bool:
        """Tell whether smartctl's commands surely reach the disk, by its only path.

        With a type given, smartctl reports an ATA command that it may not send in the
        same words as one that has failed.
        """
        ata = self._is_below(r"ata\d+") and not self._typed
        return ata or (self._nvme and not self.is_remote())

    def _is_below(self, parent: str) -> bool:
        return bool(re.search(f"/({parent})/", os.path.realpath(self._folder)))
