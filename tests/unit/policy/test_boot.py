"""What a host does for each of its servers after it has booted."""

import dataclasses

import pytest

from nova_uniserver.policy import boot
from nova_uniserver.policy.boot import MAX_ATTEMPTS, STARTING, Case, Step

RAN = Case("active", None, recorded_off=False, up=False)


@pytest.mark.parametrize(
    ("changes", "step"),
    [
        ({}, Step.START),
        ({"state": "resized"}, Step.START),
        ({"task": STARTING}, Step.START),
        ({"failures": MAX_ATTEMPTS - 1}, Step.START),
        ({"failures": MAX_ATTEMPTS}, Step.GIVE_UP),
        ({"task": STARTING, "up": True, "failures": MAX_ATTEMPTS}, Step.FINISH),
        ({"task": "migrating"}, Step.WAIT),
        ({"evacuating": True}, Step.WAIT),
        ({"up": True}, Step.NOTHING),
        ({"recorded_off": True}, Step.NOTHING),
        ({"state": "stopped", "task": STARTING}, Step.NOTHING),
        ({"state": "error"}, Step.NOTHING),
        ({"state": "paused"}, Step.NOTHING),
        ({"task": "powering-off"}, Step.NOTHING),
        ({"task": "rebuild_spawning"}, Step.NOTHING),
        ({"task": "deleting"}, Step.NOTHING),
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
        return boot.next_step(Case("active", task, False, False, False, 1, True))

    assert (step(boot.STARTING), step(None)) == (Step.START, Step.NOTHING)
