"""A guest's QEMU dies, its kernel panics, or its watchdog fires."""

import threading

import pytest
from nova import context, objects

from nova_uniserver.compute.guests import restarts
from nova_uniserver.compute.storage.watch import StorageWatch
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.health.guests import GuestEvent
from nova_uniserver.reporting.events import Kind
from tests.functional.guests.qemu import QemuDriver, QemuMachine


def await_restarts(host, server, count=1):
    site = host.site
    wait_until(
        lambda: len(site.events_of(Kind.RESTARTED, server=server)) >= count, "a restart"
    )
    site.await_server(server, "ACTIVE")
    assert site.runs(server)


def await_stop(host, server, starts=0):
    host.site.await_server(server, "SHUTOFF")
    host.await_looks()
    assert host.machine.starts[server] == starts


@pytest.mark.core
def test_three_crashes_are_restarted_and_a_new_service_counts_them(host):
    site, server = host.site, host.boot()
    for count in (1, 2, 3):
        host.machine.kill_qemu(server)
        await_restarts(host, server, count)
    assert host.entries(server) == ["restart_crash"] * 3
    assert site.events_of(Kind.RESTARTED, reason="qemu_died")

    site.restart("a", cleanly=False)
    host.machine.kill_qemu(server)

    await_stop(host, server, starts=3)
    assert len(site.events_of(Kind.GUEST_DOWN, reason="restart_limit")) == 1


def test_a_shutdown_by_the_guest_or_its_owner_is_left_alone(host):
    by_guest, by_owner = host.boot(), host.boot()
    host.machine.shut_down(by_guest)
    host.site.admin.act(by_owner, "os-stop")
    host.await_looks()
    host.sync_power(by_guest)

    for server in (by_guest, by_owner):
        await_stop(host, server)
        assert host.entries(server) == []


def test_a_crash_while_the_service_was_down_is_restarted(host):
    crashed, off, frozen = host.boot(), host.boot(), host.boot()
    host.site.stop(host.machine)
    host.machine.kill_qemu(crashed)
    host.machine.shut_down(off)
    host.machine.frozen.add(frozen)
    host.site.start(host.machine)

    await_restarts(host, crashed)
    await_restarts(host, frozen)
    assert host.machine.starts == {crashed: 1}
    assert host.machine.resets == {frozen: 1}


@pytest.mark.parametrize("up", [False, True], ids=["before_qemu", "after_qemu"])
def test_a_successor_finishes_a_restart_and_repeats_nothing(host, up):
    server = host.boot()
    host.site.stop(host.machine, cleanly=False)
    host.set_task(server, "powering-on")
    if not up:
        host.machine.shut_down(server)
    host.site.start(host.machine)

    await_restarts(host, server)
    assert host.machine.starts[server] == (not up)


def test_a_forced_down_host_waits_and_nova_does_not_stop_the_server(host):
    site, server = host.site, host.boot()
    site.set_service("a", forced_down=True)
    host.machine.kill_qemu(server)
    host.await_looks()
    host.sync_power(server)
    assert not host.machine.starts
    assert site.actions(server) == ["create"]

    site.set_service("a", forced_down=False)
    await_restarts(host, server)


def test_a_server_that_nova_places_elsewhere_is_not_started(host):
    server = host.boot()
    instance = objects.Instance.get_by_uuid(context.get_admin_context(), server)
    instance.host = "b"
    instance.save()
    host.machine.kill_qemu(server)
    host.await_looks()
    assert not host.machine.starts


def test_a_crash_waits_for_the_end_of_a_task_and_alerts(host, monkeypatch):
    monkeypatch.setattr(restarts, "START_TIMEOUT", 1)
    server = host.boot()
    host.set_task(server, "image_uploading")
    host.machine.kill_qemu(server)
    host.site.await_event(Kind.STRANDED, server=server, reason="start_postponed")
    assert not host.machine.starts

    host.set_task(server, None)
    await_restarts(host, server)


@pytest.mark.parametrize("request_", ["stop", "reboot", "delete"])
def test_the_owners_request_wins_a_race_with_a_restart(host, request_, monkeypatch):
    site, server = host.site, host.boot()
    starter, decided, go = host.machine.manager.starter, *_events(2)
    restart = starter.restart
    monkeypatch.setattr(
        starter, "restart", lambda *a: (decided.set(), go.wait(), restart(*a))
    )
    host.machine.kill_qemu(server)
    assert decided.wait(30)

    if request_ == "delete":
        site.delete(server)
    else:
        stop = request_ == "stop"
        site.admin.act(server, *(["os-stop"] if stop else ["reboot", {"type": "HARD"}]))
        site.await_server(server, "SHUTOFF" if stop else "ACTIVE")
    go.set()
    host.await_looks()

    assert host.machine.starts[server] == (request_ == "reboot")
    assert not [each for each in site.events if each.alert]
    assert request_ == "delete" or host.entries(server) == []


def _events(count):
    return [threading.Event() for _ in range(count)]


