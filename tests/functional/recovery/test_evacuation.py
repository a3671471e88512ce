"""What becomes of the servers of a host that has been fenced."""

import itertools
import threading

import oslo_messaging
import pytest
from nova import exception, objects
from nova.compute import claims, power_state, rpcapi, utils
from nova.compute.manager import ComputeManager

from nova_uniserver.cloud import records
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.compat import abilities
from nova_uniserver.demo.client import HOST
from nova_uniserver.demo.fake_bmc import AGENT, FakeBmc
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.recovery.fencing import agents
from nova_uniserver.reporting.events import Kind
from nova_uniserver.status.room import Room
from tests.functional import releases
from tests.functional.faults import fail_while
from tests.functional.machine import MachineDriver
from tests.functional.recovery.cluster import SOON_DOWN

LOCAL = {"uniserver": {"disk_store": "local"}}


class Killed(BaseException):
    """No handler of ours or Nova's catches it, so nothing is tidied up."""


def order_of(cluster):
    return [event.server for event in cluster.events_of(Kind.EVACUATING)]


@pytest.mark.core
def test_a_host_that_is_cut_off_is_fenced_and_leaves_no_allocation(cluster):
    servers = [cluster.boot(priority, host="a") for priority in (0, None, 3, 1)]
    cluster.watch()
    cluster.die("a", cut=True)

    cluster.await_evacuation(*servers)
    assert order_of(cluster) == [servers[n] for n in (2, 1, 3, 0)]
    assert cluster.fences() == {"a": 1}
    assert cluster.service("a")["forced_down"]
    cluster.await_true_allocations()
    cluster.await_event(Kind.EVACUATED, server=servers[0])


def test_an_unavailable_host_dies(cluster):
    server = cluster.boot(3, host="a")
    cluster.admin.act(server, "lock")
    cluster.restart("a", {"uniserver_drain": {"migrate_locked": False}})
    cluster.make_unavailable("a")
    cluster.watch()
    cluster.die("a")
    cluster.await_evacuation(server)


def test_a_rack_loses_power_with_its_bmcs(open_cluster):
    cluster = open_cluster(
        5, SOON_DOWN | {"uniserver_fencing": {"max_silent": 1}}, vcpus=4
    )
    cluster.rack("r1", "a", "b", "c")
    low, middle = cluster.fill("a", 0, 2, vcpus=1)
    top, lower = cluster.fill("b", 3, 1, vcpus=1)
    cluster.watch()
    for name in "ab":
        cluster.machines[name].bmc.break_bmc()
    cluster.die("a", "b")
    for name in "ab":
        cluster.await_event(Kind.FENCE_FAILED, host=name)
    cluster.assert_untouched(low, middle, top, lower)

    cluster.order("a", "b", "--confirm-off")
    cluster.await_evacuation(low, middle)
    cluster.await_evacuation(top, lower, source="b")
    assert order_of(cluster) == [top, middle, lower, low]
    # The rack is quarantined, although its last host is the emptiest.
    assert {cluster.host(top), cluster.host(middle)} <= {"d", "e"}
    assert cluster.host(cluster.boot(3)) != "c"
    assert cluster.boot(3, host="c")


def test_an_order_for_two_hosts_meets_a_try_on_one_of_them(open_cluster, monkeypatch):
    cluster = open_cluster(options=SOON_DOWN | {"uniserver_fencing": {"silence": 15}})
    low, top = cluster.boot(0, host="a"), cluster.boot(3, host="b")
    tries, go_on = [], threading.Event()

    def fail(level, timeout):
        (device,) = level.devices
        if device.settings["bmc"] == str(cluster.machines["b"].bmc.path):
            tries.append(device)
            if len(tries) > 1:
                go_on.wait(60)
        raise agents.AgentFailed("no answer")

    monkeypatch.setattr(agents, "switch_off", fail)
    cluster.watch({"uniserver_fencing": {"max_silent": 2, "max_silent_share": 1}})
    cluster.die("a", "b")
    wait_until(lambda: len(tries) > 1, "a retry")
    cluster.order("a", "b", "--confirm-off")
    cluster.await_event(Kind.FENCED, host="a")
    cluster.await_heartbeat_polls(3)
    go_on.set()
    cluster.await_evacuation(low)
    cluster.await_evacuation(top, source="b")
    assert order_of(cluster) == [top, low]


