"""What a server has decides beforehand whether it is evicted, migrated or evacuated."""

import json
import uuid

import pytest
from nova import context, objects
from nova.network import model
from nova.tests import fixtures

from nova_uniserver.cloud.features import FeatureReader
from nova_uniserver.demo.client import Client
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import MachineDriver
from tests.functional.recovery.conftest import open_cluster  # noqa: F401

pytestmark = releases.SHARES

# A port of Nova's stand-in for Neutron.
PORT = "ce531f90-199f-48c0-816c-13e38010b442"


def instance(server):
    return objects.Instance.get_by_uuid(context.get_admin_context(), server)


def give_share(server):
    objects.ShareMapping(
        context.get_admin_context(),
        uuid=str(uuid.uuid4()),
        instance_uuid=server,
        share_id=str(uuid.uuid4()),
        status="active",
        tag="data",
        export_location="nfs.invalid:/data",
        share_proto="NFS",
    ).create()


def give_volume(server):
    objects.BlockDeviceMapping(
        context.get_admin_context(),
        instance_uuid=server,
        source_type="volume",
        destination_type="volume",
        volume_id=str(uuid.uuid4()),
        connection_info=json.dumps({"data": {"encrypted": True}}),
    ).create()


def give_port(server, kind):
    cache = instance(server).info_cache
    network = model.Network(id=str(uuid.uuid4()), label="fast")
    port = model.VIF(id=PORT, vnic_type=kind, network=network)
    cache.network_info = model.NetworkInfo([port])
    cache.save()


def give_image_property(server, key, value):
    found = instance(server)
    found.system_metadata[f"image_{key}"] = value
    found.save()


def give_certificates(server):
    found = instance(server)
    found.trusted_certs = objects.TrustedCerts(ids=["certificate"])
    found.save()


def test_servers_that_would_not_go_or_not_return_are_not_chosen(open_site):
    site = open_site(1, vcpus=6)
    site.boot(0, name="x" * 248)
    shared, encrypted, accelerated, certified = site.fill("a", 0, 0, 0, 0, vcpus=1)
    give_share(shared)
    give_volume(encrypted)
    give_port(accelerated, "accelerator-direct")
    give_certificates(certified)
    # Where no host checks signatures, a tenant gains nothing by claiming one.
    ordinary = site.boot(1, name="x" * 247)
    give_image_property(ordinary, "img_signature", "forged")
    site.boot(3)
    assert site.refuses(3)
    assert [each.server for each in site.events_of(Kind.EVICTING)] == [ordinary]

    site._nova.flags(reads_volume_keys=True, group="uniserver_auth")
    site.try_boot(3)
    assert site.events_of(Kind.EVICTING)[1].server == encrypted


@pytest.mark.parametrize("where", ["host", "scheduler"])
def test_no_snapshot_is_made_that_its_host_would_refuse(small, where):
    site, verify = small(0), {"verify_glance_signatures": True}
    site.add("a", {"glance": verify} if where == "host" else {}, vcpus=2)
    if where == "scheduler":
        site._nova.flags(group="glance", **verify)
    signed = site.boot(0)
    give_image_property(signed, "img_signature", "signature")
    volume = {
        "uuid": "6ca404f3-d844-4169-bb96-bc792f37de98",
        "source_type": "volume",
        "destination_type": "volume",
        "boot_index": 0,
    }
    on_volume = site.boot(1, imageRef="", block_device_mapping_v2=[volume])
    site.boot(3)
    assert site.evicted() == {on_volume}


