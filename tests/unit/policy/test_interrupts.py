"""Which of a server's actions are interrupts, and which of its time counts."""

import collections

import pytest

from nova_uniserver.policy.checkpoints import interrupts
from nova_uniserver.policy.checkpoints.interrupts import Action, ServerLife, Tally

EVICTED = "us:uniserver_evict us:shelve"


def tally(story, since=0, launched=1000, **more):
    """Count for a server that is created at 0, has an action every 10, and ends at 100.

    A word is an action, with its user before a colon and "!" if it failed.
    """
    actions = []
    for n, word in enumerate(["create", *story.split()]):
        user, _, name = word.rstrip("!").rpartition(":")
        actions.append(Action(name, 10 * n, user or "me", not user, word[-1] == "!"))
    life = ServerLife(actions, launched, 100, **more)
    found = interrupts.tally([life], {"us"}, since)
    return found.running, dict(found.causes)


@pytest.mark.parametrize(
    ("story", "running", "causes"),
    [
        ("us:live-migration reboot rebuild migrate", 100, {}),
        ("stop start shelve unshelve pause unpause delete", 40, {}),
        ("admin:delete", 10, {}),
        (f"{EVICTED} us:unshelve", 90, {"eviction": 1}),
        (f"{EVICTED} us:unshelve! unshelve us:unshelve", 70, {"eviction": 1}),
        (f"{EVICTED}! us:reboot", 100, {"eviction": 1}),
        ("us:uniserver_evict us:delete", 20, {"eviction": 1}),
        ("us:uniserver_evict shelve", 20, {}),
        ("uniserver_evict shelve unshelve shelve", 30, {"eviction": 1}),
        (f"stop {EVICTED}", 10, {}),
        ("us:uniserver_evict us:uniserver_keep_stopped us:shelve", 20, {}),
        ("us:evacuate! lock us:evacuate! us:evacuate", 70, {"evacuation": 1}),
        ("us:evacuate admin:evacuate", 100, {"evacuation": 2}),
        ("stop us:evacuate us:migrate", 10, {}),
        ("us:migrate! us:migrate us:confirmResize", 100, {"cold_migration": 1}),
        ("uniserver_restart_crash uniserver_start_after_boot", 100, {"restart": 2}),
    ],
)
def test_a_servers_actions(story, running, causes):
    assert tally(story) == (running, causes)


def test_a_request_that_never_launched_it_starts_no_run():
    assert tally(f"{EVICTED} us:unshelve delete", launched=2) == (20, {"eviction": 1})


@pytest.mark.parametrize("limit", ["since", "resized"])
def test_what_came_before_the_period_or_the_flavor_is_left_out(limit):
    assert tally("us:evacuate us:migrate", **{limit: 15}) == (85, {"cold_migration": 1})


@pytest.mark.parametrize(("count", "poisson"), [(0, 2.996), (4, 9.154)])
def test_the_cautious_mtbf_is_poissons_bound(count, poisson):
    found = Tally(1000, collections.Counter({interrupts.Cause.RESTART: count}))
    assert found.lowest_mtbf == pytest.approx(1000 / poisson, rel=0.01)
