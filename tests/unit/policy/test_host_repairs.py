"""A host's repairs keep the safety rules, wherever they are interrupted."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nova_uniserver.policy.migrations import (
    COPYING,
    ENDED,
    EVACUATION,
    FAILED,
    LIVE,
    POST_COPY,
    Migration,
)
from nova_uniserver.policy.repair import evacuations, late_requests, live_migrations
from nova_uniserver.policy.repair.evacuations import ArrivalStep, RejoinStep
from nova_uniserver.policy.repair.late_requests import ServerRecord
from nova_uniserver.policy.repair.live_migrations import (
    MIGRATING,
    Ending,
    InterruptedMigration,
    SourceGuest,
)
from nova_uniserver.policy.repair.live_migrations import RepairStep as Step

HOSTS = st.sampled_from("abc")


def move(status, kind=LIVE, destination="b", number=1):
    return Migration(number, "", kind, status, "a", destination)


@dataclasses.dataclass
class LiveMove:
    """Nova's records of a live migration from a to b, and where the guest really is."""

    status: str
    guest_on: str
    on_source: SourceGuest
    ending: Ending | None
    state: str
    destination_down: bool
    task: str | None = MIGRATING
    host: str = "a"
    #: Where the server and its migration hold room.
    room: str = "b"
    held: bool = True

    def repair(self, steps):
        """Take at most so many steps. Return whether the repair has ended."""
        case = InterruptedMigration(
            move(self.status),
            ServerRecord(self.host, self.task, self.state),
            self.ending,
            destination_down=self.destination_down,
        )
        plan = live_migrations.repair(case)
        if Step.ABORT_COPY in plan.steps:
            case = dataclasses.replace(case, guest=self.on_source)
            plan = live_migrations.repair(case)
        if Step.QUERY_DESTINATION in plan.steps:
            if self.destination_down:
                return False
            runs = self.guest_on == "b" and self.state == "active"
            case = dataclasses.replace(case, runs_on_destination=runs)
            plan = live_migrations.repair(case)
        for step in plan.steps[:steps]:
            self.take(step)
        return not plan.waits and steps >= len(plan.steps)

    def take(self, step):
        if step in (Step.GIVE_BACK_ROOM, Step.RECONNECT, Step.MARK_FAILED):
            assert self.guest_on == "a"
        if step in (Step.SWITCH_PORTS, Step.DISCONNECT, Step.RELEASE_ROOM):
            assert self.guest_on == "b"
        match step:
            case Step.GIVE_BACK_ROOM if self.held:
                self.room, self.held = "a", False
            case Step.RELEASE_ROOM:
                self.held = False
            case Step.MARK_FAILED | Step.MARK_COMPLETED:
                self.status = "error" if step is Step.MARK_FAILED else "completed"
            case Step.CLEAR_TASK:
                self.task = None
            case Step.TELL_DESTINATION | Step.RECORD_DESTINATION:
                self.host, self.task = "b", None
        # Without a task, its owner can start it on the host that the record names.
        assert self.task or self.host == self.guest_on


@st.composite
def live_moves(draw):
    status = draw(st.sampled_from(["accepted", "queued", "preparing", *COPYING]))
    left = status == POST_COPY or (status == "running" and draw(st.booleans()))
    guests = [SourceGuest.OFF, SourceGuest.UNDEFINED if left else SourceGuest.UP]
    guests += [SourceGuest.SWITCHING] * (status in COPYING)
    endings = [None, Ending.BROKEN] + [Ending.ARRIVAL] * left
    return LiveMove(
        status,
        "b" if left else "a",
        draw(st.sampled_from(guests)),
        draw(st.sampled_from(endings)),
        draw(st.sampled_from(["active", "paused"])),
        draw(st.booleans()),
    )


@settings(max_examples=400)
@given(live_moves(), st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=4))
def test_a_migration_ends_where_its_guest_is_after_any_outage_or_kill(world, faults):
    for steps, killed in faults:
        world.repair(steps)
        if killed:
            world.ending = None
    if world.repair(99):
        assert world.host == world.room == world.guest_on
        assert (world.task, world.held, world.status in ENDED) == (None, False, True)
    else:
        assert world.task == MIGRATING
        assert world.on_source is not SourceGuest.UP


def test_an_undoing_leaves_the_task_of_a_request_that_is_being_scheduled():
    case = InterruptedMigration(move("error"), ServerRecord("a", MIGRATING))
    assert Step.CLEAR_TASK in live_migrations.repair(case).steps
    plan = live_migrations.repair(dataclasses.replace(case, contested=True))
    assert (plan.steps, plan.waits) == ((), True)


