"""The rare histories of a server on a fenced host."""

import dataclasses

import pytest

from nova_uniserver.policy.migrations import Migration
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.recovery import evacuation
from nova_uniserver.policy.recovery.evacuation import (
    EvacuationCase,
    EvacuationNeed,
    EvacuationSettings,
    WantedPower,
)
from nova_uniserver.policy.recovery.restore import Requester, ServerAction
from nova_uniserver.policy.scheduling import refusals

NOW = 10_000
SETTINGS = EvacuationSettings(8, 3, 10, 900, 1800, False, False)


def case(state="active", task=None, actions=(), moves=(), off=False):
    records = [
        Migration(len(moves) - n, "", kind, status, "a", destination)
        for n, (kind, status, destination) in enumerate(moves)
    ]
    return EvacuationCase(
        "a", 5000, Rank(3, True), state, task, off, False, actions, records
    )


def asked(age=1, failed=False):
    return ServerAction("evacuate", Requester.US, NOW - age, failed)


def borrowed(destination):
    return "live-migration", "accepted", destination


def move(status, destination=None):
    return "evacuation", status, destination


@pytest.mark.parametrize(
    ("task", "action", "moves", "need"),
    [
        ("rebuilding", asked(), [], EvacuationNeed.SCHEDULING),
        ("rebuilding", asked(), [move("accepted")], EvacuationNeed.SCHEDULING),
        ("rebuilding", asked(), [move("accepted", "b")], EvacuationNeed.STARTING),
        ("rebuilding", asked(), [move("accepted", "dead")], EvacuationNeed.EVACUATE),
        ("rebuilding", asked(1800), [move("accepted", "b")], EvacuationNeed.EVACUATE),
        ("rebuilding", asked(failed=True), [move("accepted")], EvacuationNeed.EVACUATE),
        (
            "rebuild_spawning",
            asked(4000),
            [move("pre-migrating", "b")],
            EvacuationNeed.STARTING,
        ),
        (
            "rebuild_spawning",
            asked(),
            [move("pre-migrating", "dead")],
            EvacuationNeed.EVACUATE,
        ),
        (None, asked(), [move("pre-migrating", "b")], EvacuationNeed.STARTING),
        ("rebuild_spawning", asked(), [move("failed", "b")], EvacuationNeed.STARTING),
        (
            "rebuild_spawning",
            asked(failed=True),
            [move("failed", "b")],
            EvacuationNeed.STARTING,
        ),
        (
            "rebuild_spawning",
            asked(4000),
            [move("accepted"), borrowed("b")],
            EvacuationNeed.STARTING,
        ),
        (None, asked(), [move("accepted"), borrowed("b")], EvacuationNeed.STARTING),
        (
            "rebuilding",
            asked(4000),
            [move("accepted"), borrowed("b")],
            EvacuationNeed.EVACUATE,
        ),
        (
            "rebuild_spawning",
            asked(),
            [move("accepted"), borrowed("dead")],
            EvacuationNeed.EVACUATE,
        ),
        (
            "rebuild_spawning",
            asked(),
            [move("failed", "dead")],
            EvacuationNeed.EVACUATE,
        ),
        (
            "rebuilding",
            asked(),
            [move("accepted"), move("pre-migrating", "dead")],
            EvacuationNeed.SCHEDULING,
        ),
    ],
)
def test_it_is_asked_for_again_only_when_the_last_cannot_end(task, action, moves, need):
    each = case(task=task, actions=[action], moves=moves)
    assert evacuation.judge(each, {"dead"}, NOW, SETTINGS).need is need


@pytest.mark.parametrize(
    ("each", "need"),
    [
        (case(task="resize_migrating"), EvacuationNeed.STRAND),
        (case("rescued"), EvacuationNeed.STRAND),
        (case("stopped", "deleting", off=True), EvacuationNeed.NOTHING),
        (case(off=True), EvacuationNeed.NOTHING),
        (
            case(task="shelving", actions=[ServerAction("shelve", Requester.US, 0)]),
            EvacuationNeed.EVACUATE,
        ),
        (
            case(
                task="shelving", actions=[ServerAction("shelve", Requester.SOMEONE, 0)]
            ),
            EvacuationNeed.NOTHING,
        ),
        (
            case("error", None, [asked(failed=True)], [move("failed")], True),
            EvacuationNeed.EVACUATE,
        ),
        (
            case(
                "error",
                None,
                [asked(failed=True), ServerAction("stop", Requester.SOMEONE, 0)],
                [move("error")],
            ),
            EvacuationNeed.STRAND,
        ),
    ],
)
def test_none_that_was_off_is_started(each, need):
    settings = dataclasses.replace(SETTINGS, evacuate_stopped=True)
    assert evacuation.judge(each, (), NOW, settings).need is need


