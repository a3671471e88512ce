import dataclasses

import pytest

from nova_uniserver.cloud import codec
from nova_uniserver.cloud.marks import FORMAT
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.recovery import roll
from nova_uniserver.policy.recovery.roll import Health, ProgramState, Stage, Turn
from nova_uniserver.status.roll.observation import parse_uptime

OLD, NEW, STOCK = Health("old"), Health("new"), Health()
# The program began this many seconds ago.
NOW = 300


def step(turn, health=OLD, *, reboots=True, **facts):
    host = roll.HostFacts(health, **{"heartbeats": 2, **facts})
    found = roll.next_step(turn, host, NOW, roll.Settings(600, reboots))
    return found.stage, found.reason and found.reason.code, found.failed


@pytest.mark.parametrize(
    ("facts", "code", "failed"),
    [
        ({"occupied": "a server"}, "roll_not_empty", False),
        ({"occupied": "a server", "waited": 601}, "roll_not_empty", True),
        ({"occupied": "a server", "stuck": True}, "roll_not_empty", True),
        ({"paused": True}, "roll_paused", False),
        ({"in_maintenance": False}, "roll_maintenance_ended", True),
        ({"trouble": "it is down"}, "roll_host_down", False),
        ({"heartbeats": 1}, "roll_host_down", False),
    ],
)
def test_the_program_runs_only_on_an_empty_live_host(facts, code, failed):
    assert step(Turn(Stage.EMPTYING)) == (Stage.RUNNING, None, False)
    assert step(Turn(Stage.EMPTYING), **facts) == (Stage.EMPTYING, code, failed)


@pytest.mark.parametrize(
    ("program", "status", "expected"),
    [
        (ProgramState.RUNNING, None, (Stage.RUNNING, "roll_program_runs", False)),
        (ProgramState.EXITED, 0, (Stage.REBOOTING, None, False)),
        (ProgramState.EXITED, 3, (Stage.EMPTYING, "roll_program_failed", True)),
        (ProgramState.INTERRUPTED, None, (Stage.EMPTYING, None, False)),
        (ProgramState.UNKNOWN, None, (Stage.EMPTYING, "roll_program_unknown", True)),
    ],
)
def test_only_an_exit_status_of_zero_is_success(program, status, expected):
    assert step(Turn(Stage.RUNNING), program=program, exit_status=status) == expected


@pytest.mark.parametrize(
    ("facts", "code", "stage"),
    [
        ({"in_maintenance": False}, "roll_maintenance_ended", Stage.EMPTYING),
        ({"occupied": "a server"}, "roll_not_empty", Stage.REBOOTING),
    ],
)
def test_no_reboot_is_awaited_of_a_host_that_may_have_guests(facts, code, stage):
    running = step(Turn(Stage.RUNNING), program=ProgramState.RUNNING, **facts)
    assert running == (Stage.RUNNING, code, True)
    turn = Turn(Stage.REBOOTING, before=OLD)
    assert step(turn, **facts) == (stage, code, True)
    assert step(turn, NEW, **facts) == (Stage.RETURNING, None, False)


def test_a_run_does_not_repeat_its_own_killed_program():
    killed = {"program": ProgramState.INTERRUPTED, "own_program": True}
    assert step(Turn(Stage.RUNNING), **killed)[1:] == ("roll_program_failed", True)


def test_a_program_that_times_out_is_not_started_again():
    found = step(Turn(Stage.RUNNING), program=ProgramState.RUNNING, waited=601)
    assert found == (Stage.RUNNING, "roll_program_runs", True)


@pytest.mark.parametrize(
    ("before", "seen_down", "after", "facts", "code"),
    [
        (OLD, False, NEW, {}, None),
        (OLD, True, OLD, {}, "roll_not_rebooted"),
        (OLD, True, OLD, {"trouble": "it is down"}, "roll_host_down"),
        (OLD, False, OLD, {"reboots": False}, None),
        (STOCK, False, STOCK, {"uptime": 240}, None),
        (STOCK, True, STOCK, {"uptime": 300}, "roll_not_rebooted"),
        (STOCK, True, STOCK, {}, None),
        (STOCK, False, STOCK, {}, "roll_not_rebooted"),
        (STOCK, False, NEW, {}, "roll_not_rebooted"),
    ],
)
def test_a_reboot_needs_evidence(before, seen_down, after, facts, code):
    turn = Turn(Stage.REBOOTING, before=before, seen_down=seen_down)
    stage = Stage.REBOOTING if code else Stage.RETURNING
    assert step(turn, after, **facts)[:2] == (stage, code)


@pytest.mark.parametrize(
    ("before", "after", "facts", "code"),
    [
        (OLD, NEW, {}, None),
        (OLD, NEW, {"heartbeats": 1}, "roll_host_down"),
        (OLD, NEW, {"trouble": "it has lost its storage"}, "roll_host_down"),
        (OLD, Health("new", blind=True), {}, "roll_unhealthy"),
        (OLD, Health("new", State.UNRELIABLE), {}, "roll_unhealthy"),
        (Health("old", State.UNRELIABLE), Health("new", State.UNRELIABLE), {}, None),
    ],
)
def test_a_return_needs_heartbeats_and_health(before, after, facts, code):
    stage = Stage.RETURNING if code else Stage.DONE
    assert step(Turn(Stage.RETURNING, before=before), after, **facts)[:2] == (
        stage,
        code,
    )


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        (" 09:30:01 up 0 min,  0 user,  load average: 0.20, 0.12, 0.14", 0),
        (" 09:30:01 up  2:05,  1 user,  load average: 0.20, 0.12, 0.14", 125),
        (" 09:30:01 up 1 day, 7 min,  1 user,  load average: 0.20", 1447),
        (" 09:30:01 up 93 days, 18:25, 12 users,  load average: 0.20", 135025),
    ],
)
def test_each_form_of_uptime(text, minutes):
    assert parse_uptime(text) == minutes * 60


def test_the_longest_turn_fits_into_novas_metadata():
    before = Health("0" * 36, State.UNAVAILABLE)
    turn = Turn(Stage.RETURNING, 1798795484.1, "0" * 12, before)
    assert (
        len(codec.encode(dataclasses.replace(turn, seconds=1e6), format=FORMAT)) < 256
    )
