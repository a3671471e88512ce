"""The recovery service meets damaged marks, old facts and faults of its own."""

import threading

import pytest
from nova import context, objects

from nova_uniserver.cloud.api import Api
from nova_uniserver.demo import panel
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Unreachable
from nova_uniserver.recovery.fencing.verification import PowerVerifier
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.recovery.test_leaders import sharing
from tests.functional.recovery.ward import SOON_DOWN


def aggregate(ward):
    (found,) = ward.admin.call("GET", "/os-aggregates")["aggregates"]
    return f"/os-aggregates/{found['id']}"


def test_a_pause_holds_in_a_renamed_aggregate(ward):
    server = ward.boot(3, host="a")
    ward.watch()
    ward.command("pause", "a")
    ward.admin.call("PUT", aggregate(ward), {"aggregate": {"name": "unused?"}})
    ward.die("a")
    ward.await_silence("a")
    ward.assert_untouched(server)
    ward.await_event(Kind.FAULT, "'unused?'", reason="aggregate_renamed")

    assert ward.command("resume", "a") == (0, [])
    ward.await_rescue(server)
    assert aggregate(ward)


def test_the_aggregate_is_deleted_during_a_recovery(open_ward):
    ward = open_ward(2, vcpus=2)
    (server,), (other,) = ward.fill("a", 1), ward.fill("b", 3)
    ward.command("pause", "b")
    ward.watch()
    ward.die("a")
    ward.await_server(server, "ERROR")
    ward.admin.call("DELETE", aggregate(ward))
    ward.delete(other)
    ward.await_rescue(server)
    assert ward.told(Kind.FAULT, reason="marks_restored")
    assert ward.marks().paused("b")
    ward.power_on("a")
    ward.await_rejoined("a")


def test_a_mark_that_no_service_remembers_raises_an_alert(open_ward):
    ward = open_ward(2, SOON_DOWN, vcpus=2)
    (server,), (other,) = ward.fill("a", 1), ward.fill("b", 3)
    recovery = ward.watch()
    ward.die("a")
    ward.await_server(server, "ERROR")
    recovery.stop()
    ward.admin.call("DELETE", aggregate(ward))
    ward.delete(other)
    ward.watch()
    ward.await_event(Kind.UNFENCED, reason="forced_down_by_other", host="a")
    ward.order("a", "--confirm-off")
    ward.await_rescue(server)


def test_no_command_breaks_on_a_value_out_of_range(open_ward):
    ward = open_ward(2)
    ward.command("pause", "a")
    marks = {
        "uniserver:pause:a": '{"format":1,"until":1e18}',
        "uniserver:pause:b": '{"format":1,"until":NaN}',
    }
    action = {"set_metadata": {"metadata": marks}}
    ward.admin.call("POST", f"{aggregate(ward)}/action", action)
    for words in ("host list", "host show a", "host plan b", "server list", "pause"):
        assert ward.command(*words.split())[0] == 0, words
    ward.command("resume")
    assert ward.command("resume", "a", "b") == (0, [])


def test_ironics_services_are_no_hosts(open_ward):
    ward = open_ward(4, {"uniserver_fencing": {"max_silent": 1}})
    server = ward.boot(3, host="a")
    admin = context.get_admin_context()
    ward.silence("c", "d")
    node, spare = (objects.ComputeNodeList.get_all_by_host(admin, h)[0] for h in "cd")
    for name in "cd":
        ward.stop(ward.machines.pop(name), cleanly=False)
    node.hypervisor_type = "ironic"
    node.save()
    spare.destroy()
    ward.watch()
    ward.die("a")
    assert ward.await_rescue(server) == "b"
    assert not ward.told(Kind.SILENT, host="c") + ward.told(Kind.SILENT, host="d")


def test_an_old_view_of_the_heartbeats_is_not_acted_on(open_ward, monkeypatch):
    ward = open_ward(2, SOON_DOWN, vcpus=2)
    (server,), (other,) = ward.fill("a", 1), ward.fill("b", 3)
    heartbeat_monitor = ward.watch().heartbeat_monitor
    ward.machines["a"].panel.break_bmc()
    ward.die("a")
    ward.order("a", "--confirm-off")
    ward.await_server(server, "ERROR")
    failures = []

    def fail():
        failures.append(1)
        raise Unreachable("the database")

    with monkeypatch.context() as patch:
        patch.setattr(heartbeat_monitor, "_services", fail)
        wait_until(lambda: len(failures) > 8, "the last poll to grow old")
        tries = ward.evacuations(server)
        ward.delete(other)
        wait_until(lambda: len(failures) > 24, "several rounds of evacuations")
        assert (ward.host(server), ward.evacuations(server)) == ("a", tries)
    ward.await_rescue(server)


def test_a_fault_in_one_reading_of_the_power_stops_no_other(open_ward, monkeypatch):
    ward = open_ward(4)
    first, second = (ward.boot(3, host=name) for name in "ab")
    recovery = ward.watch()
    for name in "cd":
        ward.set_service(name, status="disabled")
    ward.die("a", "b")
    ward.await_server(first, "ERROR"), ward.await_server(second, "ERROR")
    recovery.stop()
    fixed, power = threading.Event(), PowerVerifier._power

    def fail_for_a(self, host):
        if host == "a" and not fixed.is_set():
            raise RuntimeError
        return power(self, host)

    monkeypatch.setattr(PowerVerifier, "_power", fail_for_a)
    ward.set_service("d", status="enabled")
    ward.watch()
    ward.await_rescue(second, source="b")
    ward.await_event(
        Kind.FENCE_FAILED, "RuntimeError", reason="host_may_be_on", host="a"
    )
    assert ward.host(first) == "a"
    fixed.set()
    ward.await_rescue(first)


