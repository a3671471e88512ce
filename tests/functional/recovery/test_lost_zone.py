"""An operator confirms that the zone east is off, and its servers recover in west."""

import sys

import pytest
from oslo_config import cfg

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.demo.cloud import merged
from nova_uniserver.demo.endpoints import ADMIN
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.recovery import zones
from nova_uniserver.recovery.moves import lost_zones
from nova_uniserver.reporting.events import Kind
from nova_uniserver.status import zone_ties
from tests.functional import releases
from tests.functional.recovery.cluster import SOON_DOWN
from tests.functional.recovery.test_zones import boot_with_a_volume

pytestmark = releases.CELLS

RECOVER = ("zone", "recover", "east", "--confirm-off")
#: Two silent hosts are too many, so that the service fences none by itself.
OPTIONS = merged(SOON_DOWN, {"uniserver_fencing": {"max_silent": 1}})
ONE_BY_ONE = {"uniserver_evacuation": {"max_concurrent": 1}}
PINNED = {"availability_zone": "east"}


@pytest.fixture
def open_zones(open_cluster):
    def start(east="ab", west="c", options=None, **by_host):
        cluster = open_cluster(0, merged(OPTIONS, options or {}))
        for zone, hosts in (("east", east), ("west", west)):
            body = {"aggregate": {"name": zone, "availability_zone": zone}}
            made = cluster.admin.call("POST", "/os-aggregates", body)["aggregate"]
            for host in hosts:
                cluster.add(host, by_host.get(host))
                path = f"/os-aggregates/{made['id']}/action"
                cluster.admin.call("POST", path, {"add_host": {"host": host}})
        return cluster

    return start


def lose(cluster, *hosts):
    cluster.die(*hosts)
    cluster.await_down(*hosts)


def outcomes(cluster, *words):
    status, rows = cluster.command(*words)
    assert status == 0, rows
    return {row["server"]: (row["outcome"], row["code"]) for row in rows}


def requested(cluster):
    return [event.server for event in cluster.events_of(Kind.EVACUATING)]


def writes(cluster, *words):
    """Run a command, and return its exit status and its requests that write."""
    before = len(cluster.endpoints.requests)
    status, _ = cluster.command(*words)
    made = cluster.endpoints.requests[before:]
    return status, [each for each in made if each[0] == ADMIN and each[2] != "GET"]


def test_servers_leave_in_one_order_and_pinned_ones_return_with_the_zone(open_zones):
    cluster = open_zones(options=ONE_BY_ONE)
    free = [cluster.boot(p, host=h) for p, h in ((3, "b"), (2, "a"), (1, "b"))]
    pinned = cluster.boot(3, host="a", **PINNED)
    cluster.watch()
    planned = outcomes(cluster, "zone", "plan", "east")
    lose(cluster, "a", "b")

    done = outcomes(cluster, *RECOVER)
    expected = dict.fromkeys(free, ("evacuate", None))
    expected[pinned] = "pinned", "pinned_to_zone"
    assert list(done.items()) == list(planned.items()) == list(expected.items())
    wait_until(lambda: all(cluster.copies(s) == ["c"] for s in free), "all to arrive")
    assert requested(cluster) == free
    cluster.await_event(Kind.STRANDED, reason="pinned_to_zone", server=pinned)
    assert not cluster.fences()
    assert writes(cluster, *RECOVER) == (0, [])
    _, rows = cluster.command("server", "list", "--status", "stranded")
    assert [row["server"] for row in rows] == [pinned]

    for host in "ba":
        cluster.power_on(host)
        cluster.await_rejoined(host)
    wait_until(lambda: cluster.copies(pinned) == ["a"], "the pinned server to start")
    assert cluster.actions(pinned).count("evacuate") == 0
    assert [cluster.copies(each) for each in free] == [["c"]] * 3


