"""The recovery service drives Debian's agents, and believes only a proven "off"."""

from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import BadInput
from nova_uniserver.reporting.events import Kind
from tests.fence_devices import EATON, Bmc, Pdu, section


def wiring(cluster, *sections):
    (path := cluster.directory / "real-devices").write_text("".join(sections))
    return {"uniserver_fencing": {"devices_file": str(path)}}


def supply(cluster, host, *feeds):
    """Let the host run for as long as any of these devices' outlets is on."""

    def follow():
        if not any(device.power[outlet] for device, outlet in feeds):
            (cluster.machines[host].bmc.path / "on").unlink(missing_ok=True)

    for device, _ in feeds:
        device.on_change = follow


def await_trusted(cluster, host, count):
    wait_until(lambda: len(cluster.marks().trust[host].devices) == count, "trust")


def test_both_plugs_are_cut_by_a_service_that_never_saw_the_host_run(open_cluster):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    with Pdu() as pdu:
        supply(cluster, "a", (pdu, 7), (pdu, 19))
        options = wiring(cluster, pdu.section("a pdu", "7,19"))
        cluster.watch(options, trusted=["a"])
        await_trusted(cluster, "a", 2)
        cluster.recovery.stop()
        cluster.die("a", cut=True)
        cluster.watch(options, trusted=["a"])
        cluster.await_evacuation(server)
        assert pdu.off == {7, 19}


def test_a_level_of_two_pdus_follows_a_bmc_that_does_not_switch(open_cluster, tmp_path):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    with Bmc(tmp_path) as bmc, Pdu() as left, Pdu(EATON) as right:
        bmc.stuck.add("1")
        supply(cluster, "a", (left, 7), (right, 7))
        sections = (
            left.section("a left", 7, level=2),
            right.section("a right", 7, level=2),
            bmc.section("a bmc", level=1, power_timeout=1),
        )
        cluster.watch(wiring(cluster, *sections), trusted=["a"])
        await_trusted(cluster, "a", 3)
        cluster.die("a", cut=True)
        cluster.await_evacuation(server)
        assert left.off == right.off == {7}


def test_an_outlet_that_does_not_exist_confirms_nothing(open_cluster):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    with Pdu() as pdu:
        cluster.watch(wiring(cluster, pdu.section("a pdu", 77)), trusted=[])
        cluster.await_event(Kind.FENCE_DEVICE, host="a")
        cluster.die("a", cut=True)
        cluster.await_silence("a")
        verdicts = (Kind.FENCED, Kind.UNFENCED, Kind.FENCE_FAILED)
        wait_until(
            lambda: any(cluster.events_of(k, host="a") for k in verdicts), "a verdict"
        )
        assert not cluster.events_of(Kind.FENCED)
        cluster.assert_untouched(server)


def test_the_service_does_not_start_with_devices_that_would_mislead_it(open_cluster):
    cluster, here = open_cluster(0), {"ip": "127.0.0.1"}
    files = {
        "fence_scsi": section("a disk", "fence_scsi", plug="a"),
        "fence_sbd": section("a disk", "fence_sbd", plug="a"),
        "missing_as_off": section("a vm", "fence_virsh", missing_as_off=1, **here),
        "comment": section("a pdu", "fence_apc_snmp", plug="7 ; PSU A", **here),
        "same device": section("a bmc", "fence_ipmilan", password=1, **here)
        + section("b bmc", "fence_ipmilan", password=2, **here),
    }

    def refuses(cause):
        try:
            cluster.start_recovery(wiring(cluster, files[cause])).stop()
        except BadInput as error:
            return cause in str(error)
        return False

    assert [cause for cause in files if not refuses(cause)] == []
