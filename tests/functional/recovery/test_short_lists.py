"""Nova answers 200 with a list that lacks rows."""

import contextlib
import threading

import pytest
import sqlalchemy
from nova import context, objects
from oslo_db.exception import DBError

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.recovery.test_evacuation import start_a_migration

# Parts of the statements with which the API, and nothing else, makes these lists.
MIGRATIONS = ("FROM migrations", "ORDER BY migrations.created_at DESC", "LIMIT")
SERVERS = ("FROM instances", "ORDER BY instances.created_at DESC", "LIMIT")


@contextlib.contextmanager
def failing(*parts):
    """Fail each statement that has all these parts. Yields those that have failed."""
    failed, over = [], threading.Event()

    def fail(connection, cursor, statement, *_):
        if all(part in statement for part in parts) and not over.is_set():
            failed.append(statement)
            raise DBError("the connection is lost")

    # It stays, since no listener may be removed while another thread calls it.
    sqlalchemy.event.listen(sqlalchemy.engine.Engine, "before_cursor_execute", fail)
    try:
        yield failed
    finally:
        over.set()


@releases.CELLS
def test_a_guest_on_its_destination_is_not_evacuated_without_its_migrations(cluster):
    server, destination = start_a_migration(cluster)
    destination.guests[server] = cluster.machines["a"].guests.pop(server)
    destination.bmc.show([server])
    with failing(*MIGRATIONS):
        assert ComputeApi(cluster.admin.access).migrations(instance_uuid=server) == []
        cluster.die("a")
        wait_until(
            lambda: (
                cluster.events_of(Kind.STRANDED, host="a")
                or cluster.evacuations(server)
            ),
            "a decision",
        )
        assert not cluster.evacuations(server)

    cluster.await_event(
        Kind.STRANDED, f" {destination.name},", reason="guest_elsewhere"
    )
    assert cluster.copies(server) == [destination.name]


@releases.CELLS
def test_a_host_is_evacuated_and_released_without_the_list_of_its_servers(open_cluster):
    cluster = open_cluster(2, vcpus=2)
    fits, waits = cluster.fill("a", 3, 1, vcpus=1)
    cluster.boot(3, host="b")
    recovery = cluster.watch()
    with failing(*SERVERS):
        assert not list(ComputeApi(cluster.admin.access).servers({"host": "a"}))
        cluster.die("a")
        cluster.await_server(waits, "ERROR")
        cluster.await_evacuation(fits)

        # Its successor has never seen these servers.
        recovery.stop()
        cluster.power_on("a")
        cluster.watch()
        cluster.await_rejoined("a")
    assert (cluster.status(waits), cluster.copies(waits)) == ("ACTIVE", ["a"])


@releases.CELLS
def test_an_allocation_is_freed_although_the_hosts_evacuations_are_missing(
    open_cluster,
):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    cluster.watch()
    with failing(*MIGRATIONS, "migrations.source_compute = ") as failed:
        cluster.die("a")
        cluster.await_evacuation(server)
        cluster.await_true_allocations()
        assert failed


@releases.CELLS
def test_evacuations_go_on_after_one_list_of_services_has_lacked_the_host(open_cluster):
    cluster = open_cluster(2, vcpus=2)
    (server,), (other,) = cluster.fill("a", 1), cluster.fill("b", 3)
    cluster.watch()
    cluster.die("a")
    cluster.await_server(server, "ERROR")
    monitor = cluster.recovery.heartbeat_monitor
    services = monitor._services

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            monitor, "_services", lambda: [s for s in services() if s.host != "a"]
        )
        wait_until(lambda: (now := monitor.snapshot) and "a" not in now.hosts, "a poll")
        # That is longer than the pause between two rounds of evacuations.
        cluster.await_heartbeat_polls(3)
    cluster.delete(other)
    cluster.await_server(server, "ACTIVE")


@releases.CELLS
def test_hosts_are_listed_beyond_a_page_from_which_nova_drops_one(open_cluster):
    cluster = open_cluster(3)
    objects.HostMapping.get_by_host(context.get_admin_context(), "a").destroy()
    cluster._nova.flags(max_limit=2, group="api")
    listed = ComputeApi(cluster.admin.access).hypervisors()
    assert [each["service"]["host"] for each in listed] == ["b", "c"]
