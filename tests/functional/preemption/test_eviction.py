"""An eviction takes time, and others act meanwhile."""

import json
import threading

import pytest
from nova import exception
from nova.compute import rpcapi

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.holds import Hold
from nova_uniserver.compat import abilities
from nova_uniserver.demo.client import HOST, IMAGE, Client
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.reporting.events import Kind
from nova_uniserver.scheduler.preemption.eviction import Eviction
from tests.functional import releases
from tests.functional.machine import MachineDriver


def begin_slowly(site, victim, vcpus, **more):
    """Returns the newcomer, once the victim's snapshot hangs."""
    site.machines[site.host(victim)].slow_disks.add(victim)
    server = site.admin.request("newcomer", site.admin.flavor(3, vcpus), **more)
    wait_until(lambda: not site.runs(victim), "the victim to be shut down")
    return server


@pytest.mark.core
def test_low_priority_boots_compete_for_the_freed_room(small, monkeypatch):
    site = small()
    (victim,) = site.fill("a", 0)
    hand_over, refused = Hold.hand_over, []

    def compete_then_hand_over(*args):
        refused.append(site.refuses(0))
        hand_over(*args)

    monkeypatch.setattr(Hold, "hand_over", compete_then_hand_over)
    server = begin_slowly(site, victim, 4)
    assert site.refuses(0)
    site.machines["a"].calm_down()
    site.await_server(server, "ACTIVE")
    assert refused == [True]
    site.await_true_allocations()


@pytest.mark.parametrize(("vcpus", "victims"), [(2, 2), (1, 1)])
@releases.WORKERS
def test_two_scheduler_workers_preempt_at_once(small, monkeypatch, vcpus, victims):
    site = small()
    site.fill("a", 0, 0)
    site.add_worker()
    take, both_have_a_plan = Hold.take, threading.Barrier(2, timeout=60)
    first_tries = [both_have_a_plan.wait] * 2

    def take_together(*args):
        if first_tries:
            first_tries.pop()()
        take(*args)

    monkeypatch.setattr(Hold, "take", take_together)
    servers = site.ask_each_worker(site.admin.flavor(3, vcpus))
    for server in servers:
        site.await_server(server, "ACTIVE")
    assert not both_have_a_plan.broken
    assert len(site.evicted()) == len(site.events_of(Kind.EVICTING)) == victims
    assert site.used_vcpus() == {"a": 4}
    site.await_true_allocations()


@releases.WORKERS
def test_two_workers_that_choose_other_victims_do_not_pass_the_cap(small, monkeypatch):
    site = small(max_evictions_per_hour=1)
    site.fill("a", 0, 0)
    site.add_worker()
    record, both_hold = Eviction.record, threading.Barrier(2, timeout=60)

    first_tries = [both_hold.wait] * 2

    def record_together(eviction):
        meet = first_tries.pop() if first_tries else lambda: None
        meet()
        record(eviction)
        meet()

    monkeypatch.setattr(Eviction, "record", record_together)
    for server in site.ask_each_worker(site.admin.flavor(3, 2)):
        site.admin.await_idle(server)
    assert not both_hold.broken
    assert len(site.evicted()) == 1
    told = {
        s["id"]
        for s in site.admin.servers()
        if "uniserver_evict" in site.actions(s["id"])
    }
    assert told == site.evicted()
    site.await_true_allocations()


def test_a_request_waits_for_what_another_eviction_leaves_over(small):
    site = small()
    victim, spared = site.fill("a", 0, 1)
    first = begin_slowly(site, victim, 1)
    second = site.admin.request("second", site.admin.flavor(3))
    site.await_hold_reads(3)
    site.machines["a"].calm_down()
    for server in (first, second):
        site.await_server(server, "ACTIVE")
    assert site.actions(spared) == ["create"]


