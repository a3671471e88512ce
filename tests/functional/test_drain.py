import copy
import dataclasses
import functools
import json
import threading
import time

import oslo_messaging
import pytest
from nova import context, objects
from nova.compute import power_state
from nova.scheduler import rpcapi

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.fleet import Fleet
from nova_uniserver.cloud.marks.aggregate import Confirmation, MarkStore
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.compute.agent import HostAgent
from nova_uniserver.demo.client import HOST, Client
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy import migrations
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.site import UNCORRECTED

PATIENT = {"retry_interval": 3600, "max_retry_interval": 3600}
DELETING = {"uniserver_drain": {"delete_when_unavailable": True}}
SHORT_DEADLINE = {"deadline": 1, "deadline_per_gib": 0}


@pytest.fixture
def open_site(open_site):
    return functools.partial(open_site, recovery=True)


def time_out(*args, **kwargs):
    raise oslo_messaging.MessagingTimeout("no reply")


def moved(site):
    return [m["instance_uuid"] for m in site.migrations() if m["status"] == "completed"]


@pytest.mark.core
def test_unreliable_host_drains_high_priority_in_order_and_unavailable_the_rest(site):
    servers = {p: site.boot(p, host="a") for p in (0, 2, 1, 3)}
    site.make_unreliable("a")
    site.await_move(servers[2])
    assert [site.host(servers[p]) for p in (0, 1)] == ["a", "a"]

    site.make_unavailable("a")
    site.await_move(servers[0])
    site.await_status(servers[0], "completed")
    assert moved(site) == [servers[p] for p in (3, 2, 1, 0)]
    assert {server["status"] for server in site.admin.servers()} == {"ACTIVE"}
    assert not any(event.alert for event in site.events)


def test_no_reliable_host_has_room(site):
    server = site.boot(3, host="a")
    filler = site.boot(None, vcpus=8, host="b")
    site.make_unreliable("c", "a")

    site.await_event(Kind.WAITING, reason="no_valid_host", server=server)
    site.await_event(Kind.STRANDED, reason="no_valid_host", server=server)
    assert site.admin.await_idle(server)["status"] == "ACTIVE"
    assert site.running_on(server) == ["a"]

    site.admin.call("DELETE", f"/servers/{filler}")
    assert site.await_move(server) == "b"
    assert len(site.events_of(Kind.STRANDED)) == 1


def test_low_priority_is_drained_to_reliable_hosts_only(open_site):
    site = open_site(options={"uniserver": {"max_unreliable_share": 1}})
    server = site.boot(0, host="a")
    site.make_unreliable("b")
    site.make_unavailable("a")
    assert site.await_move(server) == "c"


def give_passthrough_device(site, server):
    instance = objects.Instance.get_by_uuid(context.get_admin_context(), server)
    instance.flavor.extra_specs["pci_passthrough:alias"] = "gpu:1"
    instance.save()
    # Ocata shows only the flavor as it is now, and the service caches that.
    flavor = objects.Flavor.get_by_flavor_id(
        context.get_admin_context(), instance.flavor.flavorid
    )
    flavor.extra_specs["pci_passthrough:alias"] = "gpu:1"
    flavor.save()
    site.recovery.stop()
    site.start_drains()


def set_task(server, task):
    instance = objects.Instance.get_by_uuid(context.get_admin_context(), server)
    instance.task_state = task
    instance.save()


def test_servers_that_cannot_be_live_migrated_hold_up_nobody(site):
    device, stopped, busy = (site.boot(3, host="a") for _ in range(3))
    ordinary = site.boot(2, host="a")
    give_passthrough_device(site, device)
    site.admin.act(stopped, "os-stop")
    site.admin.await_idle(stopped)
    set_task(busy, "image_uploading")
    site.make_unreliable("a")

    site.await_move(ordinary)
    assert site.events_of(Kind.STRANDED, reason="passthrough", server=device)
    assert site.events_of(Kind.STRANDED, reason="stopped", server=stopped)
    assert site.events_of(Kind.WAITING, reason="busy", server=busy)
    assert [each["instance_uuid"] for each in site.migrations()] == [ordinary]

    set_task(busy, None)
    site.await_move(busy)


