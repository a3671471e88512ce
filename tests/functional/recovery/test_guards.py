"""When a silent host is not fenced."""

import threading

import pytest

from nova_uniserver.cloud.marks.aggregate import RecoveryStage
from nova_uniserver.demo.cloud import merged
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.recovery.fencing import agents
from nova_uniserver.recovery.fencing.fence import Fence
from nova_uniserver.reporting.events import Kind
from tests.functional.recovery.cluster import SOON_DOWN


def fencing(**options):
    return {"uniserver_fencing": options}


def await_stable(heartbeat_monitor):
    wait_until(
        lambda: (now := heartbeat_monitor.snapshot) and not now.fleet.unstable,
        "a stable fleet",
    )


def test_a_host_is_cut_off_and_the_fence_fails(cluster):
    server = cluster.boot(3, host="a")
    cluster.watch()
    cluster.machines["a"].bmc.break_bmc()
    cluster.die("a", cut=True)

    alert = cluster.await_event(Kind.FENCE_FAILED, reason="device_failed", host="a")
    assert "Unable to connect to the BMC" in alert.sentence
    cluster.await_heartbeat_polls()
    cluster.assert_untouched(server)
    assert len(cluster.events_of(Kind.FENCE_FAILED)) == 1


def test_only_the_compute_service_died(open_cluster):
    cluster = open_cluster(options=SOON_DOWN)
    server = cluster.boot(3, host="a")
    cluster.watch()
    cluster.stop(cluster.machines["a"], cleanly=False)
    cluster.await_event(Kind.UNFENCED, reason="hypervisor_answers", host="a")

    # Not even an operator's word outweighs that.
    cluster.order("a", "--confirm-off")
    wait_until(lambda: not cluster.marks().orders, "the order to be refused")
    cluster.assert_untouched(server)


def test_hosts_are_rebooted_in_turn_disabled_or_paused_first(cluster):
    servers = [cluster.boot(3, host=name) for name in "ab"]
    cluster.watch()
    cluster.set_service("a", status="disabled")
    assert cluster.command("pause", "b")[0] == 0
    for name, why in (("a", "host_disabled"), ("b", "host_paused")):
        cluster.stop(cluster.machines[name])
        cluster.machines[name].bmc.stop_answering()
        # With servers on it, an operator is told.
        cluster.await_event(Kind.UNFENCED, reason=why, host=name)
        cluster.await_heartbeat_polls()
        cluster.power_on(name).join()
    cluster.assert_untouched(*servers)
    assert cluster.service("a")["status"] == "disabled"


def test_the_queue_is_down_and_then_hosts_return_one_by_one(open_cluster):
    cluster = open_cluster(4, fencing(probe_command=""))
    server = cluster.boot(3, host="d")
    cluster.watch(fencing(settle_time=8))
    await_stable(cluster.recovery.heartbeat_monitor)
    # To the service, the hosts behind a queue that is down are silent.
    cluster.silence(*"abcd")
    for name in "abcd":
        cluster.stop(cluster.machines[name], cleanly=False)
    cluster.await_event(Kind.FENCING_STOPPED, reason="too_many_silent")

    # Together they take longer than settle_time.
    for name in "abcd":
        cluster.await_heartbeat_polls(3)
        cluster.start(cluster.machines[name])
    cluster.await_event(Kind.RECOVERED, reason="fleet_stable")
    cluster.assert_untouched(server)
    assert len(cluster.events_of(Kind.FENCING_STOPPED)) == 1


def test_the_conductor_is_down(cluster):
    server = cluster.boot(3, host="a")
    cluster.watch()
    cluster._nova.conductor.tg.stop()
    # The host's last heartbeat can be a whole interval old when it dies.
    cluster.await_heartbeat_polls(2)
    cluster.die("a")
    cluster.await_event(
        Kind.FENCING_STOPPED, "nova-conductor", reason="control_plane_down"
    )
    cluster.await_heartbeat_polls()
    cluster.assert_untouched(server)