def test_a_second_order_is_taken_up_at_once_too(open_cluster):
    cluster = open_cluster(
        2, SOON_DOWN | {"uniserver_fencing": {"retry_interval": 600}}
    )
    server = cluster.boot(3, host="a")
    cluster.watch()
    cluster.machines["a"].bmc.break_bmc()
    cluster.die("a")
    cluster.await_event(Kind.FENCE_FAILED, host="a")
    cluster.order("a")
    wait_until(lambda: not cluster.marks().orders, "the first order to be taken up")
    cluster.order("a", "--confirm-off")
    cluster.await_evacuation(server)


def test_a_fallback_device_fences(cluster):
    server = cluster.boot(3, host="a")
    bmc = cluster.machines["a"].bmc
    devices, broken = cluster.directory / "two", FakeBmc(cluster.directory, "broken")
    broken.switch_on()
    devices.write_text(
        f"[a bmc]\nagent = {AGENT}\nbmc = {broken.path}\n"
        f"[a pdu]\nagent = {AGENT}\nbmc = {bmc.path}\n"
    )
    cluster.watch({"uniserver_fencing": {"devices_file": str(devices)}}, trusted=["a"])
    wait_until(lambda: len(cluster.marks().trust["a"].devices) == 2, "trust in both")
    broken.break_bmc()
    cluster.die("a", cut=True)
    cluster.await_evacuation(server)
    assert cluster.events_of(Kind.FENCED, "pdu", reason="power_off")


def test_each_kind_of_server_has_its_end(open_cluster):
    cluster = open_cluster(
        vcpus=16, options={"uniserver": {"exempt_flavors": ["amphora"]}}
    )
    names = "stopped paused suspended broken failed rebooting stopping deleting"
    servers = {name: cluster.boot(3, name=name, host="a") for name in names.split()}
    flavor = cluster.admin.flavor(3, name="amphora")
    servers["exempt"] = cluster.admin.request("exempt", flavor, host="a")
    servers["resized"] = cluster.boot(3, name="resized", host="b")
    cluster.set_service("c", status="disabled")
    cluster.admin.act(servers["resized"], "migrate")
    cluster.await_server(servers["resized"], "VERIFY_RESIZE")
    cluster.set_service("c", status="enabled")
    for name, action in (("stopped", "os-stop"), ("paused", "pause")):
        cluster.admin.act(servers[name], action)
    cluster.admin.act(servers["suspended"], "suspend")
    wait_until(cluster.admin.idle, "the actions")
    cluster.edit(servers["broken"], vm_state="error")
    cluster.edit(servers["failed"], vm_state="error", power_state=power_state.SHUTDOWN)
    cluster.edit(servers["rebooting"], task_state="rebooting")
    cluster.edit(servers["stopping"], task_state="powering-off")
    cluster.edit(servers["deleting"], task_state="deleting")
    cluster.watch()
    cluster.die("a")

    ran = {"broken", "rebooting", "resized"}
    frozen, stranded = {"paused", "suspended"}, {"exempt": "exempt"}
    if not abilities.CLAIMS:
        ran.remove("rebooting")
        stranded |= {"rebooting": "nova_refused"}
        stranded |= {name: name for name in frozen}
        frozen = set()
    cluster.await_evacuation(*(servers[name] for name in ran))
    for name in frozen:
        cluster.await_server(servers[name], "SHUTOFF")
    for name, reason in stranded.items():
        cluster.await_event(Kind.STRANDED, reason=reason, server=servers[name])
    cluster.await_true_allocations()
    moved = {name for name, each in servers.items() if cluster.evacuations(each)}
    assert moved == ran | frozen
    # On a busy machine a live host's heartbeat is rightly refused as overdue.
    overdue = cluster.events_of(Kind.STRANDED, "heartbeat rule")
    assert len(cluster.events_of(Kind.STRANDED)) - len(overdue) == len(stranded)


