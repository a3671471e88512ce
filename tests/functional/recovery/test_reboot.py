"""A host boots again, and starts the servers that were running on it."""

import threading

import pytest
from nova import context, objects
from nova.compute import power_state

from nova_uniserver.compute.health import state_file
from nova_uniserver.demo.client import TASK
from nova_uniserver.demo.machine import MachineDriver
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind

RESUMING = {"DEFAULT": {"resume_guests_state_on_host_boot": True}}


class Killed(BaseException):
    """No handler catches it, so nothing is tidied up."""


@pytest.fixture
def ward(open_ward):
    return open_ward(1)


def before_each_start(monkeypatch, step):
    """Call the step with the server's id, before its guest is started."""
    power_on = MachineDriver.power_on

    def preceded(driver, context, instance, *args, **more):
        step(instance.uuid)
        power_on(driver, context, instance, *args, **more)

    monkeypatch.setattr(MachineDriver, "power_on", preceded)


def reboot(ward, options=None):
    machine = ward.machines["a"]
    ward.die("a")
    machine.boot()
    ward.start(machine, options)


@pytest.mark.core
@pytest.mark.parametrize("options", [{}, RESUMING], ids=["default", "resuming"])
def test_those_that_ran_start_by_priority(open_ward, monkeypatch, options):
    ward, started = open_ward(1, options), []
    low, top, middle, stopped, halted = ward.fill("a", 0, 3, 1, 3, 3, vcpus=1)
    ward.admin.act(stopped, "os-stop")
    ward.await_server(stopped, "SHUTOFF")
    ward.edit(halted, power_state=power_state.SHUTDOWN)
    ward.edit(top, task_state="image_uploading")
    before_each_start(monkeypatch, started.append)

    reboot(ward)
    assert started == [top, middle, low]
    for server in started:
        found = ward.admin.server(server)
        assert (found["status"], found[TASK]) == ("ACTIVE", None)


def test_only_a_boot_starts_a_guest_and_not_in_a_dry_run(ward):
    server, machine = ward.boot(3, host="a"), ward.machines["a"]
    machine.lose_guests()
    ward.restart("a", cleanly=False)
    assert not ward.copies(server)

    reboot(ward, {"uniserver": {"dry_run": True}})
    assert not ward.copies(server)


@pytest.mark.parametrize("options", [{}, RESUMING], ids=["default", "resuming"])
def test_a_guest_that_a_failed_migration_has_taken_away_is_not_started(
    open_ward, options
):
    ward = open_ward(2, options)
    server, (source, destination) = ward.boot(3, host="a"), ward.machines.values()
    source.restless.add(server)
    ward.live_migrate(server)
    wait_until(lambda: server in source.copying, "the copy to begin")
    source.end_migration(server, completed=False)
    ward.await_status(server, "cancelled")
    ward.await_server(server, "ACTIVE")
    destination.guests[server] = source.guests.pop(server)
    reboot(ward)
    assert ward.copies(server) == ["b"]
    assert ward.told(Kind.STRANDED, reason="may_run_elsewhere", server=server)


def test_a_lost_state_file_leaves_no_server_down(ward):
    (server, halted), machine = ward.fill("a", 3, 3), ward.machines["a"]
    path = state_file.location(ward.directory, "a")
    # While any guest runs, the host has not booted.
    machine.guests[halted].state = power_state.SHUTDOWN
    ward.stop(machine)
    path.unlink()
    ward.start(machine)
    assert machine.running() == {server}

    ward.die("a")
    path.write_text("{")
    machine.boot()
    ward.start(machine)
    assert server in machine.running()


def test_a_successor_starts_the_rest(ward, monkeypatch):
    servers, machine, started = ward.fill("a", 3, 2, 1), ward.machines["a"], []
    deaths = [Killed]

    def die_at_the_second(server):
        if server == servers[1] and deaths:
            raise deaths.pop()
        started.append(server)

    before_each_start(monkeypatch, die_at_the_second)
    with pytest.raises(Killed):
        reboot(ward)
    state_file.location(ward.directory, "a").unlink()
    ward.start(machine)
    assert started == servers
    assert ward.admin.idle()


def test_a_guest_that_cannot_start_is_left_for_its_owner_to_start(
    open_ward, monkeypatch
):
    ward = open_ward(1, {"uniserver": {"poll_interval": 0.05}})
    locked, late, plain = ward.fill("a", 3, 2, 1)
    failures = {locked: 100, late: 1}

    def fail(server):
        if failures.get(server):
            failures[server] -= 1
            raise PermissionError("no key")

    before_each_start(monkeypatch, fail)
    reboot(ward)
    assert ward.copies(plain)
    ward.await_event(Kind.STRANDED, "no key", reason="start_failed", server=locked)
    ward.await_server(late, "ACTIVE")
    ward.await_server(locked, "SHUTOFF")
    assert ward.copies(late)

    failures.clear()
    ward.admin.act(locked, "os-start")
    ward.await_server(locked, "ACTIVE")


def test_a_start_that_hangs_stops_neither_heartbeats_nor_the_others(ward, monkeypatch):
    slow, other = ward.fill("a", 3, 1)
    reached, go_on, stamps = threading.Event(), threading.Event(), set()

    def hang(server):
        if server == slow:
            reached.set()
            go_on.wait(60)

    before_each_start(monkeypatch, hang)
    ward.die("a")
    ward.power_on("a")
    assert reached.wait(60)
    wait_until(
        lambda: stamps.add(ward.service("a")["updated_at"]) or len(stamps) > 2, "beats"
    )
    monkeypatch.setattr("nova_uniserver.compute.guests.boot.START_TIMEOUT", 0)
    wait_until(lambda: ward.copies(other), "the other to start")
    assert not ward.copies(slow)
    go_on.set()
    ward.await_server(slow, "ACTIVE")
    ward.await_rejoined("a")


def test_it_is_forced_down_between_two_starts(open_ward, monkeypatch):
    ward = open_ward(2)
    first, taken, last = ward.fill("a", 3, 2, 1)
    reached = threading.Event()

    def force_down(server):
        if server == first:
            ward.set_service("a", forced_down=True)
            ward.admin.act(taken, "evacuate", {})
            reached.set()

    before_each_start(monkeypatch, force_down)
    ward.die("a")
    ward.power_on("a")
    assert reached.wait(60)
    ward.await_event(Kind.HELD, host="a")
    ward.await_status(taken, "completed")
    assert not ward.copies(last)

    ward.set_service("a", forced_down=False)
    ward.await_rejoined("a")
    assert ward.machines["a"].running() == {first, last}
    assert ward.copies(taken) == ["b"]


def test_a_guest_whose_evacuation_begins_during_its_start_is_switched_off(
    ward, monkeypatch
):
    server = ward.boot(3, host="a")
    before_each_start(monkeypatch, lambda _: ward.edit(server, task_state="rebuilding"))
    reboot(ward)
    assert ward.told(Kind.REFUSED, reason="evacuating", server=server)
    assert not ward.copies(server)


def test_nova_does_not_take_a_server_that_awaits_its_start_for_stopped(ward):
    server, admin = ward.boot(3, host="a"), context.get_admin_context()
    # A request that waits in the queue.
    ward.edit(server, task_state="updating_password")
    reboot(ward, {"uniserver": {"poll_interval": 2}})
    assert not ward.copies(server)

    ward.edit(server, task_state=None)
    instance = objects.Instance.get_by_uuid(admin, server)
    ward.machines["a"].manager._query_driver_power_state_and_sync(admin, instance)
    wait_until(lambda: ward.copies(server), "its start")
    assert "stop" not in ward.actions(server)
