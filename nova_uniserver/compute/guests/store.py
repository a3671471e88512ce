"""Tells on which storage this host keeps its servers' disks."""

import contextlib
import dataclasses
import hashlib
import threading
import uuid
from pathlib import Path
from typing import Any

import psutil
from oslo_config import cfg

from nova_uniserver.compat import ceph
from nova_uniserver.compute import files
from nova_uniserver.compute.health import state_file
from nova_uniserver.exception import BadInput, Unreachable
from nova_uniserver.policy.scheduling import stores
from nova_uniserver.reporting.loop import Loop
from nova_uniserver.reporting.outage import Outage

LOCAL = "local"
#: In instances_path, it holds the name of a shared file system.
IDENTITY_FILE = ".uniserver-store"
# Seconds for which a starting service waits for Ceph, which itself waits for minutes.
START_TIMEOUT = 10.0
_SHARED = frozenset(
    {
        *("nfs", "nfs4", "cifs", "smb3", "ceph", "fuse.ceph-fuse", "fuse.glusterfs"),
        *("gfs2", "ocfs2", "gpfs", "lustre", "beegfs"),
    }
)


def is_network_mount(folder: Path) -> bool:
    """Return whether the folder is on a network or cluster file system."""
    return _file_system(folder.resolve()) in _SHARED


def shared(options: cfg.ConfigOpts) -> bool:
    """Return whether other hosts see the disks of this host's servers."""
    if given := options.uniserver.disk_store:
        return bool(given.lower() != LOCAL)
    if options.libvirt.images_type in ("rbd", "lvm"):
        return bool(options.libvirt.images_type == "rbd")
    return is_network_mount(Path(options.instances_path))


def shares_folders(options: cfg.ConfigOpts) -> bool:
    """Return whether other hosts may use the servers' folders that this host sees."""
    if is_network_mount(Path(options.instances_path)):
        return True
    named = options.uniserver.disk_store or ""
    in_rbd = options.libvirt.images_type == "rbd" or stores.is_rbd(named)
    return shared(options) and not in_rbd


@dataclasses.dataclass(frozen=True)
class _Cluster:
    """The Ceph cluster that last answered."""

    fsid: str
    #: A digest of the ceph.conf that led to it.
    configuration: str


class DiskStore:
    def __init__(
        self, options: cfg.ConfigOpts, host: str, retry_interval: float
    ) -> None:
        libvirt, self._host = options.libvirt, host
        self._pool = None
        if libvirt.images_type == "rbd":
            self._pool = ceph.Pool(
                libvirt.images_rbd_pool, libvirt.images_rbd_ceph_conf, libvirt.rbd_user
            )
        self._path = state_file.location(options.state_path, host).with_suffix(".ceph")
        self._retry_interval = retry_interval
        self._loop: Loop | None = None
        #: The pool, if the name depends on its cluster.
        self._unnamed: ceph.Pool | None = None
        #: The same on all hosts that see the same disks, and empty for local ones.
        self.name = ""
        # A host in a dry run does not guard against a second copy.
        if options.uniserver.dry_run or not shared(options):
            return
        if given := options.uniserver.disk_store:
            self.name = str(given)
        elif self._pool:
            self._unnamed = self._pool
            self.name = f"rbd:{self._pool.name}@{self._last_fsid(self._pool)}"
        else:
            try:
                self.name = _identity(Path(options.instances_path, IDENTITY_FILE))
            except OSError as error:
                raise BadInput(f"[DEFAULT] instances_path: {error}") from None

    @property
    def in_rbd(self) -> bool:
        return bool(self._pool) or stores.is_rbd(self.name)

    def probe(self) -> None:
        """Send Ceph a request, if the disks are there. Raise if it does not answer."""
        if self._pool:
            self._pool.fsid()

    def start(self) -> None:
        """Read Ceph's fsid. If it does not answer soon, go on in a thread."""
        pool, answered = self._unnamed, threading.Event()
        if pool is None:
            return

        def query() -> None:
            cluster = _Cluster(pool.fsid(), _digest(pool))
            self.name = f"rbd:{pool.name}@{cluster.fsid}"
            answered.set()
            # The file only bridges an outage of Ceph at a later start.
            with contextlib.suppress(OSError):
                files.save(self._path, cluster)

        outage = Outage(
            f"Host {self._host}", "read Ceph's fsid", reason="ceph", host=self._host
        )
        self._loop = Loop("uniserver-ceph", query, outage, self._retry_interval)
        self._loop.start()
        if not answered.wait(START_TIMEOUT):
            outage.failed(Unreachable(f"no answer in {START_TIMEOUT:g} s"))

    def stop(self) -> None:
        if self._loop:
            self._loop.stop()

    def has_disk(self, driver: Any, instance: Any, disk: str, source: str) -> bool:
        """Return whether this host sees a disk, which is on the store named source."""
        if self._pool:
            # Nova's own check takes each RBD host for one that has the image.
            return self._pool.has_image(f"{instance.uuid}_{disk}")
        if backend := getattr(driver, "image_backend", None):
            return bool(backend.by_name(instance, disk).exists())
        # Only the libvirt driver can be asked about a single disk.
        same = self.name.partition("@")[0] == source.partition("@")[0]
        return same or bool(driver.instance_on_disk(instance))

    def _last_fsid(self, pool: ceph.Pool) -> str:
        """Return the fsid that this ceph.conf last led to, or else a unique word."""
        last = files.load(self._path, _Cluster)
        if last and last.configuration == _digest(pool):
            return last.fsid
        return f"unknown-{self._host}"


def _digest(pool: ceph.Pool) -> str:
    try:
        text = Path(pool.configuration or "/etc/ceph/ceph.conf").read_bytes()
    except OSError:
        text = b""
    return hashlib.sha256(text).hexdigest()


def _file_system(path: Path) -> str:
    """Return the type of the last mount on the way, which covers all earlier ones."""
    mounts = psutil.disk_partitions(all=True)
    return [str(m.fstype) for m in mounts if path.is_relative_to(m.mountpoint)][-1]


def _identity(file: Path) -> str:
    """Return the name that the first host gave the store, wherever it is mounted."""
    if not file.exists():
        draft = file.with_name(f"{file.name}.{uuid.uuid4()}")
        draft.write_text(f"{uuid.uuid4()}\n")
        try:
            with contextlib.suppress(FileExistsError):
                file.hardlink_to(draft)
        finally:
            draft.unlink()
    return file.read_text().strip()