def test_a_stopped_server_is_moved_by_choice_and_stays_off(open_cluster):
    cluster = open_cluster(2, {"uniserver_evacuation": {"evacuate_stopped": True}})
    server = cluster.boot(3, host="a")
    cluster.admin.act(server, "os-stop")
    cluster.await_server(server, "SHUTOFF")
    cluster.watch()
    cluster.die("a")
    cluster.await_event(Kind.EVACUATED, server=server)
    assert (cluster.host(server), cluster.status(server)) == ("b", "SHUTOFF")


def test_a_local_disk_is_given_up_only_by_choice(open_cluster):
    cluster = open_cluster(2, LOCAL)
    server = cluster.boot(3, host="a")
    recovery = cluster.watch()
    cluster.die("a")
    cluster.await_event(Kind.STRANDED, reason="local_disk", server=server)
    assert not cluster.evacuations(server)

    recovery.stop()
    cluster.watch({"uniserver_evacuation": {"rebuild_local_disks": True}})
    cluster.await_evacuation(server)
    assert cluster.events_of(Kind.EVACUATING, "with a new disk")


@pytest.mark.parametrize("churn", [False, True])
def test_a_server_goes_only_where_its_disk_is(open_cluster, monkeypatch, churn):
    if churn:
        hosts, numbers = Room.hosts, itertools.count()
        monkeypatch.setattr(
            Room, "hosts", lambda *args: hosts(*args) | {f"freed-{next(numbers)}"}
        )
    cluster = open_cluster(1)
    cluster.add("local", LOCAL)
    cluster.add("other", {"uniserver": {"disk_store": "other"}})
    server = cluster.boot(3, host="a")
    # Each try outlasts this pause.
    cluster.watch({"uniserver_evacuation": {"retry_interval": 0.1}})
    cluster.die("a")
    alert = cluster.await_event(Kind.STRANDED, reason="no_valid_host", server=server)
    before = cluster.events[: cluster.events.index(alert)]
    assert [each.kind for each in before].count(Kind.EVACUATING) == 1
    assert cluster.host(server) == "a"

    cluster.add("b")
    assert cluster.await_evacuation(server) == "b"


def test_in_a_full_cloud_it_evicts_and_the_rest_wait_by_priority(open_cluster):
    cluster = open_cluster(0)
    cluster.add("a", vcpus=6)
    cluster.add("b", vcpus=4)
    top, low, lowest = cluster.fill("a", 3, 1, 0)
    victim, other = cluster.fill("b", 0, None)
    cluster.watch()
    cluster.die("a")
    assert cluster.await_evacuation(top) == "b"
    assert cluster.evicted() == {victim}
    for server in (low, lowest):
        cluster.await_event(Kind.STRANDED, reason="no_valid_host", server=server)
    assert cluster.allocations()["a"] >= {low, lowest}
    # The room that has come free on the dead host is none.
    cluster.await_event(Kind.EVACUATED, server=top)
    # Nor is the room that it has taken, or all would try in turn until one is lucky.
    placement = cluster.admin.placement
    (b,) = placement.find([("name", "b")])
    wait_until(lambda: top in placement.consumers(b), "its allocation")
    cluster.await_heartbeat_polls(3)
    # Without claims, placement shows the victim's room as free during the move.
    assert not (abilities.CLAIMS and cluster.events_of(Kind.RESTORING))

    cluster.delete(other)
    assert cluster.await_evacuation(low) == "b"
    assert cluster.admin.server(lowest)[HOST] == "a"
    assert cluster.status(victim) == "SHELVED_OFFLOADED"

    cluster.delete(top)
    wait_until(lambda: top not in placement.consumers(b), "its allocation to go")