def test_a_slow_eviction_holds_up_no_other_request(small):
    site = small(2)
    slow, quick = site.fill("a", 0, 1)
    server = begin_slowly(site, slow, 2, host="a")
    site.boot(0, vcpus=4)
    site.boot(3, vcpus=2, host="a")
    assert site.status(quick) == "SHELVED_OFFLOADED"
    assert site.status(server) == "BUILD"


def test_a_worker_keeps_threads_for_other_requests(small):
    site = small(max_concurrent=1)
    slow, _ = site.fill("a", 0, 1)
    begin_slowly(site, slow, 2)
    assert site.refuses(3, vcpus=2)
    assert site.events_of(Kind.NO_ROOM, reason="max_concurrent")


def test_a_victim_will_not_go_away(small):
    site = small(2, timeout=10)
    (stuck,), (victim,) = site.fill("a", 0, vcpus=4), site.fill("b", 1, vcpus=4)
    server = begin_slowly(site, stuck, 4)
    assert site.admin.await_idle(server)[HOST] == "b"
    assert site.events_of(Kind.EVICTION_FAILED, reason="timeout", server=stuck)
    assert site.allocations() == {"a": {stuck}, "b": {server}}

    # It goes after all. Both come back, the higher priority first.
    site.start_recovery()
    site.machines["a"].calm_down()
    site.await_server(victim, "ACTIVE")
    assert site.status(stuck) == "SHELVED_OFFLOADED"
    site.delete(server)
    site.await_server(stuck, "ACTIVE")
    site.await_true_allocations()


def test_a_victims_shelve_fails(small):
    site = small(2)
    (broken,), (victim, other) = site.fill("a", 0, vcpus=4), site.fill("b", 1, 1)
    site.machines["a"].bad_disks.add(broken)
    site.start_recovery()
    assert site.host(site.boot(3, vcpus=2)) == "b"
    site.await_event(Kind.RESTARTED, server=broken)
    wait_until(lambda: site.runs(broken), "the victim to run again")
    site.await_server(broken, "ACTIVE")

    site.boot(3, vcpus=2)
    assert site.evicted() == {broken, victim, other}
    assert site.actions(broken) == ["create", "uniserver_evict", "shelve", "reboot"]
    site.await_true_allocations()


def test_glance_is_down_as_the_shelve_is_asked_for(small, monkeypatch):
    site = small(timeout=2)
    (victim,) = site.fill("a", 0, vcpus=4)

    def unreachable(*args, **kwargs):
        raise exception.GlanceConnectionFailed(server="glance", reason="down")

    monkeypatch.setattr(releases.IMAGE_API, "create", unreachable)
    site.start_recovery()
    assert site.refuses(3)
    site.await_event(Kind.RESET, server=victim)
    site.await_server(victim, "ACTIVE")
    assert site.runs(victim)
    site.await_true_allocations()


def test_a_shelve_that_was_taken_for_lost_arrives_after_all(small, monkeypatch):
    site = small(timeout=2)
    (victim,) = site.fill("a", 0, vcpus=4)
    send, queue = rpcapi.ComputeAPI.shelve_instance, []

    def delay(api, context, instance, **more):
        queue.append(lambda: send(api, context, instance, **more))

    monkeypatch.setattr(rpcapi.ComputeAPI, "shelve_instance", delay)
    site.start_recovery()
    assert site.refuses(3)
    site.await_event(Kind.RESET, server=victim)
    queue.pop()()
    site.await_event(Kind.RESTARTED, server=victim)
    wait_until(lambda: site.runs(victim), "the victim to run again")


def test_the_answer_to_a_shelve_is_lost(small, monkeypatch):
    site = small()
    victims = site.fill("a", 0, 0)
    shelve = ComputeApi.shelve

    def shelve_unheard(*args):
        shelve(*args)
        raise Unreachable("the compute API: HTTP 504")

    monkeypatch.setattr(ComputeApi, "shelve", shelve_unheard)
    site.boot(3, vcpus=4)
    assert site.evicted() == set(victims)


