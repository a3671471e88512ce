"""The report of a host's failure tells what has happened, whoever has recorded it."""

import datetime
import threading
import time
from unittest import mock

from nova_uniserver.cli import fleet
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import incidents
from nova_uniserver.cloud.marks.incidents import IncidentStore
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy import incidents as policy
from nova_uniserver.policy.incidents import Impact, Incident
from tests import command
from tests.functional.commands.test_fleet import calls, rows
from tests.functional.commands.test_on_host import on
from tests.unit.policy.test_incidents import largest_record


def await_report(cluster, host, condition):
    def look():
        status, report = last[0] = cluster.command("incident", "show", host)
        return status == 0 and condition(report) and report

    last = [None]
    try:
        return wait_until(look, f"the report of {host}")
    except TimeoutError:
        raise AssertionError(f"{last[0]}\n{cluster.story()}") from None


def outcomes(report):
    return {e["id"]: (e["role"], e["outcome"]) for e in report["servers"]}


def steps(report):
    return [each["event"] for each in report["timeline"] if not each["server"]]


def seconds(moment):
    return datetime.datetime.fromisoformat(moment).timestamp()


def test_a_host_that_is_drained_dies_and_returns_is_one_incident(open_cluster):
    cluster = open_cluster(2, vcpus=4)
    high = cluster.boot(3, host="a", name="db")
    low = cluster.boot(1, 2, host="a", name="web | <b>[x](y)")
    victim = cluster.boot(0, 4, host="b", name="batch")
    cluster.watch()
    assert rows(cluster, "incident", "list") == []
    cluster.make_unreliable("a")
    drained = {high: ("drained", "live-migrated"), victim: ("victim", "down")}
    first = await_report(cluster, "a", lambda report: outcomes(report) == drained)
    assert first["failure"] == "unreliable"
    assert (first["still_down"], first["recovered"]) == (1, None)
    few = calls(cluster, "incident", "show", "a"), calls(cluster, "incident", "list")

    # No service sees the death, and the one that fences the host does not last.
    cluster.recovery.stop()
    cluster.die("a")
    died = time.time()
    cluster.watch(trusted=())
    cluster.await_evacuation(low)
    back = time.time()
    cluster.recovery.stop()
    cluster.watch(trusted=())
    await_report(cluster, "a", lambda report: "fenced" in steps(report))
    cluster.power_on("a")
    cluster.await_rejoined("a")
    cluster.await_server(victim, "ACTIVE")
    await_report(cluster, "a", lambda report: "back" in steps(report))
    on(cluster, "a", "reset")
    await_report(cluster, "a", lambda report: report["status"] == "closed")
    cluster.recovery.stop()

    report = rows(cluster, "incident", "show", first["id"])
    assert [step for step in steps(report) if step != "silent"] == [
        *("first_error", "unreliable", "last_seen", "fence_began", "fenced"),
        *("back", "healthy"),
    ]
    assert outcomes(report) == {
        high: ("drained", "live-migrated"),
        low: ("resident", "evacuated"),
        victim: ("victim", "restored"),
    }
    row = next(each for each in report["servers"] if each["id"] == low)
    assert died - 10 <= seconds(row["down"]) <= died < seconds(row["back"]) <= back
    assert abs(seconds(row["back"]) - seconds(row["down"]) - row["downtime"]) <= 2
    assert (row["precision"], row["destination"]) == ("at most", "b")
    (project,) = report["projects"]
    assert project["project"] == cluster.admin.server(high)["tenant_id"]
    assert (project["servers"], project["evicted"], project["still_down"]) == (3, 1, 0)
    (listed,) = rows(cluster, "incident", "list", "--host", "a")
    assert listed.items() <= report.items()
    assert listed["failure"] == "unreliable, died"
    assert few == (
        calls(cluster, "incident", "show", "a"),
        calls(cluster, "incident", "list"),
    )

    api = ComputeApi(cluster.admin.access)
    with mock.patch.object(fleet.FleetCommand, "connect", lambda *_: api):
        text = command.run("incident", "show", "a", form="table").stdout
    assert text.count(r"`web \| <b>[x](y)`") == text.count("<b>") == 2
    assert rows(cluster, "incident", "list", "--host", "b") == []
    assert cluster.command("incident", "list", "--host", "typo")[0] == 1
    assert cluster.command("incident", "show", "b")[0] == 1


def test_a_store_that_hangs_delays_no_recovery_and_a_planned_stop_is_no_incident(
    open_cluster,
):
    cluster, released = open_cluster(3, vcpus=2), threading.Event()
    server, victim = cluster.boot(3, 2, host="a"), cluster.boot(0, 2, host="b")
    cluster.boot(3, 2, host="c")
    hung, write = threading.Event(), IncidentStore._set

    def hanging(store, changes):
        hung.set()
        released.wait()
        write(store, changes)

    cluster.watch()
    with mock.patch.object(IncidentStore, "_set", hanging):
        try:
            cluster.die("a")
            assert hung.wait(60)
            cluster.await_evacuation(server)
        finally:
            released.set()
    expected = {server: ("resident", "evacuated"), victim: ("victim", "down")}
    report = await_report(
        cluster, "a", lambda r: outcomes(r) == expected and "fenced" in steps(r)
    )
    found = [each["event"] for each in report["timeline"]]
    assert found[-3:] == ["fenced", "evicted", "evacuated"]
    cluster.delete(victim)
    report = await_report(cluster, "a", lambda report: report["recovered"])
    assert outcomes(report)[victim] == ("victim", "deleted")

    cluster.stop(cluster.machines["c"])
    cluster.await_silence("c")
    assert [each["host"] for each in rows(cluster, "incident", "list")] == ["a"]


def test_a_host_that_crashes_and_boots_without_a_fence_is_one_incident(open_cluster):
    cluster = open_cluster(2)
    server = cluster.boot(0, host="a")
    cluster.start_drains()
    wait_until(lambda: cluster.recovery.heartbeat_monitor.beating("a"), "heartbeats")
    cluster.die("a")
    report = await_report(cluster, "a", outcomes)
    assert outcomes(report) == {server: ("resident", "unknown")}
    cluster.power_on("a")
    report = await_report(cluster, report["id"], lambda report: report["recovered"])
    assert outcomes(report) == {server: ("resident", "restarted")}
    assert (report["failure"], report["ended"]) == ("died", None)
    assert len(rows(cluster, "incident", "list")) == 1


def test_the_largest_record_fits_into_nova_and_uninstall_removes_all(open_cluster):
    cluster = open_cluster(0)
    api, large = cluster.admin, largest_record()
    small = Incident("small", "b", 1.0, servers=(Impact("id", policy.Role.VICTIM),))
    IncidentStore(api).save([small, large])
    assert IncidentStore(api).read() == [small, large]

    # A service is killed before it has removed the rest of a longer version.
    (aggregate,) = api.call("GET", "/os-aggregates")["aggregates"]
    path = f"/os-aggregates/{aggregate['id']}"
    shorter = Incident(large.id, large.host, large.opened)
    changes = {**incidents.metadata(shorter), f"{incidents.PREFIX}small:000": "mangled"}
    api.call("POST", f"{path}/action", {"set_metadata": {"metadata": changes}})
    api.call("PUT", path, {"aggregate": {"name": "renamed"}})
    store = IncidentStore(api)
    assert store.read() == [shorter]
    store.save([shorter])
    assert api.call("GET", path)["aggregate"]["metadata"] == incidents.metadata(shorter)

    assert {"removed": "aggregate", "name": "renamed"} in rows(cluster, "uninstall")
    assert api.call("GET", "/os-aggregates")["aggregates"] == []