@releases.CLAIMS
def test_a_device_that_its_alias_declares_migratable_is_no_obstacle(open_site):
    site = open_site(hosts=0)
    alias = {"name": "gpu", "vendor_id": "10de", "product_id": "25b6"}
    site.add("a", {"pci": {"alias": [json.dumps(alias | {"live_migratable": "yes"})]}})
    site.add("b")
    server = site.boot(3, host="a")
    give_passthrough_device(site, server)
    site.make_unreliable("a")
    site.await_event(Kind.MIGRATING, server=server)


@releases.COLD_MIGRATION
def test_cold_migration_moves_a_stopped_server_and_leaves_it_stopped(open_site):
    site = open_site(options={"uniserver_drain": {"cold_migration": True}})
    server, locked = site.boot(3, host="a"), site.boot(3, host="a")
    for each in (server, locked):
        site.admin.act(each, "os-stop")
        site.admin.await_idle(each)
    site.admin.act(locked, "lock")
    site.make_unreliable("a")

    site.await_status(server, "confirmed")
    site.await_move(server)
    wait_until(lambda: site.admin.server(server)["status"] == "SHUTOFF", "SHUTOFF")
    assert site.events_of(Kind.STRANDED, reason="stopped", server=locked)
    assert site.migrations(locked) == []


def test_an_operators_cold_migration_is_not_confirmed_for_them(site):
    theirs, ours = site.boot(3, host="a"), site.boot(2, host="a")
    site.admin.act(theirs, "migrate")
    site.await_status(theirs, "finished")
    site.make_unreliable("a")
    site.await_move(ours)
    assert site.statuses(theirs) == ["finished"]


def test_migration_that_does_not_converge_is_aborted_and_the_next_goes(open_site):
    site = open_site(options={"uniserver_drain": SHORT_DEADLINE})
    restless, calm = site.boot(3, host="a"), site.boot(2, host="a")
    site.machines["a"].restless.add(restless)
    site.make_unreliable("a")

    site.await_move(calm)
    site.await_status(restless, "cancelled")
    site.await_event(Kind.WAITING, reason="deadline_missed", server=restless)
    assert site.running_on(restless) == ["a"]

    site.machines["a"].calm_down()
    site.await_move(restless)


def test_a_server_is_drained_although_its_shares_may_not_be_listed(site, monkeypatch):
    server, send = site.boot(3, host="a"), ComputeApi.send

    def as_nova_31(api, version, method, path, body=None):
        if path.endswith("/shares"):
            raise Refused(403, "Policy doesn't allow it.")
        return send(api, version, method, path, body)

    monkeypatch.setattr(ComputeApi, "send", as_nova_31)
    site.make_unreliable("a")
    assert site.await_move(server) != "a"


def test_a_migration_that_ends_just_before_its_abort_is_reported(
    open_site, monkeypatch
):
    site = open_site(options={"uniserver_drain": SHORT_DEADLINE})
    server, abort = site.boot(3, host="a"), ComputeApi.abort_migration

    def too_late(*args):
        site.machines["a"].calm_down()
        site.await_status(server, "completed")
        abort(*args)

    monkeypatch.setattr(ComputeApi, "abort_migration", too_late)
    site.machines["a"].restless.add(server)
    site.make_unreliable("a")
    site.await_move(server)
    site.await_event(Kind.MIGRATED, reason="drained", server=server)


