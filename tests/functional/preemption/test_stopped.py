"""A victim that did not run comes back stopped."""

import pytest
from nova import exception

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.compat import abilities
from nova_uniserver.demo.client import Client
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import MachineDriver
from tests.functional.preemption.test_killed import kill_after, options  # noqa: F401
from tests.functional.preemption.test_restoring import await_rounds


@pytest.fixture
def starts(monkeypatch):
    """The servers whose guest has been started, once for each time."""
    found = []

    def counting(start):
        def counted(driver, context, instance, *args, **more):
            start(driver, context, instance, *args, **more)
            if instance.uuid in driver.machine.running():
                found.append(instance.uuid)

        return counted

    for name in ("spawn", "power_on", "reboot"):
        monkeypatch.setattr(MachineDriver, name, counting(getattr(MachineDriver, name)))
    return found


def boot_and_stop(site, vcpus=4):
    server = site.boot(0, vcpus)
    site.admin.act(server, "os-stop")
    site.await_server(server, "SHUTOFF")
    return server


def test_a_stopped_server_is_evicted_and_its_guest_does_not_start(small, starts):
    site = small()
    victim = boot_and_stop(site)
    site.start_recovery()
    for _ in range(2):
        newcomer = site.boot(3)
        assert site.status(victim) == "SHELVED_OFFLOADED"
        site.delete(newcomer)
        site.await_server(victim, "SHUTOFF")
    if abilities.CLAIMS:
        assert starts.count(victim) == 1
    assert site.running_on(victim) == ["a"]
    site.await_true_allocations()

    site.admin.act(victim, "os-start")
    site.await_server(victim, "ACTIVE")
    site.delete(site.boot(3))
    site.await_server(victim, "ACTIVE")
    await_rounds(site)
    assert site.runs(victim)


def test_on_a_stock_host_a_successor_stops_it_though_the_first_stop_fails(
    small, monkeypatch
):
    site = small(0)
    site.add("stock", vcpus=4, stock=True)
    victim = boot_and_stop(site)
    site.delete(site.boot(3))
    # What a recovery service leaves behind that is killed after its request.
    Client("uniserver", "service").act(victim, "unshelve")
    site.await_server(victim, "ACTIVE")
    power_off, failures = MachineDriver.power_off, ["libvirt is away"]

    def fail_once(*args, **more):
        if failures:
            raise exception.InstancePowerOffFailure(reason=failures.pop())
        power_off(*args, **more)

    monkeypatch.setattr(MachineDriver, "power_off", fail_once)
    site.start_recovery()
    site.await_server(victim, "SHUTOFF")
    assert not site.runs(victim)


def test_an_owner_who_unshelves_a_stopped_victim_gets_it_running(small):
    site = small()
    victim = boot_and_stop(site)
    site.delete(site.boot(3))
    site.admin.act(victim, "unshelve")
    site.await_server(victim, "ACTIVE")
    site.start_recovery()
    await_rounds(site)
    assert site.runs(victim)


def test_a_server_that_is_started_just_as_it_is_shelved_comes_back_running(
    small, monkeypatch
):
    site = small()
    victim, shelve = boot_and_stop(site), ComputeApi.shelve

    def start_then_shelve(*args):
        site.admin.act(victim, "os-start")
        site.await_server(victim, "ACTIVE")
        shelve(*args)

    monkeypatch.setattr(ComputeApi, "shelve", start_then_shelve)
    site.delete(site.boot(3))
    site.start_recovery()
    site.await_server(victim, "ACTIVE")
    await_rounds(site)
    assert site.runs(victim)


@pytest.mark.parametrize("failure", ["snapshot", "request"])
def test_a_failed_shelve_does_not_start_it(small, starts, monkeypatch, failure):
    site = small(timeout=2)
    victim = boot_and_stop(site)

    def unreachable(*args, **kwargs):
        raise exception.GlanceConnectionFailed(server="glance", reason="down")

    if failure == "snapshot":
        site.machines["a"].bad_disks.add(victim)
    else:
        monkeypatch.setattr(releases.IMAGE_API, "create", unreachable)
    site.start_recovery()
    assert site.refuses(3)
    assert site.evicted() == {victim}
    site.await_server(victim, "SHUTOFF")
    await_rounds(site)
    assert (site.status(victim), starts.count(victim)) == ("SHUTOFF", 1)


@releases.CLAIMS
def test_the_scheduler_is_killed_once_it_has_asked(small, kill_after, starts):  # noqa: F811
    site = small(options=options("first shelve"))
    victim = boot_and_stop(site)
    killed = kill_after("first shelve")
    site.admin.request("newcomer", site.admin.flavor(3, 4))
    assert killed.wait(60)
    site.start_recovery()
    site.await_event(Kind.RESTORING, server=victim)
    site.await_server(victim, "SHUTOFF")
    assert starts.count(victim) == 1


def test_paused_and_suspended_servers_shut_down_cleanly_and_return_stopped(
    small, monkeypatch
):
    site = small()
    paused, suspended = site.fill("a", 0, 0)
    for server, action in ((paused, "pause"), (suspended, "suspend")):
        site.admin.act(server, action)
        site.admin.await_idle(server)
    calls = []
    monkeypatch.setattr(MachineDriver, "unpause", lambda _, it: calls.append(it.uuid))
    monkeypatch.setattr(
        MachineDriver, "resume", lambda _, __, it, *rest: calls.append(it.uuid)
    )
    site.delete(site.boot(3, vcpus=4))
    assert sorted(calls) == sorted([paused, suspended])
    site.start_recovery()
    for server in (paused, suspended):
        site.await_server(server, "SHUTOFF")


def test_a_paused_server_whose_shelve_fails_ends_stopped(small):
    site = small()
    (victim,) = site.fill("a", 0, vcpus=4)
    site.admin.act(victim, "pause")
    site.await_server(victim, "PAUSED")
    site.machines["a"].bad_disks.add(victim)
    site.start_recovery()
    assert site.refuses(3)
    site.await_server(victim, "SHUTOFF")
    wait_until(lambda: not site.runs(victim), "its guest to be off")
