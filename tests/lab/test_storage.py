"""Hosts lose their path to the shared file system, and keep their heartbeats."""

import time

from tests.lab.site import PREFIX
from tools.labcloud.client import HOST
from tools.labcloud.waiting import until

VIRSH = ["virsh", "-c", "qemu:///system"]
TRAIT = PREFIX + "STORAGE_LOST"
TIMEOUT = 60
QUICK = {"uniserver_storage": {"storage_timeout": TIMEOUT}}


def is_lost(site, host):
    return TRAIT in site.admin.traits(host.name)


def cut(site, hosts, servers):
    """Cut the path, and reset the guests, which use their disks only as they boot."""
    for host in hosts:
        host.cut_storage()
    for server in servers:
        # A reset hangs until the file system gives up.
        host = site.hosts[site.server(server)[HOST]]
        host.spawn(f"reset-{server}", [*VIRSH, "reset", server])


def pause_on_errors(host, server):
    """Restart the guest so that each I/O error pauses it, and not only a full disk."""
    xml = host.output([*VIRSH, "dumpxml", "--inactive", server])
    driver = "<driver name='qemu' "
    path = host.home / "guest.xml"
    path.write_text(xml.replace(driver, f"{driver}error_policy='stop' "))
    for command in (["define", path], ["destroy", server], ["start", server]):
        host.run([*VIRSH, *command])


def test_a_host_whose_guests_are_stuck_is_recovered(site):
    site.restart_recovery(QUICK)
    host = site.use("host1", reboot=True)
    (server,) = site.boot(3, host=host.name)
    before, began = site.console(server)[-1], time.monotonic()
    cut(site, [host], [server])
    until(lambda: is_lost(site, host), "the loss to be published", timeout=60)
    noticed = time.monotonic()
    (other,) = site.boot(0)
    assert site.server(other)[HOST] != host.name

    until(lambda: not host.on, "the fence", timeout=300)
    assert time.monotonic() - noticed > TIMEOUT - 5
    until(lambda: site.server(server)[HOST] != host.name, "its evacuation")
    assert site.await_idle(server)["status"] == "ACTIVE"
    until(lambda: before.boots + 1 in {e.boots for e in site.console(server)}, "a boot")
    print(
        f"noticed in {noticed - began:.0f} s, back in {time.monotonic() - began:.0f} s"
    )

    host.boot(local_disks=True)
    host.start_service()
    assert is_lost(site, host)


def test_an_outage_of_all_hosts_only_alerts_and_its_end_resumes_the_guests(site):
    hosts = list(site.hosts.values())
    host = hosts[1]
    servers = plain, owners = site.boot(3, 3, host=host.name)

    def state(server):
        return host.output([*VIRSH, "domstate", "--reason", server]).strip()

    for server in servers:
        pause_on_errors(host, server)
    try:
        cut(site, hosts, servers)
        until(lambda: "[many_lost_store]" in site.recovery_log(), "the alert")
        until(lambda: set(map(state, servers)) == {"paused (I/O error)"}, "the errors")
        site.act(owners, "pause")
        assert site.await_idle(owners)["status"] == "PAUSED"
    finally:
        for each in hosts:
            each.heal()
    until(lambda: site.told(host.name, "resumed"), "a guest to be resumed")
    until(lambda: not any(is_lost(site, each) for each in hosts), "the store")
    until(lambda: owners in "".join(site.told(host.name, "waiting")), "the refusal")
    until(lambda: state(plain).startswith("running"), "the guest to run")
    assert state(owners).startswith("paused")
    assert all(each.on for each in hosts)
