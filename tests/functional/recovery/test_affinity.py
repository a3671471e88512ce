"""An affinity group leaves a dead or failing host as a whole."""

from dataclasses import replace

from nova import exception

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.compute.agent import HostAgent
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import MachineDriver

pytestmark = releases.CLAIMS


def group_on_a(site, *priorities, vcpus=2):
    hints = {"group": site.group("affinity")}
    return [site.boot(each, vcpus, host="a", hints=hints) for each in priorities]


def add_a_tempting_host(site):
    """The weighers like it best for high priority, but it has room for one member."""
    site.add("small", vcpus=2)
    site.add("large", {"uniserver_margins": {"mode": "extended"}})


def planned(cluster):
    _, rows = cluster.command("host", "plan", "a")
    return {row["server"]: row["destination"] for row in rows}


def test_two_workers_evacuate_it_to_the_host_with_room_for_all(open_cluster):
    cluster = open_cluster(1)
    add_a_tempting_host(cluster)
    cluster.add_worker()
    *members, stopped = group_on_a(cluster, 3, 3, 0, 3)
    cluster.admin.act(stopped, "os-stop")
    cluster.await_server(stopped, "SHUTOFF")
    assert planned(cluster) == dict.fromkeys(members, "large") | {stopped: None}
    cluster.watch()
    cluster.die("a")
    assert {cluster.await_evacuation(each) for each in members} == {"large"}
    assert [cluster.evacuations(each) for each in members] == [1, 1, 1]
    cluster.await_true_allocations()


def test_it_waits_until_one_host_has_room_for_all(open_cluster):
    cluster = open_cluster(1)
    cluster.add("b", vcpus=4)
    members = group_on_a(cluster, 3, 0)
    # A member of low priority evicts nobody, so neither does its group.
    other = cluster.boot(0, 2, host="b")
    assert planned(cluster) == dict.fromkeys(members)
    cluster.watch()
    cluster.die("a")
    for each in members:
        cluster.await_event(Kind.STRANDED, reason="no_valid_host", server=each)
    assert "affinity group" in cluster.admin.await_idle(members[0])["fault"]["message"]
    assert not cluster.evicted()
    cluster.delete(other)
    assert {cluster.await_evacuation(each) for each in members} == {"b"}


def test_room_is_made_for_a_whole_group_of_high_priority(open_cluster):
    cluster = open_cluster(1, {"uniserver_recovery": {"restore_delay": 3600}}, vcpus=4)
    cluster.add("small", vcpus=2)
    cluster.add("large", vcpus=4)
    cluster.add_worker()
    members = group_on_a(cluster, 3, 3)
    cluster.fill("small", 0)
    victims = cluster.fill("large", 1, 1)
    assert planned(cluster) == dict.fromkeys(members, "large") | dict.fromkeys(victims)
    cluster.watch()
    cluster.die("a")
    assert {cluster.await_evacuation(each) for each in members} == {"large"}
    assert cluster.evicted() == set(victims)
    cluster.await_true_allocations()


def test_it_goes_elsewhere_if_its_first_member_fails(open_cluster, monkeypatch):
    cluster = open_cluster(2, {"uniserver_evacuation": {"max_concurrent": 1}})
    cluster.add("broken", vcpus=64)
    members, spawn = group_on_a(cluster, 3, 3), MachineDriver.spawn

    def fail_there(driver, *args, **more):
        if driver.machine.name == "broken":
            raise exception.VirtualInterfaceCreateException
        spawn(driver, *args, **more)

    monkeypatch.setattr(MachineDriver, "spawn", fail_there)
    cluster.watch()
    cluster.die("a")
    assert {cluster.await_evacuation(each) for each in members} == {"b"}
    assert sum(map(cluster.evacuations, members)) == 3
    cluster.await_true_allocations()


def test_a_drain_that_is_killed_half_way_keeps_the_room_and_goes_on(open_site):
    site = open_site(1, recovery=True)
    add_a_tempting_host(site)
    high, low = group_on_a(site, 3, 0)
    bystander = site.boot(0, host="a")
    machine = site.machines["a"]
    machine.restless.add(high)
    site.make_unreliable("a")
    wait_until(lambda: high in machine.copying, "the first member to set out", 20)
    site.recovery.stop()
    machine.calm_down()
    site.await_status(high, "completed")

    assert site.refuses(None, 6, host="large")
    site.start_drains()
    assert (site.host(high), site.await_move(low)) == ("large", "large")
    assert site.host(bystander) == "a"
    site.await_true_allocations()


def test_a_drain_needs_no_upcall_to_keep_it_together(open_site):
    options = {"workarounds": {"disable_group_policy_check_upcall": True}}
    site = open_site(3, options, recovery=True)
    members = group_on_a(site, 3, 0)
    site.make_unreliable("a")
    assert len({site.await_move(each) for each in members}) == 1


def test_the_host_must_suit_every_member(open_site):
    site = open_site(2, recovery=True)
    site.add("plain", vcpus=64)
    placement = site.admin.placement
    placement.call("PUT", "/traits/CUSTOM_FAST")
    for provider, name in placement.providers().items():
        path = f"/resource_providers/{provider}/traits"
        found = placement.call("GET", path)
        found["traits"] += ["CUSTOM_FAST"] if name != "plain" else []
        placement.call("PUT", path, found)
    hints, fast = {"group": site.group("affinity")}, {"trait:CUSTOM_FAST": "required"}
    first = site.boot(3, host="a", hints=hints)
    second = site.boot(0, host="a", hints=hints, extra_specs=fast)
    site.make_unreliable("a")
    assert [site.await_move(each) for each in (first, second)] == ["b", "b"]


def test_an_operator_cannot_split_it(open_site):
    site = open_site(2)
    first, _ = group_on_a(site, 3, 3)
    site.live_migrate(first)
    site.await_status(first, "error")
    forced = {"os-migrateLive": {"host": "b", "block_migration": "auto", "force": True}}
    ComputeApi(site.admin.access).call("POST", f"/servers/{first}/action", forced)
    wait_until(lambda: site.statuses(first) == ["error"] * 2, "the late check")
    assert site.running_on(first) == ["a"]


def test_one_member_of_high_priority_wins_no_room_for_the_others(open_cluster):
    cluster = open_cluster(1)
    cluster.add("b", vcpus=4)
    members, (other,) = group_on_a(cluster, 3, 0), cluster.fill("a", 1)
    cluster.watch()
    cluster.die("a")
    for each in members:
        cluster.await_event(Kind.STRANDED, reason="no_valid_host", server=each)
    assert cluster.await_evacuation(other) == "b"


def test_a_host_of_an_earlier_release_does_not_split_it(open_site, monkeypatch):
    summary = HostAgent.summary
    monkeypatch.setattr(
        HostAgent, "summary", lambda self: replace(summary(self), drains_groups=False)
    )
    site = open_site(2, recovery=True)
    high, low = group_on_a(site, 3, 0)
    site.make_unreliable("a")
    site.await_status(high, "error")
    assert (site.host(high), site.host(low)) == ("a", "a")
