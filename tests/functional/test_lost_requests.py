"""A request for one of our live migrations is lost, given up, and then arrives."""

import threading

import pytest
from nova import exception
from nova.compute import rpcapi
from nova.conductor import manager as conductor
from nova.conductor.rpcapi import ComputeTaskAPI
from nova.conductor.tasks.live_migrate import LiveMigrationTask

from nova_uniserver.cloud import marks
from nova_uniserver.compute.migration import allocations
from nova_uniserver.demo import endpoints
from nova_uniserver.demo.client import TASK, Client
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.repair import live_migrations
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.faults import fail_while
from tests.functional.held_messages import hold_once

LOSSES = ["request_lost", "scheduling_lost", "order_lost"]
MIGRATE = {"host": None, "block_migration": "auto"}


@pytest.fixture(autouse=True)
def _short_wait(monkeypatch):
    monkeypatch.setattr(live_migrations, "MESSAGE_TIMEOUT", 2)


@pytest.fixture
def lose(monkeypatch):
    """Return what loses the next request, and gives a way to deliver it after all."""
    reached, released, over = (threading.Event() for _ in range(3))
    find = LiveMigrationTask._find_destination

    def hang_once(task):
        if not reached.is_set():
            reached.set()
            released.wait()
        if over.is_set():
            raise exception.NoValidHost(reason="the test is over")
        return find(task)

    def lose(loss):
        if loss == "order_lost":
            return hold_once(monkeypatch, rpcapi.ComputeAPI, "live_migration")
        if loss == "request_lost":
            return hold_once(monkeypatch, ComputeTaskAPI, "live_migrate_instance")
        monkeypatch.setattr(LiveMigrationTask, "_find_destination", hang_once)
        monkeypatch.setattr("nova_uniserver.compat.libraries.rpc_timeout", lambda _: 0)
        return lambda: wait_until(reached.is_set, "the conductor") and released.set

    yield lose
    over.set()
    released.set()


@pytest.fixture
def failed(monkeypatch):
    """The errors with which the conductor has ended requests."""
    errors, migrate = [], conductor.ComputeTaskManager._live_migrate

    def noting(*args, **more):
        try:
            migrate(*args, **more)
        except Exception as error:
            errors.append(error)
            raise

    monkeypatch.setattr(conductor.ComputeTaskManager, "_live_migrate", noting)
    return errors


def service_user(site):
    """Make host a Unreliable, and return a client with the recovery service's user."""
    site.make_unreliable("a")
    name = {"name": marks.user_class(endpoints.SERVICE_USER)}
    site.admin.placement.call("POST", "/resource_classes", name)
    return Client(endpoints.SERVICE_USER)


def assert_moved_once(site, server):
    wait_until(lambda: "completed" in site.statuses(server), "the migration")
    site.await_server(server, "ACTIVE")
    assert [each for each in site.statuses(server) if each != "error"] == ["completed"]
    assert site.running_on(server) == [site.host(server)] != ["a"]
    site.await_true_allocations()


@pytest.mark.parametrize("loss", LOSSES)
def test_the_recovery_service_retries(open_site, lose, loss):
    site = open_site(2, recovery=True)
    server, await_loss = site.boot(3, host="a"), lose(loss)
    site.make_unreliable("a")
    await_loss()
    site.await_event(Kind.INTERRUPTED, reason=loss, server=server, host="a")
    assert_moved_once(site, server)


@pytest.mark.parametrize("moment", ["before", "restarted", "during", "after"])
@pytest.mark.parametrize("loss", LOSSES)
def test_it_arrives_late(open_site, lose, failed, loss, moment):
    """The moment is that of the retry."""
    site = open_site(3)
    server, us, source = site.boot(3, host="a"), service_user(site), site.machines["a"]
    await_loss = lose(loss)
    us.act(server, "os-migrateLive", MIGRATE)
    deliver = await_loss()
    site.await_event(Kind.INTERRUPTED, reason=loss, server=server)
    site.await_server(server, "ACTIVE")
    wait_until(lambda: not source.manager.interrupted.open, "the repair")

    def arrive():
        before = site.allocations()
        deliver()
        site.await_event(Kind.REFUSED, reason="request_given_up", server=server)
        wait_until(lambda: failed or loss == "order_lost", "the conductor to fail")
        assert site.allocations() == before

    if moment == "restarted":
        site.restart("a", cleanly=False)
    if moment in ("before", "restarted"):
        arrive()
        assert site.running_on(server) == ["a"]
    source.restless.add(server)
    us.act(server, "os-migrateLive", MIGRATE)
    wait_until(lambda: server in source.copying, "the retry")
    if moment == "during":
        arrive()
        wait_until(lambda: site.admin.server(server)[TASK] == "migrating", "its task")
    source.calm_down()
    assert_moved_once(site, server)
    if moment == "after":
        arrive()
        assert_moved_once(site, server)


