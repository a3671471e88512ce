"""A host boots again, and starts the servers that were running on it."""

import threading

import oslo_messaging
import pytest
from nova import context, objects
from nova.compute import power_state
from nova.scheduler import rpcapi

from nova_uniserver.cloud import marks
from nova_uniserver.compute.health import state_file
from nova_uniserver.demo import endpoints
from nova_uniserver.demo.client import TASK, Client
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional.machine import MachineDriver

RESUMING = {"DEFAULT": {"resume_guests_state_on_host_boot": True}}


class Killed(BaseException):
    """No handler catches it, so nothing is tidied up."""


@pytest.fixture
def cluster(open_cluster):
    return open_cluster(1)


def before_each_start(monkeypatch, step):
    """Call the step with the server's id, before its guest is started."""
    power_on = MachineDriver.power_on

    def preceded(driver, context, instance, *args, **more):
        step(instance.uuid)
        power_on(driver, context, instance, *args, **more)

    monkeypatch.setattr(MachineDriver, "power_on", preceded)


def reboot(cluster, options=None):
    machine = cluster.machines["a"]
    cluster.die("a")
    machine.boot()
    cluster.start(machine, options)


@pytest.mark.core
@pytest.mark.parametrize("options", [{}, RESUMING], ids=["default", "resuming"])
def test_those_that_ran_start_by_priority(open_cluster, monkeypatch, options):
    cluster, started = open_cluster(1, options), []
    low, top, middle, stopped, halted = cluster.fill("a", 0, 3, 1, 3, 3, vcpus=1)
    cluster.admin.act(stopped, "os-stop")
    cluster.await_server(stopped, "SHUTOFF")
    cluster.edit(halted, power_state=power_state.SHUTDOWN)
    cluster.edit(top, task_state="image_uploading")
    before_each_start(monkeypatch, started.append)

    reboot(cluster)
    assert started == [top, middle, low]
    for server in started:
        found = cluster.admin.server(server)
        assert (found["status"], found[TASK]) == ("ACTIVE", None)


def test_only_a_boot_starts_a_guest_and_not_in_a_dry_run(cluster):
    server, machine = cluster.boot(3, host="a"), cluster.machines["a"]
    machine.lose_guests()
    cluster.restart("a", cleanly=False)
    assert not cluster.copies(server)

    reboot(cluster, {"uniserver": {"dry_run": True}})
    assert not cluster.copies(server)


@pytest.mark.parametrize("options", [{}, RESUMING], ids=["default", "resuming"])
def test_a_guest_that_a_failed_migration_has_taken_away_is_not_started(
    open_cluster, options
):
    cluster = open_cluster(2, options)
    server, (source, destination) = cluster.boot(3, host="a"), cluster.machines.values()
    source.restless.add(server)
    cluster.live_migrate(server)
    wait_until(lambda: server in source.copying, "the copy to begin")
    source.end_migration(server, completed=False)
    cluster.await_status(server, "cancelled")
    cluster.await_server(server, "ACTIVE")
    destination.guests[server] = source.guests.pop(server)
    reboot(cluster)
    assert cluster.copies(server) == ["b"]
    assert cluster.events_of(Kind.STRANDED, reason="may_run_elsewhere", server=server)


@pytest.mark.parametrize("ours", [True, False])
def test_only_an_error_from_our_own_request_keeps_no_guest_off(
    cluster, monkeypatch, ours
):
    def time_out(*args, **more):
        raise oslo_messaging.MessagingTimeout("no reply")

    server = cluster.boot(3, host="a")
    name = {"name": marks.user_class(endpoints.SERVICE_USER)}
    cluster.admin.placement.call("POST", "/resource_classes", name)
    monkeypatch.setattr(rpcapi.SchedulerAPI, "select_destinations", time_out)
    user = Client(endpoints.SERVICE_USER) if ours else cluster.admin
    user.act(server, "os-migrateLive", {"host": None, "block_migration": "auto"})
    cluster.await_status(server, "error")
    cluster.await_server(server, "ERROR")
    reboot(cluster)
    cluster.await_server(server, "ACTIVE" if ours else "ERROR")
    assert cluster.runs(server) == ours


def test_a_lost_state_file_leaves_no_server_down(cluster):
    (server, halted), machine = cluster.fill("a", 3, 3), cluster.machines["a"]
    path = state_file.location(cluster.directory, "a")
    # While any guest runs, the host has not booted.
    machine.guests[halted].state = power_state.SHUTDOWN
    cluster.stop(machine)
    path.unlink()
    cluster.start(machine)
    assert machine.running() == {server}

    cluster.die("a")
    path.write_text("{")
    machine.boot()
    cluster.start(machine)
    assert server in machine.running()


