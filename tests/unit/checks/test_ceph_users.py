"""The check of Ceph's users, against a real monitor on loopback."""

import base64
import errno
import json
import os
import shutil
import socket
import subprocess
import sysconfig
import threading
import types
import uuid
from pathlib import Path
from unittest import mock

import pytest
from nova.virt.libvirt import config

from nova_uniserver import conf
from nova_uniserver.checks import blocklist, ceph_users
from nova_uniserver.checks.node import Node, verdict
from nova_uniserver.conf import nova
from nova_uniserver.exception import Unreachable
from tools.labcloud.plan import write_ini

RADOS = Path(
    f"/usr/lib/python3/dist-packages/rados{sysconfig.get_config_var('EXT_SUFFIX')}"
)
CAPABILITIES = {
    "admin": "allow *",
    "rbd": "profile rbd",
    "reader": "allow r",
    "writer": "allow rw",
    "command": 'allow r, allow command "osd blocklist"',
    # librbd does not try the old name after a refusal.
    "outdated": 'allow r, allow command "osd blacklist"',
}


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def monitor(tmp_path_factory):
    if not (shutil.which("ceph-mon") and RADOS.exists()):
        pytest.skip("needs ceph-mon, and python3-rados for this Python")
    folder = tmp_path_factory.mktemp("ceph")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    keyring, fsid = folder / "keyring", str(uuid.uuid4())
    settings = {
        "fsid": fsid,
        "mon_host": f"v2:127.0.0.1:{port}",
        "keyring": keyring,
        "mon_data": folder / "data",
        "run_dir": folder,
        "admin_socket": "",
        "log_file": folder / "$name.log",
        "mon_cluster_log_to_file": False,
        "mon_data_avail_crit": 0,
    }
    path = write_ini(folder / "ceph.conf", {"global": settings})
    run("ceph-authtool", "-C", keyring, "-g", "-n", "mon.", "--cap", "mon", "allow *")
    keys = {}
    for user, allowed in CAPABILITIES.items():
        tool = ("ceph-authtool", keyring, "-n", f"client.{user}")
        run(*tool, "-g", "--cap", "mon", allowed)
        keys[user] = base64.b64decode(run(*tool, "-p"))
    members = ("--addv", "a", f"[{settings['mon_host']}]")
    run("monmaptool", "--create", "--fsid", fsid, *members, folder / "map")
    daemon = ("ceph-mon", "-c", path, "-i", "a")
    run(*daemon, "--mkfs", "--monmap", folder / "map")
    (folder / RADOS.name).symlink_to(RADOS)
    search = os.pathsep.join([str(folder), str(Path(__file__).parents[3])])

    def osd_map():
        return json.loads(run("ceph", "-c", path, "osd", "dump", "-f", "json"))

    with subprocess.Popen([*daemon, "-f"], stderr=subprocess.DEVNULL) as process:
        try:
            # The client waits for the monitor.
            osd_map()
            with mock.patch.dict(os.environ, PYTHONPATH=search):
                yield types.SimpleNamespace(
                    conf=path, port=port, keys=keys, osd_map=osd_map
                )
        finally:
            process.kill()


class Libvirt:
    """Holds secrets, and guests whose XML Nova has written."""

    def __init__(self):
        self.secrets, self.guests = [], []
        self.listAllSecrets = lambda: self.secrets
        self.listAllDomains = lambda: self.guests
        self.close = lambda: None

    def secret(self, key):
        name = str(uuid.uuid4())
        xml = "<secret><usage type='ceph'><name>any</name></usage></secret>"
        self.secrets.append(
            mock.Mock(UUIDString=lambda: name, XMLDesc=lambda: xml, value=lambda: key)
        )
        return name

    def attach(self, user, secret, port):
        disk = config.LibvirtConfigGuestDisk()
        disk.source_type, disk.source_protocol = "network", "rbd"
        disk.source_hosts, disk.source_ports = ["127.0.0.1"], [str(port)]
        disk.auth_username, disk.auth_secret_uuid = user, secret
        disk.auth_secret_type, disk.target_dev, disk.target_bus = "ceph", "vdb", "scsi"
        xml = f"<domain><devices>{disk.to_xml()}</devices></domain>"
        self.guests.append(mock.Mock(XMLDesc=lambda: xml))


