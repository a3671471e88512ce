"""Which hosts the scheduler rules out for an evacuation, and for whose."""

import pytest
from nova import exception

from nova_uniserver import conf
from nova_uniserver.cloud.api import Api
from nova_uniserver.demo.machine import MachineDriver
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Unreachable
from nova_uniserver.reporting.events import Kind

EAST = "rbd:vms@11111111-1111-4111-8111-111111111111"
WEST = "rbd:vms@22222222-2222-4222-8222-222222222222"


def on(store):
    return {"uniserver": {"disk_store": store}}


def destinations(ward, server):
    return [each["dest_compute"] for each in ward.migrations(server)]


def break_spawning(monkeypatch, host):
    spawn = MachineDriver.spawn

    def fail_there(driver, *args, **more):
        if driver.machine.name == host:
            raise exception.VirtualInterfaceCreateException
        spawn(driver, *args, **more)

    monkeypatch.setattr(MachineDriver, "spawn", fail_there)


def lock_the_scheduler_out(ward, monkeypatch):
    """As with a wrong password on the scheduler alone, and a user given by name."""
    scheduler = ward.scheduler
    (ours,) = (
        each
        for each in scheduler.host_manager.enabled_filters
        if type(each).__name__ == "UniServerFilter"
    )
    locked_out = [ours._api.access, scheduler.preemptor.tools.compute.access]

    for each in locked_out:
        each.session.auth.auth_methods[0].user_id = None

    def refusing(call):
        def refused(api, *args):
            if any(api.access is each for each in locked_out):
                raise Unreachable("Keystone: the password is wrong")
            return call(api, *args)

        return refused

    for name in ("user", "send"):
        monkeypatch.setattr(Api, name, refusing(getattr(Api, name)))


def test_a_retry_avoids_the_empty_host_where_it_failed(open_ward, monkeypatch):
    ward = open_ward(1)
    # The weigher likes it less.
    ward.add("b", {"uniserver_margins": {"mode": "extended"}})
    ward.add("broken")
    server = ward.boot(3, host="a")
    break_spawning(monkeypatch, "broken")
    ward.watch()
    ward.die("a")
    wait_until(lambda: len(list(filter(None, destinations(ward, server)))) > 1, "two")
    assert destinations(ward, server)[:2] == ["broken", "b"]
    ward.await_rescue(server)


def test_room_is_made_rather_than_fail_on_one_host_for_good(open_ward, monkeypatch):
    ward = open_ward(2, vcpus=2)
    ward.add("broken", vcpus=64)
    server, victim = ward.boot(3, 2, host="a"), ward.boot(0, 2, host="b")
    break_spawning(monkeypatch, "broken")
    ward.watch({"uniserver_recovery": {"restore_delay": 3600}})
    ward.die("a")
    wait_until(lambda: len(list(filter(None, destinations(ward, server)))) > 2, "three")
    assert destinations(ward, server)[:3] == ["broken", "broken", "b"]
    ward.await_rescue(server)
    assert ward.evicted() == {victim}


def test_an_evacuation_never_goes_to_a_silent_host(open_ward):
    ward = open_ward(2, {"uniserver_fencing": {"max_silent": 2, "max_silent_share": 1}})
    ward.add("silent", vcpus=64)
    server = ward.boot(3, host="a")
    ward.set_service("b", status="disabled")
    ward.watch()
    ward.machines["silent"].panel.break_bmc()
    ward.die("silent", "a")

    wait_until(lambda: ward.migrations(server), "a first try")
    wait_until(lambda: ward.status(server) == "ERROR", "its refusal", 20)
    assert "heartbeat" in ward.admin.server(server)["fault"]["message"]
    ward.set_service("b", status="enabled")
    assert ward.await_rescue(server) == "b"


@pytest.mark.parametrize("dry_run", [False, True])
def test_an_operator_evacuates_without_the_schedulers_login(
    open_ward, monkeypatch, dry_run
):
    ward = open_ward(0, {"uniserver": {"dry_run": dry_run}})
    ward.add("a")
    ward.add("b")
    server = ward.boot(3, host="a")
    lock_the_scheduler_out(ward, monkeypatch)
    ward.die("a")
    ward.set_service("a", forced_down=True)
    ward.admin.act(server, "evacuate", {})
    wait_until(
        lambda: ward.statuses(server)[0] in ("done", "error", "failed"), "its end"
    )
    assert ward.host(server) == "b"


def test_ours_keeps_to_its_store_without_the_schedulers_login(open_ward, monkeypatch):
    ward = open_ward(1)
    ward.add("other", on("other"), vcpus=64)
    server = ward.boot(3, host="a")
    lock_the_scheduler_out(ward, monkeypatch)
    ward.watch()
    ward.die("a")
    ward.await_event(Kind.STRANDED, reason="no_valid_host", server=server)
    assert "disk store" in ward.admin.settled(server)["fault"]["message"]
    ward.add("b")
    assert ward.await_rescue(server) == "b"


def test_a_host_without_an_fsid_is_matched_until_a_second_cluster_shows(
    open_ward, monkeypatch
):
    # No operator may write an fsid into disk_store, but here it stands in for Ceph.
    (option,) = (each for each in conf.service.OPTS if each.name == "disk_store")
    monkeypatch.setattr(option.type, "regex", None)
    ward = open_ward(0)
    ward.add("a", on("rbd:vms"))
    ward.add("east", on(EAST), vcpus=1)
    first, second = ward.boot(3, host="a"), ward.boot(2, host="a")
    assert ward.command("host", "plan", "a")[1][0]["destination"] == "east"
    ward.watch()
    ward.die("a")
    assert ward.await_rescue(first) == "east"

    ward.await_event(Kind.STRANDED, reason="no_valid_host", server=second)
    ward.add("west", on(WEST))
    wait_until(
        lambda: (
            "disk store"
            in ward.admin.server(second).get("fault", {}).get("message", "")
        ),
        "a refusal by the store",
    )
    assert ward.host(second) == "a"
