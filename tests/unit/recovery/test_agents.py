"""Only a device's own word counts as off."""

from pathlib import Path

import pytest

from nova_uniserver.recovery.fencing import agents
from nova_uniserver.recovery.fencing.devices import Device, Devices, Level
from nova_uniserver.recovery.fencing.metadata import FenceAgent
from tests.fence_devices import APC, EATON, Bmc, Pdu
from tools.labcloud.waiting import until

STATUS = "grep -q action=status && { %s; }; exit 0"


@pytest.fixture
def level(tmp_path):
    def make(script):
        program = tmp_path / "fence_test"
        program.write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
        program.chmod(0o700)
        return Level(
            (Device("bmc", FenceAgent(str(program)), {"password": "hunter2"}),)
        )

    return make


def test_settings_go_through_standard_input_alone(level, tmp_path):
    script = 'echo "$@" >>arguments; env >>arguments; tee -a input | '
    agents.switch_off(level(script + STATUS % "echo Status: OFF; exit 2"), 60)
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
def test_anything_else_is_a_failure(level, script, cause):
    with pytest.raises(agents.AgentFailed, match=cause):
        agents.switch_off(level(script), 60)


def test_an_agent_that_hangs_is_killed_with_its_children(level, tmp_path):
    with pytest.raises(agents.AgentFailed, match="no answer in 2 s"):
        agents.switch_off(level("sleep 600 & echo $! >child; wait"), 2)
    stat = Path("/proc", (tmp_path / "child").read_text().strip(), "stat")

    def ended():
        try:
            return ") Z " in stat.read_text()
        except OSError:
            return True

    until(ended, "the agent's child to end", timeout=20)


@pytest.fixture
def first_level(tmp_path):
    def read(*sections):
        (path := tmp_path / "devices").write_text("".join(sections))
        return Devices(path).levels("a")[0]

    return read


@pytest.mark.parametrize("agent", [APC, EATON])
def test_each_plug_of_a_list_is_switched_and_read(first_level, agent):
    with Pdu(agent) as pdu:
        level = first_level(pdu.section("a pdu", "7,19"))
        agents.switch_off(level, 60)
        assert pdu.off == {7, 19}
        agents.switch_on(level.devices[1], 60)
        assert pdu.off == {7}
        with pytest.raises(agents.AgentFailed, match=r"the power is on \(pdu:19\)"):
            agents.confirm_off(level, 60)


def test_a_level_fails_if_one_of_its_pdus_stays_on(first_level):
    with Pdu() as left, Pdu(EATON) as right:
        level = first_level(
            left.section("a left", 7, level=1), right.section("a right", 7, level=1)
        )
        right.stuck.add(7)
        with pytest.raises(agents.AgentFailed, match=r"\(right\)"):
            agents.switch_off(level, 60)
        right.stuck.clear()
        agents.switch_off(level, 60)
        assert left.off == right.off == {7}


def test_an_outlet_that_comes_back_before_the_last_is_off_fails(first_level):
    with Pdu() as pdu:
        pdu.on_change = lambda: pdu.power.update({7: not pdu.power[19]})
        with pytest.raises(agents.AgentFailed, match=r"\(pdu:7\)"):
            agents.switch_off(first_level(pdu.section("a pdu", "7,19")), 60)


def test_redfish_switches_its_own_system_alone(first_level, tmp_path):
    with Bmc(tmp_path) as bmc:
        agents.switch_off(first_level(bmc.section("a bmc", "1")), 60)
        assert bmc.off == {"1"}