@releases.TOOZ
@pytest.mark.parametrize("api", ["_compute", "_placement"])
def test_a_leader_that_cannot_reach_the_cloud_gives_way(
    open_ward, tmp_path, monkeypatch, api
):
    ward = open_ward(2)
    server = ward.boot(3, host="a")
    leader = ward.watch(sharing(tmp_path))
    wait_until(lambda: leader.leadership.active, "a leader")
    standby, send = ward.watch(sharing(tmp_path)), Api.send

    def fail_for_the_leader(self, *args):
        if self is getattr(leader, api):
            raise Unreachable("no route")
        return send(self, *args)

    monkeypatch.setattr(Api, "send", fail_for_the_leader)
    wait_until(lambda: standby.leadership.active, "the standby to take over")
    ward.die("a")
    ward.await_rescue(server)


@releases.TOOZ
def test_a_leader_that_cannot_reach_the_hosts_gives_way(open_ward, tmp_path):
    ward = open_ward(2)
    server = ward.boot(3, host="a")
    blind = {"uniserver_fencing": {"probe_command": "false {host}"}}
    leader = ward.watch(sharing(tmp_path) | blind)
    wait_until(lambda: leader.leadership.active, "a leader")
    ward.watch(sharing(tmp_path))
    ward.die("a")
    ward.await_rescue(server)


def test_a_device_that_was_never_seen_to_work_is_not_believed(ward):
    server = ward.boot(3, host="a")
    # It reads off, as an outlet that does not exist does, while the guests run on.
    devices = ward.directory / "wrong"
    devices.write_text(
        panel.devices(m.panel for m in ward.machines.values()).replace(
            "panels/a", "panels/nowhere"
        )
    )
    ward.watch({"uniserver_fencing": {"devices_file": str(devices)}}, trusted="bc")
    ward.die("a", cut=True)
    ward.await_silence("a")
    ward.assert_untouched(server)
    ward.await_event(Kind.UNFENCED, reason="device_not_trusted", host="a")


def test_trust_outlasts_the_service(ward):
    server = ward.boot(3, host="a")
    ward.watch().stop()
    ward.die("a", cut=True)
    ward.watch()
    ward.await_rescue(server)
    assert ward.fences() == {"a": 1}


@releases.BUSY_EVACUATION
@pytest.mark.parametrize("arrived", [False, True])
def test_a_destination_that_no_probe_can_ask_reports_its_guests(ward, arrived):
    server = ward.boot(3, host="a")
    source = ward.machines["a"]
    source.restless.add(server)
    ward.watch()
    ward.make_unreliable("a")
    wait_until(lambda: server in source.copying, "the copy to begin")
    destination = ward.machines[ward.migrations(server)[-1]["dest_compute"]]
    destination.panel.stop_answering()
    if arrived:
        destination.guests[server] = source.guests.pop(server)
    ward.die("a")
    ward.await_unconfirmed_copy(server)
    assert not ward.evacuations(server)

    def report():
        destination.manager.update_available_resource(context.get_admin_context())
        ward.await_looks(1)
        return ward.evacuations(server) or ward.told(
            Kind.STRANDED, reason="guest_elsewhere"
        )

    wait_until(report, "a verdict")
    if arrived:
        for _ in range(3):
            report()
        assert (ward.evacuations(server), ward.copies(server)) == (
            0,
            [destination.name],
        )
    else:
        ward.await_rescue(server)


def test_a_migration_in_error_needs_proof_that_its_guest_has_not_arrived(open_ward):
    ward = open_ward(1)
    destination, source = ward.add("stock", stock=True), ward.machines["a"]
    server = ward.boot(3, host="a")
    source.restless.add(server)
    ward.live_migrate(server)
    wait_until(lambda: server in source.copying, "the copy to begin")
    ward.add("b")
    ward.watch()
    destination.guests[server] = source.guests.pop(server)
    destination.panel.stop_answering()
    number = ward.migrations(server)[-1]["id"]
    migration = objects.Migration.get_by_id(context.get_admin_context(), number)
    migration.status = "error"
    migration.save()
    ward.die("a")
    ward.await_unconfirmed_copy(server)
    assert (ward.evacuations(server), ward.copies(server)) == (0, ["stock"])


def test_a_host_is_recovered_while_each_list_of_services_is_slow(
    open_ward, monkeypatch
):
    ward = open_ward(2, {"uniserver_fencing": {"settle_time": 1}})
    server = ward.boot(3, host="a")
    heartbeat_monitor = ward.watch().heartbeat_monitor
    services = heartbeat_monitor._services

    def wait_for_a_cell_that_hangs():
        found = services()
        threading.Event().wait(3.5)
        return found

    monkeypatch.setattr(heartbeat_monitor, "_services", wait_for_a_cell_that_hangs)
    ward.die("a")
    ward.await_rescue(server)
    assert ward.fences() == {"a": 1}
    ward.power_on("a")
    ward.await_rejoined("a")