def test_migration_that_does_not_converge_is_forced_by_setting(open_site):
    drain = {"deadline": 5, "deadline_per_gib": 0, "on_deadline": "force_complete"}
    site = open_site(options={"uniserver_drain": drain})
    server = site.boot(3, host="a")
    site.machines["a"].restless.add(server)
    site.make_unreliable("a")
    site.await_move(server)
    assert site.events_of(Kind.INTERRUPTED, reason="deadline_missed", server=server)
    assert site.statuses(server) in (["running"], ["completed"])


def test_an_operators_slow_migration_is_left_alone(open_site):
    site = open_site(options={"uniserver_drain": SHORT_DEADLINE})
    server = site.boot(3, host="a")
    site.machines["a"].restless.add(server)
    site.live_migrate(server)
    site.await_status(server, "running")
    site.make_unreliable("a")
    site.await_event(Kind.STRANDED, reason="not_our_migration", server=server)
    assert site.statuses(server) == ["running"]


def test_high_priority_server_lands_just_as_the_host_turns_unreliable(site):
    server = site.boot(3, host="b")
    site.machines["b"].restless.add(server)
    site.live_migrate(server, "a")
    site.await_status(server, "running")
    site.make_unreliable("a")
    site.machines["b"].calm_down()
    assert site.await_move(server) in ("b", "c")


def test_two_members_of_an_anti_affinity_group_move_at_once(open_site):
    site = open_site(hosts=2, options={"uniserver": {"max_unreliable_share": 1}})
    hints = {"group": site.group("anti-affinity")}
    members = {name: site.boot(3, host=name, hints=hints) for name in "ab"}
    # Nova's weighers would send both to the larger host.
    site.add("c", vcpus=64)
    site.add("d")
    for name, server in members.items():
        site.machines[name].restless.add(server)
    site.make_unreliable("a", "b")
    for server in members.values():
        site.await_status(server, "running")
    for name in members:
        site.machines[name].calm_down()
    hosts = {site.await_move(server, name) for name, server in members.items()}
    assert hosts == {"c", "d"}


@pytest.mark.parametrize("service", ["compute", "keystone"])
def test_an_api_is_down(site, service):
    server = site.boot(3, host="a")
    site.endpoints.down.add(service)
    site.make_unreliable("a")
    site.await_event(Kind.FAULT, reason="drains")
    site.await_polls("a", 30)
    assert site.migrations() == []

    site.endpoints.down.clear()
    site.await_move(server)
    assert len(site.events_of(Kind.FAULT, reason="drains")) == 1
    assert len(site.events_of(Kind.RECOVERED, reason="drains")) == 1


def test_the_queue_is_down_and_calls_to_the_conductor_time_out(site, monkeypatch):
    server = site.boot(3, host="a")
    with monkeypatch.context() as patch:
        # Here hosts use the database themselves. In a cloud these are such calls.
        patch.setattr(objects.InstanceList, "get_by_host", time_out)
        patch.setattr(objects.ComputeNode, "save", time_out)
        site.machines["a"].suffer(UNCORRECTED)
        site.await_event(Kind.FAULT, host="a")
        site.await_polls("a", 30)
    site.await_state("a", "unreliable")
    site.await_move(server)


def test_the_queue_holds_a_request_back(site):
    server = site.boot(3, host="a")
    site.endpoints.queue_up.clear()
    site.make_unreliable("a")
    wait_until(
        lambda: site.admin.server(server)["status"] == "MIGRATING", "the request"
    )
    site.make_unavailable("a")
    assert site.running_on(server) == ["a"]

    site.endpoints.queue_up.set()
    site.await_move(server)
    assert len(site.migrations()) == 1


@pytest.mark.parametrize("cleanly", [True, False], ids=["stopped", "killed"])
def test_the_service_restarts_mid_drain(site, cleanly):
    first, second = site.boot(3, host="a"), site.boot(2, host="a")
    filler = [site.boot(None, vcpus=7, host="b"), site.boot(None, vcpus=8, host="c")]
    site.make_unreliable("a")
    site.await_move(first)
    site.await_event(Kind.WAITING, server=second)

    site.restart("a", cleanly=cleanly)
    assert site.stats("a")["uniserver_state"] == "unreliable"
    site.admin.call("DELETE", f"/servers/{filler[1]}")
    site.await_move(second)
    site.await_status(second, "completed")
    assert moved(site) == [first, second]
    assert len(site.migrations(first)) == 1


