"""A real Ceph cluster with one OSD, and hosts that reach it from their own addresses.

The cluster and each host have a network namespace, from which no route leads out.
"""

import contextlib
import itertools
import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
import types
import uuid
from pathlib import Path
from unittest import mock

import pytest

from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.recovery.fencing.blocklist import ceph
from tests.fence_devices import section
from tools.labcloud.plan import write_ini

MONITOR, POOL = "192.0.2.1", "vms"
#: As the manual has them.
LEAST_RIGHTS = {
    "mon": 'allow r, allow command "osd blocklist"',
    "osd": ", ".join(
        f"allow rx object_prefix {each}"
        for each in (
            "rbd_header",
            "rbd_id",
            "rbd_info",
            "rbd_directory",
            "rbd_trash",
            "uniserver",
        )
    ),
}
_USERS = {
    "mon.": {"mon": "allow *"},
    "osd.0": {"mon": "profile osd", "osd": "allow *"},
    "client.admin": {"mon": "allow *", "osd": "allow *"},
    "client.nova": {"mon": "profile rbd", "osd": "profile rbd"},
    "client.fence": LEAST_RIGHTS,
    "client.blind": {"mon": LEAST_RIGHTS["mon"]},
}
_MODULES = [
    Path(
        "/usr/lib/python3/dist-packages", name + sysconfig.get_config_var("EXT_SUFFIX")
    )
    for name in ("rados", "rbd")
]
# Runs each line of its input, and prints the value or the error.
_CLIENT = """
import json, sys, rados, rbd
client = rados.Rados(rados_id=sys.argv[2], conffile=sys.argv[1])
client.connect()
images = {}
for line in sys.stdin:
    try:
        print(json.dumps([eval(line), None], default=bytes.decode), flush=True)
    except Exception as error:
        print(json.dumps([None, repr(error)]), flush=True)
"""


class CephRefused(Exception):
    pass


