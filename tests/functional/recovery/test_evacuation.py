"""What becomes of the servers of a host that has been fenced."""

import itertools
import threading

import oslo_messaging
import pytest
from nova import exception, objects
from nova.compute import power_state, rpcapi, utils
from nova.compute.manager import ComputeManager

from nova_uniserver.cloud import records
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.compat import abilities
from nova_uniserver.demo.client import HOST
from nova_uniserver.demo.machine import MachineDriver
from nova_uniserver.demo.panel import AGENT, Panel
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.recovery.fencing import agents
from nova_uniserver.reporting.events import Kind
from nova_uniserver.status.room import Room
from tests.functional import releases
from tests.functional.faults import fail_while
from tests.functional.recovery.ward import SOON_DOWN

LOCAL = {"uniserver": {"disk_store": "local"}}


class Killed(BaseException):
    """No handler of ours or Nova's catches it, so nothing is tidied up."""


def order_of(ward):
    return [event.server for event in ward.told(Kind.EVACUATING)]


@pytest.mark.core
def test_a_host_that_is_cut_off_is_fenced_and_leaves_no_allocation(ward):
    servers = [ward.boot(priority, host="a") for priority in (0, None, 3, 1)]
    ward.watch()
    ward.die("a", cut=True)

    ward.await_rescue(*servers)
    assert order_of(ward) == [servers[n] for n in (2, 1, 3, 0)]
    assert ward.fences() == {"a": 1}
    assert ward.service("a")["forced_down"]
    ward.await_true_allocations()
    ward.await_event(Kind.EVACUATED, server=servers[0])


def test_an_unavailable_host_dies(ward):
    server = ward.boot(3, host="a")
    ward.admin.act(server, "lock")
    ward.restart("a", {"uniserver_drain": {"migrate_locked": False}})
    ward.make_unavailable("a")
    ward.watch()
    ward.die("a")
    ward.await_rescue(server)


def test_a_rack_loses_power_with_its_bmcs(open_ward):
    ward = open_ward(5, SOON_DOWN | {"uniserver_fencing": {"max_silent": 1}}, vcpus=4)
    ward.rack("r1", "a", "b", "c")
    low, middle = ward.fill("a", 0, 2, vcpus=1)
    top, lower = ward.fill("b", 3, 1, vcpus=1)
    ward.watch()
    for name in "ab":
        ward.machines[name].panel.break_bmc()
    ward.die("a", "b")
    for name in "ab":
        ward.await_event(Kind.FENCE_FAILED, host=name)
    ward.assert_untouched(low, middle, top, lower)

    ward.order("a", "b", "--confirm-off")
    ward.await_rescue(low, middle)
    ward.await_rescue(top, lower, source="b")
    assert order_of(ward) == [top, middle, lower, low]
    # The rack is quarantined, although its last host is the emptiest.
    assert {ward.host(top), ward.host(middle)} <= {"d", "e"}
    assert ward.host(ward.boot(3)) != "c"
    assert ward.boot(3, host="c")


def test_an_order_for_two_hosts_meets_a_try_on_one_of_them(open_ward, monkeypatch):
    ward = open_ward(options=SOON_DOWN | {"uniserver_fencing": {"silence": 15}})
    low, top = ward.boot(0, host="a"), ward.boot(3, host="b")
    tries, go_on = [], threading.Event()

    def fail(level, timeout):
        (device,) = level.devices
        if device.settings["panel"] == str(ward.machines["b"].panel.path):
            tries.append(device)
            if len(tries) > 1:
                go_on.wait(60)
        raise agents.AgentFailed("no answer")

    monkeypatch.setattr(agents, "switch_off", fail)
    ward.watch({"uniserver_fencing": {"max_silent": 2, "max_silent_share": 1}})
    ward.die("a", "b")
    wait_until(lambda: len(tries) > 1, "a retry")
    ward.order("a", "b", "--confirm-off")
    ward.await_event(Kind.FENCED, host="a")
    ward.await_looks(3)
    go_on.set()
    ward.await_rescue(low)
    ward.await_rescue(top, source="b")
    assert order_of(ward) == [top, low]


