"""A host shuts itself down when the load falls, and its BMC wakes it for a failure."""

import pytest

from tools.labcloud.client import HOST
from tools.labcloud.host import SERVICE
from tools.labcloud.waiting import until

OPTIONS = {
    "uniserver_power": {"enabled": True, "interval": 2, "smoothing_time": 2},
    # No reserve, so the dead host's server has no room but on the parked host.
    "uniserver_capacity": {"host_failures": 0},
    "uniserver_evacuation": {"retry_interval": 3, "max_retry_interval": 10},
}


def aggregates(site):
    return site.compute("GET", "/os-aggregates")["aggregates"]


def marks(site, kind):
    """The marks of this kind, by host."""
    start = f"uniserver:{kind}:"
    return {
        key.removeprefix(start): value
        for each in aggregates(site)
        for key, value in each["metadata"].items()
        if key.startswith(start)
    }


def boot_id(host):
    return host.output(["cat", "/proc/sys/kernel/random/boot_id"])


@pytest.fixture
def large_flavor(site):
    """No two servers of this flavor fit on one host. Their disks are sparse."""
    path = f"/resource_providers/{site.admin.provider('host1')}/inventories/DISK_GB"
    disk = site.admin.call("placement", "GET", path)
    room = (disk["total"] - disk["reserved"]) * disk["allocation_ratio"]
    site.admin.add_flavor("priority-large", 3, 1, 64, disk=int(0.55 * room))
    yield
    site.compute("DELETE", "/flavors/priority-large")


@pytest.fixture
def unpark(site):
    """Afterwards turn parking off, and start each host that it has left off."""

    def is_over():
        left = marks(site, "parking")
        for host in map(site.use, left):
            with host.switching():
                if not host.on:
                    host.boot()
                if not host.service_pid(SERVICE):
                    host.start_service()
        return not left

    before = {each["id"] for each in aggregates(site)}
    yield
    site.restart_recovery({})
    until(is_over, "the marks of parking to go")
    for each in aggregates(site):
        if each["name"] == "uniserver-power" and each["id"] not in before:
            site.compute("DELETE", f"/os-aggregates/{each['id']}")


@pytest.mark.usefixtures("large_flavor", "unpark")
def test_a_host_is_parked_as_the_load_falls_and_takes_a_dead_hosts_server(site):
    doomed, spare = site.use("host1"), site.use("host3")
    server, other, surplus = (site.boot("large", host=h)[0] for h in site.hosts)
    before, first_boot = site.console(server)[-1], boot_id(spare)
    cuts, wakes = spare.bmc.cuts(), len(spare.bmc.wakes())
    site.restart_recovery(OPTIONS)
    until(site.control.active_recovery, "an active recovery service")
    assert not marks(site, "parking")

    site.compute("DELETE", f"/servers/{surplus}")
    until(lambda: '"parked"' in marks(site, "parking").get("host3", ""), "its parking")
    assert spare.parked
    assert spare.bmc.power() == "Off"
    assert [name for name, host in site.hosts.items() if not host.on] == ["host3"]

    doomed.kill()
    until(lambda: site.server(server)[HOST] == "host3", "its evacuation to host3")
    assert site.await_idle(server)["status"] == "ACTIVE"
    until(
        lambda: before.boots + 1 in {e.boots for e in site.console(server)}, "a count"
    )
    assert (site.running_on(server), site.running_on(other)) == (["host3"], ["host2"])
    assert len(spare.bmc.wakes()) == wakes + 1
    assert boot_id(spare) not in (None, first_boot)
    # Its shutdown has passed neither for a failure nor for a crash.
    assert spare.bmc.cuts() == cuts
    assert not site.admin.service("host3")["forced_down"]
    assert site.state("host3") == "Reliable"
    assert not site.recovery_told("parking_failed")
    until(lambda: not site.consumers("host1"), "its old allocation to go")