def test_only_failures_of_this_recovery_count_and_no_room_is_none():
    def failures(status, age):
        actions = [asked(age, failed=True)] * 3
        return evacuation.failures(case("error", None, actions, [move(status)] * 3))

    assert [failures("failed", 1), failures("error", 1)] == [3, 0]
    assert [failures("failed", 9000), failures("accepted", 1)] == [0, 0]


@pytest.mark.parametrize(
    ("last", "ran"),
    [
        (ServerAction("stop", Requester.SOMEONE, 1, failed=True), True),
        (ServerAction("unrescue", Requester.SOMEONE, 1), True),
        (ServerAction("stop", Requester.NOVA, 1), False),
    ],
)
def test_after_a_failed_try_its_actions_tell_whether_it_ran(last, ran):
    actions = [asked(failed=True), last, ServerAction("create", Requester.SOMEONE, 0)]
    assert evacuation.ran(case("error", None, actions, [move("error")], True)) is ran


def test_a_host_is_not_released_into_a_wait_without_end():
    lost = case("stopped", "rebuilding", [asked(9999)], [move("accepted")], True)
    assert evacuation.holds_its_host(lost, ()) == "reset its state"
    begun = case("error", None, [asked(failed=True)], [move("pre-migrating", "b")])
    assert "service on b" in evacuation.holds_its_host(begun, ())
    assert evacuation.holds_its_host(begun, {"b"}) is None


def test_copies_may_lie_wherever_it_has_been_sent_since_it_last_arrived():
    moves = [
        move("failed", "b"),
        ("live-migration", "running", "c"),
        ("live-migration", "completed", "a"),
        ("live-migration", "running", "d"),
    ]
    assert evacuation.possible_copies(case(moves=moves)) == {"b": False, "c": True}


@pytest.mark.parametrize(
    ("ahead", "slots", "tight", "chosen"),
    [
        ([], 3, False, "bca"),
        ([], 9, True, "bc"),
        ([3], 9, True, "bc"),
        ([], 0, False, ""),
    ],
)
def test_a_lower_priority_does_not_race_for_tight_room(ahead, slots, tight, chosen):
    ready = [(2, "a"), (3, "b"), (3, "c"), (0, "d")]
    assert evacuation.next_up(ready, ahead, slots, tight=tight) == list(chosen)
    assert not evacuation.next_up([(2, "a")], [3], 9, tight=True)


def pending(name):
    return ServerAction(name, Requester.SOMEONE, NOW - 100, unfinished=True)


OUR_RESET, THEIR_RESET = (
    ServerAction("resetState", by, NOW - 2) for by in (Requester.US, Requester.SOMEONE)
)
LOCK = ServerAction("lock", Requester.SOMEONE, NOW - 3)


@pytest.mark.parametrize(
    ("each", "wish", "need", "reset"),
    [
        (
            case("stopped", "powering-on", off=True),
            WantedPower.START,
            EvacuationNeed.EVACUATE,
            True,
        ),
        (
            case("stopped", "rebooting_hard", off=True),
            WantedPower.START,
            EvacuationNeed.EVACUATE,
            True,
        ),
        (
            case("error", "rebooting_hard", off=True),
            WantedPower.START,
            EvacuationNeed.EVACUATE,
            False,
        ),
        (
            case(actions=[OUR_RESET, LOCK, pending("start")], off=True),
            WantedPower.START,
            EvacuationNeed.EVACUATE,
            False,
        ),
        (
            case(actions=[ServerAction("start", Requester.SOMEONE, 0)], off=True),
            None,
            EvacuationNeed.NOTHING,
            False,
        ),
        (
            case("active", None, [asked(9000), pending("start")], [move("done")], True),
            None,
            EvacuationNeed.NOTHING,
            False,
        ),
        (
            case("active", "powering-off", [pending("stop")]),
            WantedPower.STOP,
            EvacuationNeed.EVACUATE,
            False,
        ),
        (
            case("error", None, [asked(failed=True), pending("stop")], [move("error")]),
            WantedPower.STOP,
            EvacuationNeed.EVACUATE,
            True,
        ),
        (
            case(actions=[OUR_RESET, pending("stop")]),
            WantedPower.STOP,
            EvacuationNeed.EVACUATE,
            False,
        ),
        (case(actions=[LOCK, pending("stop")]), None, EvacuationNeed.EVACUATE, False),
        (
            case(
                "error",
                None,
                [asked(failed=True), THEIR_RESET, pending("stop")],
                [move("error")],
            ),
            None,
            EvacuationNeed.EVACUATE,
            False,
        ),
        (
            case(
                "error",
                None,
                [asked(failed=True), asked(9000), pending("stop")],
                [move("error"), move("done")],
            ),
            None,
            EvacuationNeed.STRAND,
            False,
        ),
    ],
)
def test_a_request_that_the_dead_host_owes_is_carried_out(each, wish, need, reset):
    assert evacuation.wish(each) is wish
    assert evacuation.judge(each, (), NOW, SETTINGS).need is need
    assert evacuation.needs_reset(each) is reset


