"""Who is evicted, and for whom."""

import pytest
from nova import context, objects

from nova_uniserver.cloud.marks.holds import Hold
from nova_uniserver.compat import abilities
from nova_uniserver.demo.client import HOST
from nova_uniserver.demo.endpoints import SERVICE_USER
from nova_uniserver.policy.scheduling import eviction_decision
from nova_uniserver.reporting.events import Kind
from tests.functional import releases


def give_a_vtpm(uuid):
    server = objects.Instance.get_by_uuid(context.get_admin_context(), uuid)
    server.system_metadata["image_hw_tpm_version"] = "2.0"
    server.save()


def test_the_host_whose_victims_matter_least_is_chosen(small):
    site = small(3)
    site.fill("a", 1, vcpus=4)
    site.fill("b", 0, 0, 0, 0, vcpus=1)
    two = site.fill("c", 0, 0)
    assert site.host(site.boot(3, vcpus=4)) == "c"
    assert site.evicted() == set(two)
    assert {site.status(each) for each in two} == {"SHELVED_OFFLOADED"}
    site.await_true_allocations()


@releases.CLAIMS
def test_among_many_hosts_only_the_promising_are_read(small, monkeypatch):
    monkeypatch.setattr(eviction_decision, "FIRST_BATCH", 1)
    site = small(3)
    site.fill("a", 1, vcpus=4)
    site.fill("b", 0, 0, 0, vcpus=1)
    two = site.fill("c", 0, 0)
    before = len(site.endpoints.requests)
    assert site.host(site.boot(3, vcpus=4)) == "c"
    assert site.evicted() == set(two)
    read = {
        path
        for user, _, _, path in site.endpoints.requests[before:]
        if user == SERVICE_USER and path.endswith("/inventories")
    }
    assert len(read) == 1
    assert site.refuses(3, vcpus=4, extra_specs={"resources:DISK_GB": "99999999"})
    assert site.host(site.boot(3, vcpus=4)) == "b"


def test_among_many_hosts_a_hold_whose_victim_has_gone_is_found(small, monkeypatch):
    monkeypatch.setattr(eviction_decision, "FIRST_BATCH", 1)
    site = small(2)
    (victim,), _ = site.fill("a", 0, vcpus=4), site.fill("b", 1, 1)
    hand_over, second = Hold.hand_over, []

    def ask_again_then_hand_over(*args):
        if not second:
            second.append(site.admin.request("second", site.admin.flavor(3, 2)))
            site.await_hold_reads(3)
        hand_over(*args)

    monkeypatch.setattr(Hold, "hand_over", ask_again_then_hand_over)
    site.boot(3, vcpus=2)
    assert site.admin.await_idle(second[0])[HOST] == "a"
    assert site.evicted() == {victim}


def test_a_server_whose_image_asks_for_a_vtpm_is_not_shelved(small):
    site = small()
    with_vtpm, plain = site.boot(0, 2), site.boot(1, 2)
    give_a_vtpm(with_vtpm)
    site.boot(3, vcpus=2)
    assert site.evicted() == {plain}


def test_free_room_counts_and_no_more_are_taken_than_needed(small):
    site = small()
    (large,), _ = site.fill("a", 0), site.fill("a", 0, vcpus=1)
    site.boot(2, vcpus=3)
    assert site.evicted() == {large}
    assert site.used_vcpus() == {"a": 4}


def test_evicting_everyone_eligible_would_still_not_fit(small):
    site = small()
    site.fill("a", 0, 2)
    assert site.refuses(3, vcpus=4)
    assert site.evicted() == set()
    assert site.events_of(Kind.NO_ROOM, reason="too_few_victims")


def test_a_candidate_victim_that_must_be_left_alone(open_site):
    site = open_site(
        1,
        {"uniserver": {"exempt_flavors": ["amphora"], "default_priority": 0}},
        vcpus=7,
    )
    admin = site.admin
    locked, rescued, busy = site.fill("a", 0, 0, 0, vcpus=1)
    admin.act(locked, "lock")
    admin.act(rescued, "rescue")
    site.await_server(rescued, "RESCUE")
    site.machines["a"].slow_disks.add(busy)
    admin.act(busy, "createImage", {"name": "backup"})
    site.boot(None)
    ephemeral = admin.flavor(0, **{"OS-FLV-EXT-DATA:ephemeral": 1})
    for flavor in (admin.flavor(0, name="amphora"), ephemeral):
        site.await_server(admin.request("server", flavor), "ACTIVE")
    ordinary = site.boot(1)

    site.boot(3)
    assert site.refuses(3)
    assert site.evicted() == {ordinary}


def test_a_victim_is_always_below_the_newcomer(small):
    site = small(max_evictable_priority=2)
    (victim,) = site.fill("a", 2, vcpus=4)
    assert site.refuses(2)
    site.boot(3)
    assert site.evicted() == {victim}


