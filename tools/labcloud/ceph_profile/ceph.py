"""A Ceph cluster on the control node: a monitor, a manager and an OSD on a file."""

import contextlib
import json
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tools.labcloud.node import Node
from tools.labcloud.plan import (
    CONTROL,
    HOME,
    MODULES,
    STORAGE_ADDRESS,
    STORAGE_NETWORK,
    LabError,
    Plan,
    write_ini,
)
from tools.labcloud.waiting import until

FSID = str(uuid.uuid5(uuid.NAMESPACE_DNS, "ceph.lab"))
#: libvirt's name for the key of USER.
SECRET = str(uuid.uuid5(uuid.NAMESPACE_DNS, "secret.ceph.lab"))
#: Nova and Cinder share one user, as Ceph's manual for OpenStack has it.
USER = "cinder"
IMAGES, VOLUMES, DISKS = POOLS = ("images", "volumes", "vms")
DAEMONS = ("ceph-mon", "ceph-osd", "ceph-mgr")
#: Every node's /etc/ceph.
ETC = HOME / CONTROL / "ceph"
_DATA = "/run/ceph-data"
_NAMES = {"ceph-mon": "a", "ceph-osd": "0", "ceph-mgr": "a"}
_POOLS_OF_USER = {USER: POOLS, "glance": (IMAGES,)}
_PROFILE = "profile rbd"
_FENCE_USER = "fence"
_FENCE_READS = (
    *("rbd_header", "rbd_id", "rbd_info", "rbd_directory", "rbd_trash", "uniserver"),
)
_FENCE_CAPS = {
    "mon": 'allow r, allow command "osd blocklist"',
    "osd": ", ".join(f"allow rx object_prefix {each}" for each in _FENCE_READS),
}
_SETTINGS = {
    "fsid": FSID,
    "mon_host": STORAGE_ADDRESS,
    "auth_allow_insecure_global_id_reclaim": "false",
    "log_to_file": "false",
    "mon_cluster_log_to_file": "false",
    "mon_data_avail_warn": 1,
    "mon_warn_on_pool_no_redundancy": "false",
    "osd_crush_chooseleaf_type": 0,
    "osd_pool_default_size": 1,
    "osd_pool_default_min_size": 1,
    "osd_pool_default_pg_num": 8,
    "osd_pool_default_pg_autoscale_mode": "off",
    "osd_memory_target": 2**30,
    "bluestore_block_create": "true",
    # The file takes memory only as it is written.
    "bluestore_block_size": 40 * 2**30,
    "mgr_initial_modules": "",
    # The BIOS spins while it waits for each of the small reads that load the kernel.
    "rbd_cache_policy": "writeback",
    "rbd_readahead_max_bytes": 4 * 2**20,
    "rbd_readahead_trigger_requests": 2,
    # The default of one second makes each of the many steps of the set-up that slow.
    "paxos_propose_interval": 0.05,
}


def link_modules() -> None:
    """Let the services import Debian's bindings, which are not on PyPI."""
    MODULES.mkdir()
    for name in ("rados", "rbd"):
        (module,) = Path("/usr/lib/python3/dist-packages").glob(f"{name}.*.so")
        (MODULES / module.name).symlink_to(module)


def fence_devices(plan: Plan) -> str:
    """Return the end of the devices_file: the device that blocklists a host."""
    return f"[* ceph]\nagent = ceph_blocklist\nuser = {_FENCE_USER}\n" + "".join(
        f"[{host} ceph]\nip = {plan.address(host, STORAGE_NETWORK)}\n"
        for host in plan.hosts
    )


def mount_configuration(node: Node) -> None:
    ETC.mkdir(exist_ok=True)
    node.run(["mount", "--mkdir", "--bind", ETC, "/etc/ceph"])


def define_secret(host: Node) -> None:
    """Give the host's libvirt the key with which QEMU logs in to Ceph."""
    definition, key = host.home / "secret.xml", host.home / "secret.key"
    definition.write_text(
        f"<secret ephemeral='no' private='no'><uuid>{SECRET}</uuid>"
        f"<usage type='ceph'><name>client.{USER}</name></usage></secret>"
    )
    keyring = (ETC / f"ceph.client.{USER}.keyring").read_text()
    key.write_text(keyring.partition("key = ")[2].split()[0])
    virsh = ["virsh", "-c", "qemu:///system"]
    host.run([*virsh, "secret-define", definition])
    host.run([*virsh, "secret-set-value", SECRET, "--file", key])