def test_a_drain_whose_victims_were_too_slow_does_not_go_on_evicting(small):
    site = small(2, timeout=1)
    (server,) = site.fill("a", 3)
    victims = site.fill("b", 0, 0, 0, 0, vcpus=1)
    site.machines["b"].slow_disks.update(victims)
    site.start_drains()
    site.make_unreliable("a")
    site.await_event(Kind.NO_ROOM, reason="room_unused", server=server)
    assert site.actions(server).count("uniserver_make_room") == 1


def test_an_image_cannot_stretch_its_shutdown_beyond_an_eviction(small, monkeypatch):
    site = small()
    site._nova.images[IMAGE]["properties"]["os_shutdown_timeout"] = "86400"
    own, victim = site.fill("a", 2, 0)
    power_off, timeouts = MachineDriver.power_off, {}

    def note(driver, instance, timeout=0, *args, **kwargs):
        timeouts.setdefault(instance.uuid, timeout)
        power_off(driver, instance)

    monkeypatch.setattr(MachineDriver, "power_off", note)
    site.boot(3, vcpus=2)
    site.admin.act(own, "shelve")
    site.admin.await_idle(own)
    assert timeouts == {victim: 240, own: 86400}


def test_slow_evictions_end_within_the_callers_timeout(small):
    site = small(options={"DEFAULT": {releases.RPC_TIMEOUT: 90}})
    victims = site.fill("a", 0, 0, 0, 0, vcpus=1)
    site.machines["a"].slow_disks.update(victims)
    server = site.admin.request("newcomer", site.admin.flavor(3))
    fault = wait_until(lambda: site.admin.server(server).get("fault"), "a refusal", 150)
    assert "No valid host" in fault["message"]
    assert len(site.evicted()) == 3
    site.await_true_allocations()


def test_the_destinations_pre_check_fails_after_the_eviction(small, monkeypatch):
    site = small(3)
    (server,), (victim,) = site.fill("a", 3, vcpus=4), site.fill("b", 0, vcpus=4)
    site.fill("c", 1, vcpus=4)
    site.start_recovery()

    def refuse(*args, **kwargs):
        raise exception.MigrationPreCheckError(reason="The CPU does not match.")

    monkeypatch.setattr(MachineDriver, "check_can_live_migrate_destination", refuse)
    site.make_unreliable("a")
    site.await_event(Kind.RESTORING, server=victim)
    site.await_server(victim, "ACTIVE")
    tries = len(site.migrations(server))
    wait_until(lambda: len(site.migrations(server)) > tries + 1, "two more tries")
    assert [each.server for each in site.events_of(Kind.EVICTING)] == [victim]
    assert site.events_of(Kind.NO_ROOM, reason="room_unused", server=server)


def test_a_host_that_failed_the_pre_check_comes_last(small, monkeypatch):
    once = {
        "DEFAULT": {"migrate_max_retries": 0},
        "uniserver_drain": {"retry_interval": 3600, "max_retry_interval": 3600},
        "uniserver_recovery": {"restore_delay": 3600},
    }
    site = small(3, once, retry_interval=0)
    (server,) = site.fill("a", 3)
    site.fill("b", 0, 0)
    site.fill("c", 1, 2)
    check = MachineDriver.check_can_live_migrate_destination

    def refuse_on_b(driver, *args, **kwargs):
        if driver.machine.name == "b":
            raise exception.InvalidCPUInfo(reason="The CPU does not match.")
        return check(driver, *args, **kwargs)

    monkeypatch.setattr(
        MachineDriver, "check_can_live_migrate_destination", refuse_on_b
    )
    recovery = site.start_drains()
    site.make_unreliable("a")
    site.await_status(server, "error")
    recovery.stop()
    site.fill("b", 0)
    # Its successor tries again at once. The victim stays shelved.
    site.start_drains()
    assert site.await_move(server) == "c"
    assert [each.host for each in site.events_of(Kind.EVICTING)] == ["b", "c"]