@pytest.fixture
def interrupted(site):
    """A server whose host's service was killed while it migrated."""
    server = site.boot(3, host="a")
    site.machines["a"].restless.add(server)
    site.make_unreliable("a")
    wait_until(lambda: server in site.machines["a"].copying, "the copy to start")
    site.stop(site.machines["a"], cleanly=False)
    site.machines["a"].calm_down()
    return server


def test_killed_during_a_migration_that_did_not_get_through(site, interrupted):
    site.start(site.machines["a"])
    host = site.await_move(interrupted)
    site.await_status(interrupted, "completed")
    assert site.statuses(interrupted) == ["error", "completed"]
    wait_until(lambda: site.used_vcpus() == {host: 1}, "one allocation")


def test_killed_during_a_migration_that_got_through(site, interrupted):
    there = site.migrations()[0]["dest_compute"]
    site.machines[there].guests[interrupted] = site.machines["a"].guests.pop(
        interrupted
    )
    site.start(site.machines["a"])
    assert site.admin.await_idle(interrupted)["status"] == "ACTIVE"
    assert [site.host(interrupted)] == site.running_on(interrupted) == [there]
    assert site.statuses(interrupted) == ["completed"]
    assert site.used_vcpus() == {there: 1}


@pytest.mark.parametrize("got_through", [True, False])
def test_the_host_crashes_during_a_migration(site, interrupted, got_through):
    there, here = site.migrations()[0]["dest_compute"], site.machines["a"]
    if got_through:
        site.machines[there].guests[interrupted] = copy.copy(here.guests[interrupted])
    here.guests[interrupted].state = power_state.SHUTDOWN
    here.boot()
    site.endpoints.down.add("compute")
    site.start(here)
    assert site.admin.await_idle(interrupted)[HOST] == (there if got_through else "a")
    assert site.used_vcpus() == {there if got_through else "a": 1}


def test_killed_during_a_migration_and_the_guest_is_found_late(site, interrupted):
    guest = site.machines["a"].guests.pop(interrupted)
    site.start(site.machines["a"])
    assert site.events_of(Kind.STRANDED, reason="guest_missing", server=interrupted)
    assert site.admin.server(interrupted)["status"] == "MIGRATING"

    there = site.migrations()[0]["dest_compute"]
    site.machines[there].guests[interrupted] = guest
    site.await_status(interrupted, "completed")
    assert site.host(interrupted) == there


def test_the_service_restarts_while_its_request_is_being_scheduled(site, monkeypatch):
    server = site.boot(3, host="a")
    go, select = threading.Event(), site.scheduler.place
    monkeypatch.setattr(site.scheduler, "place", lambda *a: go.wait(60) and select(*a))
    site.make_unreliable("a")
    site.await_status(server, "accepted")
    site.restart("a")
    site.await_polls("a", 40)
    assert site.statuses(server) == ["accepted"]
    go.set()
    site.await_move(server)
    assert len(site.migrations()) == 1


def test_the_scheduler_does_not_answer(site, monkeypatch):
    servers = [site.boot(3, host="a"), site.boot(2, host="a")]
    with monkeypatch.context() as patch:
        patch.setattr(rpcapi.SchedulerAPI, "select_destinations", time_out)
        site.make_unreliable("a")
        for server in servers:
            site.await_event(Kind.RESET, server=server)
    for server in servers:
        site.await_move(server)
        assert site.admin.server(server)["status"] == "ACTIVE"


