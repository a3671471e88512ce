"""A fenced host comes back."""

import threading

from nova import context, objects

from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import MachineDriver
from tests.functional.recovery.cluster import SOON_DOWN

RESUMING = {"DEFAULT": {"resume_guests_state_on_host_boot": True}}


def test_it_is_powered_on_while_its_servers_wait_for_room(open_cluster):
    cluster = open_cluster(2, RESUMING, vcpus=2)
    # A higher one would be drained as soon as its host is back.
    (server,), (other,) = cluster.fill("a", 1), cluster.fill("b", 3)
    recovery = cluster.watch()
    cluster.die("a")
    cluster.await_server(server, "ERROR")

    # The power is on, but nothing tells what runs there.
    cluster.machines["a"].bmc.switch_on()
    cluster.await_heartbeat_polls(5)
    cluster.delete(other)
    cluster.await_event(Kind.FENCE_FAILED, reason="host_may_be_on", host="a")
    assert cluster.host(server) == "a"

    recovery.stop()
    cluster.power_on("a")
    cluster.await_event(Kind.HELD, host="a")
    stamps = set()
    wait_until(
        lambda: stamps.add(cluster.service("a")["updated_at"]) or len(stamps) > 2,
        "beats",
    )
    assert not cluster.copies(server)

    cluster.watch()
    cluster.await_rejoined("a")
    assert (cluster.status(server), cluster.copies(server)) == ("ACTIVE", ["a"])
    cluster.await_true_allocations()


def test_it_comes_back_in_mid_recovery(open_cluster, monkeypatch):
    cluster = open_cluster(2, {"uniserver_evacuation": {"max_concurrent": 1}})
    gone, going, waiting = (cluster.boot(each, host="a") for each in (3, 2, 1))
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
    cluster.watch()
    cluster.die("a")
    assert reached.wait(60)
    cluster.power_on("a")
    cluster.await_event(Kind.WAITING, reason="evacuation_under_way", host="a")
    go_on.set()

    cluster.await_rejoined("a")
    cluster.await_evacuation(gone, going)
    assert (cluster.status(waiting), cluster.copies(waiting)) == ("ACTIVE", ["a"])
    assert set(cluster.machines["a"].guests) == {waiting}
    assert wiped == [False, False]
    assert cluster.events_of(Kind.STATE, reason="fence", host="a")
    cluster.await_true_allocations()


@releases.BUSY_EVACUATION
def test_a_request_that_waited_for_it_starts_no_second_copy(cluster):
    server = cluster.boot(3, host="a")
    cluster.watch()
    cluster.die("a")
    cluster.admin.act(server, "reboot", {"type": "HARD"})
    host = cluster.await_evacuation(server)

    cluster.power_on("a")
    dropped = {"request": "reboot_instance"}
    cluster.await_event(Kind.REFUSED, reason="server_moved_on", facts=dropped, host="a")
    assert (cluster.status(server), cluster.copies(server)) == ("ACTIVE", [host])


def test_a_flag_that_we_did_not_set_is_not_cleared(open_cluster):
    cluster = open_cluster(2, SOON_DOWN)
    server = cluster.boot(3, host="a")
    cluster.watch()
    cluster.die("a")
    cluster.set_service("a", forced_down=True)
    cluster.order("a")
    cluster.await_evacuation(server)

    booting = cluster.power_on("a")
    cluster.await_event(Kind.UNRELEASED, reason="forced_down_by_other", host="a")
    assert cluster.service("a")["forced_down"]
    assert booting.is_alive()
    cluster.set_service("a", forced_down=False)
    cluster.await_rejoined("a")


@releases.BUSY_EVACUATION
def test_a_lost_evacuation_does_not_destroy_a_server_that_has_come_back(open_cluster):
    cluster = open_cluster(2)
    server = cluster.boot(1, host="a")
    # Nova closes one record for each server, and a lost request leaves another.
    objects.Migration(
        context.get_admin_context(),
        instance_uuid=server,
        migration_type="evacuation",
        source_compute="a",
        source_node="a",
        status="accepted",
    ).create()
    cluster.admin.act(server, "migrate")
    cluster.await_server(server, "VERIFY_RESIZE")
    cluster.admin.act(server, "confirmResize")
    cluster.await_server(server, "ACTIVE")
    cluster.admin.act(server, "migrate")
    cluster.await_server(server, "VERIFY_RESIZE")
    cluster.admin.act(server, "confirmResize")
    cluster.await_server(server, "ACTIVE")

    cluster.restart("a")
    assert cluster.copies(server) == ["a"]
    cluster.await_true_allocations()