def test_more_hosts_are_silent_than_the_limit_allows(open_cluster):
    cluster = open_cluster(4, merged(SOON_DOWN, fencing(max_silent=1)))
    first, second = (cluster.boot(3, host=name) for name in "ab")
    cluster.watch()
    cluster.die("a", "b")
    cluster.await_silence("a", "b")
    cluster.assert_untouched(first, second)

    cluster.order("a")
    assert cluster.await_evacuation(first) in "cd"
    cluster.await_heartbeat_polls()
    assert cluster.fences() == {"a": 1}
    cluster.order("b")
    cluster.await_evacuation(second, source="b")
    assert (
        len(
            cluster.events_of(
                Kind.FENCING_STOPPED, "max_silent (1)", reason="too_many_silent"
            )
        )
        == 1
    )


def test_the_recovery_service_is_cut_off_from_the_hosts(cluster):
    server = cluster.boot(3, host="a")
    cluster.watch()
    for machine in cluster.machines.values():
        machine.bmc.stop_answering()
    cluster.die("a", cut=True)
    cluster.await_event(Kind.UNFENCED, reason="probe_cut_off")
    cluster.assert_untouched(server)


def test_the_recovery_service_is_cut_off_from_the_api(cluster):
    server = cluster.boot(3, host="a")
    recovery = cluster.watch(fencing(settle_time=5))
    await_stable(recovery.heartbeat_monitor)
    cluster.endpoints.down.add("compute")
    cluster.die("a")
    cluster.await_event(Kind.FAULT, reason="watch")
    asked = len(cluster.endpoints.requests)
    wait_until(lambda: len(cluster.endpoints.requests) > asked + 12, "many tries")
    cluster.assert_untouched(server)

    cluster.endpoints.down.clear()
    cluster.await_event(Kind.WAITING, reason="settle_time", host="a")
    cluster.await_evacuation(server)


def test_the_heartbeat_returns_before_the_fence(cluster, monkeypatch):
    server = cluster.boot(3, host="a")
    marked, back, mark = threading.Event(), threading.Event(), Fence._mark

    def mark_then_wait(*args):
        mark(*args)
        marked.set()
        back.wait(60)

    monkeypatch.setattr(Fence, "_mark", mark_then_wait)
    cluster.watch()
    cluster.die("a", cut=True)
    assert marked.wait(60)
    assert cluster.marks().records["a"].stage == RecoveryStage.FENCING
    cluster.start(cluster.machines["a"])
    wait_until(lambda: cluster.recovery.heartbeat_monitor.beating("a"), "its heartbeat")
    back.set()

    cluster.await_event(Kind.CANCELLED, reason="heartbeat_back", host="a")
    marks = cluster.marks()
    assert not (marks.records or marks.fence_counts)
    cluster.assert_untouched(server)


def test_the_limit_per_hour_outlasts_the_service(cluster):
    first, second = (cluster.boot(3, host=name) for name in "ab")
    limit = fencing(max_fences_per_hour=1)
    recovery = cluster.watch(limit)
    cluster.die("a")
    cluster.await_evacuation(first)
    recovery.stop()

    cluster.watch(limit)
    cluster.die("b")
    cluster.await_event(Kind.UNFENCED, reason="fence_limit", host="b")
    assert (cluster.fences(), cluster.evacuations(second)) == ({"a": 1}, 0)


@pytest.mark.parametrize("by", ["dry run", "somebody else's flag"])
def test_nothing_is_done(cluster, monkeypatch, by):
    def aggregates():
        found = cluster.admin.call("GET", "/os-aggregates")["aggregates"]
        # A service that acts also reports that it works.
        for each in found if by != "dry run" else ():
            each["metadata"].pop("uniserver:report:", None)
        return found

    server = cluster.boot(3, host="a")
    cluster.watch().stop()
    before = aggregates()
    monkeypatch.setattr(agents, "switch_off", pytest.fail)
    cluster.watch({"uniserver": {"dry_run": by == "dry run"}})
    cluster.die("a")
    if by == "dry run":
        cluster.await_event(Kind.DRY_RUN, reason="silent", host="a")
    else:
        cluster.set_service("a", forced_down=True)
    cluster.await_silence("a")
    assert not (cluster.fences() or cluster.evacuations(server))
    assert aggregates() == before


def test_a_dry_run_marks_nothing_and_yet_tells_what_it_would_fence(cluster):
    cluster.watch({"uniserver": {"dry_run": True}}, trusted="")
    cluster.die("a")
    cluster.await_event(Kind.DRY_RUN, reason="silent", host="a")
    assert not (
        cluster.fences() or cluster.admin.call("GET", "/os-aggregates")["aggregates"]
    )
