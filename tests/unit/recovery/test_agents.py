"""Only a device's own word counts as off."""

from pathlib import Path

import pytest

from nova_uniserver.recovery import agents
from nova_uniserver.recovery.devices import Device
from tools.labcloud.waiting import until

STATUS = "grep -q action=status && { %s; }; exit 0"


@pytest.fixture
def device(tmp_path):
    def make(script):
        program = tmp_path / "fence_test"
        program.write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
        program.chmod(0o700)
        return Device("bmc", str(program), {"password": "hunter2"})

    return make


def test_settings_go_through_standard_input_alone(device, tmp_path):
    script = 'echo "$@" >>arguments; env >>arguments; tee -a input | '
    agents.switch_off(device(script + STATUS % "echo Status: OFF; exit 2"), 60)
    assert (tmp_path / "input").read_text().split() == [
        *("action=off", "password=hunter2"),
        *("action=status", "password=hunter2"),
    ]
    assert "hunter2" not in (tmp_path / "arguments").read_text()


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (STATUS % "echo Status: ON; exit 0", "the power is on"),
        (STATUS % "echo no such file >&2; exit 2", "exits with 2: no such file"),
        ("echo 12:00 ERROR: hunter2 is wrong >&2; exit 1", r"with 1: \*\*\* is wrong$"),
    ],
)
def test_anything_else_is_a_failure(device, script, cause):
    with pytest.raises(agents.Failed, match=cause):
        agents.switch_off(device(script), 60)


def test_an_agent_that_hangs_is_killed_with_its_children(device, tmp_path):
    with pytest.raises(agents.Failed, match="no answer in 2 s"):
        agents.switch_off(device("sleep 600 & echo $! >child; wait"), 2)
    stat = Path("/proc", (tmp_path / "child").read_text().strip(), "stat")

    def ended():
        try:
            return ") Z " in stat.read_text()
        except OSError:
            return True

    until(ended, "the agent's child to end", timeout=20)
