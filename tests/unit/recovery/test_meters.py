"""The meters: Redfish over real TLS, the hot hosts, the totals and their record."""

import dataclasses
import random
import types

import pytest

from nova_uniserver import conf
from nova_uniserver.cloud.marks import power
from nova_uniserver.cloud.marks.parking import Parking
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.power import meters, savings
from nova_uniserver.policy.power.energy import PowerModel
from nova_uniserver.policy.power.meters import (
    Heat,
    HotHosts,
    Meter,
    MeterSettings,
    Sample,
)
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.recovery.fencing.devices import Devices
from nova_uniserver.recovery.power import bmcs
from nova_uniserver.status.power import savings_of
from tests import redfish_server
from tests.redfish_server import PASSWORD, link

pytestmark = pytest.mark.filterwarnings("ignore:Unverified HTTPS")
SETTINGS = MeterSettings(enabled=True, max_inlet_temperature=35)
MODEL = PowerModel(300, 0.6, 10, 0.8)


@pytest.fixture
def bmc(tmp_path):
    with redfish_server.serving(tmp_path) as server:
        server.system("a")
        yield server


def devices(bmc, **changes):
    (path := bmc.pem.with_name("devices")).write_text(bmc.section("a", **changes))
    return Devices(path)


def reader(bmc, **changes):
    poller = bmcs.BmcPoller(devices(bmc, **changes), lambda _: True)
    return lambda: poller.poll(["a", "without a device"], 60).get("a")


def test_the_inlet_is_found_by_context_or_name_and_is_never_a_parts(bmc):
    read = reader(bmc)
    others = [
        {"Name": "32-P/S 1 Inlet", "ReadingCelsius": 11},
        {"Name": "Inlet", "PhysicalContext": "PowerSupply", "ReadingCelsius": 11},
        {"Name": "GPU_INLET_TEMP", "ReadingCelsius": 11},
        {"Name": "Inlet 2", "ReadingCelsius": 11, "Status": {"State": "Absent"}},
        {"Name": "CPU1 Temp", "ReadingCelsius": 11},
        None,
    ]
    for names in (
        {"Name": "System Board Inlet Temp", "PhysicalContext": "SystemBoard"},
        {"Name": "01-Inlet Ambient"},
        {"Name": "Ambient Temp"},
        {"Name": "INLET_AIR_TEMP"},
        {"Name": "Temp 9", "PhysicalContext": "Intake"},
    ):
        bmc.pages["/a/t"] = {"Temperatures": [*others, names | {"ReadingCelsius": 25}]}
        assert read() == Sample(True, 200, 25), names
    bmc.pages["/a/t"] = {"Temperatures": others}
    assert read() == Sample(True, 200, None)


def test_an_absurd_reading_is_none(bmc):
    read = reader(bmc)
    for value in (0, -128, 65535, 10**400, float("nan"), None, "25", True, [25]):
        bmc.system("a", value, value)
        assert read() == Sample(True), value


def test_the_newer_resources_come_first_and_a_dead_link_does_no_harm(bmc):
    read = reader(bmc)
    bmc.pages["/a/chassis"] |= {
        "EnvironmentMetrics": link("/e"),
        "ThermalSubsystem": link("/s"),
    }
    assert read() == Sample(True, 200, 22)
    bmc.pages |= {
        "/e": {"PowerWatts": {"Reading": 374}, "TemperatureCelsius": {"Reading": 39}},
        "/s": {"ThermalMetrics": link("/m")},
        "/m": {"TemperatureSummaryCelsius": {"Intake": {"Reading": 24.8}}},
    }
    assert read() == Sample(True, 374, 24.8)
    sensor = {"DataSourceUri": "/Chassis/1/Sensors/InletTemp", "Reading": 23}
    bmc.pages["/m"] = {"TemperatureReadingsCelsius": [sensor]}
    assert read() == Sample(True, 374, 23)


def test_a_blade_has_its_enclosures_air_and_not_its_power(bmc):
    read = reader(bmc)
    bmc.system("box", 4000, 27)
    bmc.pages["/box/chassis"]["Links"] = {"ComputerSystems": [link("/a"), link("/b")]}
    bmc.pages["/a"]["Links"]["Chassis"].insert(0, link("/box/chassis"))
    assert read() == Sample(True, 200, 22)
    bmc.pages["/a/chassis"] = {"ChassisType": "Blade"}
    assert read() == Sample(True, None, 27)


def test_no_link_or_redirect_to_another_address_is_followed(bmc):
    # The same server under another name, so that a broken guard reaches nobody else.
    read, other = reader(bmc), f"https://localhost:{bmc.port}/elsewhere"
    for page in ({"Power": link(other)}, other):
        bmc.pages["/a/chassis"] = page
        assert "another address" in str(read())
    assert "/elsewhere" not in bmc.requests


def test_a_refused_login_is_not_repeated_and_not_shown(bmc):
    read = reader(bmc, passwd="wrong-word")
    fault = str(read())
    assert "401" in fault
    assert "wrong-word" not in fault
    assert read() is None
    assert bmc.requests == ["/a"]


