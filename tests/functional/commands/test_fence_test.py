"""fence test switches a host through Debian's agents, and always switches it back."""

import signal
import uuid
from concurrent import futures

import pytest

from nova_uniserver.cloud.marks.aggregate import MarkStore, Until
from nova_uniserver.cloud.placement import Claim, PlacementApi
from nova_uniserver.demo import fake_bmc
from nova_uniserver.demo.cloud import WATCHFUL, merged
from nova_uniserver.reporting.events import Kind
from tests.fence_devices import Bmc, Pdu, section
from tests.functional import releases
from tools.labcloud.plan import write_ini

pytestmark = releases.CLAIMS


def configure(cluster, *sections):
    (devices := cluster.directory / "real-devices").write_text("".join(sections))
    own = {
        "devices_file": str(devices),
        "probe_command": fake_bmc.probe_command(cluster.directory),
        "probe_ports": "",
    }
    options = merged(WATCHFUL, {"uniserver_fencing": own})
    write_ini(cluster.directory / "fence.conf", options)
    return {"uniserver_fencing": {"devices_file": str(devices)}}


def fence_test(cluster, host, *more):
    config = cluster.directory / "fence.conf"
    return cluster.command("fence", "test", host, "--config-file", config, *more)


def results(rows):
    return {row["level"]: row["result"] for row in rows}


@pytest.fixture
def in_turn():
    """Runs a machine's stops and starts, for which a device does not wait."""
    with futures.ThreadPoolExecutor(1) as pool:
        yield pool.submit


def test_each_level_is_proven_while_nothing_else_touches_the_host(
    open_cluster, in_turn, tmp_path
):
    cluster = open_cluster(2)
    machine, powered, candidates = cluster.machines["a"], [True], []
    placement = PlacementApi(cluster.admin.access)
    with Bmc(tmp_path) as bmc, Pdu() as pdu:

        def follow():
            on = bmc.power["1"] and (pdu.power[7] or pdu.power[19])
            if on and not powered[-1]:
                in_turn(machine.bmc.switch_on)
                in_turn(machine.boot)
                in_turn(cluster.start, machine)
            elif powered[-1] and not on:
                in_turn(cluster.die, "a")
                candidates.append(in_turn(placement.usages, "MEMORY_MB"))
            powered.append(on)

        bmc.on_change = pdu.on_change = follow
        sections = (
            section("a dump", "fence_kdump"),
            bmc.section("a bmc"),
            pdu.section("a pdu", "7,19"),
        )
        options = configure(cluster, *sections[1:])
        cluster.watch(options, trusted=["a"])
        configure(cluster, *sections)
        status, rows = fence_test(cluster, "a")
    assert (status, results(rows)) == (
        0,
        {"dump": "skipped", "bmc": "passed", "pdu:7 + pdu:19": "passed"},
    ), rows
    assert bmc.switched == [("1", False), ("1", True)]
    assert pdu.switched == [(7, False), (19, False), (7, True), (19, True)]
    other = placement.find([("name", "b")]).keys()
    assert [each.result().keys() for each in candidates] == [other, other]
    assert not cluster.events_of(Kind.FENCED)
    assert cluster.stats("a")["uniserver_state"] == "reliable"
    assert not cluster.marks().pauses
    assert cluster.service("a")["status"] == "enabled"
    assert not cluster.allocations()["a"]


def test_a_level_that_leaves_the_host_running_fails_and_is_switched_on(open_cluster):
    cluster = open_cluster(1)
    cluster.command("pause", "a", "--for", "5m")
    pauses = cluster.marks().pauses
    with Pdu() as pdu:
        pdu.power[9], pdu.stuck = False, {11}
        plugs = {"other": 8, "unused": 9, "half": "10,11"}
        configure(cluster, *(pdu.section(f"a {k}", plug) for k, plug in plugs.items()))
        status, rows = fence_test(cluster, "a")
    assert (status, [row["result"] for row in rows]) == (1, ["failed"] * 3)
    assert pdu.switched == [(8, False), (8, True), (10, False), (10, True)]
    assert cluster.marks().pauses == pauses


def test_ctrl_c_and_a_host_that_stays_down_leave_the_power_on(open_cluster, in_turn):
    cluster = open_cluster(1)
    with Pdu() as pdu:
        configure(cluster, pdu.section("a one", "7,19"), pdu.section("a two", 8))
        pdu.on_change = lambda: pdu.off == {7} and signal.raise_signal(signal.SIGINT)
        status, rows = fence_test(cluster, "a")
        assert (status, [row["result"] for row in rows]) == (
            1,
            ["failed", "not tested"],
        )
        assert len(pdu.switched) == 4
        assert not pdu.off

        MarkStore(cluster.admin).write((Until, "a", None))
        pdu.on_change = lambda: pdu.off == {7, 19} and in_turn(cluster.die, "a")
        status, rows = fence_test(cluster, "a", "--boot-timeout", "1")
        assert (status, rows[1]["result"]) == (1, "not tested")
        assert not pdu.off
        # Or the recovery service would switch it off as it boots.
        assert cluster.marks().paused("a")


def test_a_host_with_a_server_by_any_account_is_refused(open_cluster):
    cluster = open_cluster(3)
    cluster.boot(0, host="a")
    placement = PlacementApi(cluster.admin.access)
    (provider,) = placement.find([("name", "b")])
    placement.write({str(uuid.uuid4()): Claim({provider: {"VCPU": 1}}, "p", "u")})
    cluster.machines["c"].bmc.show([str(uuid.uuid4())])
    with Pdu() as pdu:
        configure(
            cluster, *(pdu.section(f"{h} pdu", n) for n, h in enumerate("abc", 1))
        )
        causes = {"a": "has servers", "b": "an allocation", "c": "runs the guest"}
        for host, cause in causes.items():
            status, message = fence_test(cluster, host)
            assert (status, cause in message) == (1, True), message
    assert not pdu.switched
    assert not cluster.marks().pauses
