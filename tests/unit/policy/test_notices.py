"""What a notice says, and that no wait rests on what a tenant can write."""

import dataclasses

import pytest

from nova_uniserver.policy import notices
from nova_uniserver.policy.notices import Notice, PastAction, What
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery.drain import DrainAction, DrainServer, DrainStep
from nova_uniserver.policy.recovery.restore import Requester
from nova_uniserver.policy.scheduling import preemption
from nova_uniserver.policy.scheduling.placement import Purpose

NOTICE = Notice("abc", What.LIVE_MIGRATION, "host_failing", 100.2, "node7")
US, OWNER, NOVA = Requester.US, Requester.SOMEONE, Requester.NOVA


def step(action=DrainAction.LIVE_MIGRATE, id="s", code="host_unreliable", **more):
    server = DrainServer(id, "name", Rank(3, True), 1, **more)
    return DrainStep(action, server, Reason(code, "node7 is Unreliable"))


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("host_unavailable", "host_failing"),
        ("group_leaves", "affinity_group"),
        ("maintenance_return", "maintenance"),
    ],
)
def test_a_notice_has_only_fixed_words_and_no_host(code, why):
    notice = notices.for_departure(step(code=code), "node7", None, "abc", 100.2)
    when = "1970-01-01T00:01:41Z"
    assert notice.text == f"what=live_migration why={why} not_before={when} id=abc"


@pytest.mark.parametrize(
    "value", ["", "ack", "ack-", "ack-abd", NOTICE.text.replace("1970", "2999")]
)
def test_no_value_but_the_acknowledgement_changes_a_wait(value):
    assert not NOTICE.is_over(value, 100)
    assert NOTICE.is_over(value, 101)
    assert NOTICE.is_over("ack-abc", 0)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("60", 60), ("9999", 300), ("0", 0), ("-5", 0), ("soon", 0), ("nan", 0), ("", 0)],
)
def test_a_flavors_promise(value, seconds):
    specs = {notices.SECONDS: value}
    assert notices.promise(specs, 300, runs=True) == seconds
    assert notices.promise(specs, 300, runs=False) == 0
    assert notices.wanted(specs, by_owner=False) == bool(seconds)


@pytest.mark.parametrize(
    ("purpose", "most", "limit"),
    [(Purpose.BOOT, 300, 300), (Purpose.DRAIN, 900, 480), (Purpose.EVACUATION, 300, 0)],
)
def test_the_limit_of_a_victims_wait(purpose, most, limit):
    assert preemption.notice_limit(purpose, most, 1800) == limit


def test_a_server_waits_once_on_a_host_however_it_leaves():
    assert notices.for_departure(step(), "node7", NOTICE, "new", 500) == NOTICE
    cold = step(DrainAction.COLD_MIGRATE)
    changed = notices.for_departure(cold, "node7", NOTICE, "new", 500)
    assert changed == dataclasses.replace(NOTICE, id="new", what=What.COLD_MIGRATION)
    assert notices.for_departure(step(), "node8", NOTICE, "new", 500).not_before == 500


def test_a_group_waits_as_a_whole_until_a_member_has_left():
    steps = [
        step(id="waits", group="g"),
        step(id="mate", group="g"),
        step(id="alone"),
        step(id="follower", group="h", follows=True),
        step(DrainAction.ABORT, id="moving", group="g"),
    ]
    found = notices.hold_back(steps, {"waits", "follower"})
    assert [each.reason.code for each in found[:2]] == ["notice_period"] * 2
    assert {each.action for each in found[:2]} == {DrainAction.WAIT}
    assert found[2:] == steps[2:]


def past(name, by=US, failed=False, time=50):
    return PastAction(name, by, time, f"req-{name}", failed)


@pytest.mark.parametrize(
    ("actions", "told"),
    [
        ([past("lock", OWNER), past("evacuate")], ("evacuated", "host_failed")),
        ([past("reboot")], ("restarted", "host_failed")),
        (
            [past("reboot"), past("shelve", failed=True, time=40)],
            ("restarted", "eviction_failed"),
        ),
        ([past("uniserver_restart_panic", NOVA)], ("restarted", "panic")),
        ([past(notices.BOOT_ENTRY, NOVA)], ("restarted", "host_rebooted")),
        ([past("evacuate", failed=True)], None),
        ([past("reboot", OWNER)], None),
        ([past("migrate"), past("evacuate")], None),
        ([past("unshelve"), past("shelve"), past("evacuate")], None),
        ([past("evacuate", time=100 - notices.KEPT)], None),
    ],
)
def test_what_is_told_afterwards(actions, told):
    found = notices.afterwards(actions, 100, runs=True)
    assert (found and (found.what, found.why)) == told
    assert notices.afterwards(actions, 101, runs=True) == found


@pytest.mark.parametrize(
    ("state", "task"), [("soft-delete", "restoring"), ("rescued", "unrescuing")]
)
def test_novas_own_use_of_a_task_is_not_taken_for_a_wait(state, task):
    assert not notices.has_our_task(state, task)
    assert notices.has_our_task("active", task)