def test_the_login_and_the_certificate_are_the_agents(bmc, monkeypatch):
    script = {"passwd": None, "passwd_script": f"echo {PASSWORD}"}
    address = {"ip": f"127.0.0.1:{bmc.port}", "ipport": None}
    read = reader(bmc, ssl_insecure=None, **script, **address)
    assert "TLS fails" in str(read())
    assert not bmc.requests
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(bmc.pem))
    assert read() == Sample(True, 200, 22)


def test_a_bmc_that_a_fence_may_need_gets_no_request(bmc):
    assert bmcs.BmcPoller(devices(bmc), lambda _: False).poll(["a"], 60) == {}
    assert not bmc.requests


def hot(before=None, now=0, **inlets):
    found = {host: Meter(100, inlet=each) for host, each in inlets.items()}
    return meters.hot_hosts(found, before or HotHosts(), now, SETTINGS)


def test_a_host_is_hot_until_it_has_cooled_or_its_reading_is_stale():
    state, seen = None, []
    for inlet in (35, 35.1, 33.1, 33, 34.9, 40):
        state = hot(state, a=inlet)
        seen.append(state.heat("a", 0) is Heat.HOT)
    assert seen == [False, True, True, False, False, True]
    assert state.heat("a", 100) is Heat.NONE
    assert hot(state, now=100, a=40) == HotHosts()


def test_heat_refuses_no_rescue_and_nothing_once_it_is_widespread():
    assert {p for p in Purpose if Heat.HOT.refuses(p)} == {"boot", "maintenance"}
    cool = dict.fromkeys("cdefg", 20)
    assert hot(a=40, b=40, **cool).heat("a", 0) is Heat.HOT
    heat = hot(a=40, b=40, h=40, **cool).heat("a", 0)
    assert heat is Heat.WIDESPREAD
    assert not any(map(heat.refuses, Purpose))


def test_a_saving_is_measured_only_with_readings_while_idle_and_while_off():
    meter = Meter().after(Sample(True, 250), 1, empty=False)
    assert savings.of_parking(meter, MODEL, 0)[:3] == (170, True, False)
    meter = meter.after(Sample(True, 120), 1, empty=True)
    assert savings.of_parking(meter, MODEL, 0)[:3] == (110, True, False)
    meter = meter.after(Sample(False, 20, 45), 1, empty=True)
    assert savings.of_parking(meter, MODEL, 0)[:3] == (100, True, True)
    assert meter.inlet is None


def test_no_second_counts_twice_whoever_adds_it():
    hosts = [
        savings.Saving(1000, parked=True, measured=True, since=1800),
        savings.of_parking(Meter(), MODEL, 0),
        savings.of_margins(1, MODEL, 0),
    ]
    total = None
    # A repeated round, and a successor whose clock is behind.
    for now in (0, 1000, 1000, 400, 2000, 3600):
        total = savings.add(total, hosts, now)
    assert dataclasses.astuple(total) == pytest.approx((0, 3600, 0.5, 0.17, 0.0432))


def test_the_record_of_a_thousand_hosts_is_small_and_outlasts_old_parts():
    draw, now = random.Random(1).uniform, 1_800_000_000
    found = {
        f"compute-{n:04}.dc1.example.org": Meter(
            now, *(round(draw(low, 3 * low), 1) for low in (200, 15, 90, 8))
        )
        for n in range(1000)
    }
    hot = meters.hot_hosts(found, HotHosts(), 0, SETTINGS)
    total = savings.EnergySaved(now + 1 / 3, now + 1 / 3, 1e9 / 7, 1e9 / 7, 1e9 / 7)
    stored = power.metadata(power.PowerRecord(found, hot, total))
    assert len(stored) < 100
    assert max(map(len, stored.values())) == 255
    assert power.hot_hosts(stored) == hot != HotHosts()
    one = HotHosts({"a": now})
    assert power.hot_hosts(stored | power.metadata(power.PowerRecord(hot=one))) == one
    assert power.hot_hosts(stored | {f"{power.HOT}0000": "é"}) == HotHosts()


@pytest.mark.parametrize(
    "text", ["35", "nan\nenabled = true", "95\nenabled = true", "35C\nenabled = true"]
)
def test_a_limit_that_could_not_work_is_refused(tmp_path, text):
    path = tmp_path / "nova.conf"
    path.write_text(f"[uniserver_meters]\nmax_inlet_temperature = {text}\n")
    with pytest.raises(BadInput, match="max_inlet_temperature"):
        conf.meters.settings(conf.load([str(path)]))


def test_a_host_that_has_not_woken_saves_nothing():
    fleet = {
        name: types.SimpleNamespace(
            alive=False, parking=Parking(ParkingStage.PARKED, overdue=overdue)
        )
        for name, overdue in (("off", False), ("not woken", True))
    }
    assert set(savings_of(fleet, {}, {}, MODEL, 0)) == {"off"}
