"""No project gains at the cost of another, or of a rescue."""

import pytest

from nova_uniserver.demo.client import IMAGE, Client
from nova_uniserver.reporting.events import Kind
from nova_uniserver.scheduler.preemption import history
from tests.functional import releases

HEEDING = {
    "filter_scheduler": {
        "enabled_filters": [
            "ComputeFilter",
            "SameHostFilter",
            "DifferentHostFilter",
            "ServerGroupAffinityFilter",
            "ServerGroupAntiAffinityFilter",
        ]
    }
}


def boot(site, client, priority, vcpus=1, **more):
    """Return the server once it runs or has failed."""
    server = client.request("server", site.admin.flavor(priority, vcpus), **more)
    site.admin.await_idle(server)
    return server


def test_boots_that_use_up_the_cap_block_no_evacuation(small):
    site = small(2, max_evictions_per_hour=1)
    (server,), victims = site.fill("a", 3), site.fill("b", 0, 0)
    site.set_service("a", status="disabled")
    site.boot(3, vcpus=2)
    assert site.refuses(3, vcpus=2)

    site.stop(site.machines["a"])
    site.set_service("a", forced_down=True)
    site.admin.act(server, "evacuate", {})
    site.admin.await_idle(server)
    assert site.host(server) == "b"
    assert site.evicted() == set(victims)


def test_one_project_cannot_use_up_the_cap(small):
    site = small(max_evictions_per_hour=2)
    site.fill("a", 0, 0, 0, 0, vcpus=1)
    greedy, other = Client("greedy"), Client("other")
    servers = [boot(site, each, 3) for each in (greedy, greedy, other, Client("last"))]
    assert list(map(site.status, servers)) == ["ACTIVE", "ERROR", "ACTIVE", "ERROR"]
    assert len(site.evicted()) == 2
    assert site.events_of(Kind.EVICTION_CAP, "greedy")


def test_slow_evictions_for_one_project_leave_a_worker_free_for_another(small):
    site = small(max_concurrent=2)
    slow = site.fill("a", 0, 0, vcpus=1)
    site.fill("a", 1)
    site.machines["a"].slow_disks.update(slow)
    greedy = Client("greedy")
    greedy.request("first", site.admin.flavor(3))
    site.await_event(Kind.EVICTING)
    assert site.status(boot(site, greedy, 3)) == "ERROR"
    site.machines["a"].slow_disks.difference_update(
        set(slow) - {site.events_of(Kind.EVICTING)[0].server}
    )
    assert site.status(boot(site, Client("other"), 3)) == "ACTIVE"


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        pytest.param({}, "different_host", id="a hint that no filter heeds"),
        pytest.param(HEEDING, "different_host", marks=releases.CLAIMS),
        pytest.param({}, "anti-affinity", marks=releases.CLAIMS),
        pytest.param({}, "affinity"),
    ],
)
def test_a_tenant_cannot_shield_its_own_server(small, options, rule):
    site, tenant = small(1, options), Client("tenant")
    hints = {"group": tenant.group(rule)} if "affinity" in rule else {}
    own = boot(site, tenant, 0, 2, hints=hints)
    site.fill("a", 1)
    site.add("b", vcpus=2)
    site.fill("b", 1)
    server = boot(site, tenant, 3, 2, hints=hints or {rule: own})
    assert site.evicted() == {own}
    assert (site.status(server), site.host(server)) == ("ACTIVE", "a")
    site.await_true_allocations()


def test_to_be_beside_its_own_server_a_tenant_evicts_none_of_higher_priority(small):
    site, tenant = small(1, HEEDING), Client("tenant")
    own = boot(site, tenant, 0)
    (equal,), _ = site.fill("a", 0, vcpus=1), site.fill("a", 1)
    assert site.status(boot(site, tenant, 3, 2, hints={"same_host": own})) == "ERROR"
    assert site.evicted() == set()
    assert site.status(boot(site, tenant, 3, 1, hints={"same_host": own})) == "ACTIVE"
    assert site.evicted() == {equal}


