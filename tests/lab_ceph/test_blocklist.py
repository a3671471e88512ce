"""A host whose BMC has failed with it is blocklisted in Ceph until it has rebooted."""

import json

import pytest

from nova_uniserver.cloud.marks.aggregate import NAME
from tools.labcloud.ceph_profile.servers import Kind
from tools.labcloud.client import HOST
from tools.labcloud.waiting import until


def blocked(site, host):
    dump = json.loads(site.control.output(["ceph", "osd", "dump", "--format=json"]))
    return f"{host.storage_address}:0/0" in dump["blocklist"]


def await_trust(site, host):
    """Wait until the recovery service trusts both the BMC and the address in Ceph."""

    def trusted():
        found = site.compute("GET", "/os-aggregates")["aggregates"]
        (marks,) = (each["metadata"] for each in found if each["name"] == NAME)
        return len(json.loads(marks[f"uniserver:trust:{host.name}"])["devices"]) == 2

    until(trusted, f"trust in the devices of {host.name}")


@pytest.mark.core
def test_servers_outlive_a_host_that_dies_with_its_bmc(site, servers):
    source = site.use(site.source.name)
    deleted = site.boot_one(Kind.RBD_ROOT, 0)
    await_trust(site, source)
    site.disable(site.spare)
    source.kill_with_bmc()
    site.await_sound([*servers, deleted], site.destination)
    assert blocked(site, source)

    # For a deleted server, Nova's clean-up calls Ceph, which refuses this host.
    site.delete([deleted])
    until(lambda: not site.running_on(deleted.id), "the server to be deleted")
    site.revive(source)
    assert not blocked(site, source)
    assert not source.output(["virsh", "list", "--all", "--uuid"]).split()

    source.repair()
    site.await_state(source.name, "Reliable")
    move = {"host": source.name, "block_migration": "auto"}
    site.act(servers[0].id, "os-migrateLive", move)
    site.await_sound(servers[:1], source)


def test_a_host_that_was_only_cut_off_cannot_write_until_it_has_rebooted(site):
    source = site.use(site.source.name)
    server = site.boot_one(Kind.ATTACHED_VOLUME, 3)
    # Its old QEMU lives on beside the new one. Only its records on the disks count.
    site.watched.discard(server.id)
    await_trust(site, source)
    site.disable(site.spare)
    source.bmc.dead.touch()
    source.cut()
    until(
        lambda: site.server(server.id)[HOST] == site.destination.name,
        "the evacuation",
        timeout=420,
    )
    until(lambda: site.boots(server) == 2, "the new guest to write")

    source.heal()
    until(lambda: "[still_blocklisted]" in site.recovery_log(), "the host's return")
    assert server.id in source.guests()
    assert blocked(site, source)
    acknowledged = site.consoles.acknowledged(server.id)
    assert not site.checks.lost_records(server, acknowledged)

    source.kill()
    site.revive(source)
    assert not blocked(site, source)
    assert site.running_on(server.id) == [site.destination.name]
    acknowledged = site.consoles.acknowledged(server.id)
    assert not site.checks.lost_records(server, acknowledged)