def test_each_tie_to_the_zone_is_named_and_spares_its_server_a_try(open_zones):
    cluster = open_zones(
        a={"cinder": {"cross_az_attach": False}},
        b={"uniserver": {"disk_store": "only-in-east"}},
    )
    hints = {"hints": {"group": cluster.group("affinity")}}
    tied = {
        boot_with_a_volume(cluster): "volumes_in_zone",
        cluster.boot(3, host="b"): "store_in_zone",
        cluster.boot(3, host="a", **hints, **PINNED): "pinned_to_zone",
        cluster.boot(3, host="a", **hints): "group_in_zone",
    }
    free = cluster.boot(0, host="a")
    cfg.CONF.set_override("default_schedule_zone", "east")
    tied[cluster.boot(3, host="a")] = "pinned_to_zone"
    cluster.watch()
    lose(cluster, "a", "b")

    expected = {server: ("pinned", code) for server, code in tied.items()}
    assert outcomes(cluster, *RECOVER) == expected | {free: ("evacuate", None)}
    assert cluster.await_evacuation(free) == "c"
    for server, code in tied.items():
        cluster.await_event(Kind.STRANDED, reason=code, server=server)
        assert (cluster.status(server), cluster.evacuations(server)) == ("ACTIVE", 0)


def test_a_refusal_changes_nothing(open_zones):
    cluster = open_zones()
    assert writes(cluster, "zone", "recover", "eest", "--confirm-off") == (1, [])
    lose(cluster, "a")
    assert writes(cluster, *RECOVER) == (1, [])
    # Nova shows it as down, although its heartbeats go on.
    cluster.set_service("b", forced_down=True)
    assert writes(cluster, *RECOVER) == (1, [])
    cluster.die("b")
    assert writes(cluster, *RECOVER[:-1]) == (1, [])
    assert writes(cluster, "zone", "plan", "east") == (0, [])
    cluster.command("pause")
    assert writes(cluster, *RECOVER) == (1, [])
    cluster.command("resume")

    status, made = writes(cluster, *RECOVER)
    # So a command that is killed has stored all orders, or none.
    assert (status, len(made)) == (0, 1)
    assert cluster.marks().orders.keys() == {"a", "b"}
    assert writes(cluster, *RECOVER) == (0, [])


def test_hosts_that_are_fenced_disabled_paused_or_still_on(open_zones):
    cluster = open_zones("abcd", "ef")
    servers = {host: cluster.boot(3, host=host) for host in "bcd"}
    # It waits for room in its zone, which has been lost by the time that there is any.
    cluster.boot(3, vcpus=8, host="a", **PINNED)
    cluster.watch()
    cluster.die("a")
    cluster.await_event(Kind.STRANDED, reason="no_valid_host", host="a")
    cluster.machines["a"].bmc.break_bmc()
    cluster.set_service("b", status="disabled")
    cluster.command("pause", "c")
    cluster.silence("b", "c", "d")
    cluster.stop(cluster.machines["d"], cleanly=False)
    lose(cluster, "b", "c")
    cluster.await_down("d")

    assert outcomes(cluster, *RECOVER)[servers["c"]] == ("wait", "host_paused")
    cluster.await_evacuation(servers["b"], source="b")
    cluster.await_event(Kind.STRANDED, reason="pinned_to_zone", host="a")
    cluster.await_event(Kind.UNFENCED, reason="hypervisor_answers", host="d")
    assert not cluster.evacuations(servers["c"])
    cluster.command("resume", "c")
    cluster.await_evacuation(servers["c"], source="c")
    assert not cluster.evacuations(servers["d"])
    assert cluster.service("b")["status"] == "disabled"


def test_a_host_that_dies_in_another_zone_afterwards_is_fenced(open_zones):
    cluster = open_zones("ab", "cd", {"uniserver_fencing": {"max_fences_per_hour": 1}})
    server = cluster.boot(3, host="c")
    cluster.watch()
    lose(cluster, "a", "b")
    cluster.await_event(Kind.FENCING_STOPPED, reason="too_many_silent")
    outcomes(cluster, *RECOVER)
    cluster.await_event(Kind.RECOVERED, reason="fleet_stable")
    cluster.die("c")
    assert cluster.await_evacuation(server, source="c") == "d"
    assert cluster.fences() == {"c": 1}


