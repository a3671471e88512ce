"""Hosts are parked and woken. The tests play their firmware while they wait."""

from concurrent import futures

import pytest

from nova_uniserver.compat import abilities
from nova_uniserver.demo.cloud import merged
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.recovery.moves.drains import Drains
from nova_uniserver.reporting.events import Kind
from tests.functional.recovery.cluster import SOON_DOWN

pytestmark = pytest.mark.skipif(not abilities.CLAIMS, reason="Ocata parks no host")

PARKING = {
    "uniserver_power": {
        "enabled": True,
        "interval": 1,
        "smoothing_time": 0.5,
        "min_hosts": 2,
    }
}
ONLY_SPARES = merged(
    PARKING,
    {
        "uniserver_power": {"smoothing_time": 3600, "min_hosts": 1, "headroom": 0},
        "uniserver_capacity": {"host_failures": 0},
    },
)


class Room:
    """Machines that follow their shutdown command and their power switch."""

    def __init__(self, cluster, names):
        self.cluster, self.off, self.deaf = cluster, set(), set()
        for name in names:
            cluster.add(name, self._options(name))

    def _halt(self, name):
        return self.cluster.directory / f"halt-{name}"

    def _options(self, name):
        return {"uniserver_power": {"shutdown_command": f"touch {self._halt(name)}"}}

    def until(self, condition, what):
        def look():
            for name, machine in self.cluster.machines.items():
                if self._halt(name).exists() and name not in self.deaf:
                    self._halt(name).unlink()
                    self.cluster.stop(machine)
                    machine.bmc.stop_answering()
                    (machine.bmc.path / "on").unlink()
                    self.off.add(name)
                elif name in self.off and machine.bmc.on:
                    self.off.remove(name)
                    machine.boot()
                    machine.bmc.switch_on()
                    self.cluster.start(machine, self._options(name))
            return condition()

        try:
            return wait_until(look, what, 60)
        except TimeoutError as error:
            raise AssertionError(f"{error}\n{self.cluster.story()}") from None

    def stages(self):
        marks = self.cluster.marks().parking.items()
        return {h: m.stage for h, m in marks if m.stage is not ParkingStage.ON}

    def await_parked(self, *names):
        wanted = dict.fromkeys(names, ParkingStage.PARKED)
        self.until(lambda: self.stages() == wanted, f"only {names} to be parked")

    def order(self, *words):
        status, result = self.cluster.command(*words)
        assert status == 0, result

    def alerts(self):
        return [(e.reason, e.host) for e in self.cluster.events if e.alert]


@pytest.fixture
def open_room(open_cluster):
    return lambda names: Room(open_cluster(0, SOON_DOWN), names)


def test_idle_hosts_are_parked_and_one_takes_a_dead_hosts_servers(open_room):
    room = open_room("abcd")
    cluster = room.cluster
    servers = [cluster.boot(3, 2, host=name) for name in "abc"]
    cluster.watch(PARKING)

    room.until(
        lambda: list(room.stages().values()) == [ParkingStage.PARKED] * 2, "two parked"
    )
    parked = sorted(room.stages())
    cluster.await_silence(*parked)
    cluster.await_down(*parked)
    assert not room.alerts()
    assert all(map(cluster.runs, servers))
    cluster.assert_untouched(*servers)
    status = cluster.command("status")[1]
    assert status["parked"] == dict.fromkeys(parked, "parked")
    assert not (status["in_trouble"] or status["maintenance"])
    rows = cluster.command("host", "list")[1]
    assert [each["host"] for each in rows if each["service"] == "parked"] == parked
    assert "parked hosts" in str(cluster.command("capacity")[1])
    assert "hosts are parked" in cluster.command("uninstall")[1]
    assert not cluster.command("incident", "list")[1]

    # Without a reserve the evacuees have to wait for a host to wake.
    cluster.recovery.stop()
    dead, other = sorted(set("abcd") - set(parked))
    for name in (dead, other):
        free = 8 - cluster.used_vcpus().get(name, 0)
        servers += [cluster.boot(3, free, host=name)] if free else []
    lost = [each for each in servers if cluster.host(each) == dead]
    slow = {"interval": 3600, "tolerance": 0}
    cluster.watch(merged(ONLY_SPARES, {"uniserver_power": slow}))
    cluster.die(dead)
    room.until(
        lambda: all(set(cluster.copies(each)) & set(parked) for each in lost),
        "the servers to run on a woken host",
    )
    assert cluster.fences() == {dead: 1}
    assert set("abcd") <= cluster.marks().trust.keys()
    assert not cluster.events_of(Kind.CRASH)