class Cluster:
    def __init__(self) -> None:
        self._node = Node(CONTROL)

    def create(self) -> None:
        mount_configuration(self._node)
        write_ini(
            ETC / "ceph.conf",
            {"global": _SETTINGS},
            {
                kind: {
                    f"{kind}_data": f"{_DATA}/{kind}",
                    "keyring": f"{_DATA}/keyring",
                    "public_addr": STORAGE_ADDRESS,
                }
                for kind in ("mon", "osd", "mgr")
            },
        )
        self._run("mkdir", "-p", "/run/ceph", f"{_DATA}/osd", f"{_DATA}/mgr")
        self._create_keys()
        monitor = f"[v2:{STORAGE_ADDRESS}:3300,v1:{STORAGE_ADDRESS}:6789]"
        monmap = f"{_DATA}/monmap"
        self._run(
            "monmaptool", "--create", "--addv", "a", monitor, "--fsid", FSID, monmap
        )
        self._run("ceph-mon", "--mkfs", "--id=a", f"--monmap={monmap}")
        self.start("ceph-mon")
        osd = str(uuid.uuid4())
        self._run("ceph", "osd", "create", osd)
        self._run("ceph-osd", "--mkfs", "--id=0", f"--osd-uuid={osd}")
        self.start("ceph-osd")
        self.start("ceph-mgr")
        # From this release on, a snapshot can be cloned without being protected.
        self._run("ceph", "osd", "set-require-min-compat-client", "mimic")
        for pool in POOLS:
            self._run("ceph", "osd", "pool", "create", pool)
            self._run("rbd", "pool", "init", pool)

    def start(self, daemon: str) -> None:
        self._node.spawn(daemon, [daemon, "-f", f"--id={_NAMES[daemon]}"])

    def await_service(self) -> None:
        """Wait until a pool can be read."""
        listing = ["timeout", "10", "rbd", "ls", DISKS]
        until(lambda: self._node.output(listing) is not None, "Ceph to answer")

    @contextlib.contextmanager
    def restricted(
        self, monitor: str = _PROFILE, pools: Sequence[str] = POOLS
    ) -> Iterator[None]:
        """Give the hosts' user these capabilities for a while, in new connections."""
        command = ("ceph", "auth", "caps", f"client.{USER}", "mgr", _PROFILE)
        self._run(*command, "mon", monitor, "osd", _osd_caps(pools))
        try:
            yield
        finally:
            self._run(*command, "mon", _PROFILE, "osd", _osd_caps(POOLS))

    def images(self, pool: str) -> list[str]:
        listed = self._node.output(["rbd", "ls", pool])
        if listed is None:
            raise LabError(f"Ceph does not list the pool {pool}")
        return listed.split()

    def read(
        self, pool: str, image: str, offset: int, length: int, key: str | None = None
    ) -> bytes:
        """Return a part of an RBD image, or nothing if the image does not exist."""
        if image not in self.images(pool):
            return b""
        layer: dict[str, Any] = {"driver": "rbd", "pool": pool, "image": image}
        secret = []
        if key:
            layer = {"driver": "luks", "key-secret": "key", "file": layer}
            secret = [f"--object=secret,id=key,data={key}"]
        layer = {"driver": "raw", "offset": offset, "size": length, "file": layer}
        with tempfile.NamedTemporaryFile(dir=self._node.home) as copy:
            source = f"json:{json.dumps(layer)}"
            self._run("qemu-img", "convert", *secret, source, copy.name)
            return copy.read()

    def erase(self, pool: str, image: str, offset: int, length: int) -> None:
        command = f"write -P 0 {offset} {length}"
        self._run("qemu-io", "-f", "raw", "-c", command, f"rbd:{pool}/{image}")

    def _create_keys(self) -> None:
        everything = dict.fromkeys(("mon", "osd", "mgr"), "allow *")
        caps = {
            "mon.": {"mon": "allow *"},
            "osd.0": {**everything, "mon": "profile osd", "mgr": "profile osd"},
            "mgr.a": {**everything, "mon": "profile mgr"},
            "client.admin": everything,
            f"client.{_FENCE_USER}": _FENCE_CAPS,
            **{
                f"client.{user}": {
                    "mon": _PROFILE,
                    "osd": _osd_caps(pools),
                    "mgr": _PROFILE,
                }
                for user, pools in _POOLS_OF_USER.items()
            },
        }
        keyring = f"{_DATA}/keyring"
        self._run("ceph-authtool", "--create-keyring", keyring)
        for name, granted in caps.items():
            own = str(ETC / f"ceph.{name}.keyring") if "client" in name else "/run/key"
            words = [word for pair in granted.items() for word in ("--cap", *pair)]
            self._run("ceph-authtool", "-C", own, "--gen-key", "-n", name, *words)
            self._run("ceph-authtool", keyring, "--import-keyring", own)

    def _run(self, *command: str) -> None:
        self._node.run(["timeout", "120", *command], "ceph")


def _osd_caps(pools: Sequence[str]) -> str:
    return ", ".join(f"{_PROFILE} pool={pool}" for pool in pools)