def test_a_second_order_is_taken_up_at_once_too(open_ward):
    ward = open_ward(2, SOON_DOWN | {"uniserver_fencing": {"retry_interval": 600}})
    server = ward.boot(3, host="a")
    ward.watch()
    ward.machines["a"].panel.break_bmc()
    ward.die("a")
    ward.await_event(Kind.FENCE_FAILED, host="a")
    ward.order("a")
    wait_until(lambda: not ward.marks().orders, "the first order to be taken up")
    ward.order("a", "--confirm-off")
    ward.await_rescue(server)


def test_a_fallback_device_fences(ward):
    server = ward.boot(3, host="a")
    panel = ward.machines["a"].panel
    devices, broken = ward.directory / "two", Panel(ward.directory, "broken")
    broken.switch_on()
    devices.write_text(
        f"[a bmc]\nagent = {AGENT}\npanel = {broken.path}\n"
        f"[a pdu]\nagent = {AGENT}\npanel = {panel.path}\n"
    )
    ward.watch({"uniserver_fencing": {"devices_file": str(devices)}}, trusted=["a"])
    wait_until(lambda: len(ward.marks().trust["a"].devices) == 2, "trust in both")
    broken.break_bmc()
    ward.die("a", cut=True)
    ward.await_rescue(server)
    assert ward.told(Kind.FENCED, "pdu", reason="power_off")


def test_each_kind_of_server_has_its_end(open_ward):
    ward = open_ward(vcpus=16, options={"uniserver": {"exempt_flavors": ["amphora"]}})
    names = "stopped paused suspended broken failed rebooting stopping deleting"
    servers = {name: ward.boot(3, name=name, host="a") for name in names.split()}
    flavor = ward.admin.flavor(3, name="amphora")
    servers["exempt"] = ward.admin.request("exempt", flavor, host="a")
    servers["resized"] = ward.boot(3, name="resized", host="b")
    ward.set_service("c", status="disabled")
    ward.admin.act(servers["resized"], "migrate")
    ward.await_server(servers["resized"], "VERIFY_RESIZE")
    ward.set_service("c", status="enabled")
    for name, action in (("stopped", "os-stop"), ("paused", "pause")):
        ward.admin.act(servers[name], action)
    ward.admin.act(servers["suspended"], "suspend")
    wait_until(ward.admin.idle, "the actions")
    ward.edit(servers["broken"], vm_state="error")
    ward.edit(servers["failed"], vm_state="error", power_state=power_state.SHUTDOWN)
    ward.edit(servers["rebooting"], task_state="rebooting")
    ward.edit(servers["stopping"], task_state="powering-off")
    ward.edit(servers["deleting"], task_state="deleting")
    ward.watch()
    ward.die("a")

    ran = {"broken", "rebooting", "resized"}
    frozen, stranded = {"paused", "suspended"}, {"exempt": "exempt"}
    if not abilities.CLAIMS:
        ran.remove("rebooting")
        stranded |= {"rebooting": "nova_refused"}
        stranded |= {name: name for name in frozen}
        frozen = set()
    ward.await_rescue(*(servers[name] for name in ran))
    for name in frozen:
        ward.await_server(servers[name], "SHUTOFF")
    for name, reason in stranded.items():
        ward.await_event(Kind.STRANDED, reason=reason, server=servers[name])
    ward.await_true_allocations()
    moved = {name for name, each in servers.items() if ward.evacuations(each)}
    assert moved == ran | frozen
    # On a busy machine a live host's heartbeat is rightly refused as overdue.
    overdue = ward.told(Kind.STRANDED, "heartbeat rule")
    assert len(ward.told(Kind.STRANDED)) - len(overdue) == len(stranded)


