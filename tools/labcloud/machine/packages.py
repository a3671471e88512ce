"""Unpacks Debian's packages for the machine, without installing them here."""

import hashlib
import re
import tempfile
from pathlib import Path

from tools.labcloud.linux_guest import image

_PACKAGES = (
    *("busybox-static", "rasdaemon", "smartmontools", "sudo", "acl"),
    *("ipmitool", "libfreeipmi17"),
    # For systemd-pstore.
    *("systemd", "libsystemd-shared", "libip4tc2", "libkmod2"),
)


def unpacked() -> Path:
    """Return the folder with the packages' files. They are downloaded only once."""
    digest = hashlib.sha256(" ".join(_PACKAGES).encode()).hexdigest()[:16]
    folder = image.CACHE / f"machine-{digest}"
    if not folder.exists():
        image.CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=image.CACHE) as work:
            image.unpack_with_kernel(Path(work), *_PACKAGES).rename(folder)
    return folder


def modules(packages: Path, *names: str) -> list[Path]:
    """Return these kernel modules' files, each after those that it depends on."""
    files = {path.stem.replace("-", "_"): path for path in packages.rglob("*.ko")}

    def with_dependencies(name: str) -> list[Path]:
        path = files[name.replace("-", "_")]
        needs = re.findall(rb"\0depends=([^\0]*)", path.read_bytes())[0].decode()
        first = [with_dependencies(each) for each in needs.split(",") if each]
        return [*(each for group in first for each in group), path]

    return list(dict.fromkeys(p for name in names for p in with_dependencies(name)))
