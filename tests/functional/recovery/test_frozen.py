"""The host of a paused or suspended server dies."""

import pytest
from nova import exception
from nova.compute import power_state

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Unreachable
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import MachineDriver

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


def frozen(cluster, action, priority=1, vcpus=1):
    server = cluster.boot(priority, vcpus, host="a")
    cluster.admin.act(server, action)
    cluster.await_server(server, STATUS[action])
    return server


def await_stopped_on(cluster, server, host):
    cluster.await_event(Kind.EVACUATED, server=server)
    assert (cluster.host(server), cluster.status(server)) == (host, "SHUTOFF")


def refuse_evacuations(patch):
    """As if the recovery service were killed between its reset and its request."""

    def unreachable(*_):
        raise Unreachable("the compute API")

    patch.setattr(ComputeApi, "evacuate_stopped", unreachable)


@pytest.mark.parametrize("action", STATUS)
def test_a_successor_moves_it_without_ever_starting_it(
    open_cluster, monkeypatch, started, action
):
    cluster = open_cluster(2)
    server = frozen(cluster, action)
    (row,) = cluster.command("host", "plan", "a")[1]
    assert "b" in row.values()
    with monkeypatch.context() as patch:
        refuse_evacuations(patch)
        first = cluster.watch()
        cluster.die("a")
        cluster.await_event(Kind.FAULT, server=server)
        first.stop()
    assert cluster.status(server) == "ACTIVE"

    cluster.watch()
    await_stopped_on(cluster, server, "b")
    assert started == ["a"]
    cluster.admin.act(server, "os-start")
    assert cluster.await_evacuation(server) == "b"


def test_it_stays_off_if_its_host_returns_after_the_reset(
    open_cluster, monkeypatch, started
):
    cluster = open_cluster(2)
    server = frozen(cluster, "pause")
    refuse_evacuations(monkeypatch)
    cluster.watch()
    cluster.die("a")
    cluster.await_event(Kind.FAULT, server=server)
    cluster.power_on("a")
    cluster.await_rejoined("a")
    cluster.await_server(server, "SHUTOFF")
    assert started == ["a"]


@pytest.mark.parametrize("how", ["suspend", "evacuate"])
def test_it_stays_off_after_a_try_has_failed(open_cluster, monkeypatch, started, how):
    cluster = open_cluster(2, {"uniserver_evacuation": {"evacuate_stopped": True}})
    if how == "suspend":
        server = frozen(cluster, how)
    else:
        # Nova records no stop for an operator's evacuation at microversion 2.95.
        server = cluster.boot(1, host="b")
        cluster.machines["b"].guests.clear()
        cluster.set_service("b", forced_down=True)
        ComputeApi(cluster.admin.access).evacuate_stopped(server)
        cluster.await_status(server, "done")
        cluster.add("c")
    started.clear()
    spawn, failures = MachineDriver.spawn, [exception.VirtualInterfaceCreateException]

    def fail_once(*args, **more):
        if failures:
            raise failures.pop()
        spawn(*args, **more)

    monkeypatch.setattr(MachineDriver, "spawn", fail_once)
    cluster.watch()
    cluster.die("a")
    await_stopped_on(cluster, server, "b" if how == "suspend" else "c")
    assert (failures, started) == ([], [])


def test_a_suspend_that_the_dead_host_owes_does_no_harm(open_cluster, started):
    cluster = open_cluster(2)
    server = cluster.boot(1, host="a")
    cluster.watch()
    cluster.die("a")
    cluster.admin.act(server, "suspend")
    await_stopped_on(cluster, server, "b")
    cluster.power_on("a")
    cluster.await_event(Kind.REFUSED, "suspend_instance", host="a")
    assert (cluster.status(server), started) == ("SHUTOFF", ["a"])


def test_its_owner_resumes_it_too_late(open_cluster):
    cluster = open_cluster(2)
    server = frozen(cluster, "suspend")
    cluster.watch()
    cluster.die("a")
    cluster.admin.act(server, "resume")
    assert cluster.await_evacuation(server) == "b"


def test_its_saved_memory_is_not_resumed_after_it_has_run_elsewhere(
    open_cluster, monkeypatch
):
    cluster = open_cluster(2, {"uniserver_evacuation": {"max_attempts": 1}})
    server = frozen(cluster, "suspend")
    spawn = MachineDriver.spawn

    def start_then_fail(*args, **more):
        spawn(*args, **more)
        raise exception.VirtualInterfaceCreateException

    monkeypatch.setattr(MachineDriver, "spawn", start_then_fail)
    monkeypatch.setattr(MachineDriver, "reboot", lambda d, *a, **_: d.power_on(*a[:3]))
    cluster.watch()
    cluster.die("a")
    cluster.admin.act(server, "resume")
    cluster.await_event(Kind.STRANDED, reason="too_many_failures", server=server)
    cluster.power_on("a")
    cluster.await_event(Kind.REFUSED, "resume_instance", host="a")
    wait_until(lambda: cluster.copies(server) == ["a"], "its restart")


def test_in_a_full_cloud_it_evicts_nobody_and_the_commands_agree(open_cluster):
    cluster = open_cluster(2, vcpus=2)
    server, (other,) = frozen(cluster, "suspend", 3, 2), cluster.fill("b", 0)
    (row,) = cluster.command("host", "plan", "a")[1]
    assert "b" not in row.values()
    cluster.watch()
    cluster.die("a")
    cluster.await_event(Kind.STRANDED, reason="no_valid_host", server=server)
    (row,) = cluster.command("server", "list")[1]
    assert (row["status"], cluster.status(server)) == ("stranded", "SUSPENDED")

    cluster.delete(other)
    await_stopped_on(cluster, server, "b")
