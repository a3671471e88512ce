import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nova_uniserver import conf
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.recovery import drain
from nova_uniserver.policy.recovery.drain import (
    DrainAction,
    DrainServer,
    MigrationStage,
    OnDeadline,
    OpenMigration,
    Tries,
)

DEFAULTS = conf.drain.settings(conf.load())


def server(name, priority=3, gib=1, **more):
    return DrainServer(name, name, Rank(priority, priority >= 2), gib, **more)


def plan(servers, history=None, now=0, state=State.UNRELIABLE, **changes):
    settings = dataclasses.replace(DEFAULTS, **changes)
    steps = drain.plan(state, servers, history or {}, now, settings)
    return [(step.action, step.server.id) for step in steps]


def test_priority_comes_first_and_then_size():
    servers = [server("c", 2), server("b", 3, gib=8), server("a", 3), server("d", 1)]
    assert [name for _, name in plan(servers, max_concurrent=9)] == ["a", "b", "c"]
    assert plan(servers) == [(DrainAction.LIVE_MIGRATE, "a")]


def test_servers_that_never_converge_cannot_starve_a_lesser_one():
    history = {"a": Tries(failures=1, setbacks=1), "b": Tries(failures=1, setbacks=1)}
    servers = [server("a"), server("b"), server("c", 2)]
    assert plan(servers, history) == [(DrainAction.LIVE_MIGRATE, "c")]


def test_a_server_that_found_no_room_keeps_its_place():
    servers = [server("a"), server("b", 2)]
    assert plan(servers, {"a": Tries(failures=5)}) == [(DrainAction.LIVE_MIGRATE, "a")]


def test_a_request_that_nova_has_not_recorded_yet_is_not_repeated():
    assert plan([server("a"), server("b")], {"a": Tries(asked=0)}, now=1) == []


@pytest.mark.parametrize(
    ("stage", "on_deadline", "action"),
    [
        (MigrationStage.RUNNING, OnDeadline.ABORT, [DrainAction.ABORT]),
        (
            MigrationStage.RUNNING,
            OnDeadline.FORCE_COMPLETE,
            [DrainAction.FORCE_COMPLETE],
        ),
        (MigrationStage.QUEUED, OnDeadline.FORCE_COMPLETE, [DrainAction.ABORT]),
        (MigrationStage.UNDERWAY, OnDeadline.ABORT, []),
    ],
)
def test_the_deadline_grows_with_size_and_frees_the_slot(stage, on_deadline, action):
    servers = [
        server("a", gib=4, move=OpenMigration(1, 0, stage, ours=True)),
        server("b", 2),
    ]
    assert plan(servers, now=199, on_deadline=on_deadline) == []
    late = plan(servers, now=200, on_deadline=on_deadline)
    assert [each for each, _ in late] == [*action, DrainAction.LIVE_MIGRATE]


def test_the_next_is_asked_for_once_a_guest_has_left():
    leaving = server(
        "a", move=OpenMigration(1, 0, MigrationStage.RUNNING, ours=True, copied=True)
    )
    servers = [leaving, server("b"), server("c")]
    assert plan(servers, now=1) == [(DrainAction.LIVE_MIGRATE, "b")]


def test_a_migration_that_waits_for_an_eviction_is_not_aborted():
    servers = [
        server("a", move=OpenMigration(1, 0, MigrationStage.SCHEDULING, ours=True)),
        server("b"),
    ]
    assert plan(servers, now=139) == []
    assert plan(servers, now=140) == [
        (DrainAction.WAIT, "a"),
        (DrainAction.LIVE_MIGRATE, "b"),
    ]
    assert plan(servers, now=1801)[0] == (DrainAction.STRAND, "a")


@pytest.mark.parametrize("ours", [True, False])
def test_only_our_own_order_that_does_not_arrive_is_given_up(ours):
    servers = [server("a", move=OpenMigration(1, 0, MigrationStage.SENT, ours))]
    history = {"a": Tries(scheduled=50)}
    assert plan(servers, history, now=79) == []
    assert plan(servers, history, now=80) == [(DrainAction.GIVE_UP, "a")] * ours


def test_the_deadline_starts_once_the_room_is_made():
    servers = [server("a", move=OpenMigration(1, 0, MigrationStage.RUNNING, ours=True))]
    history = {"a": Tries(scheduled=500)}
    assert plan(servers, history, now=639) == []
    assert plan(servers, history, now=640) == [(DrainAction.ABORT, "a")]


def test_back_off_doubles_up_to_its_limit():
    tries, pauses = Tries(), []
    for _ in range(7):
        tries = drain.failed(tries, "no room", 0, 0, DEFAULTS)
        pauses.append(tries.not_before)
    assert pauses == [10, 20, 40, 80, 160, 300, 300]


def test_a_server_that_stays_busy_ends_up_stranded():
    busy, history = [server("a", task="rebooting")], {"a": Tries(busy_since=0)}
    assert plan(busy, history, now=139) == [(DrainAction.WAIT, "a")]
    assert plan(busy, history, now=140) == [(DrainAction.STRAND, "a")]


def test_a_locked_server_moves_live_unless_a_setting_forbids_it():
    locked = [server("a", locked=True)]
    assert plan(locked) == [(DrainAction.LIVE_MIGRATE, "a")]
    assert plan(locked, migrate_locked=False) == [(DrainAction.STRAND, "a")]


obstacles = st.none() | st.just("obstacle")
ranks = st.builds(
    lambda priority, marked, exempt: Rank(priority, priority >= 2, marked, exempt),
    st.integers(0, 3),
    st.booleans(),
    st.booleans(),
)
servers = st.lists(
    st.builds(
        DrainServer,
        id=st.uuids().map(str),
        name=st.just(""),
        rank=ranks,
        gib=st.integers(1, 8),
        locked=st.booleans(),
        task=obstacles,
        live_obstacle=obstacles,
        cold_obstacle=obstacles,
    ),
    min_size=5,
)


@given(servers, st.sampled_from(State))
def test_the_defaults_never_delete_or_reboot_a_server(servers, state):
    actions = [action for action, _ in plan(servers, state=state)]
    assert set(actions) <= {
        DrainAction.LIVE_MIGRATE,
        DrainAction.WAIT,
        DrainAction.STRAND,
    }
    assert actions.count(DrainAction.LIVE_MIGRATE) <= 1


@given(servers, st.sampled_from(State), st.booleans())
def test_with_every_option_on_only_the_expendable_are_deleted(servers, state, trouble):
    settings = dataclasses.replace(
        DEFAULTS, cold_migration=True, delete_when_unavailable=True, max_concurrent=99
    )
    steps = list(drain.plan(state, servers, {}, 0, settings, fleet_in_trouble=trouble))
    deleted = {step.server for step in steps if step.action is DrainAction.DELETE}
    assert deleted == {
        each
        for each in servers
        if state is State.UNAVAILABLE
        and each.rank.marked
        and not (
            trouble or each.rank.high or each.rank.exempt or each.locked or each.task
        )
    }
    assert all(
        step.action is DrainAction.STRAND for step in steps if step.server.rank.exempt
    )