def test_one_evacuation_fails_and_the_others_go_on(open_cluster, monkeypatch):
    cluster = open_cluster(options={"uniserver_evacuation": {"max_attempts": 3}})
    doomed, lucky, plain = (cluster.boot(each, host="a") for each in (3, 2, 0))
    spawn, failures = MachineDriver.spawn, [lucky]

    def start_then_fail(driver, context, instance, *args, **more):
        spawn(driver, context, instance, *args, **more)
        if instance.uuid == doomed or (instance.uuid in failures and failures.pop()):
            raise exception.VirtualInterfaceCreateException

    monkeypatch.setattr(MachineDriver, "spawn", start_then_fail)
    cluster.watch()
    cluster.die("a")

    cluster.await_evacuation(plain, lucky)
    cluster.await_event(Kind.STRANDED, reason="too_many_failures", server=doomed)
    cluster.await_heartbeat_polls()
    assert [cluster.evacuations(each) for each in (doomed, lucky, plain)] == [3, 2, 1]
    assert cluster.events_of(
        Kind.EVACUATION_FAILED, reason="evacuation_failed", server=lucky
    )
    assert not cluster.copies(doomed)
    cluster.await_true_allocations()


@releases.BUSY_EVACUATION
def test_the_destination_dies_before_it_gets_the_request(open_cluster, monkeypatch):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    for name in "cd":
        cluster.add(name)
        cluster.set_service(name, status="disabled")
    send, sent = rpcapi.ComputeAPI.rebuild_instance, threading.Event()

    def die_first(*args, **more):
        if not sent.is_set():
            cluster.set_service("c", status="enabled")
            cluster.die("b")
            sent.set()
        send(*args, **more)

    monkeypatch.setattr(rpcapi.ComputeAPI, "rebuild_instance", die_first)
    cluster.watch()
    cluster.die("a")
    assert cluster.await_evacuation(server) == "c"
    cluster.await_true_allocations()

    # The request has waited for it in the queue.
    cluster.power_on("b")
    cluster.await_event(
        Kind.REFUSED, "(evacuation)", reason="server_moved_on", host="b"
    )
    assert (cluster.status(server), cluster.copies(server)) == ("ACTIVE", ["c"])


@releases.BUSY_EVACUATION
def test_a_request_to_a_host_whose_service_has_died_is_repeated(
    open_cluster, monkeypatch
):
    cluster = open_cluster(3)
    server = cluster.boot(3, host="a")
    cluster.set_service("c", status="disabled")
    send, sent = rpcapi.ComputeAPI.rebuild_instance, threading.Event()

    def lose_the_service_first(*args, **more):
        if not sent.is_set():
            cluster.set_service("c", status="enabled")
            # Its hypervisor still answers, so it is not fenced.
            cluster.stop(cluster.machines["b"], cleanly=False)
            sent.set()
        send(*args, **more)

    monkeypatch.setattr(rpcapi.ComputeAPI, "rebuild_instance", lose_the_service_first)
    cluster.watch()
    cluster.die("a")
    assert sent.wait(60)
    wait_until(lambda: cluster.evacuations(server) > 1, "a second try")
    assert cluster.await_evacuation(server) == "c"
    assert cluster.fences() == {"a": 1}

    cluster.start(cluster.machines["b"])
    cluster.await_event(
        Kind.REFUSED, "(evacuation)", reason="server_moved_on", host="b"
    )
    assert (cluster.status(server), cluster.copies(server)) == ("ACTIVE", ["c"])