def test_a_stopped_server_is_moved_by_choice_and_stays_off(open_ward):
    ward = open_ward(2, {"uniserver_evacuation": {"evacuate_stopped": True}})
    server = ward.boot(3, host="a")
    ward.admin.act(server, "os-stop")
    ward.await_server(server, "SHUTOFF")
    ward.watch()
    ward.die("a")
    ward.await_event(Kind.EVACUATED, server=server)
    assert (ward.host(server), ward.status(server)) == ("b", "SHUTOFF")


def test_a_local_disk_is_given_up_only_by_choice(open_ward):
    ward = open_ward(2, LOCAL)
    server = ward.boot(3, host="a")
    recovery = ward.watch()
    ward.die("a")
    ward.await_event(Kind.STRANDED, reason="local_disk", server=server)
    assert not ward.evacuations(server)

    recovery.stop()
    ward.watch({"uniserver_evacuation": {"rebuild_local_disks": True}})
    ward.await_rescue(server)
    assert ward.told(Kind.EVACUATING, "with a new disk")


@pytest.mark.parametrize("churn", [False, True])
def test_a_server_goes_only_where_its_disk_is(open_ward, monkeypatch, churn):
    if churn:
        hosts, numbers = Room.hosts, itertools.count()
        monkeypatch.setattr(
            Room, "hosts", lambda *args: hosts(*args) | {f"freed-{next(numbers)}"}
        )
    ward = open_ward(1)
    ward.add("local", LOCAL)
    ward.add("other", {"uniserver": {"disk_store": "other"}})
    server = ward.boot(3, host="a")
    # Each try outlasts this pause.
    ward.watch({"uniserver_evacuation": {"retry_interval": 0.1}})
    ward.die("a")
    alert = ward.await_event(Kind.STRANDED, reason="no_valid_host", server=server)
    before = ward.events[: ward.events.index(alert)]
    assert [each.kind for each in before].count(Kind.EVACUATING) == 1
    assert ward.host(server) == "a"

    ward.add("b")
    assert ward.await_rescue(server) == "b"


def test_in_a_full_cloud_it_evicts_and_the_rest_wait_by_priority(open_ward):
    ward = open_ward(0)
    ward.add("a", vcpus=6)
    ward.add("b", vcpus=4)
    top, low, lowest = ward.fill("a", 3, 1, 0)
    victim, other = ward.fill("b", 0, None)
    ward.watch()
    ward.die("a")
    assert ward.await_rescue(top) == "b"
    assert ward.evicted() == {victim}
    for server in (low, lowest):
        ward.await_event(Kind.STRANDED, reason="no_valid_host", server=server)
    assert ward.allocations()["a"] >= {low, lowest}
    # The room that has come free on the dead host is none.
    ward.await_event(Kind.EVACUATED, server=top)
    # Nor is the room that it has taken, or all would try in turn until one is lucky.
    placement = ward.admin.placement
    (b,) = placement.find([("name", "b")])
    wait_until(lambda: top in placement.consumers(b), "its allocation")
    ward.await_looks(3)
    # Without claims, placement shows the victim's room as free during the move.
    assert not (abilities.CLAIMS and ward.told(Kind.RESTORING))

    ward.delete(other)
    assert ward.await_rescue(low) == "b"
    assert ward.admin.server(lowest)[HOST] == "a"
    assert ward.status(victim) == "SHELVED_OFFLOADED"

    ward.delete(top)
    wait_until(lambda: top not in placement.consumers(b), "its allocation to go")