@pytest.mark.parametrize("restart", [False, True])
@releases.CLAIMS
def test_nova_cannot_roll_a_failed_migration_back(site, monkeypatch, restart):
    server, fail = site.boot(3, host="a"), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(
            rpcapi.SchedulerAPI,
            "select_destinations",
            lambda *args, **kwargs: fail.wait(60) and time_out(),
        )
        patch.setattr(
            "nova.conductor.tasks.migrate.revert_allocation_for_migration", time_out
        )
        site.make_unreliable("a")
        site.await_status(server, "accepted")
        if restart:
            site.stop(site.machines["a"], cleanly=False)
        fail.set()
        site.await_status(server, "error")
    if restart:
        site.start(site.machines["a"])
    host = site.await_move(server)
    wait_until(lambda: site.used_vcpus() == {host: 1}, "one allocation to be left")
    assert site.events_of(Kind.REPAIRED, server=server)


def test_a_migration_that_broke_off_keeps_its_room_on_both_hosts(site, monkeypatch):
    server = site.boot(3, host="a")

    def lose_track(server):
        del site.machines["a"].guests[server]
        time_out()

    monkeypatch.setattr(site.machines["a"], "copy_memory", lose_track)
    site.make_unreliable("a")
    site.await_event(Kind.STRANDED, reason="guest_missing", server=server)
    assert site.admin.server(server)["status"] == "MIGRATING"
    assert len(site.used_vcpus()) == 2


def test_an_error_state_that_an_operator_set_is_not_reset(open_site):
    site = open_site(hosts=2, options={"uniserver_drain": PATIENT})
    server = site.boot(3, host="a")
    site.boot(3, vcpus=8, host="b")
    site.make_unreliable("a")
    site.await_event(Kind.WAITING, reason="no_valid_host", server=server)
    failed = int(time.time())
    wait_until(lambda: time.time() > failed + 1, "Nova's clock to tick")
    site.admin.act(server, "os-resetState", {"state": "error"})
    site.recovery.stop()
    site.start_drains()
    site.await_event(Kind.STRANDED, reason="error", server=server)
    assert not site.events_of(Kind.RESET)


def make_unavailable_and_confirm(site, host, age=0):
    site.recovery.stop()
    site.make_unavailable(host)
    since = site.machines[host].manager.agent.summary().since - age
    mark = Confirmation(time.time() + 3600, since)
    MarkStore(site.admin).write((Confirmation, host, mark))
    site.start_drains()


def test_a_deletion_that_gets_no_answer_holds_up_nobody(open_site, monkeypatch):
    def unanswered(*args):
        raise Unreachable("the compute API: Gateway Timeout (HTTP 504)")

    site = open_site(options=DELETING)
    monkeypatch.setattr(ComputeApi, "delete", unanswered)
    lows = [site.boot(0, host="a"), site.boot(1, host="a")]
    make_unavailable_and_confirm(site, "a")
    for server in lows:
        site.await_event(Kind.STRANDED, reason="api_unreachable", server=server)


@releases.SHARES
def test_a_server_that_the_api_refuses_holds_up_nobody(open_site, monkeypatch):
    site = open_site(options={"uniserver_drain": PATIENT})
    with_share, ordinary = site.boot(3, host="a"), site.boot(2, host="a")
    monkeypatch.setattr(
        "nova.compute.api.instance_has_share", lambda _, it: it.uuid == with_share
    )
    site.make_unreliable("a")
    site.await_move(ordinary)
    assert site.events_of(Kind.WAITING, reason="nova_refused", server=with_share)


def test_every_host_turns_unreliable_together(site):
    servers = {name: site.boot(3, host=name) for name in "abc"}
    # Hosts poll at different moments. With Keystone away none gets a head start.
    site.endpoints.down.add("keystone")
    site.make_unreliable(*servers)
    site.endpoints.down.clear()
    for server in servers.values():
        site.await_event(Kind.STRANDED, reason="no_reliable_host", server=server)

    site.boot(3)
    assert site.events_of(Kind.FLEET_TROUBLE, reason="unreliable_share")
    assert moved(site) == []
    assert all(site.running_on(server) == [name] for name, server in servers.items())


