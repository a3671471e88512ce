"""The recovery service meets damaged marks, old facts and faults of its own."""

import threading

import pytest
from nova import context, objects

from nova_uniserver.cloud.api import Api
from nova_uniserver.cloud.marks import incidents
from nova_uniserver.demo import fake_bmc
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Unreachable
from nova_uniserver.recovery.fencing.verification import PowerVerifier
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.recovery.cluster import SOON_DOWN
from tests.functional.recovery.test_leaders import sharing


def aggregate(cluster):
    listed = cluster.admin.call("GET", "/os-aggregates")["aggregates"]
    (found,) = (each for each in listed if each["name"] != incidents.NAME)
    return f"/os-aggregates/{found['id']}"


def test_a_pause_holds_in_a_renamed_aggregate(cluster):
    server = cluster.boot(3, host="a")
    cluster.watch()
    cluster.command("pause", "a")
    cluster.admin.call("PUT", aggregate(cluster), {"aggregate": {"name": "unused?"}})
    cluster.die("a")
    cluster.await_silence("a")
    cluster.assert_untouched(server)
    cluster.await_event(Kind.FAULT, "'unused?'", reason="aggregate_renamed")

    assert cluster.command("resume", "a") == (0, [])
    cluster.await_evacuation(server)
    assert aggregate(cluster)


def test_the_aggregate_is_deleted_during_a_recovery(open_cluster):
    cluster = open_cluster(2, vcpus=2)
    (server,), (other,) = cluster.fill("a", 1), cluster.fill("b", 3)
    cluster.command("pause", "b")
    cluster.watch()
    cluster.die("a")
    cluster.await_server(server, "ERROR")
    cluster.admin.call("DELETE", aggregate(cluster))
    cluster.delete(other)
    cluster.await_evacuation(server)
    assert cluster.events_of(Kind.FAULT, reason="marks_restored")
    assert cluster.marks().paused("b")
    cluster.power_on("a")
    cluster.await_rejoined("a")


def test_a_mark_that_no_service_remembers_raises_an_alert(open_cluster):
    cluster = open_cluster(2, SOON_DOWN, vcpus=2)
    (server,), (other,) = cluster.fill("a", 1), cluster.fill("b", 3)
    recovery = cluster.watch()
    cluster.die("a")
    cluster.await_server(server, "ERROR")
    recovery.stop()
    cluster.admin.call("DELETE", aggregate(cluster))
    cluster.delete(other)
    cluster.watch()
    cluster.await_event(Kind.UNFENCED, reason="forced_down_by_other", host="a")
    cluster.order("a", "--confirm-off")
    cluster.await_evacuation(server)


def test_no_command_breaks_on_a_value_out_of_range(open_cluster):
    cluster = open_cluster(2)
    cluster.command("pause", "a")
    marks = {
        "uniserver:pause:a": '{"format":1,"until":1e18}',
        "uniserver:pause:b": '{"format":1,"until":NaN}',
    }
    action = {"set_metadata": {"metadata": marks}}
    cluster.admin.call("POST", f"{aggregate(cluster)}/action", action)
    for words in ("host list", "host show a", "host plan b", "server list", "pause"):
        assert cluster.command(*words.split())[0] == 0, words
    cluster.command("resume")
    assert cluster.command("resume", "a", "b") == (0, [])


def test_ironics_services_are_no_hosts(open_cluster):
    cluster = open_cluster(4, {"uniserver_fencing": {"max_silent": 1}})
    server = cluster.boot(3, host="a")
    admin = context.get_admin_context()
    cluster.silence("c", "d")
    node, spare = (objects.ComputeNodeList.get_all_by_host(admin, h)[0] for h in "cd")
    for name in "cd":
        cluster.stop(cluster.machines.pop(name), cleanly=False)
    node.hypervisor_type = "ironic"
    node.save()
    spare.destroy()
    cluster.watch()
    cluster.die("a")
    assert cluster.await_evacuation(server) == "b"
    assert not cluster.events_of(Kind.SILENT, host="c") + cluster.events_of(
        Kind.SILENT, host="d"
    )


def test_an_old_view_of_the_heartbeats_is_not_acted_on(open_cluster, monkeypatch):
    cluster = open_cluster(2, SOON_DOWN, vcpus=2)
    (server,), (other,) = cluster.fill("a", 1), cluster.fill("b", 3)
    heartbeat_monitor = cluster.watch().heartbeat_monitor
    cluster.machines["a"].bmc.break_bmc()
    cluster.die("a")
    cluster.order("a", "--confirm-off")
    cluster.await_server(server, "ERROR")
    failures = []

    def fail():
        failures.append(1)
        raise Unreachable("the database")

    with monkeypatch.context() as patch:
        patch.setattr(heartbeat_monitor, "_services", fail)
        wait_until(lambda: len(failures) > 8, "the last poll to grow old")
        tries = cluster.evacuations(server)
        cluster.delete(other)
        wait_until(lambda: len(failures) > 24, "several rounds of evacuations")
        assert (cluster.host(server), cluster.evacuations(server)) == ("a", tries)
    cluster.await_evacuation(server)


