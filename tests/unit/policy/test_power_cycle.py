"""One host's way through parking, and the mark that stores it."""

import dataclasses
import itertools

import pytest

from nova_uniserver.cloud.marks.parking import Parking
from nova_uniserver.policy.power.cycle import (
    CycleSettings,
    CycleStep,
    Holder,
    HostCycle,
    Job,
    next_step,
)
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.status import controls

ON = CycleSettings(True, 600, 900, 3600, wake_priority=1)
OFF = dataclasses.replace(ON, enabled=False)
ASKED, REFUSED = Job(True, True), Job(True, True, "no")


def host(stage, **facts):
    return HostCycle(ParkingStage(stage), **facts)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (host("on", holder=Holder.NOBODY, beating=True), None),
        (host("on"), None),
        (host("on", beating=True), "RETURN parking_mark_lost"),
        (host("emptying"), None),
        (host("emptying", late=True), "RETURN parking_host_failed"),
        (host("emptying", stuck=True), "RETURN emptying_stuck"),
        (host("emptying", wanted=0), "RETURN request_refused"),
        (host("emptying", holder=Holder.OPERATOR), "RETURN parking_taken_over"),
        (host("shutting down", own_stage=True), "ASK host_empty"),
        # A successor first makes sure that the host still runs.
        (host("shutting down", age=9999), None),
        (host("shutting down", beating=True), "ASK host_empty"),
        (host("shutting down", beating=True, request=REFUSED), None),
        (
            host("shutting down", own_stage=True, request=REFUSED),
            "RETURN_FAILED shutdown_refused",
        ),
        (
            host("shutting down", beating=True, age=601, request=ASKED),
            "RETURN_FAILED not_shut_down",
        ),
        (host("shutting down", request=ASKED, reads_off=True), None),
        (host("shutting down", late=True), "READ_POWER not_off"),
        (host("shutting down", late=True, age=601), "ALERT not_off"),
        (host("shutting down", late=True, age=601, overdue=True), "READ_POWER not_off"),
        (host("shutting down", late=True, reads_off=True), "PARK parked"),
        (host("shutting down", late=True, failed=True), "RETURN parking_host_failed"),
        (host("parked"), None),
        (host("parked", holder=Holder.NOBODY), "HOLD still_parked"),
        (host("parked", beating=True, holder=Holder.OPERATOR), "RETURN switched_on"),
        (host("parked", wanted=0), "WAKE request_refused"),
        (host("parked", wanted=0, wanted_by_victim=True), None),
        (host("parked", wanted=1, wanted_by_victim=True), "WAKE request_refused"),
        (host("parked", wanted=3, disabled=True), None),
        (host("parked", wanted=3, since_wake_failed=10), None),
        (host("parked", order_age=20, since_wake_failed=10), None),
        (host("parked", order_age=5, since_wake_failed=10), "WAKE wake_ordered"),
        (host("waking", age=9999), "SWITCH_ON waking"),
        (host("waking", paused=True), "LEAVE_OFF wake_held"),
        (host("waking", request=ASKED), None),
        (host("waking", request=REFUSED), "GIVE_UP not_switched_on"),
        (host("waking", request=ASKED, age=901), "GIVE_UP not_woken"),
        (host("waking", request=ASKED, beating=True), "RETURN woken"),
    ],
)
def test_next_step(facts, expected):
    action = next_step(facts, ON)
    assert (action and f"{action.step.name} {action.reason.code}") == expected


def test_with_parking_off_each_host_comes_back():
    assert next_step(host("emptying"), OFF).step is CycleStep.RETURN
    assert next_step(host("parked"), OFF).step is CycleStep.WAKE
    assert next_step(host("parked", since_wake_failed=3600), OFF).step is CycleStep.WAKE


def test_a_host_that_an_operator_holds_is_never_switched():
    holds = {"paused": True}, {"holder": Holder.OPERATOR}
    wishes = {}, {"wanted": 3}, {"order_age": 0}, {"own_stage": True}
    for stage, hold, wish, settings in itertools.product(
        ParkingStage, holds, wishes, (ON, OFF)
    ):
        action = next_step(host(stage, **hold, **wish), settings)
        switching = CycleStep.ASK, CycleStep.WAKE, CycleStep.SWITCH_ON
        assert not action or action.step not in switching


def test_a_mark_counts_any_number_of_cycles_and_fits_into_nova():
    now = 1_800_000_000.5
    mark = Parking(ParkingStage.SHUTTING_DOWN, wake_failed=now, called_off=now)
    for count in range(1, 1001):
        mark = dataclasses.replace(mark, since=now + count).with_cycle()
    assert len(mark.all_cycles) == 1000
    controls.check_fits(mark)
    later = dataclasses.replace(mark, since=now + 2 * 86400).with_cycle()
    assert len(later.all_cycles) == 1