@releases.BUSY_EVACUATION
def test_a_late_request_arrives_while_its_retry_is_on_its_way(
    open_cluster, monkeypatch
):
    cluster = open_cluster(3, {"uniserver_evacuation": {"timeout": 15}})
    server = cluster.boot(3, host="a")
    cluster.set_service("c", status="disabled")
    send, held = rpcapi.ComputeAPI.rebuild_instance, []

    def hold(*args, **more):
        cluster.set_service("b", status="disabled")
        cluster.set_service("c", status="enabled")
        held.append(lambda: send(*args, **more))

    monkeypatch.setattr(rpcapi.ComputeAPI, "rebuild_instance", hold)
    cluster.watch()
    cluster.die("a")
    wait_until(lambda: len(held) > 1, "the retry", 150)
    cluster.recovery.stop()
    held[0]()
    cluster.await_event(
        Kind.REFUSED, "(evacuation)", reason="server_moved_on", host="b"
    )
    held[1]()
    assert cluster.await_evacuation(server) == "c"


@releases.BUSY_EVACUATION
def test_the_destination_dies_as_the_guest_starts(open_cluster, monkeypatch):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    spawn, started = MachineDriver.spawn, threading.Event()

    def start_then_die(driver, *args, **more):
        spawn(driver, *args, **more)
        if driver.machine.name == "b":
            started.set()
            raise Killed

    monkeypatch.setattr(MachineDriver, "spawn", start_then_die)
    monkeypatch.setattr(utils.EventReporter, "__exit__", lambda *args: False)
    cluster.watch()
    cluster.die("a")
    assert started.wait(60)
    cluster.add("c")
    cluster.await_heartbeat_polls()
    assert cluster.evacuations(server) == 1

    cluster.die("b", cut=True)
    assert cluster.await_evacuation(server) == "c"
    assert cluster.fences() == {"a": 1, "b": 1}
    cluster.power_on("b")
    cluster.await_rejoined("b")
    assert not cluster.machines["b"].guests
    cluster.await_true_allocations()


def kill_the_destinations_service(cluster, monkeypatch, owner, step):
    """Have host a die, and end the evacuation of its server at this step."""
    original, killed = getattr(owner, step), threading.Event()

    def then_die(*args, **more):
        if owner is not objects.Instance:
            original(*args, **more)
        raise Killed

    def leave_open(reporter, kind, *rest, finish=utils.EventReporter.__exit__):
        return killed.set() if kind is Killed else finish(reporter, kind, *rest)

    # A killed service neither gives up its claim nor finishes the action's event.
    monkeypatch.setattr(claims.MoveClaim, "abort", lambda _: None)
    with monkeypatch.context() as patch:
        patch.setattr(owner, step, then_die)
        patch.setattr(utils.EventReporter, "__exit__", leave_open)
        cluster.watch()
        cluster.die("a")
        assert killed.wait(60)


@releases.CLAIMS
@pytest.mark.parametrize("cause", ["forced down", "repeated"])
def test_a_guest_that_may_start_elsewhere_is_not_kept(open_cluster, monkeypatch, cause):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    kill_the_destinations_service(cluster, monkeypatch, MachineDriver, "spawn")
    cluster.recovery.stop()
    manager = cluster.machines["b"].manager
    if cause == "forced down":
        cluster.set_service("b", forced_down=True)
    else:
        retry = {"migration_type": "evacuation", "status": "accepted"}
        objects.Migration(
            manager.admin_context, instance_uuid=server, source_compute="a", **retry
        ).create()
    assert server in cluster.machines["b"].guests

    manager.arrivals.end_interrupted()
    assert server not in cluster.machines["b"].guests
    assert cluster.host(server) == "a"