@pytest.mark.parametrize("sizes", [(2,), (1, 1, 1)], ids=["one host", "three hosts"])
def test_equal_servers_take_turns(open_site, monkeypatch, sizes):
    monkeypatch.setattr(
        "nova_uniserver.policy.scheduling.eviction_decision.FIRST_BATCH", 1
    )
    site = open_site(0)
    for name, vcpus in zip("abc", sizes, strict=False):
        site.add(name, vcpus=vcpus)
    servers = [site.boot(0) for _ in range(sum(sizes))]
    for _ in range(len(servers) + 1):
        site.delete(site.boot(3))
        victim = site.events_of(Kind.EVICTING)[-1].server
        site.admin.act(victim, "unshelve")
        site.await_server(victim, "ACTIVE")
    *turns, again = (each.server for each in site.events_of(Kind.EVICTING))
    assert (sorted(turns), again) == (sorted(servers), turns[0])


def test_a_victim_takes_its_room_back_from_a_later_server_of_lower_priority(small):
    site = small()
    victim, earlier = site.fill("a", 1, vcpus=3)[0], site.boot(0)
    site.admin.act(earlier, "lock")
    site.delete(site.boot(3, vcpus=3))
    site.admin.act(earlier, "unlock")
    later = site.boot(0)
    site.start_recovery()
    site.await_server(victim, "ACTIVE")
    assert site.evicted() == {victim, later}
    # Its own restore may have been tried since, in vain.
    assert site.actions(later)[:3] == ["create", "uniserver_evict", "shelve"]
    assert site.admin.await_idle(later)["status"] == "SHELVED_OFFLOADED"
    site.await_true_allocations()


def test_a_restore_does_not_take_a_rebuilt_server_for_a_later_one(small):
    site = small()
    (victim,), (rebuilt, returning) = site.fill("a", 1), site.fill("a", 0, 0, vcpus=1)
    site.admin.act(returning, "shelve")
    site.await_server(returning, "SHELVED_OFFLOADED")
    site.delete(site.boot(3, vcpus=3))
    site.admin.act(returning, "unshelve")
    site.await_server(returning, "ACTIVE")
    blocker = site.boot(2, vcpus=2)
    site.admin.act(rebuilt, "rebuild", {"imageRef": IMAGE})
    site.await_server(rebuilt, "ACTIVE")
    site.start_recovery()
    site.await_event(Kind.NO_ROOM, server=victim)
    assert site.status(rebuilt) == site.status(returning) == "ACTIVE"

    site.delete(blocker)
    site.await_server(victim, "ACTIVE")


@releases.CELLS
def test_a_project_keeps_to_its_share_while_a_cell_does_not_answer(
    open_site, monkeypatch
):
    site = open_site(1, {"uniserver_preemption": {"max_evictions_per_hour": 2}}, 2, 2)
    site.fill("a", 0, 0, vcpus=1)
    lost = site._nova.cell_mappings["cell2"].uuid

    def has_other_project(context, *_):
        if context.cell_uuid == lost:
            raise ConnectionError
        return False

    monkeypatch.setattr(
        "nova_uniserver.scheduler.preemption.history._has_other_project",
        has_other_project,
    )
    assert site.refuses(3, vcpus=2)
    assert site.events_of(Kind.EVICTION_CAP)


@releases.CELLS
def test_the_evictions_in_a_lost_cell_still_count(open_site, monkeypatch):
    site = open_site(1, {"uniserver_preemption": {"max_evictions_per_hour": 1}}, 2, 2)
    site.fill("a", 0)
    site.boot(3, vcpus=2)
    site.add("b", vcpus=2, cell="cell2")
    site.fill("b", 0)
    lost, read = site._nova.cell_mappings["cell1"].uuid, history._evictions_since

    def evictions_since(context, since):
        if context.cell_uuid == lost:
            raise ConnectionError
        return read(context, since)

    monkeypatch.setattr(history, "_evictions_since", evictions_since)
    assert site.refuses(3, vcpus=2)
    assert site.events_of(Kind.EVICTION_CAP)
