"""Each step of the decision to fence, by its actions and reason codes."""

import pytest

from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import fencing
from nova_uniserver.policy.recovery.fencing import (
    FenceCase,
    FenceLevels,
    FenceSnapshot,
    Shutdown,
)
from nova_uniserver.policy.recovery.guards import (
    FleetCondition,
    GuardSettings,
    Trouble,
    WatchedHost,
)
from nova_uniserver.policy.recovery.probes import Sign

SETTINGS = GuardSettings(30, 120, 3, 0.5, max_fences_per_hour=2)
STABLE, UNSTABLE = FleetCondition(), FleetCondition(unstable=True)
TROUBLED = FleetCondition(Trouble(Reason("too_many_silent", ""), ""), unstable=True)
FULL = {"recent": ["host x", "host y"]}
TRUSTED = FenceLevels(configured=True, trusted=True)


def case(name="a", quiet=30, **facts):
    own = {key: facts.pop(key) for key in WatchedHost._fields if key in facts}
    return FenceCase(WatchedHost(name, quiet, **own), **{"suspected": True} | facts)


def summary(actions):
    return ", ".join(f"{step.name} {reason.code}" for step, reason in actions)


def plan(*cases, fleet=STABLE, recent=(), lag=0):
    found = fencing.plan_fences(FenceSnapshot(cases, fleet, recent, lag), SETTINGS, 15)
    return [summary(actions) for actions in found.values()]


@pytest.mark.parametrize(
    ("host", "fleet", "expected"),
    [
        (case(quiet=29), {}, ""),
        (case(suspected=False), {}, "SUSPECT silent, BEGIN silent"),
        (case(quiet=0, fence_unfinished=True), {}, "CANCEL heartbeat_back"),
        (case(quiet=0, fence_unfinished=True, seen_alive=False), {}, ""),
        (case(quiet=0, void_order=True), {}, "DROP_ORDER order_void"),
        (case(quiet=0, fence_unfinished=True, void_order=True, since_try=-1), {}, ""),
        (case(down=True), {}, "LEAVE_ALONE forced_down_by_other"),
        (case(down=True, marked=True), {}, ""),
        (case(down=True, fence_unfinished=True), {}, "CANCEL forced_down_by_other"),
        (case(down=True, has_order=True), {}, "BEGIN ordered"),
        (case(since_try=10), {}, ""),
        (case(since_try=10, has_order=True, new_order=True), {}, "BEGIN ordered"),
        (case(disabled=True), {}, "LEAVE_ALONE host_disabled"),
        (case(disabled=True, has_order=True), {"fleet": TROUBLED}, "BEGIN ordered"),
        (case(paused=True, has_order=True), {}, "LEAVE_ALONE host_paused"),
        (case(), {"lag": 20}, ""),
        (case(), {"fleet": TROUBLED}, ""),
        (case(marked_ordered=True), {"fleet": TROUBLED}, ""),
        (case(), {"fleet": UNSTABLE}, "WAIT settle_time"),
        (case(quiet=301), {"fleet": UNSTABLE}, "LEAVE_ALONE fleet_unstable"),
        (case(), FULL, "REFUSE fence_limit"),
        (case(recovering=True), FULL, "BEGIN silent"),
    ],
)
def test_whether_a_fence_begins(host, fleet, expected):
    assert plan(host, **fleet) == [expected]


def test_fences_that_begin_together_count_against_the_limit():
    assert plan(*map(case, "abc")) == [*["BEGIN silent"] * 2, "REFUSE fence_limit"]


@pytest.mark.parametrize(
    ("host", "disabled", "expected"),
    [
        (case(), False, "READ_POWER stopped_cleanly"),
        (case(quiet=900), False, "CUT_POWER silent"),
        (case(quiet=900), True, None),
        (case(has_order=True), True, "CUT_POWER silent"),
        (case(has_order=True, vouched_off=True), True, "FORCE_DOWN operator_confirmed"),
    ],
)
def test_the_method_for_a_host_that_announced_its_stop(host, disabled, expected):
    method = fencing.choose_method(host, Shutdown.ANNOUNCED, 900, disabled=disabled)
    assert (method and summary([method])) == expected


@pytest.mark.parametrize(
    ("host", "sign", "levels", "expected"),
    [
        (case(), None, TRUSTED, "CUT_POWER silent"),
        (case(), None, FenceLevels(), "REFUSE no_fence_device"),
        (case(), None, FenceLevels(configured=True), "REFUSE device_not_trusted"),
        (case(), Sign.KERNEL, TRUSTED, "REFUSE kernel_runs"),
        (
            case(),
            Sign.KERNEL,
            TRUSTED._replace(hear_crash_kernel=True),
            "REFUSE kernel_runs, AWAIT_CRASH_KERNEL kernel_runs",
        ),
        (case(has_order=True), Sign.PROGRAM, TRUSTED, "CUT_POWER silent"),
        (case(has_order=True), Sign.HYPERVISOR, TRUSTED, "REFUSE hypervisor_answers"),
        (case(), Sign.SECOND_UNREACHABLE, TRUSTED, "REFUSE second_address_failed"),
        (
            case(has_order=True, vouched_off=True),
            Sign.SECOND_UNREACHABLE,
            FenceLevels(),
            "FORCE_DOWN operator_confirmed",
        ),
        (case(vouched_off=True), Sign.KERNEL, TRUSTED, "REFUSE kernel_runs"),
    ],
)
def test_what_follows_the_probe(host, sign, levels, expected):
    method = fencing.choose_method(host, Shutdown.UNKNOWN, 900, disabled=False)
    assert summary(fencing.plan_after_probe(host, method, sign, levels)) == expected


@pytest.mark.parametrize("fleet", [None, UNSTABLE, TROUBLED])
def test_only_an_ordered_fence_goes_on_after_the_fleet_has_become_unstable(fleet):
    same = {"changed": False, "paused": False}
    assert fencing.recheck(case(), fleet, **same).code == "fleet_unstable"
    assert fencing.recheck(case(has_order=True), fleet, **same) is None
