"""When a silent host is not fenced."""

import threading

import pytest

from nova_uniserver.cloud.marks.aggregate import RecoveryStage
from nova_uniserver.demo.cloud import merged
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.recovery.fencing import agents
from nova_uniserver.recovery.fencing.fence import Fence
from nova_uniserver.reporting.events import Kind
from tests.functional.recovery.ward import SOON_DOWN


def fencing(**options):
    return {"uniserver_fencing": options}


def await_stable(heartbeat_monitor):
    wait_until(
        lambda: (now := heartbeat_monitor.sight) and not now.fleet.unstable,
        "a stable fleet",
    )


def test_a_host_is_cut_off_and_the_fence_fails(ward):
    server = ward.boot(3, host="a")
    ward.watch()
    ward.machines["a"].panel.break_bmc()
    ward.die("a", cut=True)

    alert = ward.await_event(Kind.FENCE_FAILED, reason="device_failed", host="a")
    assert "Unable to connect to the BMC" in alert.sentence
    ward.await_looks()
    ward.assert_untouched(server)
    assert len(ward.told(Kind.FENCE_FAILED)) == 1


def test_only_the_compute_service_died(open_ward):
    ward = open_ward(options=SOON_DOWN)
    server = ward.boot(3, host="a")
    ward.watch()
    ward.stop(ward.machines["a"], cleanly=False)
    ward.await_event(Kind.UNFENCED, reason="hypervisor_answers", host="a")

    # Not even an operator's word outweighs that.
    ward.order("a", "--confirm-off")
    wait_until(lambda: not ward.marks().orders, "the order to be refused")
    ward.assert_untouched(server)


def test_hosts_are_rebooted_in_turn_disabled_or_paused_first(ward):
    servers = [ward.boot(3, host=name) for name in "ab"]
    ward.watch()
    ward.set_service("a", status="disabled")
    assert ward.command("pause", "b")[0] == 0
    for name, why in (("a", "host_disabled"), ("b", "host_paused")):
        ward.stop(ward.machines[name])
        ward.machines[name].panel.stop_answering()
        # With servers on it, an operator is told.
        ward.await_event(Kind.UNFENCED, reason=why, host=name)
        ward.await_looks()
        ward.power_on(name).join()
    ward.assert_untouched(*servers)
    assert ward.service("a")["status"] == "disabled"


def test_the_queue_is_down_and_then_hosts_return_one_by_one(open_ward):
    ward = open_ward(4, fencing(probe_command=""))
    server = ward.boot(3, host="d")
    ward.watch(fencing(settle_time=8))
    await_stable(ward.recovery.heartbeat_monitor)
    # To the service, the hosts behind a queue that is down are silent.
    ward.silence(*"abcd")
    for name in "abcd":
        ward.stop(ward.machines[name], cleanly=False)
    ward.await_event(Kind.FENCING_STOPPED, reason="too_many_silent")

    # Together they take longer than settle_time.
    for name in "abcd":
        ward.await_looks(3)
        ward.start(ward.machines[name])
    ward.await_event(Kind.RECOVERED, reason="fleet_stable")
    ward.assert_untouched(server)
    assert len(ward.told(Kind.FENCING_STOPPED)) == 1


def test_the_conductor_is_down(ward):
    server = ward.boot(3, host="a")
    ward.watch()
    ward._nova.conductor.tg.stop()
    ward.await_looks(1)
    ward.die("a")
    ward.await_event(
        Kind.FENCING_STOPPED, "nova-conductor", reason="control_plane_down"
    )
    ward.await_looks()
    ward.assert_untouched(server)


