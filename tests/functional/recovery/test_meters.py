"""The recovery service reads Redfish, and the scheduler and the commands heed it."""

import pytest
import urllib3

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import MarkStore
from nova_uniserver.cloud.marks.parking import Parking
from nova_uniserver.cloud.marks.power import PowerStore
from nova_uniserver.demo import fake_bmc
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.policy.scheduling import refusals
from nova_uniserver.recovery.power.parking import Parker
from nova_uniserver.reporting.events import Kind
from nova_uniserver.status import power
from nova_uniserver.status.overview import FleetOverview
from tests import redfish_server
from tests.functional import releases

pytestmark = [releases.PLACEMENT, pytest.mark.filterwarnings("ignore:Unverified HTTPS")]


@pytest.fixture
def open_cloud(open_cluster, monkeypatch):
    """Starts a cloud. Its fixtures replace urllib3's HTTPS, which it does not use."""

    def start(*args, **more):
        cluster = open_cluster(*args, **more)
        real = urllib3.connection.HTTPSConnection
        monkeypatch.setattr(urllib3.HTTPSConnectionPool, "ConnectionCls", real)
        return cluster

    return start


@pytest.fixture
def bmc(tmp_path):
    with redfish_server.serving(tmp_path) as server:
        yield server


def options(cluster, bmc, metered):
    path = bmc.pem.with_name("devices")
    others = [n for n in cluster.machines if n not in metered]
    text = fake_bmc.devices(fake_bmc.FakeBmc(cluster.directory, n) for n in others)
    path.write_text("\n".join([text, *map(bmc.section, metered)]))
    return {
        "uniserver_fencing": {"devices_file": str(path)},
        "uniserver_meters": {
            "enabled": True,
            "interval": 0.3,
            "max_inlet_temperature": 35,
        },
    }


def test_a_hot_host_takes_only_a_rescue_that_has_no_other_room(open_cloud, bmc):
    cluster = open_cloud(3, vcpus=2)
    evacuee = cluster.boot(3, host="a")
    cluster.boot(3, host="a")
    cluster.boot(3, host="c")
    bmc.system("b", inlet=41)
    bmc.system("c", inlet=41)
    cluster.watch(options(cluster, bmc, "bc"), trusted=["a"])
    cluster.await_event(Kind.FLEET_TROUBLE, "2 hosts hot")
    cluster.delete(cluster.boot(0, vcpus=2))

    bmc.system("c", inlet=22)
    cluster.await_event(Kind.CONDITION, "no longer counts", host="c")
    refused = cluster.try_boot(0, vcpus=2)
    assert refusals.rule_in(refused["fault"]["message"]) == refusals.HEAT
    assert cluster.command("power", "status")[1]["hot"] == ["b"]
    rows = cluster.command("maintenance", "start", "a", "--dry-run")[1]
    assert {each["reason"] for each in rows} >= {refusals.HEAT}

    # Nova's weighers prefer the empty host.
    probe = cluster.boot(0)
    assert cluster.host(probe) == "c"
    cluster.delete(probe)
    rows = cluster.command("host", "plan", "a")[1]
    assert [each["destination"] for each in rows] == ["c", "b"]
    cluster.delete(next(e["server"] for e in rows if e["server"] != evacuee))
    cluster.live_migrate(evacuee)
    wait_until(lambda: cluster.statuses(evacuee) == ["completed"], "the migration")
    assert cluster.host(evacuee) == "c"
    last = cluster.boot(3, host="a")
    cluster.die("a")
    cluster.await_evacuation(last)
    assert cluster.host(last) == "b"


def test_the_energy_saved_outlasts_the_service_and_counts_once(
    open_cloud, bmc, monkeypatch
):
    # The test writes the parking mark, and parking must not change it.
    monkeypatch.setattr(Parker, "has_work", lambda *_: False)
    cluster = open_cloud(2)
    store, given = PowerStore(cluster.admin), options(cluster, bmc, "b")
    bmc.system("b", watts=3620)
    first = cluster.start_recovery(given)
    wait_until(lambda: "b" in store.read().meters, "a reading")
    first.stop()
    bmc.system("b", watts=20, state="Off")
    record, since = store.read(), clock.now()
    assert record.meters["b"].idle_watts == 3620
    MarkStore(cluster.admin).write((Parking, "b", Parking(ParkingStage.PARKED, since)))
    cluster.die("b", cut=True)

    for _ in range(2):
        service, began = cluster.start_recovery(given), clock.now()
        wait_until(lambda t=began: store.read().saved.until > t, "a round")
        service.stop()
    saved = store.read().saved
    assert saved.since == record.saved.since
    assert saved.parked_measured == pytest.approx((saved.until - since) / 1000)
    shown = cluster.command("power", "status")[1]
    assert shown["parked"] == ["b"]
    assert (shown["draws_watts_measured"], shown["draws_watts_estimated"]) == (20, 180)
    assert (shown["saves_watts_measured"], shown["saves_watts_estimated"]) == (3600, 0)
    assert shown["parking_saved_kwh_measured"] == round(saved.parked_measured, 6)

    late = Parking(ParkingStage.WAKING, since, overdue=True)
    MarkStore(cluster.admin).write((Parking, "b", late))
    overview = FleetOverview(ComputeApi(cluster.admin.access))
    gauges = {each.name: each.values for each in power.gauges(overview)}
    assert gauges["host_not_woken"] == {("b",): 1}
    assert gauges["host_power_watts"] == {
        ("a", "estimated"): 180,
        ("b", "measured"): 20,
    }
    assert list(store.erase()) == [("aggregate", "uniserver-power")]
