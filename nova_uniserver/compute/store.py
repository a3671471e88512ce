"""Tells on which storage this host keeps its servers' disks."""

import contextlib
import uuid
from pathlib import Path

import psutil
from oslo_config import cfg

from nova_uniserver.exception import BadInput

LOCAL = "local"
_SHARED = frozenset(
    {
        *("nfs", "nfs4", "cifs", "smb3", "ceph", "fuse.ceph-fuse", "fuse.glusterfs"),
        *("gfs2", "ocfs2", "gpfs", "lustre", "beegfs"),
    }
)


def shared(options: cfg.ConfigOpts) -> bool:
    if given := options.uniserver.disk_store:
        return bool(given.lower() != LOCAL)
    if options.libvirt.images_type in ("rbd", "lvm"):
        return bool(options.libvirt.images_type == "rbd")
    return _file_system(Path(options.instances_path).resolve()) in _SHARED


def name(options: cfg.ConfigOpts) -> str:
    """The same on all hosts that see the same disks, and empty for local ones."""
    if not shared(options):
        return ""
    if given := options.uniserver.disk_store:
        return str(given)
    if options.libvirt.images_type == "rbd":
        return f"rbd:{options.libvirt.images_rbd_pool}"
    try:
        return _identity(Path(options.instances_path, ".uniserver-store"))
    except OSError as error:
        raise BadInput(f"[DEFAULT] instances_path: {error}") from None


def _file_system(path: Path) -> str:
    """The last mount on the way to it covers all earlier ones."""
    mounts = psutil.disk_partitions(all=True)
    return [str(m.fstype) for m in mounts if path.is_relative_to(m.mountpoint)][-1]


def _identity(file: Path) -> str:
    """Hosts may mount one store under different names. The first host names it."""
    if not file.exists():
        draft = file.with_name(f"{file.name}.{uuid.uuid4()}")
        draft.write_text(f"{uuid.uuid4()}\n")
        try:
            with contextlib.suppress(FileExistsError):
                file.hardlink_to(draft)
        finally:
            draft.unlink()
    return file.read_text().strip()