def test_a_fault_in_one_reading_of_the_power_stops_no_other(open_cluster, monkeypatch):
    cluster = open_cluster(4)
    first, second = (cluster.boot(3, host=name) for name in "ab")
    recovery = cluster.watch()
    for name in "cd":
        cluster.set_service(name, status="disabled")
    cluster.die("a", "b")
    cluster.await_server(first, "ERROR"), cluster.await_server(second, "ERROR")
    recovery.stop()
    fixed, power = threading.Event(), PowerVerifier._power

    def fail_for_a(self, host):
        if host == "a" and not fixed.is_set():
            raise RuntimeError
        return power(self, host)

    monkeypatch.setattr(PowerVerifier, "_power", fail_for_a)
    cluster.set_service("d", status="enabled")
    cluster.watch()
    cluster.await_evacuation(second, source="b")
    cluster.await_event(
        Kind.FENCE_FAILED, "RuntimeError", reason="host_may_be_on", host="a"
    )
    assert cluster.host(first) == "a"
    fixed.set()
    cluster.await_evacuation(first)


@releases.TOOZ
@pytest.mark.parametrize("api", ["_compute", "_placement"])
def test_a_leader_that_cannot_reach_the_cloud_gives_way(
    open_cluster, tmp_path, monkeypatch, api
):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    leader = cluster.watch(sharing(tmp_path))
    wait_until(lambda: leader.leadership.active, "a leader")
    standby, send = cluster.watch(sharing(tmp_path)), Api.send

    def fail_for_the_leader(self, *args):
        if self is getattr(leader, api):
            raise Unreachable("no route")
        return send(self, *args)

    monkeypatch.setattr(Api, "send", fail_for_the_leader)
    wait_until(lambda: standby.leadership.active, "the standby to take over")
    cluster.die("a")
    cluster.await_evacuation(server)


@releases.TOOZ
def test_a_leader_that_cannot_reach_the_hosts_gives_way(open_cluster, tmp_path):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    blind = {"uniserver_fencing": {"probe_command": "false {host}"}}
    leader = cluster.watch(sharing(tmp_path) | blind)
    wait_until(lambda: leader.leadership.active, "a leader")
    cluster.watch(sharing(tmp_path))
    cluster.die("a")
    cluster.await_evacuation(server)


def test_a_device_that_was_never_seen_to_work_is_not_believed(cluster):
    server = cluster.boot(3, host="a")
    # It reads off, as an outlet that does not exist does, while the guests run on.
    devices = cluster.directory / "wrong"
    devices.write_text(
        fake_bmc.devices(m.bmc for m in cluster.machines.values()).replace(
            "bmcs/a", "bmcs/nowhere"
        )
    )
    cluster.watch({"uniserver_fencing": {"devices_file": str(devices)}}, trusted="bc")
    cluster.die("a", cut=True)
    cluster.await_silence("a")
    cluster.assert_untouched(server)
    cluster.await_event(Kind.UNFENCED, reason="device_not_trusted", host="a")


def test_trust_outlasts_the_service(cluster):
    server = cluster.boot(3, host="a")
    cluster.watch().stop()
    cluster.die("a", cut=True)
    cluster.watch()
    cluster.await_evacuation(server)
    assert cluster.fences() == {"a": 1}


@releases.BUSY_EVACUATION
@pytest.mark.parametrize("arrived", [False, True])
def test_a_destination_that_no_probe_can_ask_reports_its_guests(cluster, arrived):
    server = cluster.boot(3, host="a")
    source = cluster.machines["a"]
    source.restless.add(server)
    cluster.watch()
    cluster.make_unreliable("a")
    wait_until(lambda: server in source.copying, "the copy to begin")
    destination = cluster.machines[cluster.migrations(server)[-1]["dest_compute"]]
    destination.bmc.stop_answering()
    if arrived:
        destination.guests[server] = source.guests.pop(server)
    cluster.die("a")
    cluster.await_unconfirmed_copy(server)
    assert not cluster.evacuations(server)

    def report():
        destination.manager.update_available_resource(context.get_admin_context())
        cluster.await_heartbeat_polls(1)
        return cluster.evacuations(server) or cluster.events_of(
            Kind.STRANDED, reason="guest_elsewhere"
        )

    wait_until(report, "a verdict")
    if arrived:
        for _ in range(3):
            report()
        assert (cluster.evacuations(server), cluster.copies(server)) == (
            0,
            [destination.name],
        )
    else:
        cluster.await_evacuation(server)


def test_a_migration_in_error_needs_proof_that_its_guest_has_not_arrived(open_cluster):
    cluster = open_cluster(1)
    destination, source = cluster.add("stock", stock=True), cluster.machines["a"]
    server = cluster.boot(3, host="a")
    source.restless.add(server)
    cluster.live_migrate(server)
    wait_until(lambda: server in source.copying, "the copy to begin")
    cluster.add("b")
    cluster.watch()
    destination.guests[server] = source.guests.pop(server)
    destination.bmc.stop_answering()
    number = cluster.migrations(server)[-1]["id"]
    migration = objects.Migration.get_by_id(context.get_admin_context(), number)
    migration.status = "error"
    migration.save()
    cluster.die("a")
    cluster.await_unconfirmed_copy(server)
    assert (cluster.evacuations(server), cluster.copies(server)) == (0, ["stock"])


def test_a_host_is_recovered_while_each_list_of_services_is_slow(
    open_cluster, monkeypatch
):
    cluster = open_cluster(2, {"uniserver_fencing": {"settle_time": 1}})
    server = cluster.boot(3, host="a")
    heartbeat_monitor = cluster.watch().heartbeat_monitor
    services = heartbeat_monitor._services

    def wait_for_a_cell_that_hangs():
        found = services()
        threading.Event().wait(3.5)
        return found

    monkeypatch.setattr(heartbeat_monitor, "_services", wait_for_a_cell_that_hangs)
    cluster.die("a")
    cluster.await_evacuation(server)
    assert cluster.fences() == {"a": 1}
    cluster.power_on("a")
    cluster.await_rejoined("a")