def test_low_priority_and_unmarked_boots_evict_nobody(small):
    site = small()
    site.fill("a", 0, 0)
    assert site.refuses(1)
    assert site.refuses(None)
    forged = {"metadata": {"uniserver:priority": "3"}, "hints": {"priority": "3"}}
    assert site.refuses(1, **forged)
    assert site.evicted() == set()


def test_a_drain_evicts_even_for_an_unmarked_server(small):
    site = small(2)
    (server,), (victim, _) = site.fill("a", None), site.fill("b", 0, 1)
    site.start_drains()
    site.make_unreliable("a")
    assert site.await_move(server) == "b"
    assert site.evicted() == {victim}
    site.await_true_allocations()


def test_an_evacuation_evicts_and_keeps_its_old_allocation(small):
    site = small(3, {"uniserver": {"max_unreliable_share": 1}})
    servers = site.fill("a", 3, 3)
    (on_reliable, _), (on_unreliable, _) = site.fill("b", 1, 2), site.fill("c", 0, 1)
    site.make_unreliable("c")
    site.stop(site.machines["a"])
    site.set_service("a", forced_down=True)
    for server in servers:
        site.admin.act(server, "evacuate", {})
        site.await_status(server, "done")
    assert [site.host(each) for each in servers] == ["b", "c"]
    assert site.evicted() == {on_reliable, on_unreliable}
    kept = {"a": 4} if abilities.CLAIMS else {}
    assert site.used_vcpus() == kept | {"b": 4, "c": 4}


@pytest.mark.parametrize("by_choice", [False, True])
def test_an_operator_live_migrates_a_high_priority_server(small, by_choice):
    site = small(2, **({"preempt_on": ["move"]} if by_choice else {}))
    (server,), (victim, _) = site.fill("a", 3), site.fill("b", 0, 1)
    site.live_migrate(server)
    assert site.admin.await_idle(server)[HOST] == ("b" if by_choice else "a")
    assert site.evicted() == ({victim} if by_choice else set())


def test_in_fleet_wide_trouble_nobody_is_evicted(small):
    site = small(3)
    (server,) = site.fill("a", 3, vcpus=4)
    site.fill("b", 0, vcpus=4)
    site.fill("c", 0, vcpus=4)
    site.make_unreliable("b", "a")
    site.start_drains()
    site.await_event(Kind.NO_ROOM, reason="fleet_trouble", server=server)
    site.make_unreliable("c")
    assert site.refuses(3)
    assert site.evicted() == set()


def test_one_request_boots_several_servers(small):
    site = small(2)
    victims = [*site.fill("a", 0, 1), site.fill("b", 0, 2)[0]]
    assert site.refuses(3, vcpus=2, min_count=4, max_count=4)
    assert site.evicted() == set()

    site.boot(3, vcpus=2, name="new", min_count=3, max_count=3)
    for each in site.admin.servers():
        if each["name"].startswith("new"):
            site.await_server(each["id"], "ACTIVE")
    assert site.evicted() == set(victims)
    assert site.used_vcpus() == {"a": 4, "b": 4}
    site.await_true_allocations()


def test_deletion_by_choice(small):
    options = {"DEFAULT": {"reclaim_instance_interval": 3600}}
    site = small(options=options, eviction_action="delete")
    victim, spared = site.fill("a", 0, 1)
    server = site.boot(3)
    assert set(site.machines["a"].guests) == {spared, server}
    assert "uniserver_evict" in site.actions(victim)
    site.await_true_allocations()


def test_a_drain_shelves_even_where_victims_are_to_be_deleted(small):
    site = small(2, eviction_action="delete")
    (server,), (with_vtpm, victim) = site.fill("a", 3), site.fill("b", 0, 1)
    give_a_vtpm(with_vtpm)
    site.start_drains()
    site.make_unreliable("a")
    assert site.await_move(server) == "b"
    assert [e.server for e in site.events_of(Kind.EVICTING, reason="drain")] == [victim]
    assert site.actions(victim)[:3] == ["create", "uniserver_evict", "shelve"]
    assert site.runs(with_vtpm)


def test_a_dry_run_only_reports(small):
    site = small(options={"uniserver": {"dry_run": True}})
    victim, _ = site.fill("a", 0, 1)
    assert site.refuses(3)
    assert site.events_of(Kind.DRY_RUN, "would shelve", reason="request", server=victim)
    assert site.actions(victim) == ["create"]
    site.await_true_allocations()


@releases.WORKERS
def test_the_cap_counts_for_all_workers(small):
    site = small(max_evictions_per_hour=2)
    site.fill("a", 0, 0, 0, 0, vcpus=1)
    site.add_worker()
    site.boot(3)
    assert site.refuses(3, vcpus=2)
    site.boot(3)
    assert site.refuses(3)
    assert len(site.evicted()) == 2
    assert site.events_of(Kind.EVICTION_CAP, reason="eviction_cap")[0].alert