def test_exempt_servers_stay_and_raise_an_alert(open_site):
    options = {"exempt_flavors": ["amphora"], "exempt_projects": ["octavia"]}
    site = open_site(hosts=1, options={"uniserver": options})
    tenant = Client("alice", "octavia")
    by_flavor = site.admin.request("x", site.admin.flavor(3, name="amphora"))
    by_project = tenant.request("y", site.admin.flavor(3))
    ordinary = site.boot(2)
    for server in (by_flavor, by_project):
        site.admin.await_idle(server)
    site.add("b")
    site.make_unreliable("a")
    site.await_move(ordinary)
    for server in (by_flavor, by_project):
        assert site.events_of(Kind.STRANDED, reason="exempt", server=server)[0].alert
        assert site.migrations(server) == []


def test_a_tenant_cannot_raise_its_priority_or_forge_a_log_line(open_site):
    site = open_site(hosts=1, options={"uniserver": {"flavor_priorities": {"old": 0}}})
    claim = {"uniserver:priority": "3"}
    tenant = Client("alice")
    cheat = tenant.request(
        "x", site.admin.flavor(None, name="old"), claim, metadata=claim
    )
    site.admin.await_idle(cheat)
    honest = site.boot(2, name="db', because %s {0}")
    site.add("b")
    site.make_unreliable("a")
    site.await_move(honest)
    assert site.migrations(cheat) == []
    assert site.events_of(Kind.MIGRATING, """server "db', because %s {0}" (""")


def test_deletion_spares_all_but_marked_unlocked_low_priority(open_site):
    site = open_site(
        options={
            "uniserver": {"default_priority": 1},
            "uniserver_drain": {"delete_when_unavailable": True},
        }
    )
    low, locked, unmarked, high = (site.boot(p, host="a") for p in (0, 0, None, 2))
    site.admin.act(locked, "lock")
    site.make_unreliable("a")
    site.await_move(high)
    assert site.running_on(low) == ["a"]

    make_unavailable_and_confirm(site, "a")
    for server in (locked, unmarked):
        site.await_move(server)
    wait_until(lambda: not site.running_on(low), "the deletion")
    assert [event.server for event in site.events_of(Kind.DELETED)] == [low]


@pytest.mark.parametrize(
    "doubt", ["unconfirmed", "an earlier failure", "fleet-wide trouble", "no census"]
)
def test_nothing_is_deleted_in_doubt(open_site, monkeypatch, doubt):
    site = open_site(options=DELETING)
    low = site.boot(0, host="a")
    if doubt == "no census":
        monkeypatch.setattr(Fleet, "_count", time_out)
    elif doubt == "fleet-wide trouble":
        site.make_unreliable("b")
    if doubt == "unconfirmed":
        site.make_unavailable("a")
    else:
        make_unavailable_and_confirm(site, "a", age=doubt == "an earlier failure")
    site.await_move(low)
    assert not site.events_of(Kind.DELETED)
    asked = site.events_of(Kind.WAITING, reason="state_unconfirmed", host="a")
    assert len(asked) == (doubt in ("unconfirmed", "an earlier failure"))


@releases.CLAIMS
def test_servers_leave_while_nova_cannot_list_the_groups(site, monkeypatch):
    def fail(api):
        raise Refused(500, "A member's cell is down.")

    monkeypatch.setattr(ComputeApi, "server_groups", fail)
    server = site.boot(3, host="a")
    site.make_unreliable("a")
    site.await_move(server)
    assert len(site.events_of(Kind.FAULT, reason="groups")) == 1


def forge(site, host, state):
    """Write another host's trait, as any host can."""
    placement, trait = PlacementApi(site.admin.access), marks.STATE_TRAITS[state]
    (provider,) = placement.find([("name", host)])
    placement.call("PUT", f"/traits/{trait}")
    body = placement.call("GET", path := f"/resource_providers/{provider}/traits")
    placement.call("PUT", path, body | {"traits": [*body["traits"], trait]})