def test_one_evacuation_fails_and_the_others_go_on(open_ward, monkeypatch):
    ward = open_ward(options={"uniserver_evacuation": {"max_attempts": 3}})
    doomed, lucky, plain = (ward.boot(each, host="a") for each in (3, 2, 0))
    spawn, failures = MachineDriver.spawn, [lucky]

    def start_then_fail(driver, context, instance, *args, **more):
        spawn(driver, context, instance, *args, **more)
        if instance.uuid == doomed or (instance.uuid in failures and failures.pop()):
            raise exception.VirtualInterfaceCreateException

    monkeypatch.setattr(MachineDriver, "spawn", start_then_fail)
    ward.watch()
    ward.die("a")

    ward.await_rescue(plain, lucky)
    ward.await_event(Kind.STRANDED, reason="too_many_failures", server=doomed)
    ward.await_looks()
    assert [ward.evacuations(each) for each in (doomed, lucky, plain)] == [3, 2, 1]
    assert ward.told(Kind.EVACUATION_FAILED, reason="evacuation_failed", server=lucky)
    assert not ward.copies(doomed)
    ward.await_true_allocations()


@releases.BUSY_EVACUATION
def test_the_destination_dies_before_it_gets_the_request(open_ward, monkeypatch):
    ward = open_ward(2)
    server = ward.boot(3, host="a")
    for name in "cd":
        ward.add(name)
        ward.set_service(name, status="disabled")
    send, sent = rpcapi.ComputeAPI.rebuild_instance, threading.Event()

    def die_first(*args, **more):
        if not sent.is_set():
            ward.set_service("c", status="enabled")
            ward.die("b")
            sent.set()
        send(*args, **more)

    monkeypatch.setattr(rpcapi.ComputeAPI, "rebuild_instance", die_first)
    ward.watch()
    ward.die("a")
    assert ward.await_rescue(server) == "c"
    ward.await_true_allocations()

    # The request has waited for it in the queue.
    ward.power_on("b")
    ward.await_event(Kind.REFUSED, "(evacuation)", reason="server_moved_on", host="b")
    assert (ward.status(server), ward.copies(server)) == ("ACTIVE", ["c"])


@releases.BUSY_EVACUATION
def test_a_request_to_a_host_whose_service_has_died_is_repeated(open_ward, monkeypatch):
    ward = open_ward(3)
    server = ward.boot(3, host="a")
    ward.set_service("c", status="disabled")
    send, sent = rpcapi.ComputeAPI.rebuild_instance, threading.Event()

    def lose_the_service_first(*args, **more):
        if not sent.is_set():
            ward.set_service("c", status="enabled")
            # Its hypervisor still answers, so it is not fenced.
            ward.stop(ward.machines["b"], cleanly=False)
            sent.set()
        send(*args, **more)

    monkeypatch.setattr(rpcapi.ComputeAPI, "rebuild_instance", lose_the_service_first)
    ward.watch()
    ward.die("a")
    assert sent.wait(60)
    wait_until(lambda: ward.evacuations(server) > 1, "a second try")
    assert ward.await_rescue(server) == "c"
    assert ward.fences() == {"a": 1}

    ward.start(ward.machines["b"])
    ward.await_event(Kind.REFUSED, "(evacuation)", reason="server_moved_on", host="b")
    assert (ward.status(server), ward.copies(server)) == ("ACTIVE", ["c"])


@releases.BUSY_EVACUATION
def test_a_late_request_arrives_while_its_retry_is_on_its_way(open_ward, monkeypatch):
    ward = open_ward(3, {"uniserver_evacuation": {"timeout": 15}})
    server = ward.boot(3, host="a")
    ward.set_service("c", status="disabled")
    send, held = rpcapi.ComputeAPI.rebuild_instance, []

    def hold(*args, **more):
        ward.set_service("b", status="disabled")
        ward.set_service("c", status="enabled")
        held.append(lambda: send(*args, **more))

    monkeypatch.setattr(rpcapi.ComputeAPI, "rebuild_instance", hold)
    ward.watch()
    ward.die("a")
    wait_until(lambda: len(held) > 1, "the retry", 150)
    ward.recovery.stop()
    held[0]()
    ward.await_event(Kind.REFUSED, "(evacuation)", reason="server_moved_on", host="b")
    held[1]()
    assert ward.await_rescue(server) == "c"


