"""With cross_az_attach off, no move takes a server out of its volumes' zone."""

import uuid

import pytest
from oslo_config import cfg

from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases

pytestmark = releases.CELLS


@pytest.fixture
def cluster(open_cluster):
    """Hosts a and b are in the volumes' zone. The far one would be Nova's choice."""
    cluster = open_cluster(0)
    # Only the hosts have the option, and the scheduler learns it from them.
    for name, vcpus in (("a", 4), ("b", 4), ("far", 64)):
        cluster.add(name, {"cinder": {"cross_az_attach": False}}, vcpus=vcpus)
    assert cfg.CONF.cinder.cross_az_attach
    put_in_a_zone(cluster, "far")
    return cluster


def put_in_a_zone(cluster, host):
    body = {"aggregate": {"name": host, "availability_zone": host}}
    made = cluster.admin.call("POST", "/os-aggregates", body)["aggregate"]
    path = f"/os-aggregates/{made['id']}/action"
    cluster.admin.call("POST", path, {"add_host": {"host": host}})


def boot_with_a_volume(cluster, priority=3, **more):
    disk = {"source_type": "volume", "destination_type": "volume", "boot_index": 0}
    disks = [disk | {"uuid": str(uuid.uuid4())}]
    return cluster.boot(
        priority, host="a", imageRef="", block_device_mapping_v2=disks, **more
    )


def test_a_drain_evicts_in_the_zone_and_other_servers_may_leave_it(cluster):
    server, plain = boot_with_a_volume(cluster), cluster.boot(3, host="a")
    victim = cluster.boot(0, vcpus=4, host="b")
    cluster.start_drains()
    cluster.make_unreliable("a")
    assert cluster.await_move(server) == "b"
    assert cluster.await_move(plain) == "far"
    assert cluster.evicted() == {victim}


def test_a_drain_waits_if_the_zone_is_full(cluster):
    server = boot_with_a_volume(cluster)
    cluster.boot(3, vcpus=4, host="b")
    cluster.start_drains()
    cluster.make_unreliable("a")
    cluster.await_event(
        Kind.STRANDED, "zone rule", reason="no_valid_host", server=server
    )
    assert cluster.copies(server) == ["a"]


def test_an_evacuation_and_a_cold_migration_stay_in_the_zone(cluster):
    evacuated, migrated = (
        boot_with_a_volume(cluster),
        boot_with_a_volume(cluster, availability_zone="nova"),
    )
    cluster.admin.act(migrated, "migrate")
    cluster.await_server(migrated, "VERIFY_RESIZE")
    assert cluster.host(migrated) == "b"
    cluster.admin.act(migrated, "confirmResize")
    cluster.await_server(migrated, "ACTIVE")
    cluster.watch()
    cluster.die("a")
    assert cluster.await_evacuation(evacuated) == "b"


def test_an_affinity_group_goes_where_its_member_with_a_volume_can(cluster):
    hints = {"hints": {"group": cluster.group("affinity")}}
    first = cluster.boot(3, host="a", **hints)
    second = boot_with_a_volume(cluster, 2, **hints)
    cluster.start_drains()
    cluster.make_unreliable("a")
    assert [cluster.await_move(each) for each in (first, second)] == ["b", "b"]


def test_a_restore_returns_to_the_zone(cluster):
    victim = boot_with_a_volume(cluster, 0)
    cluster.boot(3, vcpus=4, host="b")
    cluster.set_service("far", status="disabled")
    newcomer = cluster.boot(3, vcpus=4)
    cluster.set_service("far", status="enabled")
    cluster.start_recovery()
    wait_until(lambda: "unshelve" in cluster.actions(victim), "a try")
    wait_until(lambda: cluster.actions(victim).count("unshelve") > 1, "another try")
    assert not cluster.copies(victim)
    cluster.delete(newcomer)
    cluster.await_server(victim, "ACTIVE")
    assert cluster.copies(victim) == ["a"]


def test_without_the_option_a_server_may_leave_its_zone(open_cluster):
    cluster = open_cluster(2)
    put_in_a_zone(cluster, "b")
    server = boot_with_a_volume(cluster)
    cluster.start_drains()
    cluster.make_unreliable("a")
    assert cluster.await_move(server) == "b"
