"""A later run tells how a program stands, whatever has become of its starter."""

import pytest

from nova_uniserver.policy.recovery.roll import ProgramState
from nova_uniserver.status.roll.program import StateFolder
from tools.labcloud.waiting import until

HOLD = 'while [ -e "$0" ]; do sleep 0.05; done'


@pytest.fixture
def hold(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    path = tmp_path / "hold"
    path.touch()
    yield path
    path.unlink(missing_ok=True)


@pytest.fixture
def start(hold):
    folder = StateFolder()

    def run(script):
        with folder.lock("run") as lock:
            folder.start("run", lock, ["sh", "-c", script, str(hold)])

    yield run
    folder._children["run"].wait()


def await_state(*expected):
    until(lambda: StateFolder().state("run") == expected, str(expected), 60)


def test_a_daemon_that_the_program_leaves_does_not_hide_its_status(start):
    start(f"({HOLD}) & exit 3")
    await_state(ProgramState.EXITED, 3)


def test_a_program_that_outlives_its_shell_still_runs(start, hold):
    start(f"kill -KILL $PPID; echo alone; {HOLD}")
    later = StateFolder()
    until(lambda: later.new_output("run", ended=False) == ["alone"], "its output", 60)
    state = later.state("run")
    hold.unlink()
    assert state == (ProgramState.RUNNING, None)
    await_state(ProgramState.INTERRUPTED, None)