@releases.BUSY_EVACUATION
def test_the_destination_dies_as_the_guest_starts(open_ward, monkeypatch):
    ward = open_ward(2)
    server = ward.boot(3, host="a")
    spawn, started = MachineDriver.spawn, threading.Event()

    def start_then_die(driver, *args, **more):
        spawn(driver, *args, **more)
        if driver.machine.name == "b":
            started.set()
            raise Killed

    monkeypatch.setattr(MachineDriver, "spawn", start_then_die)
    monkeypatch.setattr(utils.EventReporter, "__exit__", lambda *args: False)
    ward.watch()
    ward.die("a")
    assert started.wait(60)
    ward.add("c")
    ward.await_looks()
    assert ward.evacuations(server) == 1

    ward.die("b", cut=True)
    assert ward.await_rescue(server) == "c"
    assert ward.fences() == {"a": 1, "b": 1}
    ward.power_on("b")
    ward.await_rejoined("b")
    assert not ward.machines["b"].guests
    ward.await_true_allocations()


def test_an_evacuation_that_ends_during_a_round_is_not_repeated(open_ward, monkeypatch):
    ward = open_ward(2)
    server = ward.boot(3, host="a")
    spawn, servers, listed = MachineDriver.spawn, ComputeApi.servers, threading.Event()

    def wait_then_spawn(*args, **more):
        listed.wait(60)
        spawn(*args, **more)

    def list_then_wait(api, filters):
        found = list(servers(api, filters))
        if "host" in filters and [each.task for each in found] == ["rebuild_spawning"]:
            listed.set()
            ward.await_status(server, "done")
        return iter(found)

    monkeypatch.setattr(MachineDriver, "spawn", wait_then_spawn)
    monkeypatch.setattr(ComputeApi, "servers", list_then_wait)
    ward.watch()
    ward.die("a")
    ward.await_event(Kind.EVACUATED, server=server)
    assert listed.is_set()
    assert not ward.told(Kind.STRANDED)


@pytest.mark.parametrize(
    ("owner", "step"),
    [(MachineDriver, "spawn"), (ComputeManager, "_do_rebuild_instance_with_claim")],
    ids=["in its task", "after its task"],
)
def test_the_database_goes_away_just_as_the_guest_has_started(
    open_ward, monkeypatch, owner, step
):
    ward = open_ward(2)
    server = ward.boot(3, host="a")
    original, outage, begun = getattr(owner, step), threading.Event(), []

    def then_fail(*args, **more):
        original(*args, **more)
        if not begun:
            begun.append(outage.set())

    monkeypatch.setattr(owner, step, then_fail)
    for kind in (objects.Instance, objects.Migration):
        fail_while(monkeypatch, outage, kind, "save")
    fail_while(monkeypatch, outage, records, "instance")
    ward.watch()
    ward.die("a")
    ward.await_event(Kind.FAULT, reason="repair", host="b")
    assert ward.copies(server) == ["b"]
    ward.await_looks(3)
    outage.clear()

    ward.await_rescue(server)
    assert ward.statuses(server)[0] == "failed"
    ward.await_true_allocations()


@releases.PORT_RESOURCES
def test_an_outage_of_neutron_uses_up_no_attempt(open_ward, monkeypatch):
    ward = open_ward(2, {"uniserver_evacuation": {"max_attempts": 1}})
    server = ward.boot(3, host="a")
    ward.watch()
    with monkeypatch.context() as patch:
        patch.setattr(releases.NETWORK_API, "get_requested_resource_for_instance", None)
        ward.die("a")
        wait_until(lambda: ward.evacuations(server) > 1, "a second try")
    ward.await_rescue(server)
    ward.power_on("a")
    ward.await_rejoined("a")
    ward.await_true_allocations()


