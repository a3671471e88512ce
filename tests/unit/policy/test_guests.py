import dataclasses
import itertools

import pytest

from nova_uniserver.policy.health import guests
from nova_uniserver.policy.health.guests import (
    FailedGuest,
    Failure,
    GuestSettings,
    GuestState,
    Step,
)

SETTINGS = GuestSettings(True, True, 3, 120, 5, 3)
CRASHED = FailedGuest(Failure.CRASH, GuestState.DEAD)
PANICKED = FailedGuest(Failure.PANIC, GuestState.RUNNING)
FROZEN = FailedGuest(Failure.PANIC, GuestState.PANICKED)
BARKED = FailedGuest(Failure.WATCHDOG, GuestState.RUNNING)
HUNG = FailedGuest(Failure.HANG_AGENT, GuestState.RUNNING)
ALL = (CRASHED, PANICKED, FROZEN, BARKED, HUNG)
BUSY = (
    {"task": "migrating"},
    {"in_repair": True},
    {"forced_down": True},
    {"storage_lost": True},
)


def decide(case, **changes):
    step, why = guests.decide(dataclasses.replace(case, **changes), SETTINGS)
    return step, why.code


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (CRASHED, (Step.START, "qemu_died")),
        (PANICKED, (Step.RECORD, "kernel_panic")),
        (FROZEN, (Step.RESET, "kernel_panic")),
        (BARKED, (Step.RECORD, "watchdog_fired")),
        (HUNG, (Step.RESET, "agent_silent")),
    ],
)
def test_each_failure_has_its_remedy_up_to_the_third_restart(case, expected):
    assert decide(case) == decide(case, restarts=2) == expected


@pytest.mark.parametrize("case", ALL)
@pytest.mark.parametrize(
    "changes",
    [
        {"here": False},
        {"guest": GuestState.OFF},
        *({"state": each} for each in ("stopped", "error", "paused", "rescued")),
    ],
)
def test_a_server_that_should_not_run_here_is_left_alone(case, changes):
    assert decide(case, **changes)[0] is Step.NOTHING


def test_only_a_dead_qemu_is_ever_started():
    for failure, guest in itertools.product(Failure, GuestState):
        started = decide(FailedGuest(failure, guest))[0] is Step.START
        assert started == ((failure, guest) == (Failure.CRASH, GuestState.DEAD))


def test_a_paused_guest_is_not_hung():
    assert decide(HUNG, guest=GuestState.PAUSED)[0] is Step.NOTHING


@pytest.mark.parametrize("busy", BUSY)
def test_a_crash_waits_for_what_excuses_a_hang(busy):
    assert decide(CRASHED, **busy)[0] is Step.WAIT
    assert decide(HUNG, **busy)[0] is Step.NOTHING
    assert decide(PANICKED, **busy)[0] is Step.RECORD


@pytest.mark.parametrize("case", ALL)
def test_an_exempt_server_is_neither_restarted_nor_stopped(case):
    assert decide(case, exempt=True, restarts=3) == (Step.DECLINE, "exempt")


@pytest.mark.parametrize("case", ALL)
def test_the_fourth_failure_alerts_and_only_a_panic_needs_a_stop(case):
    step = Step.STOP if case.failure is Failure.PANIC else Step.ALERT
    assert decide(case, restarts=3) == (step, "restart_limit")


def test_a_guest_with_a_task_is_not_stopped_at_the_limit():
    assert decide(PANICKED, restarts=3, task="migrating")[0] is Step.ALERT


def test_a_locked_vtpm_prevents_only_a_new_qemu():
    assert decide(CRASHED, needs_owner=True) == (Step.ALERT, "vtpm_locked")
    assert decide(HUNG, needs_owner=True)[0] is Step.RESET


def test_a_guest_that_its_watchdog_has_powered_off_stays_off():
    assert decide(CRASHED, watchdog_off=True) == (Step.DECLINE, "watchdog_poweroff")


def test_restarts_of_all_kinds_count_for_an_hour():
    actions = [
        (Failure.CRASH.action, 9999),
        (Failure.HANG_OUTPUT.action, 6401),
        (Failure.PANIC.action, 6400),
        ("reboot", 9999),
        ("uniserver_evict", 9999),
    ]
    assert guests.recent_restarts(actions, 10_000) == 2


def test_the_images_watchdog_action_comes_before_the_flavors():
    flavor = {"hw:watchdog_action": "poweroff"}
    assert guests.watchdog_action(flavor, {}) == "poweroff"
    assert (
        guests.watchdog_action(flavor, {"image_hw_watchdog_action": "none"}) == "none"
    )


@pytest.mark.parametrize(
    ("specs", "stored", "expected"),
    [
        ({}, {}, False),
        ({"hw:tpm_version": "2.0"}, {}, True),
        ({"hw:tpm_secret_security": "user"}, {"image_hw_tpm_version": "2.0"}, True),
        ({"hw:tpm_version": "2.0", "hw:tpm_secret_security": "host"}, {}, False),
    ],
)
def test_which_vtpms_need_their_owner(specs, stored, expected):
    assert guests.needs_owner(specs, stored) is expected
