"""A victim comes back with its address, its volumes and its records."""

import contextlib

import pytest
from keystoneauth1.exceptions import Conflict

from tools.labcloud.ceph_profile import ceph
from tools.labcloud.ceph_profile.servers import Kind
from tools.labcloud.client import TASK
from tools.labcloud.linux_guest import records
from tools.labcloud.waiting import until

#: The memory of three servers of the lab's flavors, which each have 192 MiB.
ROOM_OF_THREE = 576


@pytest.fixture
def victims(site):
    found = site.boot_each_kind(0)
    for name in site.hosts:
        site.fill(name)
    return found


def request_their_room(site):
    with contextlib.suppress(Conflict):
        site.admin.add_flavor("large", 3, 1, ROOM_OF_THREE)
    return site.request("large")


def await_eviction(site, victims):
    def shelved():
        return {site.server(e.id)["status"] for e in victims} == {"SHELVED_OFFLOADED"}

    until(shelved, "the victims to be shelved")


def snapshots(site, victims):
    """Their images in Glance, and whatever Ceph holds beside the lab's own images."""
    images = site.admin.call("image", "GET", "/v2/images?visibility=all")["images"]
    ids = {each.id for each in victims}
    public = {each["id"] for each in images if each["visibility"] == "public"}
    stored = set(site.ceph.images(ceph.IMAGES)) - public
    return stored | {each["id"] for each in images if each.get("instance_uuid") in ids}


def await_restore(site, victims, host=None):
    site.await_sound(victims, host)
    until(lambda: not snapshots(site, victims), "their snapshots to go")
    site.await_sound(victims, host)


@pytest.mark.core
def test_victims_are_restored_and_their_snapshots_go(site, victims):
    newcomer = request_their_room(site)
    assert site.await_idle(newcomer)["status"] == "ACTIVE"
    await_eviction(site, victims)
    assert len(snapshots(site, victims)) == 2
    assert all("powering-off" in site.consoles.text(each.id) for each in victims)

    site.free(site.destination.name)
    await_restore(site, victims, site.destination)
    assert [site.boots(each) for each in victims] == [2, 2, 2]


@pytest.mark.parametrize("part", ["cinder", "neutron", "ceph"])
def test_a_service_is_down_during_the_eviction(site, victims, part):
    newcomer = request_their_room(site)
    until(lambda: any(site.server(each.id)[TASK] for each in victims), "a shelve")
    with site.outage(part, at_least=45):
        # The compute API shows no server while Neutron is down.
        defined = site.source.output(["virsh", "list", "--all", "--uuid"])
        assert any(each.id in defined for each in victims)
    site.await_idle(newcomer)
    for each in victims:
        site.await_idle(each.id)
    site.compute("DELETE", f"/servers/{newcomer}")
    await_restore(site, victims)


@pytest.mark.parametrize("part", ["cinder", "neutron", "ceph"])
def test_a_service_is_down_during_the_restore(site, victims, part):
    newcomer = request_their_room(site)
    assert site.await_idle(newcomer)["status"] == "ACTIVE"
    await_eviction(site, victims)
    with site.outage(part, at_least=45):
        site.free(site.destination.name)
    await_restore(site, victims, site.destination)


def test_the_destination_dies_during_the_restore(site, victims):
    assert site.await_idle(request_their_room(site))["status"] == "ACTIVE"
    await_eviction(site, victims)
    with site.ports_held(site.destination):
        site.free(site.destination.name)
        site.await_plugs(site.destination, victims[:1])
        site.kill(site.destination)
    site.free(site.spare.name)
    until(lambda: "ALERT fenced" in site.recovery_log(), "the fence")
    site.revive(site.destination)
    await_restore(site, victims)


def test_a_partly_copied_root_disk_is_not_booted(site):
    victim = site.boot_one(Kind.RBD_ROOT, 0)
    for name in site.hosts:
        site.fill(name)
    assert site.await_idle(site.request("priority-3"))["status"] == "ACTIVE"
    await_eviction(site, [victim])
    # A host copies a snapshot that it cannot read in Ceph.
    pool, disk = victim.rbd_image("vda")
    with site.ceph.restricted(pools=[ceph.VOLUMES, ceph.DISKS]):
        site.free(site.destination.name)
        until(lambda: disk in site.ceph.images(pool), "the copy to begin", pause=0)
        site.kill(site.destination)
    assert site.boots(victim) == 1
    assert snapshots(site, [victim])
    site.ceph.erase(pool, disk, records.area_offset(victim.id), records.AREA)
    site.revive(site.destination)
    await_restore(site, [victim])
