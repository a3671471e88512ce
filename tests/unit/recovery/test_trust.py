"""Which devices the monitor comes to trust, by a clock that the test moves."""

import dataclasses
import math
import threading
import time

import pytest

from nova_uniserver import clock
from nova_uniserver.cloud.marks.aggregate import Marks, Trust
from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.recovery.trust import INTERVAL
from nova_uniserver.recovery.fencing import agents, trust
from nova_uniserver.recovery.fencing.devices import Devices
from nova_uniserver.reporting import events
from nova_uniserver.reporting.executor import Executor
from tests.fence_devices import section


@dataclasses.dataclass
class FakeMarkStore:
    trust: dict = dataclasses.field(default_factory=dict)
    writes: int = 0
    down: bool = False

    def read(self):
        return Marks({}, {}, {}, {}, {}, trust=dict(self.trust))

    def write(self, *changes):
        if self.down:
            raise Unreachable("Nova is down")
        self.writes += 1
        merged = self.trust | {host: mark for _, host, mark in changes}
        self.trust = {host: mark for host, mark in merged.items() if mark}


class FakeFleet:
    """Each host has one outlet of its own name, and a heartbeat every ten seconds."""

    def __init__(self, path):
        self.path, self.store, self.now = path, FakeMarkStore(), 0.0
        #: By outlet, what it reads, raises or waits for. The default is on.
        self.power = {}
        self.silent, self.beats, self.readings, self.alerts = set(), {}, [], []

    def start(self, hosts="a", dry_run=False, **more):
        sections = (section(f"{h} pdu", "true", **{"plug": h, **more}) for h in hosts)
        self.load("".join(sections), dry_run)

    def load(self, text, dry_run=False):
        self.path.write_text(text)
        self.devices = Devices(self.path)
        self.monitor = trust.DeviceMonitor(
            self.devices,
            self.store,
            Executor("The recovery service", dry_run),
            lambda host, since: self.beats.get(host, -math.inf) > since,
            60,
            lambda host, device: self.is_on(device, 60),
        )

    def is_on(self, device, _):
        self.readings.append((self.now, plug := device.settings.get("plug", "ceph")))
        found = self.power.get(plug, True)
        if isinstance(found, Exception):
            raise found
        if isinstance(found, threading.Event):
            threading.current_thread().name = "hanging"
            return found.wait()
        return found

    def run(self, seconds, step=1):
        for _ in range(int(seconds) // step):
            self.now += step
            if self.now % 10 < step:
                live = set(self.devices.hosts) - self.silent
                self.beats |= dict.fromkeys(live, self.now)
            self.monitor.run()
            while any(t.name == "uniserver-device" for t in threading.enumerate()):
                time.sleep(0)

    def trusted(self):
        marks, devices = self.store.read(), self.devices
        return "".join(
            h for h in devices.hosts if trust.trusted(devices.levels(h)[0], h, marks)
        )


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    fleet = FakeFleet(tmp_path / "devices")
    monkeypatch.setattr(agents, "is_on", fleet.is_on)
    monkeypatch.setattr(clock, "monotonic", lambda: fleet.now)
    with events.listening(lambda event: fleet.alerts.append(event.host)):
        yield fleet


def test_trust_needs_on_and_then_a_heartbeat(fleet):
    fleet.power, fleet.silent = {"b": False}, {"c"}
    fleet.start("abcd")
    fleet.run(9)
    assert fleet.trusted() == ""
    fleet.run(600)
    assert (fleet.trusted(), fleet.alerts, fleet.store.writes) == ("ad", ["b"], 1)


def test_trust_survives_a_restart_and_a_new_password_but_not_a_new_outlet(fleet):
    fleet.start("ab")
    fleet.run(10)
    fleet.silent = {"a"}
    fleet.start("a", password="new")
    fleet.run(10)
    assert (fleet.trusted(), list(fleet.store.trust)) == ("a", ["a"])
    fleet.start("a", plug="other")
    assert fleet.trusted() == ""


def test_a_level_needs_trust_in_each_of_its_devices(fleet):
    fleet.power = {"19": False}
    fleet.start(plug="7,19")
    fleet.run(60)
    assert (fleet.trusted(), fleet.store.trust["a"].level) == ("", False)
    fleet.power = {}
    fleet.run(60)
    assert (fleet.trusted(), fleet.store.trust["a"].level) == ("a", True)
    # A new outlet that cannot be read yields no verdict.
    fleet.power = {"20": agents.AgentFailed("no such outlet")}
    fleet.silent = {"a"}
    fleet.start(plug="7,19,20")
    fleet.run(3)
    assert (fleet.trusted(), fleet.store.trust["a"].level) == ("", False)


def test_off_for_a_live_host_ends_trust_and_a_failure_does_not(fleet):
    fleet.start("abc")
    fleet.run(10)
    faults = {"a": False, "b": agents.AgentFailed("no answer"), "c": KeyError("a bug")}
    for times in (1, 2):
        fleet.power = faults
        fleet.run(INTERVAL + 120, step=5)
        assert (fleet.trusted(), sorted(fleet.alerts)) == ("bc", sorted("abc" * times))
        fleet.power = {}
        fleet.run(1000, step=5)
        assert fleet.trusted() == "abc"


@pytest.mark.parametrize("late_heartbeat", [False, True])
@pytest.mark.parametrize("seconds_off", [20, 3 * INTERVAL])
def test_a_host_that_was_off_and_has_booted_keeps_trust(
    fleet, seconds_off, late_heartbeat
):
    fleet.start()
    fleet.run(10)
    fleet.power, fleet.silent = {"a": False}, {"a"}
    fleet.start()
    fleet.run(3)
    if late_heartbeat:
        fleet.beats["a"] = fleet.now
    fleet.run(seconds_off, step=5)
    fleet.power, fleet.silent = {}, set()
    fleet.run(60)
    assert (fleet.trusted(), fleet.alerts, fleet.store.writes) == ("a", [], 1)


@pytest.mark.parametrize("before", [True, False, agents.AgentFailed("no answer")])
def test_a_device_is_read_again_as_its_host_starts(fleet, before):
    fleet.power, fleet.silent = {"a": before}, {"a"}
    fleet.start()
    fleet.run(1300, step=5)
    fleet.power, fleet.silent = {}, set()
    fleet.run(30)
    assert fleet.trusted() == "a"


def test_later_readings_are_hourly_and_spread_out(fleet):
    fleet.start([f"node{each}" for each in range(40)])
    fleet.run(20)
    assert len(fleet.readings) == len(fleet.store.trust) == 40
    fleet.run(2 * INTERVAL, step=10)
    times = [time for time, _ in fleet.readings[40:]]
    assert len(times) == 80
    assert len({time // 600 for time in times[:40]}) >= 4
    assert fleet.store.writes == 1


def test_hanging_devices_do_not_hold_up_the_others(fleet):
    fleet.power = dict.fromkeys("abcdefghijkl", hanging := threading.Event())
    fleet.start("abcdefghijklz")
    fleet.run(10)
    hanging.set()
    assert fleet.trusted() == "z"


def test_a_failed_write_and_a_lost_mark_are_made_good(fleet):
    fleet.start()
    fleet.store.down = True
    with pytest.raises(Unreachable):
        fleet.run(10)
    fleet.store.down = False
    fleet.run(1)
    assert fleet.trusted() == "a"
    fleet.store.trust = {"a": Trust(("other",))}
    fleet.run(90)
    assert fleet.trusted() == "a"


def test_an_address_in_ceph_is_trusted_from_its_first_guest_on(fleet):
    fleet.power = {"ceph": None}
    fleet.load(section("a ceph", "ceph_blocklist", ip="192.0.2.7", user="fence"))
    fleet.run(1200)
    assert (fleet.trusted(), fleet.alerts) == ("", [])
    assert len(fleet.readings) < 25
    fleet.power = {}
    fleet.run(75)
    assert fleet.trusted() == "a"
    fleet.power = {"ceph": None}
    fleet.run(2 * INTERVAL, step=5)
    assert (fleet.trusted(), fleet.alerts) == ("a", [])
    fleet.power = {"ceph": False}
    fleet.run(INTERVAL + 120, step=5)
    assert (fleet.trusted(), fleet.alerts) == ("", ["a"])


def test_a_dry_run_alerts_and_stores_nothing(fleet):
    fleet.power = {"b": False}
    fleet.start("ab", dry_run=True)
    fleet.run(60)
    assert (fleet.alerts, fleet.store.writes) == (["b"], 0)
