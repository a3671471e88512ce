import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nova_uniserver import conf
from nova_uniserver.policy.capabilities import Obstacle
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import drain, moves
from nova_uniserver.policy.recovery.drain import (
    DrainAction,
    DrainingHost,
    DrainServer,
    MigrationStage,
    OnDeadline,
    OpenMigration,
    Tries,
)

DEFAULTS, LIMITS = conf.drain.settings(conf.load()), conf.recovery.limits(conf.load())


def server(name, priority=3, gib=1, **more):
    return DrainServer(name, name, Rank(priority, priority >= 2), gib, **more)


def host(servers, history=None, state=State.UNRELIABLE, **more):
    return DrainingHost("h", state, servers, history or {}, **more)


def steps_to_take(draining, now=0, **changes):
    """Those that need no slot, and then the migrations whose turn it is."""
    settings = dataclasses.replace(DEFAULTS, **changes)
    steps = drain.plan(draining, now, settings)
    ready = {
        drain.as_move(each.server, draining): each
        for each in steps
        if each.action in drain.MIGRATIONS
    }
    under_way = list(drain.under_way(draining, now, settings))
    chosen = moves.plan(ready, under_way, LIMITS, tight=False)
    return [s for s in steps if s not in ready.values()] + [ready[m] for m in chosen]


def plan(servers, history=None, now=0, state=State.UNRELIABLE, **changes):
    steps = steps_to_take(host(servers, history, state), now, **changes)
    return [(step.action, step.server.id) for step in steps]


def test_one_server_of_high_priority_leaves_at_a_time():
    servers = [server("c", 2), server("b", 3, gib=8), server("a", 3), server("d", 1)]
    assert {s.server.id for s in drain.plan(host(servers), 0, DEFAULTS)} == set("abc")
    assert plan(servers) == [(DrainAction.LIVE_MIGRATE, "a")]


@pytest.mark.parametrize(("code", "next_up"), [("no_valid_host", "a"), ("other", "b")])
def test_only_a_server_that_found_no_room_keeps_its_place(code, next_up):
    history = {"a": drain.failed(Tries(), Reason(code, ""), 0, 0, DEFAULTS)}
    found = plan([server("a"), server("b", 2)], history, now=10)
    assert found == [(DrainAction.LIVE_MIGRATE, next_up)]


def test_a_request_that_nova_has_not_recorded_yet_is_not_repeated():
    assert plan([server("a"), server("b")], {"a": Tries(requested=0)}, now=1) == []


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
        (MigrationStage.UNSTOPPABLE, OnDeadline.ABORT, []),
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
    leaving = server("a", move=OpenMigration(1, 0, MigrationStage.COPIED, ours=True))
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


@pytest.mark.parametrize(
    "lost",
    [
        {"task": "migrating"},
        {"task": "migrating", "move": OpenMigration(1, 0, MigrationStage.SENT, True)},
    ],
)
def test_a_lost_request_that_its_host_does_not_give_up_is_only_reported(lost):
    draining = host([server("a", **lost)], {"a": Tries(requested=0, busy_since=0)})
    for now in range(0, 3600, 20):
        actions = {step.action for step in drain.plan(draining, now, DEFAULTS)}
        assert actions <= {DrainAction.WAIT, DrainAction.STRAND}
    (step,) = drain.plan(draining, 280, DEFAULTS)
    assert (step.action, step.reason.code) == ("strand", "request_not_given_up")


def test_the_deadline_starts_once_the_room_is_made():
    servers = [server("a", move=OpenMigration(1, 0, MigrationStage.RUNNING, ours=True))]
    history = {"a": Tries(scheduled=500)}
    assert plan(servers, history, now=639) == []
    assert plan(servers, history, now=640) == [(DrainAction.ABORT, "a")]


def test_back_off_doubles_up_to_its_limit():
    tries, pauses = Tries(), []
    for _ in range(7):
        tries = drain.failed(tries, Reason("no_valid_host", ""), 0, 0, DEFAULTS)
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


@pytest.mark.parametrize(
    ("confirmed", "action"),
    [(True, DrainAction.DELETE), (False, DrainAction.LIVE_MIGRATE)],
)
def test_a_published_state_alone_deletes_nothing(confirmed, action):
    low = DrainServer("a", "", Rank(0, False, True), 1)
    draining = host([low], state=State.UNAVAILABLE, state_confirmed=confirmed)
    (step,) = steps_to_take(draining, delete_when_unavailable=True)
    assert step.action is action


obstacles = st.none() | st.just(Obstacle.SHARE)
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
        task=st.none() | st.just("rebooting"),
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


@given(servers, st.sampled_from(State), st.booleans(), st.booleans())
def test_with_every_option_on_only_the_expendable_are_deleted(
    servers, state, trouble, confirmed
):
    settings = dataclasses.replace(
        DEFAULTS, cold_migration=True, delete_when_unavailable=True
    )
    draining = host(
        servers, state=state, fleet_in_trouble=trouble, state_confirmed=confirmed
    )
    steps = drain.plan(draining, 0, settings)
    deleted = {step.server for step in steps if step.action is DrainAction.DELETE}
    assert deleted == {
        each
        for each in servers
        if state is State.UNAVAILABLE
        and confirmed
        and each.rank.marked
        and not (
            trouble or each.rank.high or each.rank.exempt or each.locked or each.task
        )
    }
    assert all(
        step.action is DrainAction.STRAND for step in steps if step.server.rank.exempt
    )


@given(servers, st.sampled_from(State), st.randoms(use_true_random=False))
def test_a_drain_that_is_killed_after_any_step_moves_each_server_once(
    servers, state, random
):
    here, requested = {each.id: each for each in servers}, []
    steps = drain.plan(host(servers, state=state), 0, DEFAULTS)
    movable = [s.server.id for s in steps if s.action is DrainAction.LIVE_MIGRATE]
    # Nova shows a request first by the task alone, and then by its record.
    stages = [None, *(MigrationStage[s] for s in ("SCHEDULING", "RUNNING", "COPIED"))]
    while len(here) > len(servers) - len(movable):
        # Each round is that of a successor, which remembers nothing.
        for step in steps_to_take(host(list(here.values()), state=state)):
            if step.action is DrainAction.LIVE_MIGRATE:
                requested.append(step.server.id)
                here[step.server.id] = dataclasses.replace(
                    step.server, task="migrating"
                )
        moving = [each for each in here.values() if each.task == "migrating"]
        assert sum(not s.move or s.move.stage is not stages[-1] for s in moving) <= 1
        each = here.pop(random.choice(moving).id)
        for stage in stages[stages.index(each.move and each.move.stage) + 1 :][:1]:
            move = OpenMigration(1, 0, stage, ours=True)
            here[each.id] = dataclasses.replace(each, move=move)
    assert sorted(requested) == sorted(movable)