@releases.CLAIMS
@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (MachineDriver, "spawn"),
        (ComputeManager, "_do_rebuild_instance"),
        (objects.Instance, "drop_migration_context"),
    ],
    ids=["in its task", "after its task", "with its new host"],
)
def test_a_restarted_destination_keeps_a_guest_that_runs(
    open_cluster, monkeypatch, owner, step
):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    kill_the_destinations_service(cluster, monkeypatch, owner, step)
    guest = cluster.machines["b"].guests[server]

    cluster.restart("b")
    assert cluster.await_evacuation(server) == "b"
    assert cluster.machines["b"].guests[server] is guest
    assert cluster.statuses(server) == ["done"]
    admin = cluster.machines["b"].manager.admin_context
    assert not records.instance(admin, server).migration_context
    request = next(a for a in records.actions(admin, server) if a.action == "evacuate")
    assert {each.result for each in records.steps(admin, request)} == {"Success"}
    # A server that leaves its host before its record is done may not be announced.
    if owner is not objects.Instance:
        cluster.await_event(Kind.EVACUATED, server=server)
    cluster.power_on("a")
    cluster.await_rejoined("a")
    assert cluster.copies(server) == ["b"]
    assert not cluster.events_of(Kind.FAULT)
    cluster.await_true_allocations()


def test_an_evacuation_that_ends_during_a_round_is_not_repeated(
    open_cluster, monkeypatch
):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    spawn, servers, listed = MachineDriver.spawn, ComputeApi.servers, threading.Event()

    def wait_then_spawn(*args, **more):
        listed.wait(60)
        spawn(*args, **more)

    def list_then_wait(api, filters):
        found = list(servers(api, filters))
        if "host" in filters and [each.task for each in found] == ["rebuild_spawning"]:
            listed.set()
            cluster.await_status(server, "done")
        return iter(found)

    monkeypatch.setattr(MachineDriver, "spawn", wait_then_spawn)
    monkeypatch.setattr(ComputeApi, "servers", list_then_wait)
    cluster.watch()
    cluster.die("a")
    cluster.await_event(Kind.EVACUATED, server=server)
    assert listed.is_set()
    assert not cluster.events_of(Kind.STRANDED)


@pytest.mark.parametrize(
    ("owner", "step"),
    [(MachineDriver, "spawn"), (ComputeManager, "_do_rebuild_instance_with_claim")],
    ids=["in its task", "after its task"],
)
def test_the_database_goes_away_just_as_the_guest_has_started(
    open_cluster, monkeypatch, owner, step
):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    original, outage, begun = getattr(owner, step), threading.Event(), []

    def then_fail(*args, **more):
        original(*args, **more)
        if not begun:
            begun.append(outage.set())

    monkeypatch.setattr(owner, step, then_fail)
    for kind in (objects.Instance, objects.Migration):
        fail_while(monkeypatch, outage, kind, "save")
    fail_while(monkeypatch, outage, records, "instance")
    cluster.watch()
    cluster.die("a")
    cluster.await_event(Kind.FAULT, reason="repair", host="b")
    assert cluster.copies(server) == ["b"]
    cluster.await_heartbeat_polls(3)
    outage.clear()

    cluster.await_evacuation(server)
    assert cluster.statuses(server)[0] == "failed"
    cluster.await_true_allocations()


@releases.PORT_RESOURCES
def test_an_outage_of_neutron_uses_up_no_attempt(open_cluster, monkeypatch):
    cluster = open_cluster(2, {"uniserver_evacuation": {"max_attempts": 1}})
    server = cluster.boot(3, host="a")
    cluster.watch()
    with monkeypatch.context() as patch:
        patch.setattr(releases.NETWORK_API, "get_requested_resource_for_instance", None)
        cluster.die("a")
        wait_until(lambda: cluster.evacuations(server) > 1, "a second try")
    cluster.await_evacuation(server)
    cluster.power_on("a")
    cluster.await_rejoined("a")
    cluster.await_true_allocations()


