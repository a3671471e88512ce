"""Builds the guest's bootable disk from Debian's kernel, busybox and guest agent.

The packages are unpacked and not installed, since they would change how this machine
boots.
"""

import hashlib
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from tools.labcloud.linux_guest import records
from tools.labcloud.plan import HOME, LabError

_HERE = Path(__file__).parent
# Beside the lab's folder, which each start empties.
CACHE = HOME.with_name(".lab-cache")
# In the order in which they depend on each other.
_MODULES = (
    *("virtio_ring", "virtio", "virtio_pci_modern_dev", "virtio_pci_legacy_dev"),
    *("virtio_pci", "virtio_blk", "failover", "net_failover", "virtio_net"),
    *("virtio_console", "button", "evdev", "pvpanic", "pvpanic-mmio"),
    *("pvpanic-pci", "watchdog", "i6300esb"),
    *("fat", "vfat", "nls_cp437", "nls_ascii"),
)
_MEBIBYTE, _SECTOR, _PARTITION_START = 2**20, 512, 2048
_BOOT_CODE = Path("/usr/lib/syslinux/mbr/mbr.bin")
# The last three shorten the boot under emulation.
KERNEL_OPTIONS = "console=ttyS0 quiet cryptomgr.notests no_timer_check mitigations=off"


def build() -> Path:
    """Return the raw image, which is built again only if its sources have changed."""
    sources = sorted(path for path in _HERE.iterdir() if path.is_file())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    image = CACHE / f"{digest.hexdigest()[:16]}.raw"
    if not image.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as name:
            work = Path(name)
            packages = unpack_with_kernel(work, "busybox-static", "qemu-guest-agent")
            _make_initramfs(packages, work)
            shutil.copy(next(packages.glob("boot/vmlinuz-*")), work / "vmlinuz")
            _make_disk(work).rename(image)
    return image


def unpack_with_kernel(work: Path, *packages: str) -> Path:
    """Download Debian's kernel and these packages, and return their files' folder."""
    # Debian's kernel for clouds lacks the driver of the watchdog that Nova adds.
    depends = _run(work, "apt-cache", "depends", "linux-image-amd64")
    kernel = re.findall(r"Depends: (linux-image-\S+)", depends)
    _run(work, "apt-get", "download", *kernel, *packages)
    for package in work.glob("*.deb"):
        _run(work, "dpkg-deb", "--extract", package, "packages")
    return work / "packages"


def _make_initramfs(packages: Path, work: Path) -> None:
    agent = next(packages.rglob("sbin/qemu-ga"))
    libraries = re.findall(r"(/\S+) \(0x", _run(work, "ldd", agent))
    modules = {path.stem: path for path in packages.rglob("*.ko")}
    files = {
        "init": _HERE / "init",
        "etc/udhcpc": _HERE / "udhcpc",
        # busybox's acpid runs this file when the power button is pressed.
        "etc/acpi/PWRF/00000080": _HERE / "power-button",
        "bin/busybox": packages / "bin/busybox",
        "bin/fail": _HERE / "fail",
        "bin/qemu-ga": agent,
        **{library.lstrip("/"): Path(library) for library in libraries},
        **{f"lib/modules/{n:02}.ko": modules[m] for n, m in enumerate(_MODULES)},
    }
    tree = work / "tree"
    for folder in ("dev", "proc", "run", "sys"):
        (tree / folder).mkdir(parents=True)
    for name, source in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, tree / name)
    (tree / "etc/layout").write_text(
        f"RECORD={records.RECORD} RECORDS={records.RECORDS} "
        f"FIRST_AREA={records.FIRST_AREA}\n"
    )
    _run(tree, "sh", "-c", "find . | cpio --create --format=newc >../initrd")


def _make_disk(work: Path) -> Path:
    (work / "syslinux.cfg").write_text(
        "default linux\nlabel linux\nkernel vmlinuz\n"
        f"append initrd=initrd {KERNEL_OPTIONS}\n"
    )
    files = sum((work / name).stat().st_size for name in ("vmlinuz", "initrd"))
    size = (files // _MEBIBYTE + 2) * _MEBIBYTE
    kibibytes = str(size // 1024)
    _run(work, "mkfs.fat", "-C", "-h", str(_PARTITION_START), "partition", kibibytes)
    _run(work, "mcopy", "-i", "partition", "vmlinuz", "initrd", "syslinux.cfg", "::")
    _run(work, "syslinux", "--install", "partition")
    # Bootable, of the type FAT16 with LBA.
    entry = struct.pack("<B3xB3xII", 0x80, 0x0E, _PARTITION_START, size // _SECTOR)
    table = (_BOOT_CODE.read_bytes().ljust(446, b"\0") + entry).ljust(510, b"\0")
    start = (table + b"\x55\xaa").ljust(_PARTITION_START * _SECTOR, b"\0")
    (work / "disk").write_bytes(start + (work / "partition").read_bytes())
    return work / "disk"


def _run(folder: Path, *command: str | Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise LabError(f"building the guest: {command[0]}: {done.stderr.strip()}")
    return done.stdout