def test_shelved_offload_time_is_not_0(small, monkeypatch):
    site = small(options={"DEFAULT": {"shelved_offload_time": -1}})
    (victim,) = site.fill("a", 0, vcpus=4)
    spawn, found = MachineDriver.spawn, []

    def look_then_spawn(driver, *args, **kwargs):
        found.append((set(driver.machine.guests), site.status(victim)))
        spawn(driver, *args, **kwargs)

    monkeypatch.setattr(MachineDriver, "spawn", look_then_spawn)
    site.boot(3)
    assert found == [(set(), "SHELVED_OFFLOADED")]


def test_the_host_turns_unreliable_during_the_eviction(small):
    site = small(2)
    (first,), (second,) = site.fill("a", 0, vcpus=4), site.fill("b", 1, vcpus=4)
    server = begin_slowly(site, first, 4)
    site.make_unreliable("a")
    site.machines["a"].calm_down()
    assert site.admin.await_idle(server)[HOST] == "b"
    assert site.evicted() == {first, second}
    site.await_true_allocations()


def test_the_newcomer_is_deleted_during_the_eviction(small):
    site = small()
    (victim,) = site.fill("a", 0, vcpus=4)
    server = begin_slowly(site, victim, 4)
    site.delete(server)
    site.machines["a"].calm_down()
    site.await_event(Kind.NO_ROOM, reason="not_awaited", server=server)
    assert site.allocations() == {"a": set()}


def test_a_victim_is_locked_just_as_it_is_chosen(small, monkeypatch):
    site = small()
    locked, victim = site.fill("a", 0, 1)
    take = Hold.take
    monkeypatch.setattr(
        Hold, "take", lambda *args: site.admin.act(locked, "lock") or take(*args)
    )
    site.boot(3, vcpus=2)
    assert site.evicted() == {victim}
    site.await_true_allocations()


@pytest.mark.parametrize("service", ["compute", "placement", "keystone"])
def test_a_fault_in_making_room_is_an_alert_and_a_plain_refusal(small, service):
    site = small()
    (victim,) = site.fill("a", 0, vcpus=4)
    site.endpoints.down.add(service)
    assert site.refuses(3)
    assert site.events_of(Kind.FAULT, reason="preemption")
    assert site.runs(victim)
    site.await_true_allocations()


def test_the_compute_api_goes_down_once_the_hold_is_taken(small, monkeypatch):
    site = small(timeout=2)
    (victim,) = site.fill("a", 0, vcpus=4)
    take = Hold.take
    monkeypatch.setattr(
        Hold, "take", lambda *args: take(*args) or site.endpoints.down.add("compute")
    )
    assert site.refuses(3)
    assert site.used_vcpus() == {"a": 4}
    site.endpoints.down.clear()
    site.start_recovery()
    if abilities.CLAIMS:
        site.await_event(Kind.REPAIRED, server=victim)
    site.await_true_allocations()
    assert site.runs(victim)


def test_the_preemptor_and_the_victim_belong_to_different_projects(small):
    site = small()
    owner, preemptor = Client("owner"), Client("preemptor")
    victim = owner.request("batch", site.admin.flavor(0, 4))
    site.await_server(victim, "ACTIVE")
    server = preemptor.request("database", site.admin.flavor(3, 4))
    site.await_server(server, "ACTIVE")

    def seen(client, own):
        path = f"/servers/{own}/os-instance-actions"
        actions = client.call("GET", path)["instanceActions"]
        details = [client.call("GET", f"{path}/{a['request_id']}") for a in actions]
        return actions, json.dumps([details, client.server(own)])

    actions, text = seen(owner, victim)
    assert [(each["action"], each["user_id"]) for each in actions] == [
        ("shelve", "uniserver"),
        ("uniserver_evict", "uniserver"),
        ("create", "owner"),
    ]
    others, other_text = seen(preemptor, server)
    assert not any(s in text for s in (server, "preemptor", others[0]["request_id"]))
    assert not any(s in other_text for s in (victim, "owner", "batch"))
    with pytest.raises(Refused):
        preemptor.server(victim)