def test_a_spare_wakes_for_a_request_or_a_victim_that_it_can_take(open_room):
    room = open_room("ab")
    cluster = room.cluster
    victim = cluster.boot(0, 6, host="a")
    options = merged(ONLY_SPARES, {"uniserver_power": {"min_on_time": 0}})
    cluster.watch(options)
    room.order("power", "park", "b")
    room.await_parked("b")
    cluster.recovery.stop()

    impossible = {"capabilities:hypervisor_type": "none"}
    assert cluster.refuses(0, 4, extra_specs=impossible)
    assert cluster.refuses(0, 9)
    assert not cluster.marks().wanted
    assert cluster.refuses(0, 4)
    assert list(cluster.marks().wanted) == ["b"]

    cluster.recovery = cluster.start_recovery(options)
    room.until(lambda: cluster.events_of(Kind.PARKING, reason="woken"), "b to wake")
    assert cluster.events_of(Kind.PARKING, reason="request_refused")
    room.await_parked("b")

    cluster.boot(3, 6)
    room.until(lambda: cluster.copies(victim) == ["b"], "the victim's restore on b")
    assert not cluster.fences()


def test_hosts_that_fail_or_are_held_and_the_end_of_parking(open_room):
    room = open_room("abcd")
    cluster = room.cluster
    room.deaf.add("d")
    cluster.watch(merged(ONLY_SPARES, {"uniserver_power": {"off_timeout": 12}}))
    room.order("power", "park", "b", "c", "d")
    room.until(lambda: ("not_shut_down", "d") in room.alerts(), "an alert about d")
    room.await_parked("b", "c")
    assert cluster.machines["d"].bmc.on
    assert "power wake b" in cluster.command("maintenance", "end", "b")[1]

    room.order("maintenance", "start", "b")
    cluster.machines["c"].bmc.break_bmc()
    cluster.recovery.stop()
    cluster.recovery = cluster.start_recovery()
    room.until(lambda: ("not_switched_on", "c") in room.alerts(), "an alert about c")
    assert cluster.command("status")[1]["parked"]["c"] == "not woken"
    assert not cluster.machines["b"].bmc.on

    cluster.machines["c"].bmc.switch_on()
    room.order("maintenance", "end", "b")
    room.until(lambda: not cluster.marks().parking, "the marks to go")
    assert not (room.off or cluster.marks().maintenance or cluster.fences())


def test_a_roll_wakes_a_spare_and_a_host_that_dies_while_emptied_is_fenced(
    open_room, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    room = open_room("abc")
    cluster = room.cluster
    server = cluster.boot(3, 2, host="a")
    cluster.rack("rolled", "c")
    cluster.watch(ONLY_SPARES)
    room.order("power", "park", "c")
    room.await_parked("c")

    roll = "maintenance", "roll", "--aggregate", "rolled", "--exec", "true"
    # Until then Nova would try to tell the host that it is disabled.
    cluster.await_down("c")
    cluster.set_service("c", status="disabled")
    assert cluster.command(*roll, "--no-reboot", "--timeout", "5s")[0] == 1
    assert not cluster.marks().parking_orders["c"].awake_until
    cluster.set_service("c", status="enabled")
    with futures.ThreadPoolExecutor() as pool:
        done = pool.submit(room.order, *roll, "--no-reboot", "--timeout", "50s")
        room.until(done.done, "the roll")
        done.result()
    assert cluster.marks().parking_orders["c"].spare

    # No server leaves, so that the host dies with one.
    monkeypatch.setattr(Drains, "_drain", lambda *_: None)
    room.order("power", "park", "a")
    room.until(lambda: room.stages() == {"a": ParkingStage.EMPTYING}, "a's emptying")
    cluster.die("a")
    cluster.await_evacuation(server)
    assert cluster.fences() == {"a": 1}
    assert not (room.stages() or cluster.marks().maintenance)
