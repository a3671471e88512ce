"""Removes the folders that a server has left on this host, if that loses nothing."""

import re
import shutil
from pathlib import Path

from oslo_config import cfg

from nova_uniserver.compute.guests import store

#: During a resize, libvirt's driver appends this to the name of the source's folder.
RESIZE_SUFFIX = "_resize"
# Nova makes all other files anew, swap and the config drive among them.
_DATA_DISK = re.compile(r"disk(\.local|\.eph\d+)?")


def of(server: str, suffix: str = "") -> Path:
    return Path(cfg.CONF.instances_path, server + suffix)


def renamed() -> set[str]:
    """Return the servers whose folder a resize has renamed."""
    found = Path(cfg.CONF.instances_path).glob(f"*{RESIZE_SUFFIX}")
    return {each.name.removesuffix(RESIZE_SUFFIX) for each in found}


def remove_unused(folder: Path) -> bool:
    """Remove a folder that no guest on this host uses, and return whether it is gone.

    It stays if it holds a root disk or an ephemeral one, or if other hosts may see it.
    """
    if not folder.is_dir() or store.shares_folders(cfg.CONF):
        return False
    if any(_DATA_DISK.fullmatch(each.name) for each in folder.iterdir()):
        return False
    shutil.rmtree(folder)
    return True


def undo_rename(server: str) -> None:
    """Give the folder its name back, unless a newer one with files has that name."""
    folder, old = of(server), of(server, RESIZE_SUFFIX)
    if old.is_dir() and not (folder.is_dir() and any(folder.iterdir())):
        old.replace(folder)
