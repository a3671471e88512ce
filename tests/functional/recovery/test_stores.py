"""Which store a host on RBD publishes, and which evacuations a host refuses."""

import contextlib
import importlib
import os
import threading
import types
from pathlib import Path

import pytest

from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases

try:
    rbd_utils = importlib.import_module("nova.storage.rbd_utils")
except ModuleNotFoundError:
    rbd_utils = importlib.import_module("nova.virt.libvirt.storage.rbd_utils")


class CephError(Exception):
    pass


class ImageNotFound(CephError):
    pass


@pytest.fixture
def ceph(monkeypatch):
    """Stands in for Ceph's two modules. A ceph.conf holds just its cluster's fsid."""
    ceph = types.SimpleNamespace(up=threading.Event(), images=set())
    ceph.up.set()

    class Rados:
        def __init__(self, conffile, **_):
            self.fsid = Path(conffile).read_text()

        def connect(self, **_):
            if not ceph.up.wait(60):
                raise CephError

        def get_fsid(self):
            return self.fsid

        def open_ioctx(self, pool):
            return types.SimpleNamespace(place=(self.fsid, pool), close=lambda: None)

        def shutdown(self):
            pass

    def image(ioctx, name, **_):
        if (*ioctx.place, os.fsdecode(name)) not in ceph.images:
            raise ImageNotFound
        return contextlib.ExitStack()

    rados = types.SimpleNamespace(Rados=Rados, Error=CephError)
    rbd = types.SimpleNamespace(
        Image=image, Error=CephError, ImageNotFound=ImageNotFound
    )
    monkeypatch.setattr(rbd_utils, "rados", rados)
    monkeypatch.setattr(rbd_utils, "rbd", rbd)
    yield ceph
    ceph.up.set()


def on_rbd(cluster, fsid):
    conf = cluster.directory / "ceph" / fsid
    conf.parent.mkdir(exist_ok=True)
    conf.write_text(fsid)
    return {
        "uniserver": {"disk_store": None},
        "libvirt": {
            "images_type": "rbd",
            "images_rbd_pool": "vms",
            "images_rbd_ceph_conf": str(conf),
        },
    }


def store(cluster, host):
    return cluster.stats(host)["uniserver_store"]


def evacuate(cluster, server, host):
    """Return the server's host after an operator's evacuation from a to that one."""
    cluster.set_service("a", forced_down=True)
    cluster.machines["a"].lose_guests()
    cluster.admin.act(server, "evacuate", {"host": host})
    wait_until(lambda: cluster.statuses(server)[-1] in ("done", "failed"), "its end")
    cluster.admin.await_idle(server)
    return cluster.host(server)


@pytest.mark.core
def test_a_server_goes_only_to_the_cluster_that_has_its_image(open_cluster, ceph):
    cluster = open_cluster(0)
    for host, fsid in (("a", "east"), ("b", "west"), ("c", "east")):
        cluster.add(host, on_rbd(cluster, fsid))
    server = cluster.boot(3, host="a")
    ceph.images.add(("east", "vms", f"{server}_disk"))

    assert evacuate(cluster, server, "b") == "a"
    assert cluster.events_of(
        Kind.EVACUATION_FAILED, reason="disk_unseen", server=server, host="b"
    )
    assert evacuate(cluster, server, "c") == "c"
    assert [store(cluster, host) for host in "bc"] == ["rbd:vms@west", "rbd:vms@east"]


def test_ceph_is_away_while_a_host_starts(open_cluster, ceph, monkeypatch):
    monkeypatch.setattr("nova_uniserver.compute.guests.store.START_TIMEOUT", 0.2)
    cluster = open_cluster(0)
    for host in "ab":
        cluster.add(host, on_rbd(cluster, "east"))
    wait_until(
        lambda: store(cluster, "a") == store(cluster, "b") == "rbd:vms@east", "both"
    )

    ceph.up.clear()
    cluster.restart("a", on_rbd(cluster, "east"))
    cluster.restart("b", on_rbd(cluster, "west"))
    cluster.add("c", on_rbd(cluster, "north"))
    assert store(cluster, "a") == "rbd:vms@east"
    assert len({"", "rbd:vms", *(store(cluster, host) for host in "abc")}) == 5
    ceph.up.set()
    wait_until(lambda: store(cluster, "b") == "rbd:vms@west", "its store")


def test_a_host_with_local_disks_refuses_a_server_of_a_shared_store(open_cluster):
    cluster = open_cluster(1)
    cluster.add("b", {"uniserver": {"disk_store": "local"}})
    server = cluster.boot(3, host="a")
    assert evacuate(cluster, server, "b") == "a"
    assert cluster.allocations()["b"] == set()


@releases.CLAIMS
def test_a_server_on_volumes_needs_no_store_but_for_an_ephemeral_disk(
    open_cluster, ceph
):
    cluster = open_cluster(1)
    cluster.add("b", on_rbd(cluster, "west"))
    servers = []
    for size in (0, 1):
        flavor = cluster.admin.flavor(3, **{"OS-FLV-EXT-DATA:ephemeral": size})
        root = {
            "uuid": "6ca404f3-d844-4169-bb96-bc792f37de98",
            "source_type": "volume",
            "destination_type": "volume",
            "boot_index": 0,
        }
        if size:
            root["uuid"] = "6ca404f3-d844-4169-bb96-bc792f37de26"
        server = cluster.admin.request(
            "server", flavor, imageRef="", block_device_mapping_v2=[root], host="a"
        )
        cluster.await_server(server, "ACTIVE")
        servers.append(server)
    assert [evacuate(cluster, server, "b") for server in servers] == ["b", "a"]