def test_a_late_request_that_clears_the_task_does_not_hide_a_guest_that_has_left():
    late = move("error", destination=None, number=2)
    assert not live_migrations.is_superseded(1, [late, move("running")])
    case = InterruptedMigration(
        move("running"),
        ServerRecord("a"),
        request_given_up=True,
        guest=SourceGuest.UNDEFINED,
        runs_on_destination=True,
    )
    plan = live_migrations.repair(case)
    assert (plan.steps[0], plan.reason.code) == (Step.SET_TASK, "guest_arrived")


@pytest.mark.parametrize(
    ("record", "waited", "now", "up", "code"),
    [
        (None, 29, 9999, True, None),
        (None, 30, 30, True, "request_lost"),
        (move("error"), 30, 30, True, "request_lost"),
        (move("completed"), 9999, 9999, False, None),
        (move("accepted"), 29, 9999, True, None),
        (move("accepted"), 30, 30, True, "order_lost"),
        (move("accepted", destination=None), 1800, 1800, True, None),
        (move("accepted", destination=None), 30, 1830, True, "scheduling_lost"),
        (move("queued"), 9999, 9999, True, None),
    ],
)
def test_a_request_is_lost_only_after_its_own_wait(record, waited, now, up, code):
    why = live_migrations.lost_request(record, waited, now, 1800, guest_up=up)
    assert (why and why.code) == code


@settings(max_examples=200)
@given(
    st.sampled_from("ab"),
    st.sampled_from([evacuations.ARRIVING, "failed"]),
    st.booleans(),
    st.lists(st.integers(0, 3), max_size=3),
)
def test_a_failed_arrival_is_closed_only_once_its_guest_is_gone(
    host, status, has, cuts
):
    server = ServerRecord(host, "rebuild_spawning" if host == "a" else None)
    for steps in (*cuts, 99):
        record = move(status, EVACUATION)
        facts = {"has_guest": has, "running": False, "claim_stands": True}
        for step in evacuations.end_arrival(record, server, "b", **facts)[:steps]:
            assert (step is ArrivalStep.MARK_DONE) == (host == "b")
            if step is ArrivalStep.REMOVE_GUEST:
                has = False
            elif step is ArrivalStep.FAIL_SERVER:
                server = ServerRecord(host, None, "error")
            elif step is ArrivalStep.MARK_FAILED:
                # The recovery service starts it on another host from here on.
                assert not has
                status = "failed"
    assert host == "b" or (status in FAILED and not has and not server.task)


@pytest.mark.parametrize(
    ("status", "task", "state", "claim_stands", "kept"),
    [
        ("pre-migrating", "rebuild_spawning", "active", True, True),
        ("pre-migrating", "rebuild_spawning", "error", True, True),
        ("pre-migrating", None, "active", True, True),
        ("pre-migrating", "rebuild_spawning", "active", False, False),
        ("pre-migrating", "rebuild_spawning", "stopped", True, False),
        ("pre-migrating", "rebuilding", "active", True, False),
        ("pre-migrating", "deleting", "active", True, False),
        ("pre-migrating", None, "error", True, False),
        ("failed", "rebuild_spawning", "active", True, False),
    ],
)
def test_a_running_guest_is_kept_only_if_its_evacuation_still_stands(
    status, task, state, claim_stands, kept
):
    facts = {"has_guest": True, "running": True, "claim_stands": claim_stands}
    server = ServerRecord("a", task, state)
    steps = evacuations.end_arrival(move(status, EVACUATION), server, "b", **facts)
    assert steps[0] is (ArrivalStep.TAKE_OVER if kept else ArrivalStep.REMOVE_GUEST)
    assert steps[-1] is (ArrivalStep.MARK_DONE if kept else ArrivalStep.MARK_FAILED)


@settings(max_examples=200)
@given(
    HOSTS,
    st.sampled_from([None, "rebuilding", "rebuild_spawning", "powering-off"]),
    st.sampled_from(["accepted", "pre-migrating", "done"]),
    st.booleans(),
)
def test_a_rejoining_host_destroys_no_server_that_has_stayed(host, task, status, up):
    record, server = move(status, EVACUATION), ServerRecord(host, task)
    step = evacuations.at_rejoin(record, server, [record], destination_up=up)
    # Nova destroys the guest for each record that is kept.
    assert (step is RejoinStep.KEEP) == (host != "a")
    # The host starts the guest of each record that is closed.
    if step is RejoinStep.MARK_FAILED:
        assert "rebuild" not in (task or "")
        assert not (up and status == "pre-migrating")


@settings(max_examples=200)
@given(
    HOSTS,
    st.sampled_from([LIVE, EVACUATION, "migration"]),
    st.sampled_from([None, "b"]),
    st.booleans(),
    st.booleans(),
)
def test_a_late_rollback_destroys_no_disk_in_use(host, kind, target, later, named):
    moves = [move("accepted", kind, target, 2)] * later + [move("error")]
    why = late_requests.rollback(
        1 if named else None,
        ServerRecord(host),
        moves,
        "b",
        repeated=later and kind == LIVE,
    )
    assert bool(why) == (host == "b" or later)