@releases.CLAIMS
def test_it_takes_the_allocation_just_before_the_retry_does(
    open_site, lose, failed, monkeypatch
):
    """Its failure would put the retry's server back on the source, in placement."""
    site = open_site(2)
    server, us = site.boot(3, host="a"), service_user(site)
    await_loss = lose("request_lost")
    us.act(server, "os-migrateLive", MIGRATE)
    site.await_event(Kind.INTERRUPTED, reason="request_lost", server=server)
    await_scheduling = lose("scheduling_lost")
    monkeypatch.setattr("nova_uniserver.compat.libraries.rpc_timeout", lambda _: 600)
    await_loss()()
    go_on = await_scheduling()
    us.act(server, "os-migrateLive", MIGRATE)
    site.await_event(Kind.REFUSED, reason="allocation_contested", server=server)
    wait_until(lambda: failed, "the retry to fail")
    go_on()
    wait_until(lambda: len(failed) == 2, "the late request to fail")
    site.await_true_allocations()
    assert site.running_on(server) == ["a"]


def test_a_starting_host_gives_it_up_before_nova_clears_the_task(
    open_site, lose, monkeypatch
):
    monkeypatch.setattr(live_migrations, "MESSAGE_TIMEOUT", 600)
    site = open_site(2)
    server, await_loss = site.boot(3, host="a"), lose("request_lost")
    service_user(site).act(server, "os-migrateLive", MIGRATE)
    deliver = await_loss()
    site.restart("a", cleanly=False)
    site.await_server(server, "ACTIVE")
    deliver()
    site.await_event(Kind.REFUSED, reason="request_given_up", server=server)
    wait_until(lambda: site.statuses(server) == ["error"], "its failure")


def test_an_operators_request_is_left_alone(open_site, monkeypatch):
    site = open_site(2)
    theirs, ours = site.fill("a", 3, 3)
    await_loss = hold_once(monkeypatch, ComputeTaskAPI, "live_migrate_instance")
    site.live_migrate(theirs)
    deliver = await_loss()
    hold_once(monkeypatch, ComputeTaskAPI, "live_migrate_instance")
    service_user(site).act(ours, "os-migrateLive", MIGRATE)
    site.await_event(Kind.INTERRUPTED, reason="request_lost", server=ours)
    assert site.status(theirs) == "MIGRATING"
    deliver()
    assert_moved_once(site, theirs)


@releases.CLAIMS
def test_no_migration_begins_while_the_last_is_repaired(
    open_site, lose, failed, monkeypatch
):
    site, outage = open_site(2), threading.Event()
    server, us = site.boot(3, host="a"), service_user(site)
    fail_while(monkeypatch, outage, allocations, "give_back")
    outage.set()
    lose("order_lost")
    us.act(server, "os-migrateLive", MIGRATE)
    site.await_event(Kind.STRANDED, reason="repair_failed", server=server)
    site.admin.act(server, "os-resetState", {"state": "active"})
    site.live_migrate(server)
    site.await_event(Kind.REFUSED, reason="repair_pending", server=server)
    wait_until(lambda: failed, "its failure")
    outage.clear()
    site.await_true_allocations()
    assert site.running_on(server) == ["a"]


@releases.COLD_MIGRATION
def test_a_late_request_does_not_block_the_confirmation_of_a_resize(
    open_site, lose, monkeypatch
):
    site = open_site(2)
    server, us = site.boot(3, host="a"), service_user(site)
    await_loss = lose("request_lost")
    us.act(server, "os-migrateLive", MIGRATE)
    deliver = await_loss()
    site.await_event(Kind.INTERRUPTED, reason="request_lost", server=server)
    site.await_server(server, "ACTIVE")
    site.admin.act(server, "migrate")
    site.await_server(server, "VERIFY_RESIZE")
    confirm = hold_once(monkeypatch, rpcapi.ComputeAPI, "confirm_resize")
    site.admin.act(server, "confirmResize")
    deliver_confirmation = confirm()
    deliver()
    wait_until(lambda: site.statuses(server)[-1] == "error", "the late request")
    deliver_confirmation()
    site.await_status(server, "confirmed")