@pytest.mark.parametrize(
    ("status", "dropping", "need"),
    [
        ("accepted", {"b"}, EvacuationNeed.EVACUATE),
        ("accepted", {"c"}, EvacuationNeed.STARTING),
        ("pre-migrating", {"b"}, EvacuationNeed.STARTING),
    ],
)
def test_a_request_to_a_silent_host_is_repeated_unless_begun(status, dropping, need):
    each = case(task="rebuilding", actions=[asked()], moves=[move(status, "b")])
    assert evacuation.judge(each, (), NOW, SETTINGS, dropping).need is need


@pytest.mark.parametrize(
    ("fault", "start"),
    [
        (f"No valid host was found. {refusals.sentence('a rule')}", "a rule"),
        ("No valid host was found. There are not enough hosts.", "no host has room"),
        ("No valid host was found. ", "no host has room"),
        ("MessagingTimeout", "no host has room"),
    ],
)
def test_the_schedulers_reason_is_passed_on(fault, start):
    assert evacuation.refusal(dataclasses.replace(case(), fault=fault)).startswith(
        start
    )


@pytest.mark.parametrize(
    ("state", "need"),
    [("active", EvacuationNeed.EVACUATE), ("stopped", EvacuationNeed.NOTHING)],
)
def test_a_victim_whose_host_dies_in_its_shelve_starts_only_if_it_ran(state, need):
    shelve = ServerAction("shelve", Requester.US, NOW, keep_stopped=state == "stopped")
    found = evacuation.judge(case(state, "shelving", [shelve]), ["a"], NOW, SETTINGS)
    assert found.need is need


def modern(*args, outside=True, **more):
    facts = {"can_arrive_stopped": True, "disks_outside_folder": outside}
    return dataclasses.replace(case(*args, **more), **facts)


PAUSE, STOP, START = (
    ServerAction(n, Requester.SOMEONE, 0) for n in ("pause", "stop", "start")
)
RESTORED_OFF = ServerAction("unshelve", Requester.US, 0, keep_stopped=True)
FAILED_TRY = [move("failed", "b")]


@pytest.mark.parametrize(
    ("each", "wish", "need", "reset"),
    [
        (
            modern("paused", None, [PAUSE]),
            WantedPower.STOP,
            EvacuationNeed.EVACUATE,
            True,
        ),
        (case("paused", None, [PAUSE]), None, EvacuationNeed.STRAND, True),
        # A reset would leave no trace that it was off.
        (modern("paused", None, [START]), None, EvacuationNeed.STRAND, True),
        (
            modern(actions=[OUR_RESET, PAUSE]),
            WantedPower.STOP,
            EvacuationNeed.EVACUATE,
            False,
        ),
        (modern(actions=[THEIR_RESET, PAUSE]), None, EvacuationNeed.EVACUATE, False),
        (
            modern(actions=[OUR_RESET, pending("unpause"), PAUSE]),
            WantedPower.START,
            EvacuationNeed.EVACUATE,
            False,
        ),
        (
            modern("error", None, [asked(failed=True), RESTORED_OFF], FAILED_TRY),
            WantedPower.STOP,
            EvacuationNeed.EVACUATE,
            True,
        ),
        (
            modern("stopped", None, [OUR_RESET, PAUSE], off=True),
            None,
            EvacuationNeed.NOTHING,
            False,
        ),
        (
            modern("stopped", "resize_migrating", [STOP], off=True),
            WantedPower.STOP,
            EvacuationNeed.EVACUATE,
            False,
        ),
        (
            modern(task="resize_migrating", outside=False),
            None,
            EvacuationNeed.STRAND,
            False,
        ),
        (
            modern(task="resize_finish", moves=[("resize", "post-migrating", "a")]),
            None,
            EvacuationNeed.EVACUATE,
            False,
        ),
        # It is still on its source, so the resize goes to another cell.
        (
            modern(task="resize_finish", moves=[("resize", "post-migrating", "b")]),
            None,
            EvacuationNeed.STRAND,
            False,
        ),
    ],
)
def test_a_paused_or_resizing_server_ends_as_it_was_meant_to(each, wish, need, reset):
    assert evacuation.wish(each) is wish
    assert evacuation.judge(each, (), NOW, SETTINGS).need is need
    assert evacuation.needs_reset(each) is reset


def test_the_pause_after_an_outage_is_kept_when_room_comes_and_goes():
    each = case("error", None, [asked(failed=True)], [move("cancelled", "b")])
    assert evacuation.failures(each) == 0
    assert not evacuation.due(each, True, True, NOW, SETTINGS)
    assert evacuation.due(each, False, False, NOW + 10, SETTINGS)
