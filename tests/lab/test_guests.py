"""A guest's QEMU is killed, with real libvirt and QEMU."""

import contextlib

from keystoneauth1.exceptions import NotFound

from tools.labcloud.client import HOST, TASK
from tools.labcloud.host import SERVICE
from tools.labcloud.waiting import until


def entries(site, server):
    """The server's actions after its boot, oldest first."""
    found = site.compute("GET", f"/servers/{server}/os-instance-actions")
    return [each["action"] for each in reversed(found["instanceActions"])][1:]


def await_boot(site, server, boots, host):
    def booted():
        # As in any hard reboot, the domain is undefined for a moment.
        with contextlib.suppress(NotFound):
            return boots in {each.boots for each in site.console(server)}

    until(booted, "its boot")
    found = site.await_idle(server)
    assert (found["status"], found[HOST]) == ("ACTIVE", host.name)
    assert site.running_on(server) == [host.name]


def await_stop(site, server):
    def stopped():
        found = site.server(server)
        return (found["status"], found[TASK]) == ("SHUTOFF", None)

    until(stopped, "the server to be stopped")
    assert site.running_on(server) == []


def test_a_killed_qemu_is_restarted_three_times_whatever_was_down(site):
    host = site.use("host1")
    server, off = site.boot(2, 2, host=host.name)

    host.kill_guest(server)
    host.power_off_guest(off)
    await_boot(site, server, 2, host)
    # Nova's event for the killed QEMU is due by now too.
    await_stop(site, off)

    host.stop(SERVICE, cleanly=False)
    host.kill_guest(server)
    host.start_service()
    await_boot(site, server, 3, host)

    host.stop("libvirtd", cleanly=False)
    host.kill_guest(server)
    host.spawn("libvirtd", ["libvirtd", "--listen"])
    until(lambda: len(entries(site, server)) == 3, "the third restart")
    site.await_idle(server)
    await_boot(site, server, 4, host)

    host.kill_guest(server)
    await_stop(site, server)
    assert entries(site, server) == ["uniserver_restart_crash"] * 3 + ["stop"]
    assert entries(site, off) == ["stop"]
    (alert,) = site.told(host.name, "guest_down")
    assert alert.endswith("[restart_limit]")


def test_a_server_whose_qemu_dies_in_a_migration_is_restarted_on_its_source(site):
    host = site.use("host1")
    site.restart(host.name, {"libvirt": {"live_migration_bandwidth": 1}})
    (server,) = site.boot(2, host=host.name)
    site.act(server, "os-migrateLive", {"host": "host2", "block_migration": "auto"})
    until(lambda: server in site.hosts["host2"].guests(), "the copy")

    host.kill_guest(server)

    until(lambda: "uniserver_restart_crash" in entries(site, server), "its restart")
    site.await_idle(server)
    await_boot(site, server, 2, host)
    assert server not in site.consumers("host2")


def test_a_guest_with_the_panic_device_reboots_on_a_host_with_stock_nova(site):
    stock = site.use("host2")
    site.restart(stock.name, stock=True)
    (server,) = site.boot(2, host="host1")
    before = site.console(server)[-1]
    site.act(server, "os-migrateLive", {"host": stock.name, "block_migration": "auto"})
    site.await_rescue(server, "host1", before)

    stock.panic_guest(server)

    await_boot(site, server, 2, stock)
    assert entries(site, server) == ["live-migration"]


def test_a_watch_that_is_set_later_resets_a_hung_guest(site):
    host = site.use("host1")
    site.restart(host.name, {"uniserver_guests": {"boot_time": 10}})
    (server,) = site.boot(2, host=host.name)
    watch = {"uniserver:watch": "output", "uniserver:watch_timeout": "10"}
    site.compute("POST", f"/servers/{server}/metadata", {"metadata": watch})

    host.hang_guest(server)

    await_boot(site, server, 2, host)
    assert entries(site, server) == ["uniserver_restart_hang_output"]