class Client:
    """A process that is logged in to Ceph."""

    def __init__(self, cluster, enter, user):
        command = [*enter, sys.executable, "-c", _CLIENT, cluster.conf, user]
        self.process = cluster.spawn(command, stdout=subprocess.PIPE)

    def run(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        value, error = json.loads(self.process.stdout.readline())
        if error:
            raise CephRefused(error)
        return value


class Guest(Client):
    """Uses images as QEMU does: it watches them, and locks each that it writes to."""

    def open(self, name):
        pool, _, short = name.partition("/")
        image = f"rbd.Image(client.open_ioctx({pool!r}), {short!r})"
        self.run(f"images.update({{{name!r}: {image}}})")

    def can_write(self, name):
        try:
            self.run(f"images[{name!r}].write(b'data', 0)")
        except CephRefused:
            return False
        return True

    def kill(self):
        self.process.kill()
        self.process.wait()


class Host:
    def __init__(self, cluster, number):
        self._cluster, self._link = cluster, f"host{number}"
        self.address = f"192.0.2.{number}"
        pid, self._enter = cluster.namespace([*cluster.enter, "unshare", "-n"])
        cluster.ip(f"link add {self._link} type veth peer name eth0 netns {pid}")
        self.heal()
        cluster.ip(f"address add {self.address}/24 dev eth0", self._enter)
        cluster.ip("link set eth0 up", self._enter)

    def guest(self, *images, writes=True):
        guest = Guest(self._cluster, self._enter, "nova")
        for name in images:
            guest.open(name)
            assert not writes or guest.can_write(name)
        return guest

    def python(self, source):
        """Run a program on this host, and return its last line."""
        command = [*self._enter, sys.executable, "-c", source]
        process = self._cluster.spawn(command, stdout=subprocess.PIPE)
        return process.communicate()[0].splitlines()[-1]

    def cut(self):
        self._cluster.ip(f"link set {self._link} nomaster")

    def heal(self):
        self._cluster.ip(f"link set {self._link} master switch up")


class CephCluster(contextlib.ExitStack):
    """While it is entered, the product's calls of Ceph run in its namespace."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._numbers = folder, itertools.count(11)
        self._modules = f"{folder}:{Path(__file__).parents[1]}"
        self.conf, self.fsid = str(folder / "ceph.conf"), str(uuid.uuid4())

    def __enter__(self):
        if not (shutil.which("ceph-osd") and all(each.exists() for each in _MODULES)):
            pytest.skip("needs ceph-osd, and python3-rbd for this Python")
        if subprocess.run(["unshare", "-Urn", "true"]).returncode:
            pytest.skip("needs user namespaces")
        with contextlib.ExitStack() as failure:
            failure.callback(self.close)
            self._start()
            failure.pop_all()
        return self

    def host(self):
        return Host(self, next(self._numbers))

    def login(self, user):
        return Client(self, self.enter, user)

    def image(self, name=None):
        """Create an image, and return its name with the pool."""
        name = name or str(uuid.uuid4())
        self.admin.run(
            f"rbd.RBD().create(client.open_ioctx({POOL!r}), {name!r}, 2**22)"
        )
        return f"{POOL}/{name}"

    def section(self, host, address, **more):
        settings = {"ip": address, "user": "fence", "conf": self.conf, **more}
        return section(f"{host} ceph", "ceph_blocklist", **settings)

    def command(self, prefix, **arguments):
        request = json.dumps({"prefix": prefix, "format": "json", **arguments})
        status, output, message = self.admin.run(
            f"client.mon_command({request!r}, b'')"
        )
        assert not status, message
        return json.loads(output) if output.strip() else None

    def block_end(self, address):
        """Return when the block of a whole address ends, if it has one."""
        return self.command("osd dump")["blocklist"].get(f"{address}:0/0")

    def operator(self, verb, address):
        self.command("osd blocklist", blocklistop=verb, addr=address)

    def spawn(self, command, **more):
        environment = {"PATH": "/usr/bin:/usr/sbin", "PYTHONPATH": self._modules}
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, text=True, env=environment, **more
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def namespace(self, unshare):
        """Return a process in a new namespace, and the command that enters it."""
        holder = self.spawn(
            [*unshare, "sh", "-c", "echo; read _"], stdout=subprocess.PIPE
        )
        holder.stdout.readline()
        pid = str(holder.pid)
        return pid, ["nsenter", "-t", pid, "-U", "-n", "--preserve-credentials"]

    def ip(self, words, enter=None):
        subprocess.run([*(enter or self.enter), "ip", *words.split()], check=True)

    def _run(self, *command):
        done = subprocess.run([*self.enter, *command], capture_output=True, text=True)
        assert not done.returncode, done.stderr

    def _start(self):
        folder, osd = self._folder, str(uuid.uuid4())
        _, self.enter = self.namespace(["unshare", "-Urn"])
        self.ip("link set lo up")
        self.ip("link add switch up type bridge")
        self.ip(f"address add {MONITOR}/24 dev switch")
        self._configure()
        members = ("--addv", "a", f"[v2:{MONITOR}:3300]", folder / "map")
        self._run("monmaptool", "--create", "--fsid", self.fsid, *members)
        monitor = ("ceph-mon", "-c", self.conf, "-i", "a")
        self._run(*monitor, "--mkfs", "--monmap", folder / "map")
        self.spawn([*self.enter, *monitor, "-f"], stderr=subprocess.DEVNULL)
        self.admin = self.login("admin")
        self.command("osd create", uuid=osd)
        daemon = ("ceph-osd", "-c", self.conf, "-i", "0")
        self._run(*daemon, "--mkfs", "--osd-uuid", osd)
        self.spawn([*self.enter, *daemon, "-f"], stderr=subprocess.DEVNULL)
        wait_until(lambda: self.command("osd stat")["num_up_osds"], "the OSD")
        # No power of two, for which Ceph folds the hashes.
        self.command("osd pool create", pool=POOL, pg_num=6)
        self.image()

        python = folder / "python"
        start = shlex.join([*self.enter, sys.executable])
        python.write_text(f'#!/bin/sh\nPYTHONPATH={self._modules} exec {start} "$@"\n')
        python.chmod(0o755)
        interpreter = types.SimpleNamespace(executable=str(python))
        self.enter_context(mock.patch.object(ceph, "sys", interpreter))

    def _configure(self):
        folder, keyring = self._folder, self._folder / "keyring"
        settings = {
            "fsid": self.fsid,
            "mon_host": f"v2:{MONITOR}:3300",
            "keyring": keyring,
            "run_dir": folder,
            "admin_socket": "",
            "log_file": "",
            "mon_cluster_log_to_file": False,
            "mon_data": folder / "mon",
            "mon_data_avail_crit": 0,
            "paxos_propose_interval": 0.05,
            "osd_data": folder / "osd",
            "osd_objectstore": "memstore",
            "osd_crush_chooseleaf_type": 0,
            "osd_pool_default_size": 1,
            "osd_pool_default_pg_autoscale_mode": "off",
            "osd_client_watch_timeout": 4,
            "objecter_tick_interval": 0.5,
            "rbd_cache": False,
        }
        write_ini(
            Path(self.conf), {"global": settings, "osd": {"public_addr": MONITOR}}
        )
        (folder / "osd").mkdir()
        self._run("ceph-authtool", "-C", keyring)
        for name, rights in _USERS.items():
            words = (word for pair in rights.items() for word in ("--cap", *pair))
            self._run("ceph-authtool", keyring, "-g", "-n", name, *words)
        for module in _MODULES:
            (folder / module.name).symlink_to(module)
