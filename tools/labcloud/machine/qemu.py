"""Starts the machine, and talks to its monitor, its root shell and its service.

It has no network device, and it can write only to its own drive.
"""

import contextlib
import json
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from tools.labcloud.linux_guest.image import KERNEL_OPTIONS
from tools.labcloud.machine import initramfs, packages
from tools.labcloud.plan import ROOT, LabError

_TIMEOUT = 240
# The kernel keeps its own data out of the upper memory, which processes get first. So a
# process's page can be retired in the next boot too.
_KERNEL_OPTIONS = f"{KERNEL_OPTIONS} panic=-1 nokaslr kernelcore=256M"
_HARDWARE = (
    "-accel tcg -machine q35 -cpu Skylake-Server,check=off -m 768 -nodefaults",
    "-display none -no-reboot -serial file:console.log",
    "-mon chardev=monitor,mode=control",
    "-device pcie-root-port,id=port1,chassis=1",
    "-device pcie-root-port,id=port2,chassis=2",
    "-device virtio-rng-pci,id=card,bus=port1,aer=on",
    "-drive file=drive,format=raw,if=none,id=drive",
    "-device nvme,id=nvme,bus=port2,drive=drive,serial=NVME0001",
    "-device ipmi-bmc-sim,id=bmc -device isa-ipmi-kcs,bmc=bmc",
    # The firmware's store of error records, in which the kernel notes why it panics.
    "-object memory-backend-file,id=erst,mem-path=erst,size=64K,share=on",
    "-device acpi-erst,memdev=erst",
    "-device virtio-serial-pci -device virtserialport,chardev=shell,name=shell",
    "-device virtserialport,chardev=service,name=service",
)


class Machine:
    """Its drive and its firmware's error records outlast a boot."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._packages = folder, packages.unpacked()
        self._shares = initramfs.shares(self._packages)
        self._running = contextlib.ExitStack()
        initramfs.build(folder, self._packages, self._shares)
        (folder / "drive").touch()
        subprocess.run(["/sbin/mkfs.ext4", "-q", folder / "drive", "32M"], check=True)
        # Compiling Python's modules is slow there, and the result could not be kept.
        modules = "tools.labcloud.machine.service, nova.privsep.path"
        subprocess.run(
            [sys.executable, "-c", f"import {modules}"], cwd=ROOT, check=True
        )

    def boot(self) -> None:
        pairs = {name: socket.socketpair() for name in ("monitor", "shell", "service")}
        command = ["qemu-system-x86_64", *" ".join(_HARDWARE).split()]
        command += ["-kernel", str(next(self._packages.glob("boot/vmlinuz-*")))]
        command += ["-initrd", "initrd", "-append", _KERNEL_OPTIONS]
        for name, (_, theirs) in pairs.items():
            command += ["-chardev", f"socket,id={name},fd={theirs.fileno()}"]
        for number, folder in enumerate(self._shares.values()):
            share = f"path={str(folder).replace(',', ',,')},mount_tag=share{number}"
            rights = "readonly=on,security_model=none,multidevs=remap"
            command += ["-virtfs", f"local,{share},{rights}"]
        passed = [theirs.fileno() for _, theirs in pairs.values()]
        self._qemu = self._running.enter_context(
            subprocess.Popen(command, cwd=self._folder, pass_fds=passed)
        )
        self._running.callback(self._qemu.kill)
        self._ports = {}
        for name, (ours, theirs) in pairs.items():
            with ours, theirs:
                ours.settimeout(_TIMEOUT)
                self._ports[name] = self._running.enter_context(ours.makefile("rwb"))
        self.qmp("qmp_capabilities")

    def power_off(self) -> None:
        self._running.close()

    def wait_for_crash(self) -> None:
        self._qemu.wait(_TIMEOUT)
        self.power_off()

    @property
    def console(self) -> str:
        return (self._folder / "console.log").read_text(errors="replace")

    def qmp(self, command: str, **arguments: object) -> Any:
        request = {"execute": command, "arguments": arguments}
        self._send("monitor", json.dumps(request).encode())
        for answer in map(json.loads, self._ports["monitor"]):
            if "error" in answer:
                raise LabError(f"{command}: {answer['error']['desc']}")
            if "return" in answer:
                return answer["return"]
        raise self._died()

    def monitor(self, command: str) -> str:
        return str(self.qmp("human-monitor-command", **{"command-line": command}))

    def shell(self, command: str) -> str:
        """Run one line as root, and return its output."""
        assert "\n" not in command
        self._send("shell", f"{command}\n".encode())
        received = b""
        while received.count(b"\0") < 2:
            if not (more := self._ports["shell"].read1()):
                raise self._died()
            received += more
        output, status, _ = received.decode(errors="replace").split("\0")
        if int(status):
            raise LabError(f"{command}: exit status {status}: {output}")
        return output

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of service.Service inside the machine, or "start" a new one."""
        self._send("service", pickle.dumps((method, arguments)))
        try:
            answer, failure = pickle.load(self._ports["service"])
        except (EOFError, TimeoutError):
            raise self._died() from None
        if failure:
            raise LabError(failure)
        return answer

    def _send(self, port: str, data: bytes) -> None:
        self._ports[port].write(data)
        self._ports[port].flush()

    def _died(self) -> LabError:
        return LabError(f"the machine has stopped:\n{self.console[-4000:]}")
