"""The conductor still schedules a live migration that an evacuation has overtaken."""

import contextlib
import threading

import oslo_messaging
import pytest
from nova import exception
from nova.compute import rpcapi

from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import MachineDriver


@contextlib.contextmanager
def migration_being_scheduled(cluster, monkeypatch, server, error=None):
    """At the end the conductor gives up, and takes the allocation on b away."""
    asked, go_on = threading.Event(), threading.Event()

    def time_out(*args, **more):
        asked.set()
        go_on.wait(150)
        raise error or oslo_messaging.MessagingTimeout("the source does not answer")

    def ended():
        path = f"/servers/{server}/os-instance-actions"
        found = cluster.admin.call("GET", path)["instanceActions"]
        return any(a["action"] == "live-migration" and a["message"] for a in found)

    monkeypatch.setattr(
        rpcapi.ComputeAPI, "check_can_live_migrate_destination", time_out
    )
    cluster.make_unreliable("a")
    assert asked.wait(60)
    try:
        yield
    finally:
        go_on.set()
        wait_until(ended, "the conductor to give up")


@releases.BUSY_EVACUATION
@pytest.mark.parametrize("mishap", ["retry", "restart"])
def test_the_server_keeps_its_allocation(open_cluster, monkeypatch, mishap):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    spawn, failures = MachineDriver.spawn, [1] if mishap == "retry" else []

    def spawn_or_fail(*args, **more):
        if failures and failures.pop():
            raise exception.VirtualInterfaceCreateException
        spawn(*args, **more)

    monkeypatch.setattr(MachineDriver, "spawn", spawn_or_fail)
    cluster.watch()
    with migration_being_scheduled(cluster, monkeypatch, server):
        cluster.die("a")
        assert cluster.await_evacuation(server) == "b"
        cluster.await_true_allocations()
        cluster.recovery.stop()
        if mishap == "restart":
            cluster.restart("b", cleanly=False)
    cluster.await_true_allocations()


@releases.BUSY_EVACUATION
def test_the_conductors_failure_leaves_no_error(open_cluster, monkeypatch):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    cluster.watch()
    with migration_being_scheduled(cluster, monkeypatch, server, OSError("no queue")):
        cluster.die("a")
        assert cluster.await_evacuation(server) == "b"
    cluster.await_event(Kind.RESET, server=server, reason="move_overtaken")
    assert cluster.admin.server(server)["status"] == "ACTIVE"
    cluster.await_true_allocations()
