"""A source that dies at the very start or end of a live migration leaks no room."""

import threading

import pytest
from nova import context, exception
from nova.compute import rpcapi
from nova.compute.manager import ComputeManager
from nova.conductor.tasks.live_migrate import LiveMigrationTask

from nova_uniserver.cloud import records
from nova_uniserver.compute.migration import allocations
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Unreachable
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.held_messages import hold_once

pytestmark = releases.CLAIMS


@pytest.mark.parametrize("since", ["stayed", "moved on", "deleted"])
def test_the_room_of_a_server_that_has_left_is_freed(open_site, monkeypatch, since):
    site = open_site(3)
    server, skipped = site.boot(3, host="a"), []
    with monkeypatch.context() as patch:
        patch.setattr(
            ComputeManager,
            "_delete_allocation_after_move",
            lambda *args: skipped.append(args),
        )
        site.live_migrate(server, "b")
        wait_until(lambda: skipped, "the last step")
    site.admin.await_idle(server)
    if since == "moved on":
        site.live_migrate(server, "c")
        wait_until(lambda: site.statuses(server) == ["completed"] * 2, "the next move")
    elif since == "deleted":
        site.delete(server)
    assert site.allocations()["a"]

    site.restart("a", cleanly=False)
    site.await_true_allocations()


@pytest.mark.parametrize(
    ("owner", "step"),
    [(rpcapi.ComputeAPI, "live_migration"), (LiveMigrationTask, "_find_destination")],
    ids=["with a destination", "without one"],
)
def test_an_old_migration_that_never_arrived_is_undone(
    open_site, monkeypatch, owner, step
):
    site = open_site(2)
    server = site.boot(3, host="a")
    reached, over = threading.Event(), threading.Event()

    def hang(*args, **more):
        reached.set()
        over.wait()
        raise exception.NoValidHost(reason="the test is over")

    monkeypatch.setattr(owner, step, hang)
    monkeypatch.setattr("nova_uniserver.compat.libraries.rpc_timeout", lambda conf: 0)
    try:
        site.live_migrate(server)
        wait_until(reached.is_set, "the conductor")
        assert server not in site.allocations()["a"]
        site.restart("a", cleanly=False)
        site.await_server(server, "ACTIVE")
        site.await_true_allocations()
        assert site.statuses(server) == ["error"]
    finally:
        over.set()


def hold_the_order(site, server, monkeypatch):
    """Begin a migration, and return what delivers its order to the source."""
    await_order = hold_once(monkeypatch, rpcapi.ComputeAPI, "live_migration")
    site.live_migrate(server)
    return await_order()


def test_the_room_of_a_server_that_is_still_here_is_kept(open_site, monkeypatch):
    """A failed migration holds it, and has no repair, because its task was reset."""
    site = open_site(2)
    server = site.boot(3, host="a")
    hold_the_order(site, server, monkeypatch)
    site.admin.act(server, "os-resetState", {"state": "active"})
    migration = records.newest_migration(context.get_admin_context(), server)
    records.set_status(migration, "error")
    site.restart("a", cleanly=False)
    guard = site.machines["a"].manager.allocation_guard
    assert not guard.run()
    assert site.allocations()["a"] == {migration.uuid}


def test_a_young_migration_keeps_its_room_and_goes_on(open_site, monkeypatch):
    site = open_site(2)
    server = site.boot(3, host="a")
    deliver = hold_the_order(site, server, monkeypatch)
    before = site.allocations()
    site.restart("a", cleanly=False)
    site.await_polls("a")
    assert site.allocations() == before
    deliver()
    wait_until(lambda: site.statuses(server) == ["completed"], "the arrival")
    site.await_true_allocations()


@pytest.mark.parametrize("reset", [False, True], ids=["migrating", "reset"])
def test_the_order_is_refused_while_the_undoing_waits(open_site, monkeypatch, reset):
    site = open_site(2)
    server = site.boot(3, host="a")
    deliver = hold_the_order(site, server, monkeypatch)
    if reset:
        site.admin.act(server, "os-resetState", {"state": "active"})

    def fail(*args):
        raise Unreachable("placement")

    monkeypatch.setattr("nova_uniserver.compat.libraries.rpc_timeout", lambda conf: 0)
    with monkeypatch.context() as patch:
        patch.setattr(allocations, "give_back", fail)
        site.restart("a", cleanly=False)
        site.await_event(Kind.STRANDED, reason="repair_failed", server=server)
        deliver()
        site.await_event(Kind.REFUSED, reason="request_given_up", server=server)
    wait_until(lambda: site.statuses(server) == ["error"], "the undoing")
    site.await_true_allocations()
    assert site.running_on(server) == ["a"]
