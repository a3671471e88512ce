"""The allocation that a server should have."""

import pytest

from nova_uniserver.policy.repair import allocations
from nova_uniserver.policy.repair.allocations import AllocationCase, Occasion

SMALL, LARGE, DISK = (
    {"MEMORY_MB": 1, "VCPU": 1},
    {"MEMORY_MB": 2, "VCPU": 2},
    {"DISK_GB": 1},
)
DIED, NEVER_LEFT, NEVER_SENT = Occasion


def on_a(occasion, own, *held, **more):
    facts = {"tree": {"a"}, "shared": {"pool"}, "size": (1, 1)} | more
    return AllocationCase(occasion, own, held, **facts)


@pytest.mark.parametrize(
    ("case", "correct"),
    [
        (
            on_a(DIED, {"a": SMALL, "b": SMALL, "pool": DISK}),
            {"a": SMALL, "pool": DISK},
        ),
        (on_a(DIED, {"a": SMALL, "pool": DISK}), None),
        (on_a(DIED, {"b": SMALL}, {"a": SMALL}), {"a": SMALL}),
        # A resize on one host, before and after the server has got its new flavor.
        (on_a(DIED, {"a": LARGE}, {"a": SMALL}), {"a": SMALL}),
        (on_a(DIED, {"a": SMALL}, {"a": LARGE}), {"a": SMALL}),
        (on_a(DIED, {}, {"a": SMALL}, held_by_resize=True), {"a": SMALL}),
        (on_a(DIED, {}, {"a": SMALL}), None),
        # It would be left with no room on any host.
        (on_a(DIED, {"b": SMALL, "pool": DISK}), None),
        (on_a(DIED, {"a": SMALL, "b": SMALL}, tree=None), None),
        (on_a(NEVER_LEFT, {"b": SMALL}, {"a": SMALL}), {"a": SMALL}),
        (on_a(NEVER_LEFT, {}, {"a": SMALL}), {"a": SMALL}),
        (on_a(NEVER_SENT, {"a": SMALL, "b": SMALL}), {"a": SMALL}),
        (on_a(NEVER_SENT, {"a": SMALL, "b": SMALL}, tree=set()), None),
        (on_a(NEVER_SENT, {"b": SMALL}, tree=None), {}),
    ],
)
def test_a_server_keeps_only_the_room_that_it_uses(case, correct):
    assert allocations.correct(case) == correct


def test_holds_are_searched_again_at_the_next_expiry_or_within_a_minute():
    assert allocations.expired_holds({"old": 100, "new": 130}, 100) == (["old"], 130)
    assert allocations.expired_holds({"new": 900}, 100) == ([], 160)
    assert allocations.expired_holds({}, 100) == ([], 100)