def test_a_successor_starts_the_rest(cluster, monkeypatch):
    servers, machine, started = cluster.fill("a", 3, 2, 1), cluster.machines["a"], []
    deaths = [Killed]

    def die_at_the_second(server):
        if server == servers[1] and deaths:
            raise deaths.pop()
        started.append(server)

    before_each_start(monkeypatch, die_at_the_second)
    with pytest.raises(Killed):
        reboot(cluster)
    state_file.location(cluster.directory, "a").unlink()
    cluster.start(machine)
    assert started == servers
    assert cluster.admin.idle()


def test_a_guest_that_cannot_start_is_left_for_its_owner_to_start(
    open_cluster, monkeypatch
):
    cluster = open_cluster(1, {"uniserver": {"poll_interval": 0.05}})
    locked, late, plain = cluster.fill("a", 3, 2, 1)
    failures = {locked: 100, late: 1}

    def fail(server):
        if failures.get(server):
            failures[server] -= 1
            raise PermissionError("no key")

    before_each_start(monkeypatch, fail)
    reboot(cluster)
    assert cluster.copies(plain)
    cluster.await_event(Kind.STRANDED, "no key", reason="start_failed", server=locked)
    cluster.await_server(late, "ACTIVE")
    cluster.await_server(locked, "SHUTOFF")
    assert cluster.copies(late)

    failures.clear()
    cluster.admin.act(locked, "os-start")
    cluster.await_server(locked, "ACTIVE")


def test_a_start_that_hangs_stops_neither_heartbeats_nor_the_others(
    cluster, monkeypatch
):
    slow, other = cluster.fill("a", 3, 1)
    reached, go_on, stamps = threading.Event(), threading.Event(), set()

    def hang(server):
        if server == slow:
            reached.set()
            go_on.wait(60)

    before_each_start(monkeypatch, hang)
    cluster.die("a")
    cluster.power_on("a")
    assert reached.wait(60)
    wait_until(
        lambda: stamps.add(cluster.service("a")["updated_at"]) or len(stamps) > 2,
        "beats",
    )
    monkeypatch.setattr("nova_uniserver.compute.guests.boot.START_TIMEOUT", 0)
    wait_until(lambda: cluster.copies(other), "the other to start")
    assert not cluster.copies(slow)
    go_on.set()
    cluster.await_server(slow, "ACTIVE")
    cluster.await_rejoined("a")


def test_it_is_forced_down_between_two_starts(open_cluster, monkeypatch):
    cluster = open_cluster(2)
    first, taken, last = cluster.fill("a", 3, 2, 1)
    reached = threading.Event()

    def force_down(server):
        if server == first:
            cluster.set_service("a", forced_down=True)
            cluster.admin.act(taken, "evacuate", {})
            reached.set()

    before_each_start(monkeypatch, force_down)
    cluster.die("a")
    cluster.power_on("a")
    assert reached.wait(60)
    cluster.await_event(Kind.HELD, host="a")
    cluster.await_status(taken, "completed")
    assert not cluster.copies(last)

    cluster.set_service("a", forced_down=False)
    cluster.await_rejoined("a")
    assert cluster.machines["a"].running() == {first, last}
    assert cluster.copies(taken) == ["b"]


def test_a_guest_whose_evacuation_begins_during_its_start_is_switched_off(
    cluster, monkeypatch
):
    server = cluster.boot(3, host="a")
    before_each_start(
        monkeypatch, lambda _: cluster.edit(server, task_state="rebuilding")
    )
    reboot(cluster)
    assert cluster.events_of(Kind.REFUSED, reason="evacuating", server=server)
    assert not cluster.copies(server)


def test_nova_does_not_take_a_server_that_awaits_its_start_for_stopped(cluster):
    server, admin = cluster.boot(3, host="a"), context.get_admin_context()
    # A request that waits in the queue.
    cluster.edit(server, task_state="updating_password")
    reboot(cluster, {"uniserver": {"poll_interval": 2}})
    assert not cluster.copies(server)

    cluster.edit(server, task_state=None)
    instance = objects.Instance.get_by_uuid(admin, server)
    cluster.machines["a"].manager._query_driver_power_state_and_sync(admin, instance)
    wait_until(lambda: cluster.copies(server), "its start")
    assert "stop" not in cluster.actions(server)