def test_a_drain_unplugs_sr_iov_ports_once_even_across_a_restart(site, monkeypatch):
    owner = Client("owner", fixtures.NeutronFixture.tenant_id)
    direct = owner.request("router", site.admin.flavor(3), networks=[{"port": PORT}])
    site.await_server(direct, "ACTIVE")
    source = site.host(direct)
    give_port(direct, "direct")
    # Neutron's stand-in would make it a normal port again.
    monkeypatch.setattr(
        releases.NETWORK_API,
        "get_instance_nw_info",
        lambda _, __, server, **more: server.get_network_info(),
    )
    # The embedded cloud has no endpoint for Neutron.
    shown = {"ports": [{"binding:vnic_type": "direct"}]}
    monkeypatch.setattr(FeatureReader, "_get", lambda *_: shown)
    attempts, prepare, outages = [], MachineDriver.pre_live_migration, ["storage"]

    def prepare_unless_down(*args, **more):
        if outages:
            raise ConnectionError(outages.pop())
        return prepare(*args, **more)

    def fail(driver, context, server, dest, post, recover, block=False, data=None):
        attempts.append(server.uuid)
        recover(context, server, dest, data)

    monkeypatch.setattr(MachineDriver, "pre_live_migration", prepare_unless_down)
    monkeypatch.setattr(MachineDriver, "live_migration", fail)
    recovery = site.start_drains()
    site.make_unreliable(source)
    site.await_event(Kind.STRANDED, reason="ports_unplugged", server=direct)
    assert attempts == [direct]
    recovery.stop()
    site.events.clear()
    site.restart(source)
    site.start_drains()
    site.await_event(Kind.STRANDED, reason="ports_unplugged", server=direct)
    assert attempts == [direct]


def rows(cluster, *words):
    status, result = cluster.command(*words)
    assert status == 0, result
    return result


def test_the_drain_and_the_commands_know_the_same_obstacles(open_cluster):  # noqa: F811
    cluster = open_cluster(2, vcpus=4)
    shared, vtpm, ordinary = (cluster.boot(3, host="a") for _ in range(3))
    spared, victim = cluster.boot(0, 2, host="b"), cluster.boot(1, 2, host="b")
    for server in (shared, spared):
        give_share(server)
    give_image_property(vtpm, "hw_tpm_version", "2.0")
    plan = {
        each["server"]: each["outcome"] for each in rows(cluster, "host", "plan", "a")
    }
    assert plan == {
        shared: "stranded",
        vtpm: "stranded",
        ordinary: "evacuated",
        victim: "evicted",
    }

    cluster.start_drains()
    cluster.make_unreliable("a")
    cluster.await_move(ordinary)
    listed = rows(cluster, "server", "list", "--status", "stranded")
    assert {each["server"] for each in listed} == {shared, vtpm}
    for each in listed:
        cluster.await_event(Kind.STRANDED, each["reason"], server=each["server"])


def test_room_list_shows_which_project_keeps_how_much_and_why(open_cluster):  # noqa: F811
    cluster = open_cluster(
        2, {"DEFAULT": {"reclaim_instance_interval": 3600}}, vcpus=16
    )
    alice, bob = Client("alice"), Client("bob")
    small, large = cluster.admin.flavor(0), cluster.admin.flavor(1, 2)
    rescued = [alice.request("server", each) for each in (small, large)]
    resized, shared, deleted, stopped = (bob.request("server", small) for _ in range(4))
    high = bob.request("server", cluster.admin.flavor(2))
    for server in (*rescued, resized, shared, deleted, stopped, high):
        cluster.await_server(server, "ACTIVE")
    give_share(shared)
    for server in (*rescued, high):
        cluster.admin.act(server, "rescue")
    bob.act(resized, "resize", {"flavorRef": large})
    bob.act(stopped, "os-stop")
    bob.call("DELETE", f"/servers/{deleted}")
    for server in (*rescued, resized, stopped, deleted, high):
        cluster.admin.await_idle(server)

    found = rows(cluster, "room", "list")
    assert {(r["project"], r["code"]): (r["servers"], r["vcpus"]) for r in found} == {
        ("alice", "rescued"): (2, 3),
        ("bob", "resized"): (1, 3),
        ("bob", "share"): (1, 1),
        ("bob", "soft-delete"): (1, 1),
    }
    each = rows(cluster, "room", "list", "--servers")
    assert {r["server"] for r in each} == {*rescued, resized, shared, deleted}
