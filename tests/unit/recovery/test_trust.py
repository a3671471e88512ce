"""Which devices the monitor comes to trust, by a clock that the test moves."""

import dataclasses
import math
import threading
import time

import pytest

from nova_uniserver.cloud.marks.aggregate import Marks, Trust
from nova_uniserver.exception import Unreachable
from nova_uniserver.recovery.fencing import agents, trust
from nova_uniserver.recovery.fencing.devices import Devices
from nova_uniserver.reporting import events
from nova_uniserver.reporting.executor import Executor
from tests.fence_devices import section


@dataclasses.dataclass
class Board:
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


class Rig:
    """Each host has one outlet of its own name, and a heartbeat every ten seconds."""

    def __init__(self, path):
        self.path, self.board, self.now = path, Board(), 0.0
        #: By outlet, what it reads, raises or waits for. The default is on.
        self.power = {}
        self.silent, self.beats, self.readings, self.alerts = set(), {}, [], []

    def start(self, hosts="a", dry_run=False, **more):
        sections = (section(f"{h} pdu", "true", **{"plug": h, **more}) for h in hosts)
        self.path.write_text("".join(sections))
        self.devices = Devices(self.path)
        self.monitor = trust.DeviceMonitor(
            self.devices,
            self.board,
            Executor("The recovery service", dry_run),
            lambda host, since: self.beats.get(host, -math.inf) > since,
            60,
            lambda: self.now,
        )

    def is_on(self, device, _):
        self.readings.append((self.now, plug := device.settings["plug"]))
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
        marks, devices = self.board.read(), self.devices
        return "".join(
            h for h in devices.hosts if trust.trusted(devices.levels(h)[0], h, marks)
        )


@pytest.fixture
def rig(tmp_path, monkeypatch):
    rig = Rig(tmp_path / "devices")
    monkeypatch.setattr(agents, "is_on", rig.is_on)
    with events.listening(lambda event: rig.alerts.append(event.host)):
        yield rig


def test_trust_needs_on_and_then_a_heartbeat(rig):
    rig.power, rig.silent = {"b": False}, {"c"}
    rig.start("abcd")
    rig.run(9)
    assert rig.trusted() == ""
    rig.run(600)
    assert (rig.trusted(), rig.alerts, rig.board.writes) == ("ad", ["b"], 1)


def test_trust_survives_a_restart_and_a_new_password_but_not_a_new_outlet(rig):
    rig.start("ab")
    rig.run(10)
    rig.silent = {"a"}
    rig.start("a", password="new")
    rig.run(10)
    assert (rig.trusted(), list(rig.board.trust)) == ("a", ["a"])
    rig.start("a", plug="other")
    assert rig.trusted() == ""


def test_a_level_needs_trust_in_each_of_its_devices(rig):
    rig.power = {"19": False}
    rig.start(plug="7,19")
    rig.run(60)
    assert rig.trusted() == ""
    rig.power = {}
    rig.run(60)
    assert rig.trusted() == "a"


def test_off_for_a_live_host_ends_trust_and_a_failure_does_not(rig):
    rig.start("abc")
    rig.run(10)
    faults = {"a": False, "b": agents.AgentFailed("no answer"), "c": KeyError("a bug")}
    for times in (1, 2):
        rig.power = faults
        rig.run(trust.INTERVAL + 120, step=5)
        assert (rig.trusted(), sorted(rig.alerts)) == ("bc", sorted("abc" * times))
        rig.power = {}
        rig.run(1000, step=5)
        assert rig.trusted() == "abc"


@pytest.mark.parametrize("late_heartbeat", [False, True])
@pytest.mark.parametrize("seconds_off", [20, 3 * trust.INTERVAL])
def test_a_host_that_was_off_and_has_booted_keeps_trust(
    rig, seconds_off, late_heartbeat
):
    rig.start()
    rig.run(10)
    rig.power, rig.silent = {"a": False}, {"a"}
    rig.start()
    rig.run(3)
    if late_heartbeat:
        rig.beats["a"] = rig.now
    rig.run(seconds_off, step=5)
    rig.power, rig.silent = {}, set()
    rig.run(60)
    assert (rig.trusted(), rig.alerts, rig.board.writes) == ("a", [], 1)


@pytest.mark.parametrize("before", [True, False, agents.AgentFailed("no answer")])
def test_a_device_is_read_again_as_its_host_starts(rig, before):
    rig.power, rig.silent = {"a": before}, {"a"}
    rig.start()
    rig.run(1300, step=5)
    rig.power, rig.silent = {}, set()
    rig.run(30)
    assert rig.trusted() == "a"


def test_later_readings_are_hourly_and_spread_out(rig):
    rig.start([f"node{each}" for each in range(40)])
    rig.run(20)
    assert len(rig.readings) == len(rig.board.trust) == 40
    rig.run(2 * trust.INTERVAL, step=10)
    times = [time for time, _ in rig.readings[40:]]
    assert len(times) == 80
    assert len({time // 600 for time in times[:40]}) >= 4
    assert rig.board.writes == 1


def test_hanging_devices_do_not_hold_up_the_others(rig):
    rig.power = dict.fromkeys("abcdefghijkl", hanging := threading.Event())
    rig.start("abcdefghijklz")
    rig.run(10)
    hanging.set()
    assert rig.trusted() == "z"


def test_a_failed_write_and_a_lost_mark_are_made_good(rig):
    rig.start()
    rig.board.down = True
    with pytest.raises(Unreachable):
        rig.run(10)
    rig.board.down = False
    rig.run(1)
    assert rig.trusted() == "a"
    rig.board.trust = {"a": Trust(("other",))}
    rig.run(90)
    assert rig.trusted() == "a"


def test_a_dry_run_alerts_and_stores_nothing(rig):
    rig.power = {"b": False}
    rig.start("ab", dry_run=True)
    rig.run(60)
    assert (rig.alerts, rig.board.writes) == (["b"], 0)