@pytest.fixture
def libvirt(monkeypatch):
    connection = Libvirt()
    monkeypatch.setattr(ceph_users, "_connect", lambda uri: connection)
    return connection


@pytest.fixture
def check(tmp_path, libvirt):
    def run_check(**options):
        groups = {"DEFAULT": {"compute_driver": "libvirt.LibvirtDriver"}}
        path = write_ini(tmp_path / "nova.conf", groups | {"libvirt": options})
        node = Node(nova.register(conf.load([str(path)])), ["compute"])
        result = verdict(ceph_users.check(node))
        return result and (result.code.name, result.details)

    return run_check


def root_disks(monitor, user):
    return {
        "images_type": "rbd",
        "images_rbd_ceph_conf": monitor.conf,
        "rbd_user": user,
    }


@pytest.mark.parametrize("user", CAPABILITIES)
def test_the_verdict_is_that_on_a_real_address_and_changes_nothing(
    monitor, check, user
):
    before = monitor.osd_map()
    code, _ = check(**root_disks(monitor, user))
    assert monitor.osd_map() == before
    assert not (monitor.conf.parent / f"client.{user}.log").exists() or user == "admin"

    add = ["osd", "blocklist", "add", "192.0.2.1:0/1"]
    real = subprocess.run(["ceph", "-c", monitor.conf, "--id", user, *add])
    assert code == ("FAILURE" if real.returncode else "SUCCESS")
    assert (code == "FAILURE") == (user in ("reader", "outdated"))


@pytest.mark.parametrize(("user", "code"), [("reader", "FAILURE"), ("rbd", "SUCCESS")])
def test_the_user_of_an_attached_volume(monitor, check, libvirt, user, code):
    libvirt.attach(user, libvirt.secret(monitor.keys[user]), monitor.port)
    found, details = check(**root_disks(monitor, "command"))
    assert found == code
    assert f"client.{user}" in details


def test_a_secret_that_no_guest_uses_is_unknown_unless_it_is_novas(
    monitor, check, libvirt
):
    secret = libvirt.secret(monitor.keys["rbd"])
    code, details = check(**root_disks(monitor, "rbd"))
    assert (code, secret in details) == ("WARNING", True)
    assert check(**root_disks(monitor, "rbd"), rbd_secret_uuid=secret)[0] == "SUCCESS"


def test_a_wrong_key_is_no_verdict_and_is_not_shown(monitor, check, libvirt):
    libvirt.attach("rbd", libvirt.secret(monitor.keys["reader"]), monitor.port)
    code, details = check()
    assert code == "WARNING"
    assert base64.b64encode(monitor.keys["reader"]).decode() not in details


def test_a_monitor_that_is_down_is_no_verdict(monitor, check, libvirt, monkeypatch):
    monkeypatch.setattr(blocklist, "STEP_TIMEOUT", 1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        secret = libvirt.secret(monitor.keys["rbd"])
        libvirt.attach("rbd", secret, deaf.getsockname()[1])
        assert check()[0] == "WARNING"


def test_a_host_without_ceph_has_no_such_check(check):
    assert check() is None


def test_a_libvirt_that_fails_or_hangs_is_no_verdict(check, libvirt, monkeypatch):
    libvirt.listAllDomains = mock.Mock(side_effect=OSError)
    assert check()[0] == "WARNING"

    monkeypatch.setattr(ceph_users, "LIBVIRT_TIMEOUT", 0.01)
    libvirt.listAllDomains = (released := threading.Event()).wait
    assert check()[0] == "WARNING"
    released.set()


def octopus(answer):
    def mon_command(command, _):
        if json.loads(command).get("blacklistop") == "add":
            return answer
        return -errno.EINVAL, b"", "command not known"

    return types.SimpleNamespace(mon_command=mon_command)


def test_a_monitor_before_pacific_is_asked_by_the_old_name():
    assert blocklist.query_monitor(octopus((-22, b"", "unable to parse address x")))
    assert not blocklist.query_monitor(octopus((-13, b"", "access denied")))
    with pytest.raises(Unreachable):
        blocklist.query_monitor(octopus((-22, b"", "command not known")))
