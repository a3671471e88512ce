"""A request of an earlier live migration reaches its destination after a later move."""

import pytest
from nova import context, exception
from nova.compute.manager import ComputeManager

from nova_uniserver.cloud import records
from nova_uniserver.demo.machine import MachineDriver
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases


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
    site.admin.settled(server)
    return sent[0]


@pytest.mark.parametrize("later", [None, "copying", "arrived"])
def test_a_rollback_spares_the_guest_of_a_later_migration(
    site, monkeypatch, destroyed, later
):
    server = site.boot(3, host="a")
    rollback = fail_once(site, server, monkeypatch)
    if later:
        begin_copy(site, server)
    if later == "arrived":
        site.machines["a"].end_migration(server, completed=True)
        wait_until(lambda: site.host(server) == "b", "the arrival")
    site.machines["b"].manager.rollback_live_migration_at_destination(*rollback)
    assert destroyed == ([] if later else ["b"])
    assert bool(site.told(Kind.REFUSED, "old request")) == bool(later)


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
    with pytest.raises(exception.MigrationError, match="moved on"):
        getattr(site.machines["b"].manager, name)(admin, old, **arguments)
    assert site.admin.settled(server)["status"] == "ACTIVE"
    assert site.host(server) == "a"
