"""A request of an earlier live migration reaches its destination after a later move."""

import datetime

import pytest
from nova import context, exception
from nova.compute.manager import ComputeManager
from nova.compute.rpcapi import ComputeAPI

from nova_uniserver.cloud import records
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import MachineDriver


@pytest.fixture
def site(open_site):
    return open_site(2)


@pytest.fixture
def destroyed(monkeypatch):
    """The hosts on which a rollback has destroyed the guest."""
    hosts = []
    monkeypatch.setattr(
        MachineDriver,
        "rollback_live_migration_at_destination",
        lambda driver, *args, **more: hosts.append(driver.machine.name),
    )
    return hosts


def dropped(site):
    refusals = site.events_of(Kind.REFUSED, reason="server_moved_on")
    return [each.facts["request"] for each in refusals]


def begin_copy(site, server):
    site.machines["a"].restless.add(server)
    site.live_migrate(server)
    wait_until(lambda: server in site.machines["a"].copying, "the copy")


def fail_once(site, server, monkeypatch):
    """Return the arguments of the rollback for b, which has not been delivered."""
    sent, roll_back = [], ComputeManager._rollback_live_migration

    def noting(manager, request, instance, dest, migrate_data, **more):
        roll_back(manager, request, instance, dest, migrate_data, **more)
        sent.append((request, instance, True, migrate_data))

    monkeypatch.setattr(ComputeManager, "_rollback_live_migration", noting)
    begin_copy(site, server)
    site.machines["a"].end_migration(server, completed=False)
    wait_until(lambda: sent, "the rollback")
    site.admin.await_idle(server)
    return sent[0]


@pytest.mark.parametrize("named", [True, False], ids=["named", "unnamed"])
@pytest.mark.parametrize("later", [None, "copying", "arrived"])
def test_a_rollback_spares_the_guest_of_a_later_migration(
    site, monkeypatch, destroyed, later, named
):
    server = site.boot(3, host="a")
    rollback = fail_once(site, server, monkeypatch)
    if not named and "migration" in rollback[-1]:
        del rollback[-1].migration
    if later:
        begin_copy(site, server)
    if later == "arrived":
        site.machines["a"].end_migration(server, completed=True)
        wait_until(lambda: site.host(server) == "b", "the arrival")
    site.machines["b"].manager.rollback_live_migration_at_destination(*rollback)
    assert destroyed == ([] if later else ["b"])
    assert bool(site.events_of(Kind.REFUSED, reason="server_moved_on")) == bool(later)


def test_a_rollback_spares_a_server_that_is_being_unshelved(
    site, monkeypatch, destroyed
):
    server, unshelve = site.boot(3, host="a"), ComputeManager._unshelve_instance
    rollback = fail_once(site, server, monkeypatch)
    site.admin.act(server, "shelve")
    site.await_server(server, "SHELVED_OFFLOADED")
    site.admin.await_idle(server)
    site.set_service("a", status="disabled")

    def preceded(manager, *args, **more):
        manager.rollback_live_migration_at_destination(*rollback)
        unshelve(manager, *args, **more)

    monkeypatch.setattr(ComputeManager, "_unshelve_instance", preceded)
    site.admin.act(server, "unshelve")
    site.await_server(server, "ACTIVE")
    assert site.host(server) == "b"
    assert not destroyed


def test_an_unnamed_rollback_spares_a_server_that_is_being_evacuated(
    site, monkeypatch, destroyed
):
    server, spawn = site.boot(3, host="a"), MachineDriver.spawn
    rollback = fail_once(site, server, monkeypatch)
    if "migration" in rollback[-1]:
        del rollback[-1].migration

    def followed(*args, **more):
        spawn(*args, **more)
        site.machines["b"].manager.rollback_live_migration_at_destination(*rollback)

    monkeypatch.setattr(MachineDriver, "spawn", followed)
    site.set_service("a", forced_down=True)
    site.admin.act(server, "evacuate", {})
    wait_until(lambda: site.host(server) == "b", "the evacuation")
    assert site.events_of(Kind.REFUSED, reason="server_moved_on")
    assert not destroyed


def test_a_slow_rollback_holds_up_no_other_server(site, monkeypatch):
    server, other = site.boot(3, host="a"), site.boot(3, host="a")
    rollback = fail_once(site, server, monkeypatch)

    def slow(*args, **more):
        site.live_migrate(other)
        wait_until(lambda: site.host(other) == "b", "the arrival")

    monkeypatch.setattr(MachineDriver, "rollback_live_migration_at_destination", slow)
    site.machines["b"].manager.rollback_live_migration_at_destination(*rollback)
    assert site.host(other) == "b"


@releases.CLAIMS
def test_a_preparation_is_refused_while_a_later_one_is_awaited(site, monkeypatch):
    server, destination = site.boot(3, host="a"), site.machines["b"].manager
    request, old, *_ = fail_once(site, server, monkeypatch)
    prepare, refusals = ComputeAPI.pre_live_migration, []

    def preceded(*args, **more):
        try:
            destination.pre_live_migration(request, old, disk=None, migrate_data=None)
        except exception.MigrationError:
            refusals.extend(dropped(site))
        return prepare(*args, **more)

    monkeypatch.setattr(ComputeAPI, "pre_live_migration", preceded)
    begin_copy(site, server)
    assert refusals == ["pre_live_migration"]


@releases.CLAIMS
def test_a_completion_is_refused_while_a_later_migration_copies(site):
    server, admin = site.boot(3, host="a"), context.get_admin_context()
    # The server has been evacuated since this copy of it was sent.
    old = records.instance(admin, server)
    old.launched_at -= datetime.timedelta(minutes=1)
    begin_copy(site, server)
    with pytest.raises(exception.MigrationError):
        site.machines["b"].manager.post_live_migration_at_destination(admin, old, False)
    assert dropped(site) == ["post_live_migration_at_destination"]
    assert site.host(server) == "a"


@releases.CLAIMS
def test_a_second_completion_is_refused_while_the_server_leaves_again(site):
    server, admin = site.boot(3, host="b"), context.get_admin_context()
    old = records.instance(admin, server)
    site.live_migrate(server)
    wait_until(lambda: site.statuses(server) == ["completed"], "the arrival")
    begin_copy(site, server)
    with pytest.raises(exception.MigrationError):
        site.machines["a"].manager.post_live_migration_at_destination(admin, old, False)
    assert dropped(site) == ["post_live_migration_at_destination"]
    assert site.status(server) == "MIGRATING"


@releases.CLAIMS
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("pre_live_migration", {"disk": None, "migrate_data": None}),
        ("post_live_migration_at_destination", {"block_migration": False}),
    ],
)
def test_a_step_is_refused_once_the_server_has_moved_on(site, name, arguments):
    server, admin = site.boot(3, host="a"), context.get_admin_context()
    old = records.instance(admin, server)
    for count, host in enumerate("ba", 1):
        site.live_migrate(server)
        wait_until(lambda n=count: site.statuses(server) == ["completed"] * n, host)
    with pytest.raises(exception.MigrationError):
        getattr(site.machines["b"].manager, name)(admin, old, **arguments)
    assert dropped(site) == [name]
    assert site.admin.await_idle(server)["status"] == "ACTIVE"
    assert site.host(server) == "a"