@releases.CLAIMS
def test_forged_states_move_no_more_than_the_fleets_limit_and_delete_nothing(open_site):
    limits = {"uniserver_recovery": {"max_moves": 2}}
    site = open_site(4, DELETING | limits | {"uniserver": {"max_unreliable_share": 1}})
    servers = {name: site.boot(0, host=name) for name in "ab"}
    # Or the scheduler, which goes by the hosts' stats, could swap the two.
    for name, server in servers.items():
        site.boot(None, vcpus=7, host=name)
        site.machines[name].restless.add(server)
    for name in servers:
        forge(site, name, State.UNAVAILABLE)
    first = site.await_event(Kind.MIGRATING)
    site.await_rounds()
    copying = [m for m in site.migrations() if m["status"] not in migrations.ENDED]
    assert len(copying) <= 1, first
    for name in servers:
        site.machines[name].calm_down()
    for name, server in servers.items():
        site.await_move(server, name)
    assert not site.events_of(Kind.DELETED)


def test_a_host_that_drains_itself_is_left_alone_until_it_is_upgraded(
    site, monkeypatch
):
    servers = {name: site.boot(3, host=name) for name in "ab"}
    summary = HostAgent.summary

    def as_released(agent):
        new = agent._host != "a"
        return dataclasses.replace(summary(agent), drained_by_service=new)

    with monkeypatch.context() as patch:
        patch.setattr(HostAgent, "summary", as_released)
        site.restart("a")
        site.make_unreliable("a", "b")
        site.await_move(servers["b"], "b")
        site.await_rounds()
        assert site.migrations(servers["a"]) == []
    site.restart("a")
    site.await_move(servers["a"])


@pytest.mark.parametrize("healed", [False, True])
def test_a_successor_takes_over_a_migration_and_its_deadline(open_site, healed):
    site = open_site()
    server = site.boot(3, host="a")
    site.machines["a"].restless.add(server)
    site.make_unreliable("a")
    site.await_status(server, "running")
    site.recovery.stop()
    if healed:
        site.machines["a"].manager.agent.reset()
        site.await_state("a", "reliable")
    site.start_drains({"uniserver_drain": SHORT_DEADLINE | PATIENT})
    site.await_status(server, "cancelled")
    site.await_rounds()
    assert site.statuses(server) == ["cancelled"]


@releases.CLAIMS
def test_each_cell_is_drained_within_itself(open_site):
    site = open_site(2, {"uniserver": {"max_unreliable_share": 1}}, cells=2)
    site.add("c", cell="cell2")
    site.add("d", cell="cell2")
    servers = {name: site.boot(3, host=name) for name in "ac"}
    for name in servers:
        site.machines[name].suffer(UNCORRECTED)
    assert [site.await_move(servers[name], name) for name in "ac"] == ["b", "d"]


def test_dry_run_reports_and_does_nothing(open_site):
    site = open_site(hosts=0)
    site.add("a", {"uniserver": {"dry_run": True}})
    site.add("b")
    servers = [site.boot(3, host="a"), site.boot(2, host="a")]
    site.machines["a"].suffer(UNCORRECTED)
    site.await_state("a", "unreliable")
    for server in servers:
        site.await_event(Kind.DRY_RUN, reason="host_unreliable", server=server)

    assert site.admin.marks("a") == {"UNRELIABLE", "DRY_RUN"}
    site.boot(3, host="a")
    site.await_rounds()
    assert site.migrations() == []


def test_hosts_make_no_calls_with_our_login(open_site):
    site = open_site(recovery=False)
    site.boot(3, host="a")
    site.make_unreliable("a")
    site.await_polls("a", 20)
    assert not [each for each in site.endpoints.requests if each[0] == "uniserver"]