def test_a_drains_destination_dies_just_after_the_switchover(cluster, monkeypatch):
    server = cluster.boot(3, host="a")
    cluster.watch()

    def time_out(*args):
        raise oslo_messaging.MessagingTimeout("no reply")

    monkeypatch.setattr(
        rpcapi.ComputeAPI, "post_live_migration_at_destination", time_out
    )
    cluster.make_unreliable("a")
    cluster.await_event(Kind.STRANDED, reason="repair_failed", server=server)
    destination = cluster.migrations(server)[-1]["dest_compute"]
    cluster.die(destination)
    cluster.await_event(Kind.EVACUATED, server=server, host=destination)
    assert cluster.copies(server) == list({"b", "c"} - {destination})
    cluster.await_true_allocations()


def start_a_migration(cluster):
    server = cluster.boot(3, host="a")
    cluster.machines["a"].restless.add(server)
    cluster.watch()
    cluster.make_unreliable("a")
    wait_until(lambda: server in cluster.machines["a"].copying, "the copy to begin")
    return server, cluster.machines[cluster.migrations(server)[-1]["dest_compute"]]


def test_a_draining_host_dies_just_after_a_switchover(cluster):
    server, destination = start_a_migration(cluster)
    destination.guests[server] = cluster.machines["a"].guests.pop(server)
    destination.bmc.show([server])
    cluster.die("a")

    cluster.await_event(
        Kind.STRANDED, f" {destination.name},", reason="guest_elsewhere"
    )
    cluster.await_heartbeat_polls()
    assert not cluster.evacuations(server)
    assert cluster.copies(server) == [destination.name]


@releases.BUSY_EVACUATION
def test_a_draining_host_dies_before_a_switchover(cluster):
    server, destination = start_a_migration(cluster)
    destination.bmc.stop_answering()
    cluster.die("a")
    cluster.await_unconfirmed_copy(server)
    assert not cluster.evacuations(server)

    destination.bmc.switch_on()
    cluster.await_evacuation(server)
    cluster.await_true_allocations()


@releases.BUSY_EVACUATION
def test_a_draining_host_dies_while_the_conductor_checks_a_destination(
    cluster, monkeypatch
):
    server = cluster.boot(3, host="a")
    cluster.set_service("c", status="disabled")
    requested, go_on = threading.Event(), threading.Event()

    def ended(server):
        path = f"/servers/{server}/os-instance-actions"
        found = cluster.admin.call("GET", path)["instanceActions"]
        return any(a["action"] == "live-migration" and a["message"] for a in found)

    def time_out(*args, **more):
        requested.set()
        go_on.wait(150)
        raise oslo_messaging.MessagingTimeout("the source does not answer")

    monkeypatch.setattr(
        rpcapi.ComputeAPI, "check_can_live_migrate_destination", time_out
    )
    cluster.watch()
    cluster.make_unreliable("a")
    assert requested.wait(60)
    try:
        cluster.die("a")
        assert cluster.await_evacuation(server) == "b"
        cluster.await_true_allocations()
        assert cluster.statuses(server) == ["error", "done"]
        repaired = len(cluster.events_of(Kind.REPAIRED, reason="move_overtaken"))
    finally:
        go_on.set()
        wait_until(lambda: ended(server), "the conductor to give up")
    wait_until(
        lambda: (
            len(cluster.events_of(Kind.REPAIRED, reason="move_overtaken")) > repaired
        ),
        "a repair",
    )
    cluster.await_true_allocations()


def test_the_alert_and_the_list_name_the_rule_that_refuses(open_cluster):
    cluster = open_cluster(2)
    hints = {"group": cluster.group("anti-affinity")}
    server, _ = (cluster.boot(1, host=host, hints=hints) for host in "ab")
    cluster.watch()
    cluster.die("a")
    alert = cluster.await_event(Kind.STRANDED, reason="no_valid_host", server=server)
    assert "ServerGroupAntiAffinityFilter" in alert.sentence

    def reason():
        (row,) = cluster.command("server", "list")[1]
        return row["status"] == "stranded" and row["reason"]

    # It is tried again meanwhile.
    cluster.recovery.stop()
    assert "ServerGroupAntiAffinityFilter" in wait_until(reason, "its last try to end")
