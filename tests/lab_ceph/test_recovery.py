"""A dead host's servers come back with their addresses, volumes and records."""

import json

import pytest

from tools.labcloud.ceph_profile.servers import Kind
from tools.labcloud.client import HOST
from tools.labcloud.waiting import until


def kill_source(site):
    site.disable(site.spare)
    site.kill(site.source)


def lock_holders(site, server, disk):
    image = "/".join(server.rbd_image(disk))
    locks = json.loads(
        site.control.output(["rbd", "lock", "ls", "--format=json", image])
    )
    return {each["address"].partition(":")[0] for each in locks}


@pytest.mark.core
def test_servers_outlive_their_host_and_its_locks_and_can_migrate_back(site, servers):
    boots = [site.boots(each) for each in servers]
    disks = [(server, disk) for server in servers for disk in server.disks]
    kill_source(site)
    assert all(
        lock_holders(site, *each) == {site.source.storage_address} for each in disks
    )

    site.await_sound(servers, site.destination)
    assert all(
        lock_holders(site, *each) == {site.destination.storage_address}
        for each in disks
    )

    site.revive(site.source)
    site.source.repair()
    site.await_state(site.source.name, "Reliable")
    site.await_sound(servers, site.destination)
    for each in servers:
        move = {"host": site.source.name, "block_migration": "auto"}
        site.act(each.id, "os-migrateLive", move)
    site.await_sound(servers, site.source)
    assert [site.boots(each) - 1 for each in servers] == boots


@pytest.mark.parametrize("part", ["cinder", "neutron", "ceph"])
def test_a_service_is_down_during_the_evacuation(site, servers, part):
    # Longer than the five attempts would take.
    with site.outage(part, at_least=200):
        kill_source(site)
        until(lambda: "ALERT fenced" in site.recovery_log(), "the fence")
    site.await_sound(servers, site.destination)
    site.revive(site.source)
    site.await_sound(servers, site.destination)


def test_the_destination_dies_during_the_evacuation(site, servers):
    with site.ports_held(site.destination):
        kill_source(site)
        site.await_plugs(site.destination, servers)
        site.enable(site.spare)
        site.kill(site.destination)
    site.await_sound(servers, site.spare)
    site.revive(site.source)
    site.revive(site.destination)
    site.await_sound(servers, site.spare)


def test_the_spawn_fails_and_the_servers_start_on_their_old_host(site, servers):
    earlier = site.migration_counts(servers)
    site.restart(site.destination.name, {"DEFAULT": {"vif_plugging_timeout": 10}})
    with site.ports_held(site.destination):
        kill_source(site)
        site.await_plugs(site.destination, servers)
        site.disable(site.destination)
        site.await_failed_moves(servers, earlier)
    site.revive(site.source)
    site.await_sound(servers, site.source)


@pytest.mark.parametrize("action", ["pause", "suspend"])
def test_a_server_that_was_not_running_is_recovered(site, servers, action):
    for each in servers:
        site.act(each.id, action)
    for each in servers:
        assert site.await_idle(each.id)["status"] in ("PAUSED", "SUSPENDED")
    boots = [site.boots(each) for each in servers]
    kill_source(site)

    def has_arrived(server):
        found = site.server(server.id)
        return (found[HOST], found["status"]) == (site.destination.name, "SHUTOFF")

    until(lambda: all(map(has_arrived, servers)), "them to arrive, and to stay off")
    site.revive(site.source)
    assert not site.source.output(["virsh", "list", "--all", "--uuid"]).split()
    assert [site.boots(each) for each in servers] == boots
    for each in servers:
        site.await_idle(each.id)
        site.act(each.id, "os-start")
    site.await_sound(servers, site.destination)


def test_a_server_that_was_off_stays_off(site):
    stopped = site.boot_one(Kind.ATTACHED_VOLUME, 3)
    running = site.boot_one(Kind.RBD_ROOT, 0)
    site.act(stopped.id, "os-stop")
    assert site.await_idle(stopped.id)["status"] == "SHUTOFF"
    assert "powering-off" in site.consoles.text(stopped.id)
    kill_source(site)
    site.await_sound([running], site.destination)
    site.revive(site.source)

    found = site.await_idle(stopped.id)
    assert (found["status"], found[HOST]) == ("SHUTOFF", site.source.name)
    assert site.boots(stopped) == 1
    site.source.repair()
    site.await_state(site.source.name, "Reliable")
    site.act(stopped.id, "os-start")
    site.await_sound([stopped], site.source)
