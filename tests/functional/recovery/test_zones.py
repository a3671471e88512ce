"""With cross_az_attach off, no move takes a server out of its volumes' zone."""

import uuid

import pytest
from oslo_config import cfg

from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases

pytestmark = releases.CELLS


@pytest.fixture
def ward(open_ward):
    """Hosts a and b are in the volumes' zone. The far one would be Nova's choice."""
    ward = open_ward(0)
    # Only the hosts have the option, and the scheduler learns it from them.
    for name, vcpus in (("a", 4), ("b", 4), ("far", 64)):
        ward.add(name, {"cinder": {"cross_az_attach": False}}, vcpus=vcpus)
    assert cfg.CONF.cinder.cross_az_attach
    put_in_a_zone(ward, "far")
    return ward


def put_in_a_zone(ward, host):
    body = {"aggregate": {"name": host, "availability_zone": host}}
    made = ward.admin.call("POST", "/os-aggregates", body)["aggregate"]
    path = f"/os-aggregates/{made['id']}/action"
    ward.admin.call("POST", path, {"add_host": {"host": host}})


def boot_with_a_volume(ward, priority=3, **more):
    disk = {"source_type": "volume", "destination_type": "volume", "boot_index": 0}
    disks = [disk | {"uuid": str(uuid.uuid4())}]
    return ward.boot(
        priority, host="a", imageRef="", block_device_mapping_v2=disks, **more
    )


def test_a_drain_evicts_in_the_zone_and_other_servers_may_leave_it(ward):
    server, plain = boot_with_a_volume(ward), ward.boot(3, host="a")
    victim = ward.boot(0, vcpus=4, host="b")
    ward.start_drains()
    ward.make_unreliable("a")
    assert ward.await_move(server) == "b"
    assert ward.await_move(plain) == "far"
    assert ward.evicted() == {victim}


def test_a_drain_waits_if_the_zone_is_full(ward):
    server = boot_with_a_volume(ward)
    ward.boot(3, vcpus=4, host="b")
    ward.start_drains()
    ward.make_unreliable("a")
    ward.await_event(Kind.STRANDED, "zone rule", reason="no_valid_host", server=server)
    assert ward.copies(server) == ["a"]


def test_an_evacuation_and_a_cold_migration_stay_in_the_zone(ward):
    evacuated, migrated = (
        boot_with_a_volume(ward),
        boot_with_a_volume(ward, availability_zone="nova"),
    )
    ward.admin.act(migrated, "migrate")
    ward.await_server(migrated, "VERIFY_RESIZE")
    assert ward.host(migrated) == "b"
    ward.admin.act(migrated, "confirmResize")
    ward.await_server(migrated, "ACTIVE")
    ward.watch()
    ward.die("a")
    assert ward.await_rescue(evacuated) == "b"


def test_an_affinity_group_goes_where_its_member_with_a_volume_can(ward):
    hints = {"hints": {"group": ward.group("affinity")}}
    first = ward.boot(3, host="a", **hints)
    second = boot_with_a_volume(ward, 2, **hints)
    ward.start_drains()
    ward.make_unreliable("a")
    assert [ward.await_move(each) for each in (first, second)] == ["b", "b"]


def test_a_restore_returns_to_the_zone(ward):
    victim = boot_with_a_volume(ward, 0)
    ward.boot(3, vcpus=4, host="b")
    ward.set_service("far", status="disabled")
    newcomer = ward.boot(3, vcpus=4)
    ward.set_service("far", status="enabled")
    ward.start_recovery()
    wait_until(lambda: "unshelve" in ward.actions(victim), "a try")
    wait_until(lambda: ward.actions(victim).count("unshelve") > 1, "another try")
    assert not ward.copies(victim)
    ward.delete(newcomer)
    ward.await_server(victim, "ACTIVE")
    assert ward.copies(victim) == ["a"]


def test_without_the_option_a_server_may_leave_its_zone(open_ward):
    ward = open_ward(2)
    put_in_a_zone(ward, "b")
    server = boot_with_a_volume(ward)
    ward.start_drains()
    ward.make_unreliable("a")
    assert ward.await_move(server) == "b"
