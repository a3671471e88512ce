"""The commands status and capacity, and the gauges, agree with what then happens."""

import threading
from unittest import mock

from nova_uniserver import conf
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import MarkStore, Trust
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.recovery import report
from nova_uniserver.recovery.moves.fenced_hosts import FencedHosts
from nova_uniserver.recovery.repair.allocations import StaleHolds
from nova_uniserver.status import summary
from nova_uniserver.status.capacity import CapacityReader
from nova_uniserver.status.overview import FleetOverview
from tests.functional import releases
from tests.functional.recovery.cluster import SOON_DOWN
from tests.functional.recovery.test_lost_cell import TwoCells

GAUGES = {
    "uniserver_reporting": {"metrics": True, "gauge_interval": 0.5},
    "uniserver_capacity": {"interval": 0.5},
}


def gauges(cluster):
    return {
        " ".join([each.name, *labels]): value
        for each in cluster.recovery.gauges.read()
        for labels, value in each.values.items()
    }


def await_gauges(cluster, expected):
    try:
        wait_until(lambda: expected.items() <= gauges(cluster).items(), "the gauges")
    except TimeoutError:
        found = gauges(cluster)
        assert {name: found.get(name) for name in expected} == expected


def capacity(cluster, *words):
    status, rows = cluster.command("capacity", *words)
    return status, {row["loss"]: row for row in rows}


def requests(cluster, *words):
    start = len(cluster.endpoints.requests)
    cluster.command(*words)
    made = [each for each in cluster.endpoints.requests[start:] if each[0] == "admin"]
    assert {each[2] for each in made} == {"GET"}
    return len(made)


def test_the_forecast_comes_true_and_the_gauges_last_until_the_repair(open_cluster):
    cluster = open_cluster(3, SOON_DOWN, vcpus=2)
    cluster.rack("r1", "a", "b")
    cluster.rack("r2", "c")
    first = cluster.boot(3, host="a")
    status, found = capacity(cluster, "--hosts", "3")
    assert (status, {loss: row["survives"] for loss, row in found.items()}) == (
        0,
        {"1 host": "yes", "3 hosts": "no", "1 rack": "yes"},
    )
    few = requests(cluster, "capacity"), requests(cluster, "status")

    second = cluster.boot(2, host="a")
    cluster.fill("b", 3)
    victim, _ = cluster.fill("c", 0, 3, vcpus=1)
    assert (requests(cluster, "capacity"), requests(cluster, "status")) == few
    cluster.watch(GAUGES)
    status, found = capacity(cluster)
    assert status == 1
    assert [found["1 host"][key] for key in ("survives", "cases", "failing")] == [
        *("no", 3, 3)
    ]
    assert found["1 host"]["evicted"] == {"priority 0": 1}
    assert found["1 host"]["missing"]["VCPU"] == 2
    rack = found["1 rack"]
    assert (rack["worst"], rack["servers_down"], rack["missing"]["VCPU"]) == (
        "r1",
        2,
        3,
    )
    await_gauges(
        cluster,
        {
            "capacity_survives 1 host true no": 1,
            "capacity_missing 1 rack VCPU": 3,
            "host_unrecoverable a no_valid_host": 1,
            "servers_down": 0,
        },
    )

    size = gauges(cluster)["eviction_budget"]
    cluster.die("a")
    assert cluster.await_evacuation(first) == "c"
    await_gauges(
        cluster,
        {
            "hosts_in_trouble fenced": 1,
            "servers_down": 1,
            "servers_to_move stranded": 1,
            "servers_evicted": 1,
            "eviction_budget_left rescues": size - 1,
            "eviction_budget_left requests": size,
        },
    )
    wait_until(lambda: cluster.marks().report.evicted, "the report")
    for words in ([], ["--quick"]):
        status, found = cluster.command("status", *words)
        assert (status, found["in_trouble"]) == (0, {"fenced": ["a"]})
        assert found["servers"] == {"down": 1, "to_drain": 0, "evicted": 1}

    cluster.add("d", vcpus=8)
    cluster.await_evacuation(second)
    cluster.await_server(victim, "ACTIVE")
    names = ("servers_down", "servers_to_move stranded", "servers_evicted")
    await_gauges(cluster, dict.fromkeys(names, 0) | {"hosts_in_trouble fenced": 1})


