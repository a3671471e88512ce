"""The queue loses one message of a drain's migration."""

import threading

import oslo_messaging
import pytest
from nova import objects

from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.migrations import POST_COPY
from tests.functional.machine import MachineDriver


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
    site = open_site(2, recovery=True)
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
    site = open_site(2, recovery=True)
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
    [(False, "running"), (True, "running"), (True, POST_COPY)],
)
def test_a_write_while_the_memory_is_copied(
    open_site, monkeypatch, got_through, status
):
    """Nova would put the server into ERROR here, wherever its guest runs."""
    site = open_site(2, recovery=True)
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
