"""The queue loses one message of a drain's migration."""

import threading
import types

import oslo_messaging
import pytest
from nova import objects
from nova.compute import rpcapi
from nova_uniserver.compute.servers import Servers

from nova_uniserver.cloud import records
from nova_uniserver.compute import lull
from nova_uniserver.demo.machine import MachineDriver
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind

ONE_SHORT_TRY = {
    "deadline": 1,
    "deadline_per_gib": 0,
    "retry_interval": 3600,
    "max_retry_interval": 3600,
}


def lose_once(monkeypatch, owner, name, when=lambda *args: True, *, arrives=False):
    """The call times out. If it arrives, it is only the answer that is lost."""
    original, lost = getattr(owner, name), threading.Event()

    def call(*args, **more):
        if lost.is_set() or not when(*args):
            return original(*args, **more)
        lost.set()
        if arrives:
            original(*args, **more)
        raise oslo_messaging.MessagingTimeout("lost")

    monkeypatch.setattr(owner, name, call)
    return lost


def await_one_move(site, server):
    wait_until(lambda: site.statuses(server)[-1:] == ["completed"], "the migration")
    site.await_server(server, "ACTIVE")
    assert set(site.statuses(server)[:-1]) <= {"error"}
    assert site.running_on(server) == [site.host(server)] == ["b"]
    site.await_true_allocations()


@pytest.mark.parametrize("arrives", [False, True], ids=["call", "answer"])
def test_a_write_of_the_migrations_status(open_site, monkeypatch, arrives):
    site = open_site(2)
    site.make_unreliable("a")
    for status in ("queued", "preparing", "running", "completed"):
        lost = lose_once(
            monkeypatch,
            objects.Migration,
            "save",
            lambda migration, status=status: migration.status == status,
            arrives=arrives,
        )
        await_one_move(site, boot_on_a_failing_host(site))
        assert lost.is_set()


def boot_on_a_failing_host(site):
    """Naming the host in the zone skips the filters."""
    flavor = site.admin.flavor(3, 1)
    return site.admin.request("server", flavor, availability_zone="nova:a")


def test_the_note_that_the_order_has_been_taken(open_site, monkeypatch):
    """By then Nova has started the migration's worker."""
    site = open_site(2)
    server = site.boot(3, host="a")
    lost = lose_once(
        monkeypatch,
        objects.InstanceActionEvent,
        "event_finish_with_failure",
        lambda context, uuid, event, *_: event == "compute_live_migration",
    )
    site.make_unreliable("a")
    await_one_move(site, server)
    assert lost.is_set()
    assert site.statuses(server) == ["error", "completed"]


@pytest.mark.parametrize(
    ("got_through", "status"),
    [(False, "running"), (True, "running"), (True, records.POST_COPY)],
)
def test_a_write_while_the_memory_is_copied(
    open_site, monkeypatch, got_through, status
):
    """Nova would put the server into ERROR here, wherever its guest runs."""
    site = open_site(2)
    server, here, there = site.boot(3, host="a"), *site.machines.values()

    def copy(*args):
        args[-1].migration.status = status
        if got_through:
            there.guests[server] = here.guests.pop(server)
        return True

    lost = lose_once(monkeypatch, MachineDriver, "live_migration", copy)
    site.make_unreliable("a")
    await_one_move(site, server)
    assert lost.is_set()
    assert len(site.migrations()) == (1 if got_through else 2)


@pytest.mark.parametrize("restart", [False, True])
def test_the_order_to_begin_is_given_up_and_refused_if_it_comes(
    open_site, monkeypatch, restart
):
    site = open_site(2)
    site.restart("a", {"uniserver_drain": ONE_SHORT_TRY})
    server, send, held = site.boot(3, host="a"), rpcapi.ComputeAPI.live_migration, []
    with monkeypatch.context() as patch:
        patch.setattr(
            rpcapi.ComputeAPI,
            "live_migration",
            lambda *args, **more: held.append(lambda: send(*args, **more)),
        )
        site.make_unreliable("a")
        site.await_event(Kind.INTERRUPTED, "has not arrived", server=server)
        site.await_server(server, "ACTIVE")
    site.await_true_allocations()
    if restart:
        site.front.down.add("compute")
        site.restart("a", cleanly=False)

    held[0]()
    site.await_event(Kind.REFUSED, "live_migration", server=server)
    site.front.down.clear()
    site.restart("a")
    await_one_move(site, server)
    assert site.statuses(server) == ["error", "completed"]


def test_nothing_is_asked_just_after_an_outage(open_site, monkeypatch):
    monkeypatch.setattr(lull, "SLOW", 0.2)
    site = open_site(2)
    server = site.boot(3, host="a")
    lose_once(monkeypatch, Servers, "survey")
    site.make_unreliable("a")
    site.await_move(server)
    (waited, *_) = site.told(Kind.WAITING, "only just returned", server=server)
    (asked,) = site.told(Kind.MIGRATING, server=server)
    assert site.events.index(waited) < site.events.index(asked)


def test_a_host_whose_readings_are_all_slow_drains_all_the_same(monkeypatch):
    clock, pauses = [0.0], []
    monkeypatch.setattr(lull, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    quiet = lull.Lull()
    for seconds in (6, 6, 6, 0, 120):
        with quiet.reading():
            clock[0] += seconds
        pauses.append(quiet.left())
    assert pauses == [6, 0, 0, 0, lull.LONGEST]
