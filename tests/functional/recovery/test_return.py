"""A fenced host comes back."""

import threading

from nova import context, objects

from nova_uniserver.demo.machine import MachineDriver
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.recovery.ward import SOON_DOWN

RESUMING = {"DEFAULT": {"resume_guests_state_on_host_boot": True}}


def test_it_is_powered_on_while_its_servers_wait_for_room(open_ward):
    ward = open_ward(2, RESUMING, vcpus=2)
    # A higher one would be drained as soon as its host is back.
    (server,), (other,) = ward.fill("a", 1), ward.fill("b", 3)
    recovery = ward.watch()
    ward.die("a")
    ward.await_server(server, "ERROR")

    # The power is on, but nothing tells what runs there.
    ward.machines["a"].panel.switch_on()
    ward.await_looks(5)
    ward.delete(other)
    ward.await_event(Kind.FENCE_FAILED, "the power is on", host="a")
    assert ward.host(server) == "a"

    recovery.stop()
    ward.power_on("a")
    ward.await_event(Kind.HELD, host="a")
    stamps = set()
    wait_until(
        lambda: stamps.add(ward.service("a")["updated_at"]) or len(stamps) > 2, "beats"
    )
    assert not ward.copies(server)

    ward.watch()
    ward.await_rejoined("a")
    assert (ward.status(server), ward.copies(server)) == ("ACTIVE", ["a"])
    ward.await_true_allocations()


def test_it_comes_back_in_mid_recovery(open_ward, monkeypatch):
    ward = open_ward(2, {"uniserver_evacuation": {"max_concurrent": 1}})
    gone, going, waiting = (ward.boot(each, host="a") for each in (3, 2, 1))
    spawn, destroy, wiped = MachineDriver.spawn, MachineDriver.destroy, []
    reached, go_on = threading.Event(), threading.Event()

    def slowly(driver, context, instance, *args, **more):
        if instance.uuid == going:
            reached.set()
            go_on.wait(60)
        spawn(driver, context, instance, *args, **more)

    def noting(driver, context, instance, network, devices=None, disks=True):
        wiped.append(disks)
        destroy(driver, context, instance, network, devices, disks)

    monkeypatch.setattr(MachineDriver, "spawn", slowly)
    monkeypatch.setattr(MachineDriver, "destroy", noting)
    ward.watch()
    ward.die("a")
    assert reached.wait(60)
    ward.power_on("a")
    ward.await_event(Kind.WAITING, "is being evacuated", host="a")
    go_on.set()

    ward.await_rejoined("a")
    ward.await_rescue(gone, going)
    assert (ward.status(waiting), ward.copies(waiting)) == ("ACTIVE", ["a"])
    assert set(ward.machines["a"].guests) == {waiting}
    assert wiped == [False, False]
    assert ward.told(Kind.STATE, reason="fence", host="a")
    ward.await_true_allocations()


@releases.BUSY_EVACUATION
def test_a_request_that_waited_for_it_starts_no_second_copy(ward):
    server = ward.boot(3, host="a")
    ward.watch()
    ward.die("a")
    ward.admin.act(server, "reboot", {"type": "HARD"})
    host = ward.await_rescue(server)

    ward.power_on("a")
    dropped = {"request": "reboot_instance"}
    ward.await_event(Kind.REFUSED, reason="server_moved_on", facts=dropped, host="a")
    assert (ward.status(server), ward.copies(server)) == ("ACTIVE", [host])


def test_a_flag_that_we_did_not_set_is_not_cleared(open_ward):
    ward = open_ward(2, SOON_DOWN)
    server = ward.boot(3, host="a")
    ward.watch()
    ward.die("a")
    ward.set_service("a", forced_down=True)
    ward.order("a")
    ward.await_rescue(server)

    booting = ward.power_on("a")
    ward.await_event(Kind.UNRELEASED, "somebody else", host="a")
    assert ward.service("a")["forced_down"]
    assert booting.is_alive()
    ward.set_service("a", forced_down=False)
    ward.await_rejoined("a")


@releases.BUSY_EVACUATION
def test_a_lost_evacuation_does_not_destroy_a_server_that_has_come_back(open_ward):
    ward = open_ward(2)
    server = ward.boot(1, host="a")
    # Nova closes one record for each server, and a lost request leaves another.
    objects.Migration(
        context.get_admin_context(),
        instance_uuid=server,
        migration_type="evacuation",
        source_compute="a",
        source_node="a",
        status="accepted",
    ).create()
    ward.admin.act(server, "migrate")
    ward.await_server(server, "VERIFY_RESIZE")
    ward.admin.act(server, "confirmResize")
    ward.await_server(server, "ACTIVE")
    ward.admin.act(server, "migrate")
    ward.await_server(server, "VERIFY_RESIZE")
    ward.admin.act(server, "confirmResize")
    ward.await_server(server, "ACTIVE")

    ward.restart("a")
    assert ward.copies(server) == ["a"]
    ward.await_true_allocations()
