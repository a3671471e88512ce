"""The host of a paused or suspended server dies."""

import pytest
from nova import exception
from nova.compute import power_state

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.demo.machine import MachineDriver
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Unreachable
from nova_uniserver.reporting.events import Kind
from tests.functional import releases

pytestmark = releases.BUSY_EVACUATION
STATUS = {"pause": "PAUSED", "suspend": "SUSPENDED"}


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """The hosts on which a guest has been started. Its states are libvirt's."""
    hosts = []

    def entering(state):
        def enter(driver, *args):
            instance = next(each for each in args if hasattr(each, "vm_state"))
            if instance.uuid not in driver.instances:
                raise exception.InstanceNotRunning(instance_id=instance.uuid)
            driver.instances[instance.uuid].state = state

        return enter

    def noting(start):
        def noted(driver, *args, **more):
            start(driver, *args, **more)
            hosts.extend(driver.machine.name for _ in driver.machine.running())

        return noted

    monkeypatch.setattr(MachineDriver, "pause", entering(power_state.PAUSED))
    monkeypatch.setattr(MachineDriver, "suspend", entering(power_state.SHUTDOWN))
    monkeypatch.setattr(MachineDriver, "resume", entering(power_state.RUNNING))
    for name in ("spawn", "power_on", "resume"):
        monkeypatch.setattr(MachineDriver, name, noting(getattr(MachineDriver, name)))
    return hosts


def frozen(ward, action, priority=1, vcpus=1):
    server = ward.boot(priority, vcpus, host="a")
    ward.admin.act(server, action)
    ward.await_server(server, STATUS[action])
    return server


def await_stopped_on(ward, server, host):
    ward.await_event(Kind.EVACUATED, server=server)
    assert (ward.host(server), ward.status(server)) == (host, "SHUTOFF")


def refuse_evacuations(patch):
    """As if the recovery service were killed between its reset and its request."""

    def unreachable(*_):
        raise Unreachable("the compute API")

    patch.setattr(ComputeApi, "evacuate_stopped", unreachable)


@pytest.mark.parametrize("action", STATUS)
def test_a_successor_moves_it_without_ever_starting_it(
    open_ward, monkeypatch, started, action
):
    ward = open_ward(2)
    server = frozen(ward, action)
    (row,) = ward.command("host", "plan", "a")[1]
    assert "b" in row.values()
    with monkeypatch.context() as patch:
        refuse_evacuations(patch)
        first = ward.watch()
        ward.die("a")
        ward.await_event(Kind.FAULT, server=server)
        first.stop()
    assert ward.status(server) == "ACTIVE"

    ward.watch()
    await_stopped_on(ward, server, "b")
    assert started == ["a"]
    ward.admin.act(server, "os-start")
    assert ward.await_rescue(server) == "b"


def test_it_stays_off_if_its_host_returns_after_the_reset(
    open_ward, monkeypatch, started
):
    ward = open_ward(2)
    server = frozen(ward, "pause")
    refuse_evacuations(monkeypatch)
    ward.watch()
    ward.die("a")
    ward.await_event(Kind.FAULT, server=server)
    ward.power_on("a")
    ward.await_rejoined("a")
    ward.await_server(server, "SHUTOFF")
    assert started == ["a"]


@pytest.mark.parametrize("how", ["suspend", "evacuate"])
def test_it_stays_off_after_a_try_has_failed(open_ward, monkeypatch, started, how):
    ward = open_ward(2, {"uniserver_evacuation": {"evacuate_stopped": True}})
    if how == "suspend":
        server = frozen(ward, how)
    else:
        # Nova records no stop for an operator's evacuation at microversion 2.95.
        server = ward.boot(1, host="b")
        ward.machines["b"].guests.clear()
        ward.set_service("b", forced_down=True)
        ComputeApi(ward.admin.access).evacuate_stopped(server)
        ward.await_status(server, "done")
        ward.add("c")
    started.clear()
    spawn, failures = MachineDriver.spawn, [exception.VirtualInterfaceCreateException]

    def fail_once(*args, **more):
        if failures:
            raise failures.pop()
        spawn(*args, **more)

    monkeypatch.setattr(MachineDriver, "spawn", fail_once)
    ward.watch()
    ward.die("a")
    await_stopped_on(ward, server, "b" if how == "suspend" else "c")
    assert (failures, started) == ([], [])


def test_a_suspend_that_the_dead_host_owes_does_no_harm(open_ward, started):
    ward = open_ward(2)
    server = ward.boot(1, host="a")
    ward.watch()
    ward.die("a")
    ward.admin.act(server, "suspend")
    await_stopped_on(ward, server, "b")
    ward.power_on("a")
    ward.await_event(Kind.REFUSED, "suspend_instance", host="a")
    assert (ward.status(server), started) == ("SHUTOFF", ["a"])


def test_its_owner_resumes_it_too_late(open_ward):
    ward = open_ward(2)
    server = frozen(ward, "suspend")
    ward.watch()
    ward.die("a")
    ward.admin.act(server, "resume")
    assert ward.await_rescue(server) == "b"


def test_its_saved_memory_is_not_resumed_after_it_has_run_elsewhere(
    open_ward, monkeypatch
):
    ward = open_ward(2, {"uniserver_evacuation": {"max_attempts": 1}})
    server = frozen(ward, "suspend")
    spawn = MachineDriver.spawn

    def start_then_fail(*args, **more):
        spawn(*args, **more)
        raise exception.VirtualInterfaceCreateException

    monkeypatch.setattr(MachineDriver, "spawn", start_then_fail)
    monkeypatch.setattr(MachineDriver, "reboot", lambda d, *a, **_: d.power_on(*a[:3]))
    ward.watch()
    ward.die("a")
    ward.admin.act(server, "resume")
    ward.await_event(Kind.STRANDED, reason="too_many_failures", server=server)
    ward.power_on("a")
    ward.await_event(Kind.REFUSED, "resume_instance", host="a")
    wait_until(lambda: ward.copies(server) == ["a"], "its restart")


def test_in_a_full_cloud_it_evicts_nobody_and_the_commands_agree(open_ward):
    ward = open_ward(2, vcpus=2)
    server, (other,) = frozen(ward, "suspend", 3, 2), ward.fill("b", 0)
    (row,) = ward.command("host", "plan", "a")[1]
    assert "b" not in row.values()
    ward.watch()
    ward.die("a")
    ward.await_event(Kind.STRANDED, reason="no_valid_host", server=server)
    (row,) = ward.command("server", "list")[1]
    assert (row["status"], ward.status(server)) == ("stranded", "SUSPENDED")

    ward.delete(other)
    await_stopped_on(ward, server, "b")