def test_a_service_that_does_not_work_never_passes_for_health(
    open_cluster, monkeypatch
):
    cluster = open_cluster(2)
    cluster.boot(3, host="a")

    def await_state(state, status=1):
        def read():
            found = cluster.command("status")
            return found[1]["recovery"]["state"] == state and found

        exited, found = wait_until(read, f"the service to be {state}")
        assert exited == status
        return {host: why["code"] for host, why in found["unrecoverable"].items()}

    assert await_state("silent") == {"a": "recovery_stopped"}
    cluster.watch(GAUGES | {"uniserver_recovery": {"hang_timeout": 5}})
    assert await_state("active", 0) == {}

    cluster.command("pause", "--reason", "new switch")
    assert await_state("paused", 0) == {"a": "host_paused"}
    assert cluster.command("status")[1]["paused"][0]["reason"] == "new switch"
    await_gauges(cluster, {"fleet_paused": 1, "hosts_paused": 0})
    cluster.command("resume")

    # The loop of the moves survives this fault, but evacuates nothing.
    with mock.patch.object(FencedHosts, "observe", side_effect=KeyError):
        cluster.recovery._loops["moves"].wake()
        assert await_state("impaired") == {"a": "recovery_stopped"}
        await_gauges(cluster, {"recovery_loop_stalled evacuate": 1})
    await_state("active", 0)

    released = threading.Event()
    with mock.patch.object(StaleHolds, "run", lambda _: released.wait()):
        assert await_state("impaired") == {}
        assert cluster.marks().report.stalled == ("holds",)
    released.set()

    monkeypatch.setattr(report, "REPORT_INTERVAL", 1)
    monkeypatch.setattr(summary, "REPORT_LIFETIME", 5)
    await_state("active", 0)
    cluster.endpoints.down.add("compute")
    assert await_state("silent") == {"a": "recovery_stopped"}
    await_gauges(cluster, {"fencing_stopped": 1, "fleet_hosts": 2})


def test_a_blocked_maintenance_and_a_failed_gauge_are_no_emergency(open_cluster):
    cluster = open_cluster(2, vcpus=2)
    cluster.boot(3, 2, host="a")
    cluster.boot(3, 2, host="b")
    with mock.patch.object(CapacityReader, "coverage", side_effect=KeyError):
        cluster.watch(GAUGES | {"uniserver_auth": {"reads_volume_keys": False}})
        cluster.command("maintenance", "start", "a")
        expected = {"servers_to_move blocked": 1, "servers_to_move stranded": 0}
        await_gauges(cluster, expected | {"gauges_stale capacity": 1})
        assert "recovery_loop_stalled capacity_gauges" not in gauges(cluster)
        assert cluster.command("status", "--quick")[1]["recovery"]["state"] == "active"

    # The panel has no file of its own.
    api = ComputeApi(cluster.admin.access)
    options = FleetOverview(api, options=conf.load(strict=False)).options
    assert options.uniserver_auth.reads_volume_keys is False


def test_a_host_with_half_of_a_fence_level_is_unrecoverable(open_cluster):
    cluster = open_cluster(2)
    cluster.boot(3, host="a")
    api = ComputeApi(cluster.admin.access)
    for level, codes in ((False, ["device_not_trusted"]), (True, [])):
        MarkStore(api).write((Trust, "a", Trust(("outlet",), level)))
        overview = FleetOverview(api, options=conf.load(strict=False))
        found = CapacityReader(overview).unrecoverable().hosts
        assert [why.code for why in found.values()] == codes


def test_disks_and_groups_count_and_bad_input_is_refused(open_cluster):
    cluster = open_cluster(2)
    cluster.add("local", {"uniserver": {"disk_store": "own"}})
    cluster.add("stock", stock=True)
    cluster.boot(0, host="stock")
    cluster.boot(3, host="local")
    group = cluster.group("anti-affinity")
    for host in "ab":
        cluster.boot(3, host=host, hints={"group": group})
    cluster.set_service("stock", status="disabled")

    found = cluster.command("status")[1]["unrecoverable"]
    assert {host: why["code"] for host, why in found.items()} == {
        **dict.fromkeys(["a", "b", "local"], "no_valid_host"),
        "stock": "local_disk",
    }
    assert capacity(cluster)[1]["1 host"]["failing"] == 3
    late = capacity(cluster, "--time-limit", "1e-9")
    assert (late[0], late[1]["1 host"]["survives"]) == (1, "unproven")
    for words in (["--hosts", "0"], ["--time-limit", "nan"]):
        status, message = cluster.command("capacity", *words)
        assert status and words[0] in message


@releases.CELLS
def test_beside_a_lost_cell_the_status_shows_what_the_marks_tell():
    with TwoCells() as cluster:
        cluster.add("a")
        cluster.command("pause", "a")
        with cluster.without_the_other_cell():
            status, found = cluster.command("status")
            assert cluster.command("capacity")[0] == 1
    assert (status, found["in_trouble"], found["unrecoverable"]) == (1, None, None)
    assert (found["recovery"]["state"], found["paused"][0]["host"]) == ("silent", "a")