def test_more_hosts_are_silent_than_the_limit_allows(open_ward):
    ward = open_ward(4, merged(SOON_DOWN, fencing(max_silent=1)))
    first, second = (ward.boot(3, host=name) for name in "ab")
    ward.watch()
    ward.die("a", "b")
    ward.await_silence("a", "b")
    ward.assert_untouched(first, second)

    ward.order("a")
    assert ward.await_rescue(first) in "cd"
    ward.await_looks()
    assert ward.fences() == {"a": 1}
    ward.order("b")
    ward.await_rescue(second, source="b")
    assert (
        len(ward.told(Kind.FENCING_STOPPED, "max_silent (1)", reason="too_many_silent"))
        == 1
    )


def test_the_recovery_service_is_cut_off_from_the_hosts(ward):
    server = ward.boot(3, host="a")
    ward.watch()
    for machine in ward.machines.values():
        machine.panel.stop_answering()
    ward.die("a", cut=True)
    ward.await_event(Kind.UNFENCED, reason="probe_cut_off")
    ward.assert_untouched(server)


def test_the_recovery_service_is_cut_off_from_the_api(ward):
    server = ward.boot(3, host="a")
    recovery = ward.watch(fencing(settle_time=5))
    await_stable(recovery.heartbeat_monitor)
    ward.front.down.add("compute")
    ward.die("a")
    ward.await_event(Kind.FAULT, reason="watch")
    asked = len(ward.front.requests)
    wait_until(lambda: len(ward.front.requests) > asked + 12, "many tries")
    ward.assert_untouched(server)

    ward.front.down.clear()
    ward.await_event(Kind.WAITING, reason="settle_time", host="a")
    ward.await_rescue(server)


def test_the_heartbeat_returns_before_the_fence(ward, monkeypatch):
    server = ward.boot(3, host="a")
    marked, back, mark = threading.Event(), threading.Event(), Fence._mark

    def mark_then_wait(*args):
        mark(*args)
        marked.set()
        back.wait(60)

    monkeypatch.setattr(Fence, "_mark", mark_then_wait)
    ward.watch()
    ward.die("a", cut=True)
    assert marked.wait(60)
    assert ward.marks().records["a"].stage == RecoveryStage.FENCING
    ward.start(ward.machines["a"])
    wait_until(lambda: ward.recovery.heartbeat_monitor.beating("a"), "its heartbeat")
    back.set()

    ward.await_event(Kind.CANCELLED, reason="heartbeat_back", host="a")
    marks = ward.marks()
    assert not (marks.records or marks.tallies)
    ward.assert_untouched(server)


def test_the_limit_per_hour_outlasts_the_service(ward):
    first, second = (ward.boot(3, host=name) for name in "ab")
    limit = fencing(max_fences_per_hour=1)
    recovery = ward.watch(limit)
    ward.die("a")
    ward.await_rescue(first)
    recovery.stop()

    ward.watch(limit)
    ward.die("b")
    ward.await_event(Kind.UNFENCED, reason="fence_limit", host="b")
    assert (ward.fences(), ward.evacuations(second)) == ({"a": 1}, 0)


@pytest.mark.parametrize("by", ["dry run", "somebody else's flag"])
def test_nothing_is_done(ward, monkeypatch, by):
    server = ward.boot(3, host="a")
    ward.watch().stop()
    before = ward.admin.call("GET", "/os-aggregates")["aggregates"]
    monkeypatch.setattr(agents, "switch_off", pytest.fail)
    ward.watch({"uniserver": {"dry_run": by == "dry run"}})
    ward.die("a")
    if by == "dry run":
        ward.await_event(Kind.DRY_RUN, reason="silent", host="a")
    else:
        ward.set_service("a", forced_down=True)
    ward.await_silence("a")
    assert not (ward.fences() or ward.evacuations(server))
    assert ward.admin.call("GET", "/os-aggregates")["aggregates"] == before


def test_a_dry_run_marks_nothing_and_yet_tells_what_it_would_fence(ward):
    ward.watch({"uniserver": {"dry_run": True}}, trusted="")
    ward.die("a")
    ward.await_event(Kind.DRY_RUN, reason="silent", host="a")
    assert not (ward.fences() or ward.admin.call("GET", "/os-aggregates")["aggregates"])