def test_a_drains_destination_dies_just_after_the_switchover(ward, monkeypatch):
    server = ward.boot(3, host="a")
    ward.watch()

    def time_out(*args):
        raise oslo_messaging.MessagingTimeout("no reply")

    monkeypatch.setattr(
        rpcapi.ComputeAPI, "post_live_migration_at_destination", time_out
    )
    ward.make_unreliable("a")
    ward.await_event(Kind.STRANDED, reason="repair_failed", server=server)
    destination = ward.migrations(server)[-1]["dest_compute"]
    ward.die(destination)
    ward.await_event(Kind.EVACUATED, server=server, host=destination)
    assert ward.copies(server) == list({"b", "c"} - {destination})
    ward.await_true_allocations()


def start_a_migration(ward):
    server = ward.boot(3, host="a")
    ward.machines["a"].restless.add(server)
    ward.watch()
    ward.make_unreliable("a")
    wait_until(lambda: server in ward.machines["a"].copying, "the copy to begin")
    return server, ward.machines[ward.migrations(server)[-1]["dest_compute"]]


def test_a_draining_host_dies_just_after_a_switchover(ward):
    server, destination = start_a_migration(ward)
    destination.guests[server] = ward.machines["a"].guests.pop(server)
    destination.panel.show([server])
    ward.die("a")

    ward.await_event(Kind.STRANDED, f" {destination.name},", reason="guest_elsewhere")
    ward.await_looks()
    assert not ward.evacuations(server)
    assert ward.copies(server) == [destination.name]


@releases.BUSY_EVACUATION
def test_a_draining_host_dies_before_a_switchover(ward):
    server, destination = start_a_migration(ward)
    destination.panel.stop_answering()
    ward.die("a")
    ward.await_unconfirmed_copy(server)
    assert not ward.evacuations(server)

    destination.panel.switch_on()
    ward.await_rescue(server)
    ward.await_true_allocations()


@releases.BUSY_EVACUATION
def test_a_draining_host_dies_while_the_conductor_checks_a_destination(
    ward, monkeypatch
):
    server = ward.boot(3, host="a")
    ward.set_service("c", status="disabled")
    requested, go_on = threading.Event(), threading.Event()

    def ended(server):
        path = f"/servers/{server}/os-instance-actions"
        found = ward.admin.call("GET", path)["instanceActions"]
        return any(a["action"] == "live-migration" and a["message"] for a in found)

    def time_out(*args, **more):
        requested.set()
        go_on.wait(150)
        raise oslo_messaging.MessagingTimeout("the source does not answer")

    monkeypatch.setattr(
        rpcapi.ComputeAPI, "check_can_live_migrate_destination", time_out
    )
    ward.watch()
    ward.make_unreliable("a")
    assert requested.wait(60)
    try:
        ward.die("a")
        assert ward.await_rescue(server) == "b"
        ward.await_true_allocations()
        assert ward.statuses(server) == ["error", "done"]
        repaired = len(ward.told(Kind.REPAIRED, reason="move_overtaken"))
    finally:
        go_on.set()
        wait_until(lambda: ended(server), "the conductor to give up")
    wait_until(
        lambda: len(ward.told(Kind.REPAIRED, reason="move_overtaken")) > repaired,
        "a repair",
    )
    ward.await_true_allocations()


def test_the_alert_and_the_list_name_the_rule_that_refuses(open_ward):
    ward = open_ward(2)
    hints = {"group": ward.group("anti-affinity")}
    server, _ = (ward.boot(1, host=host, hints=hints) for host in "ab")
    ward.watch()
    ward.die("a")
    alert = ward.await_event(Kind.STRANDED, reason="no_valid_host", server=server)
    assert "ServerGroupAntiAffinityFilter" in alert.sentence

    def reason():
        (row,) = ward.command("server", "list")[1]
        return row["status"] == "stranded" and row["reason"]

    # It is tried again meanwhile.
    ward.recovery.stop()
    assert "ServerGroupAntiAffinityFilter" in wait_until(reason, "its last try to end")
