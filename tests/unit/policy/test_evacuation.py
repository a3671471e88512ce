"""The rare histories of a server on a fenced host."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nova_uniserver.cloud.marks.aggregate import RecoveryStage
from nova_uniserver.policy.migrations import Migration
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.recovery import evacuation
from nova_uniserver.policy.recovery.evacuation import (
    EvacuationCase,
    EvacuationNeed,
    EvacuationSettings,
    EvacuationStep,
    HostNeed,
    Progress,
    WantedPower,
)
from nova_uniserver.policy.recovery.restore import Requester, ServerAction
from nova_uniserver.policy.scheduling import refusals

NOW = 10_000
SETTINGS = EvacuationSettings(3, 10, 900, 1800, False, False)


def case(state="active", task=None, actions=(), moves=(), off=False):
    records = [
        Migration(len(moves) - n, "", kind, status, "a", destination)
        for n, (kind, status, destination) in enumerate(moves)
    ]
    return EvacuationCase(
        "a", 5000, Rank(3, True), state, task, off, False, actions, records
    )


def requested(age=1, failed=False):
    return ServerAction("evacuate", Requester.US, NOW - age, failed)


def progress(each, *, is_due=False, silent=()):
    verdict = evacuation.judge(each, (), NOW, SETTINGS)
    return evacuation.progress(
        each, verdict, NOW, SETTINGS, is_due=is_due, silent=silent
    )


def borrowed(destination):
    return "live-migration", "accepted", destination


def move(status, destination=None):
    return "evacuation", status, destination


@pytest.mark.parametrize(
    ("task", "action", "moves", "need"),
    [
        ("rebuilding", requested(), [], EvacuationNeed.SCHEDULING),
        ("rebuilding", requested(), [move("accepted")], EvacuationNeed.SCHEDULING),
        ("rebuilding", requested(), [move("accepted", "b")], EvacuationNeed.STARTING),
        (
            "rebuilding",
            requested(),
            [move("accepted", "dead")],
            EvacuationNeed.EVACUATE,
        ),
        (
            "rebuilding",
            requested(1800),
            [move("accepted", "b")],
            EvacuationNeed.EVACUATE,
        ),
        (
            "rebuilding",
            requested(failed=True),
            [move("accepted")],
            EvacuationNeed.EVACUATE,
        ),
        (
            "rebuild_spawning",
            requested(4000),
            [move("pre-migrating", "b")],
            EvacuationNeed.STARTING,
        ),
        (
            "rebuild_spawning",
            requested(),
            [move("pre-migrating", "dead")],
            EvacuationNeed.EVACUATE,
        ),
        (None, requested(), [move("pre-migrating", "b")], EvacuationNeed.STARTING),
        (
            "rebuild_spawning",
            requested(),
            [move("failed", "b")],
            EvacuationNeed.STARTING,
        ),
        (
            "rebuild_spawning",
            requested(failed=True),
            [move("failed", "b")],
            EvacuationNeed.STARTING,
        ),
        (
            "rebuild_spawning",
            requested(4000),
            [move("accepted"), borrowed("b")],
            EvacuationNeed.STARTING,
        ),
        (None, requested(), [move("accepted"), borrowed("b")], EvacuationNeed.STARTING),
        (
            "rebuilding",
            requested(4000),
            [move("accepted"), borrowed("b")],
            EvacuationNeed.EVACUATE,
        ),
        (
            "rebuild_spawning",
            requested(),
            [move("accepted"), borrowed("dead")],
            EvacuationNeed.EVACUATE,
        ),
        (
            "rebuild_spawning",
            requested(),
            [move("failed", "dead")],
            EvacuationNeed.EVACUATE,
        ),
        (
            "rebuilding",
            requested(),
            [move("accepted"), move("pre-migrating", "dead")],
            EvacuationNeed.SCHEDULING,
        ),
    ],
)
def test_it_is_requested_again_only_when_the_last_cannot_end(task, action, moves, need):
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
            case("error", None, [requested(failed=True)], [move("failed")], True),
            EvacuationNeed.EVACUATE,
        ),
        (
            case(
                "error",
                None,
                [requested(failed=True), ServerAction("stop", Requester.SOMEONE, 0)],
                [move("error")],
            ),
            EvacuationNeed.STRAND,
        ),
    ],
)
def test_none_that_was_off_is_started(each, need):
    chosen = dataclasses.replace(SETTINGS, evacuate_stopped=True)
    assert evacuation.judge(each, (), NOW, chosen).need is need


def test_only_failures_of_this_recovery_count_and_no_room_is_none():
    def failures(status, age):
        actions = [requested(age, failed=True)] * 3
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
    actions = [
        requested(failed=True),
        last,
        ServerAction("create", Requester.SOMEONE, 0),
    ]
    assert evacuation.ran(case("error", None, actions, [move("error")], True)) is ran


def test_a_host_is_not_released_into_a_wait_without_end():
    lost = case("stopped", "rebuilding", [requested(9999)], [move("accepted")], True)
    assert evacuation.holds_its_host(lost, ()) == "reset its state"
    begun = case("error", None, [requested(failed=True)], [move("pre-migrating", "b")])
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
            case(
                "active",
                None,
                [requested(9000), pending("start")],
                [move("done")],
                True,
            ),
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
            case(
                "error",
                None,
                [requested(failed=True), pending("stop")],
                [move("error")],
            ),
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
                [requested(failed=True), THEIR_RESET, pending("stop")],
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
                [requested(failed=True), requested(9000), pending("stop")],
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
    each = case(task="rebuilding", actions=[requested()], moves=[move(status, "b")])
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
    each = case("error", None, [requested(failed=True)], [move("error")])
    found, why = progress(dataclasses.replace(each, fault=fault))
    assert (found, why.code) == (Progress.STRANDED, "no_valid_host")
    assert why.text.startswith(start)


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
            modern("error", None, [requested(failed=True), RESTORED_OFF], FAILED_TRY),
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
    each = case("error", None, [requested(failed=True)], [move("cancelled", "b")])
    assert evacuation.failures(each) == 0
    assert not evacuation.due(each, True, True, NOW, SETTINGS)
    assert evacuation.due(each, False, False, NOW + 10, SETTINGS)


def after_a_try(status, destination="b"):
    return case("error", None, [requested(failed=True)], [move(status, destination)])


def in_a_try(age, *record):
    return case(task="rebuilding", actions=[requested(age)], moves=[move(*record)])


@pytest.mark.parametrize(
    ("each", "is_due", "expected", "code"),
    [
        (case(), True, Progress.QUEUED, "queued"),
        (case("rescued"), False, Progress.STRANDED, "rescued"),
        (case(task="resize_migrating"), False, Progress.STRANDED, "disks_in_transit"),
        (after_a_try("failed"), True, Progress.RETRYING, "evacuation_failed"),
        (after_a_try("cancelled"), False, Progress.RETRYING, "backend_outage"),
        (after_a_try("error", None), True, Progress.STRANDED, "no_valid_host"),
        (after_a_try("accepted", None), True, Progress.RETRYING, "request_lost"),
        (in_a_try(59, "accepted"), False, Progress.MOVING, "evacuation_under_way"),
        (in_a_try(60, "accepted"), False, Progress.SLOW, "scheduling"),
        (
            in_a_try(60, "pre-migrating", "b"),
            False,
            Progress.MOVING,
            "evacuation_under_way",
        ),
        (
            in_a_try(1800, "pre-migrating", "b"),
            False,
            Progress.STRANDED,
            "evacuation_stuck",
        ),
        (
            in_a_try(1, "pre-migrating", "c"),
            False,
            Progress.STRANDED,
            "destination_silent",
        ),
    ],
)
def test_each_stage_of_an_evacuation_has_its_reason(each, is_due, expected, code):
    found, why = progress(each, is_due=is_due, silent={"c"})
    assert (found, why.code) == (expected, code)


@pytest.mark.parametrize(
    ("stage", "forced_down", "beating", "need"),
    [
        ("fencing", True, False, HostNeed.NOTHING),
        ("fencing", False, True, HostNeed.NOTHING),
        ("off", False, False, HostNeed.NOTHING),
        ("off", True, False, HostNeed.EVACUATE),
        ("off", True, True, HostNeed.RELEASE),
        ("returning", True, False, HostNeed.NOTHING),
    ],
)
def test_only_a_host_that_is_off_and_forced_down_is_evacuated(
    stage, forced_down, beating, need
):
    stage = RecoveryStage(stage)
    assert (
        evacuation.judge_host(stage, forced_down=forced_down, beating=beating) is need
    )


# Nova's state and task, the guest's power and the last action when the host dies, and
# how the server must end: running elsewhere, stopped elsewhere, or None for untouched.
STARTS = [
    ("active", None, "running", START, "active"),
    ("error", None, "running", START, "active"),
    ("active", "rebooting", "running", pending("reboot"), "active"),
    ("stopped", "powering-on", "off", pending("start"), "active"),
    ("active", "powering-off", "running", pending("stop"), "stopped"),
    ("paused", None, "paused", PAUSE, "stopped"),
    (
        "suspended",
        None,
        "off",
        ServerAction("suspend", Requester.SOMEONE, 0),
        "stopped",
    ),
    ("stopped", None, "off", STOP, None),
    ("error", None, "off", STOP, None),
    ("active", "resize_migrating", "running", START, None),
]
PATIENT = dataclasses.replace(SETTINGS, max_attempts=1000)


class Cloud:
    """A model of what Nova does with one server of the dead host a.

    The service keeps nothing between two rounds, so each round is a successor's.
    """

    def __init__(self, start, local_disk):
        self.state, self.task, self.power, last, _ = start
        self.local_disk, self.host, self.now = local_disk, "a", NOW
        self.actions, self.moves, self.dead, self.guests = [last], [], {"a"}, set()
        #: By migration, the state that each unfinished request is to end in.
        self.requests = {}

    def case(self):
        off = self.power == "off" if self.state == "active" else self.power != "running"
        return dataclasses.replace(
            case(self.state, self.task, list(self.actions), off=off),
            moves=list(self.moves),
            local_disk=self.local_disk,
            can_arrive_stopped=True,
        )

    def run_round(self, killed_after=None):
        each = self.case()
        need = evacuation.judge(each, self.dead, self.now, PATIENT).need
        if self.host != "a" or not evacuation.due(each, True, True, self.now, PATIENT):
            return
        steps = evacuation.plan_try(each, need, self.dead, self.now, PATIENT)
        for step in list(steps)[:killed_after]:
            if step is EvacuationStep.RESET:
                assert self.actions[0].name != "resetState", "rule 7: it is reset twice"
                self.state, self.task = "active", None
                self.actions.insert(
                    0, ServerAction("resetState", Requester.US, self.now)
                )
            elif step is not EvacuationStep.REPAIR_ALLOCATION:
                self.evacuate(stop=step is EvacuationStep.EVACUATE_STOPPED)

    def evacuate(self, stop):
        assert self.state in ("active", "stopped", "error"), "Nova refuses it"
        assert not self.local_disk, "rule 2: its disk is lost"
        for each in self.live_requests():
            assert each.status == "accepted", "rule 1: a host may still start it"
            assert self.now - each.created >= PATIENT.timeout, "rule 7: a repeat"
        number, self.task = len(self.moves), "rebuilding"
        self.actions.insert(0, ServerAction("evacuate", Requester.US, self.now))
        self.moves.insert(
            0,
            Migration(
                number, "", "evacuation", "accepted", "a", None, created=self.now
            ),
        )
        # Our hosts drop a request that has been repeated before they began it.
        self.requests = {
            number: "stopped" if stop or self.state == "stopped" else "active"
        }

    def live_requests(self):
        return [
            m
            for m in self.moves
            if m.id in self.requests and m.destination not in self.dead
        ]

    def update(self, **changes):
        self.moves[0] = dataclasses.replace(self.moves[0], **changes)

    def advance(self):
        """Let Nova take the next step of the open request."""
        for each in self.live_requests():
            if not each.destination:
                self.update(destination=f"host{each.id}")
            elif each.status == "accepted":
                self.update(status="pre-migrating")
                self.task, self.power = "rebuild_spawning", "unknown"
            elif each.destination not in self.guests:
                self.guests.add(each.destination)
            else:
                self.update(status="done")
                self.state, self.task = self.requests.pop(each.id), None
                self.host = each.destination

    def fail(self):
        for each in self.live_requests():
            self.update(status="failed" if each.destination else "error")
            self.guests.discard(each.destination)
            self.state, self.task, self.requests = "error", None, {}
            self.actions[0] = dataclasses.replace(self.actions[0], failed=True)

    def lose_destination(self):
        for each in self.live_requests():
            self.dead |= {each.destination} - {None}
            self.guests -= self.dead

    def wait(self):
        self.now += PATIENT.timeout


EVENTS = st.sampled_from(
    [
        Cloud.run_round,
        Cloud.fail,
        Cloud.lose_destination,
        Cloud.wait,
        *[Cloud.advance] * 3,
    ]
)


@pytest.mark.parametrize("start", STARTS)
@settings(max_examples=25)
@given(
    local_disk=st.sampled_from([False] * 4 + [True]),
    events=st.lists(EVENTS, min_size=4, max_size=25),
)
def test_a_successor_finishes_an_evacuation_wherever_it_was_interrupted(
    start, local_disk, events
):
    for killed_after in range(4):
        cloud = Cloud(start, local_disk)
        for event in events:
            cloud.run_round(killed_after)
            event(cloud)
            cloud.now += 1
            assert len(cloud.guests) <= 1, "rule 1: it runs twice"
        cloud.wait()
        for _ in range(5):
            cloud.run_round()
            cloud.advance()
        if start[-1] and not local_disk:
            assert (cloud.state, cloud.task, cloud.guests) == (
                start[-1],
                None,
                {cloud.host},
            )
        else:
            assert cloud.actions == [start[3]]
