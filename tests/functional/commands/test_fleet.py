"""The commands that look at the fleet tell what is so."""

import time

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks.aggregate import Confirmation, MarkStore
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional.commands.test_on_host import on


def rows(cluster, *words):
    status, result = cluster.command(*words)
    assert status == 0, result
    return result


def calls(cluster, *words):
    start = len(cluster.endpoints.requests)
    rows(cluster, *words)
    return [
        each[2] for each in cluster.endpoints.requests[start:] if each[0] == "admin"
    ]


def test_a_drain_as_the_commands_show_it_and_then_an_uninstall(open_cluster):
    cluster = open_cluster(2, vcpus=4)
    high, stopped = (
        cluster.boot(3, 2, host="a", name="db (1)"),
        cluster.boot(2, host="a"),
    )
    victim, filler = cluster.boot(0, 2, host="b"), cluster.boot(None, 2, host="b")
    cluster.admin.act(stopped, "os-stop")
    cluster.await_server(stopped, "SHUTOFF")
    # So that the victim finds no room there.
    cluster.set_service("a", status="disabled")
    cluster.watch()
    cluster.make_unreliable("a")
    cluster.await_move(high)
    cluster.await_status(high, "completed")
    cluster.command("pause", "b")

    few = calls(cluster, "host", "list")
    cluster.add("stock", stock=True, vcpus=1)
    cluster.add("d", vcpus=1)
    cluster.make_unreliable("d")
    assert calls(cluster, "host", "list") == few
    listed = {each["host"]: each for each in rows(cluster, "host", "list")}
    assert list(listed) == ["a", "d", "b", "stock"]
    assert (listed["stock"]["state"], bool(listed["b"]["paused"])) == (None, True)
    assert listed["b"]["servers"] == {"priority 3": 1, "priority 2": 1}
    shown = rows(cluster, "host", "show", "a")
    assert listed["a"].items() <= shown.items()
    assert (shown["state"], shown["service"]) == ("unreliable", "up, disabled")
    assert shown["reason"] == "it had an uncorrected error (memory)"
    assert shown["drain"] == {"moved": 1, "stranded": 1}
    assert "did you mean 'stock'" in cluster.command("host", "show", "stok")[1]

    found = [(r["server"], r["status"]) for r in rows(cluster, "server", "list")]
    assert found == [(stopped, "stranded"), (victim, "evicted")]
    story = [
        (r["action"], r["by"], r["destination"], r["result"])
        for r in rows(cluster, "server", "history", "db (1)")
    ]
    assert story == [
        ("create", "admin", None, None),
        ("live-migration", "uniserver", "b", "completed"),
        ("uniserver_make_room", "uniserver", None, None),
    ]
    assert "3 servers are named" in cluster.command("server", "history", "server")[1]

    status, refusal = cluster.command("uninstall")
    assert (status, victim in refusal, "a, b, d" in refusal) == (1, True, True)
    assert "UNRELIABLE" in cluster.admin.marks("a")
    cluster.delete(filler)
    cluster.await_server(victim, "ACTIVE")
    cluster.recovery.stop()
    cluster.rack("rack", "a")
    theirs = {"rack": "rack", "uniserver:rack": "an operator's own"}
    path = f"/os-aggregates/{cluster.marks().racks['a'].id}/action"
    cluster.admin.call("POST", path, {"set_metadata": {"metadata": theirs}})
    MarkStore(cluster.admin).quarantine(cluster.marks().racks["a"], 2e9)
    for name in "abd":
        cluster.stop(cluster.machines[name])
        cluster.start(cluster.machines[name], stock=True)

    ours, placement = marks.user_class(cluster.marks().user), cluster.admin.placement
    placement.create_resource_class("CUSTOM_THEIRS")
    assert placement.resource_classes("CUSTOM_") == {ours, "CUSTOM_THEIRS"}
    removed = [(each["removed"], each["name"]) for each in rows(cluster, "uninstall")]
    assert {("aggregate", "uniserver"), ("resource class", ours)} <= set(removed)
    assert placement.resource_classes("CUSTOM_") == {"CUSTOM_THEIRS"}
    assert placement.traits("CUSTOM_UNISERVER") == set()
    (rack,) = cluster.admin.call("GET", "/os-aggregates")["aggregates"]
    assert rack["metadata"] == theirs
    assert rows(cluster, "uninstall") == []
    cluster.boot(3)


def test_only_a_host_that_is_really_unavailable_can_be_confirmed(open_cluster):
    cluster = open_cluster(3)
    cluster.add("stock", stock=True)
    cluster.make_unreliable("a")
    on(cluster, "b", "drill", "unavailable")
    cluster.await_state("b", "unavailable")
    for host, cause in {
        "a": "not published that it is Unavailable",
        "b": "in a drill",
        "stock": "not published that it is Unavailable",
        "stok": "did you mean 'stock'",
    }.items():
        status, message = cluster.command("host", "confirm", host)
        assert (status, cause in message) == (1, True), message
    assert cluster.marks().confirmations == {}

    MarkStore(cluster.admin).write((Confirmation, "expired", Confirmation(1)))
    cluster.make_unavailable("c")
    began = time.time()
    assert rows(cluster, "host", "confirm", "c", "--for", "2h")[0]["confirmed"] == "c"
    ((host, mark),) = cluster.marks().confirmations.items()
    assert host == "c"
    assert began - 1 < mark.until - 7200 < time.time() + 1


def test_the_plan_changes_nothing_and_is_what_then_happens(open_cluster):
    cluster = open_cluster(3, {"uniserver_recovery": {"restore_delay": 3600}}, vcpus=6)
    group = {"group": cluster.group("anti-affinity")}
    apart, evicting = (
        cluster.boot(3, host="a", hints=group),
        cluster.boot(2, 2, host="a"),
    )
    low, stopped = cluster.boot(1, 2, host="a"), cluster.boot(3, host="a")
    cluster.boot(None, 3, host="b", hints=group)
    victim = cluster.boot(0, 2, host="b")
    cluster.boot(1, 5, host="c")
    cluster.admin.act(stopped, "os-stop")
    cluster.await_server(stopped, "SHUTOFF")

    assert set(calls(cluster, "host", "plan", "a")) == {"GET"}
    plan = rows(cluster, "host", "plan", "a")
    assert {r["server"]: (r["outcome"], r["destination"]) for r in plan} == {
        apart: ("evacuated", "c"),
        evicting: ("evacuated", "b"),
        victim: ("evicted", None),
        low: ("stranded", None),
        stopped: ("left", None),
    }

    cluster.watch()
    cluster.die("a")
    for row in (each for each in plan if each["destination"]):
        assert cluster.await_evacuation(row["server"]) == row["destination"]
    cluster.await_event(Kind.STRANDED, reason="no_valid_host", server=low)
    assert (cluster.evicted(), cluster.evacuations(stopped)) == ({victim}, 0)
    wait_until(
        lambda: (
            [(r["server"], r["status"]) for r in rows(cluster, "server", "list")]
            == [(low, "stranded"), (victim, "evicted")]
        ),
        "the list to show the same",
    )
    assert rows(cluster, "host", "list")[0]["service"] == "fenced"


def test_the_groups_are_listed_once_however_many_hosts_drain(open_cluster):
    cluster = open_cluster(3)
    cluster.boot(3, host="a")
    cluster.boot(3, host="b")

    def listings():
        del cluster.endpoints.requests[:]
        rows(cluster, "server", "list")
        return sum("server-groups" in each[3] for each in cluster.endpoints.requests)

    cluster.make_unreliable("a")
    few = listings()
    cluster.make_unreliable("b")
    assert listings() == few