def test_a_start_that_hangs_delays_no_other(host, monkeypatch):
    slow, other = host.boot(), host.boot()
    power_on, (began, go) = QemuDriver.power_on, _events(2)

    def slowly(driver, context, instance, *args):
        if instance.uuid == slow:
            began.set()
            go.wait()
        power_on(driver, context, instance, *args)

    monkeypatch.setattr(QemuDriver, "power_on", slowly)
    try:
        host.machine.kill_qemu(slow)
        assert began.wait(30)
        host.machine.kill_qemu(other)
        await_restarts(host, other)
    finally:
        go.set()
    await_restarts(host, slow)


def test_a_start_that_fails_is_retried_and_listed_once(host, monkeypatch):
    server, power_on = host.boot(), QemuDriver.power_on

    def fail_once(*args):
        monkeypatch.setattr(QemuDriver, "power_on", power_on)
        raise MemoryError

    monkeypatch.setattr(QemuDriver, "power_on", fail_once)
    host.machine.kill_qemu(server)
    await_restarts(host, server)
    assert host.entries(server) == ["restart_crash"]


@pytest.mark.parametrize("arrived", [False, True])
def test_a_qemu_that_dies_in_a_migration_leaves_one_guest(host, arrived):
    site, machine, server = host.site, host.machine, host.boot()
    other = site.start(QemuMachine("b"))
    machine.restless.add(server)
    site.live_migrate(server, "b")
    wait_until(lambda: server in machine.copying, "the copy")
    if arrived:
        other.guests[server] = type(machine.guests[server])("arrived", 1, server)
    machine.kill_qemu(server)
    host.await_looks()
    machine.calm_down()

    if arrived:
        wait_until(lambda: site.host(server) == "b", "the server to arrive")
        host.await_looks()
        assert not machine.starts
    else:
        await_restarts(host, server)
        assert (site.host(server), site.running_on(server)) == ("a", ["a"])


@pytest.mark.parametrize(
    ("event", "entry", "status"),
    [
        (GuestEvent.PANICKED, "restart_panic", "SHUTOFF"),
        (GuestEvent.WATCHDOG_RESET, "restart_watchdog", "ACTIVE"),
    ],
)
def test_resets_by_libvirt_are_listed_up_to_the_limit(host, event, entry, status):
    site, server = host.site, host.boot()
    for count in (1, 2, 3):
        host.machine.emit(server, event)
        await_restarts(host, server, count)
    for _ in range(1000):
        host.machine.emit(server, event)

    site.await_event(Kind.GUEST_DOWN, reason="restart_limit")
    site.await_server(server, status)
    host.await_looks()
    assert host.entries(server) == [entry] * 3
    assert len(site.events_of(Kind.GUEST_DOWN)) == 1
    assert not host.machine.starts and not host.machine.resets


def test_a_watchdogs_poweroff_is_told_from_a_crash(host):
    specs = {"hw:watchdog_action": "poweroff"}
    fired, crashed, unseen = (host.boot(extra_specs=specs) for _ in range(3))
    host.machine.emit(fired, GuestEvent.WATCHDOG_POWEROFF)
    host.machine.kill_qemu(fired)
    host.machine.kill_qemu(crashed)
    await_restarts(host, crashed)
    await_stop(host, fired)

    host.site.stop(host.machine)
    host.machine.kill_qemu(unseen)
    host.site.start(host.machine)
    await_stop(host, unseen)


def test_an_exempt_server_is_stopped_by_nova_as_usual(open_host):
    host = open_host({"uniserver": {"exempt_flavors": ["pet"]}})
    admin = host.site.admin
    server = admin.request("pet", admin.flavor(2, name="pet"))
    admin.await_idle(server)
    host.machine.kill_qemu(server)

    await_stop(host, server)
    assert host.site.events_of(Kind.REFUSED, server=server, reason="exempt")


@pytest.mark.parametrize(
    ("options", "reported"),
    [
        ({"uniserver": {"dry_run": True}}, 1),
        ({"uniserver_guests": {"restart_crashed": False}}, 0),
    ],
    ids=["dry_run", "switched_off"],
)
def test_without_restarts_a_crash_is_novas_alone(open_host, options, reported):
    host = open_host(options)
    server = host.boot()
    host.machine.kill_qemu(server)
    host.await_looks()
    assert host.site.actions(server) == ["create"]
    assert len(host.site.events_of(Kind.DRY_RUN, reason="qemu_died")) == reported

    host.sync_power(server)
    await_stop(host, server)


@pytest.mark.parametrize("cause", ["crash", "boot"])
def test_no_guest_is_started_while_the_host_lacks_its_storage(host, cause, monkeypatch):
    server = host.boot()
    monkeypatch.setattr(StorageWatch, "lost", True)
    if cause == "crash":
        host.machine.kill_qemu(server)
    else:
        host.machine.lose_guests()
        host.site.restart("a", reboot=True)
    host.await_looks()
    assert not host.machine.starts

    monkeypatch.setattr(StorageWatch, "lost", False)
    await_restarts(host, server)


def test_a_restart_needs_a_new_answer_of_the_storage(host, monkeypatch):
    server, answers = host.boot(), threading.Event()
    storage = host.machine.manager.storage
    monkeypatch.setattr(storage, "answered_since", lambda *_: answers.is_set())
    host.machine.kill_qemu(server)
    host.await_looks(12)
    assert not host.machine.starts

    answers.set()
    await_restarts(host, server)
