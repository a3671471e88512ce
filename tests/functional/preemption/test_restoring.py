"""Victims come back."""

import dataclasses

from nova_uniserver.demo.client import Client
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import MachineDriver


def await_rounds(site, rounds=4):
    def lists():
        return site.endpoints.requests.count(
            ("uniserver", "compute", "GET", "/v2.1/servers/detail")
        )

    for _ in range(rounds):
        before = lists()
        wait_until(lambda b=before: lists() > b, "the recovery service to poll")


def test_victims_return_by_priority_as_room_does(small):
    site = small()
    low, higher = site.fill("a", 0, 1)
    first, second = site.boot(3, vcpus=2), site.boot(3, vcpus=2)
    site.start_recovery()
    await_rounds(site)
    assert "unshelve" not in site.actions(low) + site.actions(higher)

    site.delete(first)
    site.await_server(higher, "ACTIVE")
    await_rounds(site)
    assert site.status(low) == "SHELVED_OFFLOADED"

    site.delete(second)
    site.await_server(low, "ACTIVE")
    assert site.actions(low) == ["create", "uniserver_evict", "shelve", "unshelve"]
    site.await_true_allocations()


def test_a_victim_that_does_not_fit_holds_up_no_smaller_one(small):
    site = small()
    (large,), (little,) = site.fill("a", 1, vcpus=3), site.fill("a", 0, vcpus=1)
    site.boot(3, vcpus=4)
    site.start_recovery()
    site.add("b", vcpus=2)
    site.await_server(little, "ACTIVE")
    assert site.status(large) == "SHELVED_OFFLOADED"


def test_a_server_that_its_owner_shelved_or_locked_stays_shelved(small):
    site = small()
    owner = Client("owner")
    own, locked, ours = (owner.request("s", site.admin.flavor(0)) for _ in range(3))
    for server in (own, locked, ours):
        site.await_server(server, "ACTIVE")
    site.delete(site.boot(3, vcpus=4))
    owner.act(own, "unshelve")
    site.await_server(own, "ACTIVE")
    owner.act(own, "shelve")
    site.await_server(own, "SHELVED_OFFLOADED")
    owner.act(locked, "lock")

    site.start_recovery()
    site.await_server(ours, "ACTIVE")
    await_rounds(site)
    assert [site.status(each) for each in (own, locked)] == ["SHELVED_OFFLOADED"] * 2

    owner.act(locked, "unlock")
    site.await_server(locked, "ACTIVE")


def test_a_restore_evicts_nobody_and_backs_off(small):
    recovery = {"restore_delay": 0.3, "max_restore_delay": 1}
    site = small(2, {"uniserver_recovery": recovery}, max_evictable_priority=2)
    (victim,) = site.fill("a", 2, vcpus=4)
    site.fill("b", 0, vcpus=4)
    site.boot(3, vcpus=4, host="a")
    site.start_recovery()
    wait_until(lambda: site.actions(victim).count("unshelve") > 1, "two tries")
    assert site.evicted() == {victim}


def test_room_that_will_not_do_for_one_victim_goes_to_the_next(small):
    site = small(2)
    hints = {"group": site.group("anti-affinity")}
    choosy = site.boot(1, vcpus=2, host="a", hints=hints)
    (modest,) = site.fill("a", 0)
    site.boot(2, vcpus=2, host="b", hints=hints)
    server = site.boot(3, vcpus=4, host="a")
    site.start_recovery()
    site.await_server(modest, "ACTIVE")
    assert "unshelve" in site.actions(choosy)

    site.delete(server)
    site.await_server(choosy, "ACTIVE")
    site.await_true_allocations()


def test_a_victim_whose_snapshot_is_gone_raises_an_alert(small):
    site = small()
    (victim,) = site.fill("a", 0, vcpus=4)
    images = site._nova.images
    before = set(images)
    site.delete(site.boot(3))
    (snapshot,) = set(images) - before
    del images[snapshot]
    site.start_recovery()
    site.await_event(Kind.STRANDED, reason="start_failed", server=victim)


def test_a_restore_that_fails_on_the_host_is_an_alert_and_is_retried(
    small, monkeypatch
):
    site = small()
    (victim,) = site.fill("a", 0, vcpus=4)
    site.delete(site.boot(3))

    def fail(*args, **kwargs):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(MachineDriver, "spawn", fail)
        site.start_recovery()
        site.await_event(Kind.STRANDED, reason="start_failed", server=victim)
    site.await_server(victim, "ACTIVE")
    site.await_true_allocations()


@releases.TRAITS
def test_a_failed_evacuation_keeps_its_share_of_a_pool(small):
    site = small()
    (server,) = site.fill("a", 2)
    placement = site.admin.placement
    pool = placement.call("POST", "/resource_providers", {"name": "pool"})["uuid"]
    parts = {
        "inventories": {"DISK_GB": {"total": 9}},
        "traits": ["MISC_SHARES_VIA_AGGREGATE"],
    }
    for generation, (part, value) in enumerate(parts.items()):
        body = {"resource_provider_generation": generation, part: value}
        placement.call("PUT", f"/resource_providers/{pool}/{part}", body)
    claim = placement.claim(server)
    shares = {**claim.resources, pool: {"DISK_GB": 1}}
    placement.write({server: dataclasses.replace(claim, resources=shares)})
    site.stop(site.machines["a"])
    site.set_service("a", forced_down=True)
    site.admin.act(server, "evacuate", {})
    site.await_server(server, "ERROR")
    site.start_recovery()
    await_rounds(site, 8)
    assert placement.claim(server).resources == shares


def test_a_dry_run_restores_nobody(small):
    site = small()
    victims = site.fill("a", 0, 1)
    site.delete(site.boot(3, vcpus=4))
    site.start_recovery({"uniserver": {"dry_run": True}})
    for victim in victims:
        site.await_event(Kind.DRY_RUN, reason="room_free", server=victim)
    await_rounds(site)
    assert not any("unshelve" in site.actions(each) for each in victims)


def test_it_outlasts_an_outage_of_the_apis(small):
    site = small()
    (victim,) = site.fill("a", 0, vcpus=4)
    site.delete(site.boot(3))
    site.endpoints.down.add("keystone")
    site.start_recovery()
    site.await_event(Kind.FAULT, reason="victims")
    site.endpoints.down.clear()
    site.await_server(victim, "ACTIVE")


def test_long_lists_are_read_to_their_end(small):
    site = small()
    victims = site.fill("a", 0, 0, 0, vcpus=1)
    site.delete(site.boot(3, vcpus=4))
    site.admin.act(victims[0], "lock")
    site.admin.act(victims[0], "unlock")
    site._nova.flags(max_limit=1, group="api")
    site.start_recovery()
    for victim in victims:
        site.await_server(victim, "ACTIVE")
