"""The commands that look at the fleet tell what is so."""

import time

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks.aggregate import Confirmation, MarkStore
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional.commands.test_on_host import on


def rows(ward, *words):
    status, result = ward.command(*words)
    assert status == 0, result
    return result


def calls(ward, *words):
    start = len(ward.front.requests)
    rows(ward, *words)
    return [each[2] for each in ward.front.requests[start:] if each[0] == "admin"]


def test_a_drain_as_the_commands_show_it_and_then_an_uninstall(open_ward):
    ward = open_ward(2, vcpus=4)
    high, stopped = ward.boot(3, 2, host="a", name="db (1)"), ward.boot(2, host="a")
    victim, filler = ward.boot(0, 2, host="b"), ward.boot(None, 2, host="b")
    ward.admin.act(stopped, "os-stop")
    ward.await_server(stopped, "SHUTOFF")
    # So that the victim finds no room there.
    ward.set_service("a", status="disabled")
    ward.watch()
    ward.make_unreliable("a")
    ward.await_move(high)
    ward.await_status(high, "completed")
    ward.command("pause", "b")

    few = calls(ward, "host", "list")
    ward.add("stock", stock=True, vcpus=1)
    ward.add("d", vcpus=1)
    ward.make_unreliable("d")
    assert calls(ward, "host", "list") == few
    listed = {each["host"]: each for each in rows(ward, "host", "list")}
    assert list(listed) == ["a", "d", "b", "stock"]
    assert (listed["stock"]["state"], bool(listed["b"]["paused"])) == (None, True)
    assert listed["b"]["servers"] == {"priority 3": 1, "priority 2": 1}
    shown = rows(ward, "host", "show", "a")
    assert listed["a"].items() <= shown.items()
    assert (shown["state"], shown["service"]) == ("unreliable", "up, disabled")
    assert shown["reason"] == "it had an uncorrected error (memory)"
    assert shown["drain"] == {"moved": 1, "stranded": 1}
    assert "did you mean 'stock'" in ward.command("host", "show", "stok")[1]

    found = [(r["server"], r["status"]) for r in rows(ward, "server", "list")]
    assert found == [(stopped, "stranded"), (victim, "evicted")]
    story = [
        (r["action"], r["by"], r["destination"], r["result"])
        for r in rows(ward, "server", "history", "db (1)")
    ]
    assert story == [
        ("create", "admin", None, None),
        ("live-migration", "uniserver", "b", "completed"),
        ("uniserver_make_room", "uniserver", None, None),
    ]
    assert "3 servers are named" in ward.command("server", "history", "server")[1]

    status, refusal = ward.command("uninstall")
    assert (status, victim in refusal, "a, b, d" in refusal) == (1, True, True)
    assert "UNRELIABLE" in ward.admin.marks("a")
    ward.delete(filler)
    ward.await_server(victim, "ACTIVE")
    ward.recovery.stop()
    ward.rack("rack", "a")
    theirs = {"rack": "rack", "uniserver:rack": "an operator's own"}
    path = f"/os-aggregates/{ward.marks().racks['a'].id}/action"
    ward.admin.call("POST", path, {"set_metadata": {"metadata": theirs}})
    MarkStore(ward.admin).quarantine(ward.marks().racks["a"], 2e9)
    for name in "abd":
        ward.stop(ward.machines[name])
        ward.start(ward.machines[name], stock=True)

    ours, placement = marks.user_class(ward.marks().user), ward.admin.placement
    placement.create_resource_class("CUSTOM_THEIRS")
    assert placement.resource_classes("CUSTOM_") == {ours, "CUSTOM_THEIRS"}
    removed = [(each["removed"], each["name"]) for each in rows(ward, "uninstall")]
    assert {("aggregate", "uniserver"), ("resource class", ours)} <= set(removed)
    assert placement.resource_classes("CUSTOM_") == {"CUSTOM_THEIRS"}
    assert placement.traits("CUSTOM_UNISERVER") == set()
    (rack,) = ward.admin.call("GET", "/os-aggregates")["aggregates"]
    assert rack["metadata"] == theirs
    assert rows(ward, "uninstall") == []
    ward.boot(3)


def test_only_a_host_that_is_really_unavailable_can_be_confirmed(open_ward):
    ward = open_ward(3)
    ward.add("stock", stock=True)
    ward.make_unreliable("a")
    on(ward, "b", "drill", "unavailable")
    ward.await_state("b", "unavailable")
    for host, cause in {
        "a": "not published that it is Unavailable",
        "b": "in a drill",
        "stock": "not published that it is Unavailable",
        "stok": "did you mean 'stock'",
    }.items():
        status, message = ward.command("host", "confirm", host)
        assert (status, cause in message) == (1, True), message
    assert ward.marks().confirmations == {}

    MarkStore(ward.admin).write((Confirmation, "expired", Confirmation(1)))
    ward.make_unavailable("c")
    began = time.time()
    assert rows(ward, "host", "confirm", "c", "--for", "2h")[0]["confirmed"] == "c"
    ((host, mark),) = ward.marks().confirmations.items()
    assert host == "c"
    assert began - 1 < mark.until - 7200 < time.time() + 1


def test_the_plan_changes_nothing_and_is_what_then_happens(open_ward):
    ward = open_ward(3, {"uniserver_recovery": {"restore_delay": 3600}}, vcpus=6)
    group = {"group": ward.group("anti-affinity")}
    apart, evicting = ward.boot(3, host="a", hints=group), ward.boot(2, 2, host="a")
    low, stopped = ward.boot(1, 2, host="a"), ward.boot(3, host="a")
    ward.boot(None, 3, host="b", hints=group)
    victim = ward.boot(0, 2, host="b")
    ward.boot(1, 5, host="c")
    ward.admin.act(stopped, "os-stop")
    ward.await_server(stopped, "SHUTOFF")

    assert set(calls(ward, "host", "plan", "a")) == {"GET"}
    plan = rows(ward, "host", "plan", "a")
    assert {r["server"]: (r["outcome"], r["destination"]) for r in plan} == {
        apart: ("evacuated", "c"),
        evicting: ("evacuated", "b"),
        victim: ("evicted", None),
        low: ("stranded", None),
        stopped: ("left", None),
    }

    ward.watch()
    ward.die("a")
    for row in (each for each in plan if each["destination"]):
        assert ward.await_rescue(row["server"]) == row["destination"]
    ward.await_event(Kind.STRANDED, "no host has room", server=low)
    assert (ward.evicted(), ward.evacuations(stopped)) == ({victim}, 0)
    wait_until(
        lambda: (
            [(r["server"], r["status"]) for r in rows(ward, "server", "list")]
            == [(low, "stranded"), (victim, "evicted")]
        ),
        "the list to show the same",
    )
    assert rows(ward, "host", "list")[0]["service"] == "fenced"
