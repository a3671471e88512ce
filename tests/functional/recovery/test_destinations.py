"""Which hosts the scheduler rules out for an evacuation, and for whose."""

import pytest
from nova import exception

from nova_uniserver import conf
from nova_uniserver.cloud.api import Api
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Unreachable
from nova_uniserver.reporting.events import Kind
from tests.functional.machine import MachineDriver

EAST = "rbd:vms@11111111-1111-4111-8111-111111111111"
WEST = "rbd:vms@22222222-2222-4222-8222-222222222222"


def on(store):
    return {"uniserver": {"disk_store": store}}


def destinations(cluster, server):
    return [each["dest_compute"] for each in cluster.migrations(server)]


def break_spawning(monkeypatch, host):
    spawn = MachineDriver.spawn

    def fail_there(driver, *args, **more):
        if driver.machine.name == host:
            raise exception.VirtualInterfaceCreateException
        spawn(driver, *args, **more)

    monkeypatch.setattr(MachineDriver, "spawn", fail_there)


def lock_the_scheduler_out(cluster, monkeypatch):
    """As with a wrong password on the scheduler alone, and a user given by name."""
    scheduler = cluster.scheduler
    (ours,) = (
        each
        for each in scheduler.host_manager.enabled_filters
        if type(each).__name__ == "UniServerFilter"
    )
    locked_out = [ours._api.access, scheduler.preemptor.deps.compute.access]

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


def test_a_retry_avoids_the_empty_host_where_it_failed(open_cluster, monkeypatch):
    cluster = open_cluster(1)
    # The weigher likes it less.
    cluster.add("b", {"uniserver_margins": {"mode": "extended"}})
    cluster.add("broken")
    server = cluster.boot(3, host="a")
    break_spawning(monkeypatch, "broken")
    cluster.watch()
    cluster.die("a")
    wait_until(
        lambda: len(list(filter(None, destinations(cluster, server)))) > 1, "two"
    )
    assert destinations(cluster, server)[:2] == ["broken", "b"]
    cluster.await_evacuation(server)


def test_room_is_made_rather_than_fail_on_one_host_for_good(open_cluster, monkeypatch):
    cluster = open_cluster(2, vcpus=2)
    cluster.add("broken", vcpus=64)
    server, victim = cluster.boot(3, 2, host="a"), cluster.boot(0, 2, host="b")
    break_spawning(monkeypatch, "broken")
    cluster.watch({"uniserver_recovery": {"restore_delay": 3600}})
    cluster.die("a")
    wait_until(
        lambda: len(list(filter(None, destinations(cluster, server)))) > 2, "three"
    )
    assert destinations(cluster, server)[:3] == ["broken", "broken", "b"]
    cluster.await_evacuation(server)
    assert cluster.evicted() == {victim}


def test_an_evacuation_never_goes_to_a_silent_host(open_cluster):
    cluster = open_cluster(
        2, {"uniserver_fencing": {"max_silent": 2, "max_silent_share": 1}}
    )
    cluster.add("silent", vcpus=64)
    server = cluster.boot(3, host="a")
    cluster.set_service("b", status="disabled")
    cluster.watch()
    cluster.machines["silent"].bmc.break_bmc()
    cluster.die("silent", "a")

    wait_until(lambda: cluster.migrations(server), "a first try")
    wait_until(lambda: cluster.status(server) == "ERROR", "its refusal", 20)
    assert "heartbeat" in cluster.admin.server(server)["fault"]["message"]
    cluster.set_service("b", status="enabled")
    assert cluster.await_evacuation(server) == "b"


@pytest.mark.parametrize("dry_run", [False, True])
def test_an_operator_evacuates_without_the_schedulers_login(
    open_cluster, monkeypatch, dry_run
):
    cluster = open_cluster(0, {"uniserver": {"dry_run": dry_run}})
    cluster.add("a")
    cluster.add("b")
    server = cluster.boot(3, host="a")
    lock_the_scheduler_out(cluster, monkeypatch)
    cluster.die("a")
    cluster.set_service("a", forced_down=True)
    cluster.admin.act(server, "evacuate", {})
    wait_until(
        lambda: cluster.statuses(server)[0] in ("done", "error", "failed"), "its end"
    )
    assert cluster.host(server) == "b"


def test_ours_keeps_to_its_store_without_the_schedulers_login(
    open_cluster, monkeypatch
):
    cluster = open_cluster(1)
    cluster.add("other", on("other"), vcpus=64)
    server = cluster.boot(3, host="a")
    lock_the_scheduler_out(cluster, monkeypatch)
    cluster.watch()
    cluster.die("a")
    cluster.await_event(Kind.STRANDED, reason="no_valid_host", server=server)
    assert "disk store" in cluster.admin.await_idle(server)["fault"]["message"]
    cluster.add("b")
    assert cluster.await_evacuation(server) == "b"


def test_a_host_without_an_fsid_is_matched_until_a_second_cluster_shows(
    open_cluster, monkeypatch
):
    # No operator may write an fsid into disk_store, but here it stands in for Ceph.
    (option,) = (each for each in conf.service.OPTS if each.name == "disk_store")
    monkeypatch.setattr(option.type, "regex", None)
    cluster = open_cluster(0)
    cluster.add("a", on("rbd:vms"))
    cluster.add("east", on(EAST), vcpus=1)
    first, second = cluster.boot(3, host="a"), cluster.boot(2, host="a")
    assert cluster.command("host", "plan", "a")[1][0]["destination"] == "east"
    cluster.watch()
    cluster.die("a")
    assert cluster.await_evacuation(first) == "east"

    cluster.await_event(Kind.STRANDED, reason="no_valid_host", server=second)
    cluster.add("west", on(WEST))
    wait_until(
        lambda: (
            "disk store"
            in cluster.admin.server(second).get("fault", {}).get("message", "")
        ),
        "a refusal by the store",
    )
    assert cluster.host(second) == "a"
