"""Neutron or placement is away just as Nova rolls a migration back, or ends it."""

import functools
import threading

import oslo_messaging
import pytest
from nova import context
from nova.compute import rpcapi
from nova.compute.manager import ComputeManager
from nova.scheduler.client.report import SchedulerReportClient

from nova_uniserver.cloud import records
from nova_uniserver.compute.migration import allocations
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.faults import fail_while


@pytest.fixture
def open_site(open_site):
    return functools.partial(open_site, recovery=True)


@pytest.mark.parametrize(
    ("begins_with", "owner", "call"),
    [
        ("_do_live_migration", releases.NETWORK_API, "setup_networks_on_host"),
        ("_post_live_migration", releases.NETWORK_API, "setup_networks_on_host"),
        ("_post_live_migration", releases.NETWORK_API, "migrate_instance_start"),
        pytest.param(
            "_delete_allocation_after_move",
            SchedulerReportClient,
            "get",
            marks=releases.CLAIMS,
        ),
    ],
)
def test_the_server_moves_once_when_it_returns(
    open_site, monkeypatch, begins_with, owner, call
):
    site = open_site(2)
    server = site.boot(3, host="a")
    outage, step, begun = threading.Event(), getattr(ComputeManager, begins_with), []

    def begin_outage(*args, **more):
        if not begun:
            begun.append(outage.set())
        return step(*args, **more)

    monkeypatch.setattr(ComputeManager, begins_with, begin_outage)
    fail_while(monkeypatch, outage, owner, call)
    site.make_unreliable("a")
    site.await_event(Kind.STRANDED, reason="repair_failed", server=server)
    outage.clear()

    wait_until(lambda: site.statuses(server)[-1] == "completed", "the migration")
    site.await_server(server, "ACTIVE")
    assert site.statuses(server).count("completed") == 1
    assert site.running_on(server) == ["b"]
    site.await_true_allocations()


@pytest.mark.parametrize("meanwhile", ["reset", "killed"])
def test_a_destination_that_has_not_heard_is_told_later(
    open_site, monkeypatch, meanwhile
):
    site = open_site(2)
    server = site.boot(3, host="a")
    tell, calls = rpcapi.ComputeAPI.post_live_migration_at_destination, []
    reachable, guest = threading.Event(), site.machines["a"].guests[server]

    def time_out(*args):
        if reachable.is_set():
            return tell(*args)
        if meanwhile == "reset" and not calls:
            calls.append(site.admin.act(server, "os-resetState", {"state": "active"}))
        raise oslo_messaging.MessagingTimeout("no reply")

    monkeypatch.setattr(
        rpcapi.ComputeAPI, "post_live_migration_at_destination", time_out
    )
    site.make_unreliable("a")
    site.await_event(Kind.STRANDED, reason="repair_failed", server=server)
    if meanwhile == "killed":
        site.stop(site.machines["a"], cleanly=False)
        # The fake driver would start it only once it is told.
        site.machines["b"].guests[server] = guest
        # As some releases leave it for a moment.
        migration = records.newest_migration(context.get_admin_context(), server)
        migration.status = "completed"
        migration.save()
        site.start(site.machines["a"])
    reachable.set()

    site.await_event(Kind.LEFTOVERS, reason="guest_arrived", server=server)
    site.await_server(server, "ACTIVE")
    wait_until(lambda: site.statuses(server) == ["completed"], "the migration")
    assert site.running_on(server) == ["b"]
    site.await_true_allocations()


@pytest.mark.parametrize("deleted", [False, True])
@releases.CLAIMS
def test_a_rollback_that_placement_missed_is_made_up_for(
    open_site, monkeypatch, deleted
):
    site = open_site(2, {"uniserver_drain": {"deadline": 1, "deadline_per_gib": 0}})
    server, outage = site.boot(3, host="a"), threading.Event()
    site.machines["a"].restless.add(server)
    # What Nova makes of an error from placement.
    monkeypatch.setattr(ComputeManager, "_revert_allocation", lambda *args: False)
    fail_while(monkeypatch, outage, allocations, "give_back")
    outage.set()
    site.make_unreliable("a")
    site.await_event(Kind.STRANDED, reason="repair_failed", server=server)
    site.await_event(Kind.STRANDED, reason="busy", server=server)
    site.machines["a"].calm_down()
    if deleted:
        site.delete(server)
    outage.clear()
    if not deleted:
        site.await_move(server)
    site.await_true_allocations()
