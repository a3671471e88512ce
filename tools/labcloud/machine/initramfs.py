"""Builds the machine's root file system. Programs come from the read-only shares."""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from tools.labcloud.machine import packages
from tools.labcloud.plan import BIN, ROOT

_MODULES = (
    *("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"),
    *("crc32c_generic", "crct10dif_generic", "crc64_rocksoft_generic", "nvme", "ext4"),
    *("ipmi_si", "ipmi_devintf", "aer_inject"),
)
_SERVICE = [sys.executable, "-m", "tools.labcloud.machine.service"]
_SETTINGS = {
    "passwd": "root:x:0:0::/:/bin/sh\nnova:x:162:162::/var/lib/nova:/bin/sh\n",
    "group": "root:x:0:\nnova:x:162:\n",
    "hosts": "127.0.0.1 localhost machine\n",
    "pam.d/sudo": "account required pam_permit.so\nsession required pam_permit.so\n",
    "pam.d/other": "auth required pam_deny.so\n",
    "sudoers": f"Defaults secure_path=/usr/sbin:/usr/bin:{BIN}\n"
    # It stands in for Nova's rootwrap.
    f"nova ALL = (root) NOPASSWD: {BIN}/privsep-helper\n@includedir /etc/sudoers.d\n",
    "nova/nova.conf": "[uniserver_sources]\nsmart_interval = 0.01\ntimeout = 120\n"
    "[uniserver_bmc]\ninterval = 0.01\n",
    "service": f"cd {shlex.quote(str(ROOT))} && exec {shlex.join(_SERVICE)}\n",
}


def shares(unpacked: Path) -> dict[Path, Path]:
    """Return this machine's folders that the machine mounts, by their place there."""
    python = {ROOT, Path(sys.prefix), Path(sys.base_prefix)}
    outermost = [
        each
        for each in sorted(python)
        if not each.is_relative_to("/usr") and python.isdisjoint(each.parents)
    ]
    own = {Path("/packages"): unpacked, Path("/host-usr"): Path("/usr")}
    return own | {each: each for each in outermost}


def build(work: Path, unpacked: Path, mounts: Mapping[Path, Path]) -> Path:
    tree = work / "tree"
    for folder in ("dev", "proc", "run", "sys", "tmp", "usr", "var/lib"):
        (tree / folder).mkdir(parents=True)
    for folder in ("bin", "sbin", "lib", "lib64"):
        (tree / folder).symlink_to(f"usr/{folder}")
    modules = packages.modules(unpacked, *_MODULES)
    config = next(unpacked.glob("boot/config-*"))
    copies = {
        "init": Path(__file__).with_name("init"),
        "busybox/busybox": unpacked / "bin/busybox",
        f"boot/{config.name}": config,
        "etc/default/rasdaemon": unpacked / "etc/default/rasdaemon",
        **{f"modules/{n:02}.ko": path for n, path in enumerate(modules)},
    }
    for name, source in copies.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, tree / name)
    texts = _SETTINGS | {
        "shares": "".join(f"share{n} {place}\n" for n, place in enumerate(mounts)),
        "sudoers.d/nova": _documented_sudoers(),
    }
    for name, text in texts.items():
        (tree / "etc" / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / "etc" / name).write_text(text)
    archive = "chmod -R go=rX . && find . | cpio --quiet -o -H newc -R 0:0 >../initrd"
    subprocess.run(["sh", "-c", archive], cwd=tree, check=True)
    return work / "initrd"


def _documented_sudoers() -> str:
    """Return the rules that the manual gives. The service gets no other rights."""
    manual = "".join(p.read_text() for p in sorted(ROOT.glob("docs/operator/*.rst")))
    return "".join(re.findall(r"(?m)^ +(nova ALL ?=.*\n)", manual))