def test_a_zone_with_more_hosts_than_are_handled_at_once(open_zones, monkeypatch):
    monkeypatch.setattr(zones, "AT_ONCE", 1)
    monkeypatch.setattr(lost_zones, "_REREAD", 0)
    cluster = open_zones("abc", "d", ONE_BY_ONE)
    servers = [cluster.boot(p, host=h) for p, h in zip((3, 2, 1), "cba", strict=True)]
    # Each probe takes so long that the orders together outlast `silence`.
    slow = f"{sys.executable} -c 'import time; time.sleep(9)' {{host}}"
    probe = {"probe_command": slow, "probe_timeout": 1.5}
    cluster.watch({"uniserver_fencing": probe})
    lose(cluster, "a", "b", "c")
    outcomes(cluster, *RECOVER)
    wait_until(lambda: all(cluster.copies(s) == ["d"] for s in servers), "all", 120)
    assert requested(cluster) == servers
    cluster.await_true_allocations()


def test_a_pinned_server_moves_if_its_zone_returns_without_its_host(
    open_zones, monkeypatch
):
    monkeypatch.setattr(zones, "RETURN_TIME", 1.0)
    cluster = open_zones()
    server = cluster.boot(3, host="a", **PINNED)
    cluster.watch()
    lose(cluster, "a", "b")
    outcomes(cluster, *RECOVER)
    cluster.await_event(Kind.STRANDED, reason="pinned_to_zone", server=server)
    cluster.await_heartbeat_polls(5)
    assert cluster.marks().records["a"].zone
    cluster.power_on("b")
    assert cluster.await_evacuation(server) == "b"
    assert cluster.evacuations(server) == 1


def test_a_server_leaves_once_it_is_unpinned(open_zones):
    cluster = open_zones()
    version = cluster.admin.call("GET", "/")["version"]["version"]
    if int(version.removeprefix("2.")) < 104:
        pytest.skip("this release cannot unpin a server")
    server = cluster.boot(3, host="a", **PINNED)
    cluster.watch()
    lose(cluster, "a", "b")
    outcomes(cluster, *RECOVER)
    cluster.await_event(Kind.STRANDED, reason="pinned_to_zone", server=server)
    body = {"server": {"pinned_availability_zone": None}}
    ComputeApi(cluster.admin.access, "2.104").call("PUT", f"/servers/{server}", body)
    assert cluster.await_evacuation(server) == "c"


def test_a_pin_that_nova_does_not_show_costs_one_try(open_zones, monkeypatch):
    monkeypatch.setattr(zone_ties, "PINNED_ZONE", "2.95")
    cluster = open_zones()
    server = cluster.boot(3, host="a", **PINNED)
    cluster.watch()
    lose(cluster, "a", "b")
    outcomes(cluster, *RECOVER)
    cluster.await_event(Kind.STRANDED, reason="pinned_to_zone", server=server)
    cluster.await_heartbeat_polls(5)
    assert cluster.evacuations(server) == 1
    cluster.power_on("a")
    cluster.await_server(server, "ACTIVE")


def test_the_commands_calls_do_not_grow_with_the_servers(open_zones):
    cluster = open_zones("a", "b")

    def calls():
        cluster.boot(3, host="a", **PINNED)
        cluster.admin.act(stopped := cluster.boot(3, host="a"), "os-stop")
        cluster.await_server(stopped, "SHUTOFF")
        boot_with_a_volume(cluster)
        before = len(cluster.endpoints.requests)
        assert outcomes(cluster, "zone", "plan", "east")[stopped][0] == "left"
        return sum(each[0] == ADMIN for each in cluster.endpoints.requests[before:])

    assert calls() == calls()
