"""What a host does for each of its servers after it has booted."""

import dataclasses

import pytest

from nova_uniserver.policy.repair import boot
from nova_uniserver.policy.repair.boot import (
    MAX_ATTEMPTS,
    STARTING,
    BootStep,
    GuestAtBoot,
)

RAN = GuestAtBoot("active", None, recorded_off=False, up=False)


@pytest.mark.parametrize(
    ("changes", "step"),
    [
        ({}, BootStep.START),
        ({"state": "resized"}, BootStep.START),
        ({"task": STARTING}, BootStep.START),
        ({"failures": MAX_ATTEMPTS - 1}, BootStep.START),
        ({"failures": MAX_ATTEMPTS}, BootStep.GIVE_UP),
        ({"task": STARTING, "up": True, "failures": MAX_ATTEMPTS}, BootStep.FINISH),
        ({"task": "migrating"}, BootStep.WAIT),
        ({"evacuating": True}, BootStep.WAIT),
        ({"up": True}, BootStep.NOTHING),
        ({"recorded_off": True}, BootStep.NOTHING),
        ({"state": "stopped", "task": STARTING}, BootStep.NOTHING),
        ({"state": "error"}, BootStep.NOTHING),
        ({"state": "paused"}, BootStep.NOTHING),
        ({"task": "powering-off"}, BootStep.NOTHING),
        ({"task": "rebuild_spawning"}, BootStep.NOTHING),
        ({"task": "deleting"}, BootStep.NOTHING),
    ],
    ids=str,
)
def test_each_kind_of_server_has_its_step(changes, step):
    assert boot.next_step(dataclasses.replace(RAN, **changes)) is step


@pytest.mark.parametrize(
    ("recorded", "guests_up", "booted"),
    [
        ("old", [True], True),
        ("new", [False], False),
        (None, [False, False], True),
        (None, [False, True], False),
    ],
)
def test_guests_tell_of_a_boot_only_without_a_boot_id(recorded, guests_up, booted):
    assert boot.has_booted("new", recorded, guests_up) == booted


def test_the_delay_doubles_and_none_follows_the_last_try():
    assert [boot.retry_delay(n, 10) for n in range(1, 6)] == [10, 20, 40, 80, 0]


def test_a_port_gets_a_provider_with_its_resources_and_its_traits():
    offers = {"eth0": {"EGRESS", "PHYSNET0"}, "eth1": {"EGRESS", "PHYSNET1"}}
    assert boot.port_provider(["EGRESS"], ["PHYSNET1"], offers) == "eth1"
    assert boot.port_provider(["INGRESS"], ["PHYSNET1"], offers) is None


def test_a_guest_that_its_own_failed_start_has_undefined_is_tried_again():
    def step(task):
        return boot.next_step(GuestAtBoot("active", task, False, False, False, 1, True))

    assert (step(boot.STARTING), step(None)) == (BootStep.START, BootStep.NOTHING)
