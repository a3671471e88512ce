"""The lab's own commands. Those that break a lab get a second one to break."""

import os
import subprocess
from pathlib import Path

import pytest

from tools.labcloud.plan import BIN, ROOT
from tools.labcloud.waiting import until

LAB = ROOT / "tools/lab"


def processes():
    """The command line and the network namespace of each that lives."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        try:
            found[int(path.name)] = (
                (path / "cmdline").read_bytes(),
                (path / "ns/net").readlink(),
            )
        except OSError:
            continue
    return found


class Starting:
    def __init__(self, home):
        self.home, self.env = home, os.environ | {"UNISERVER_LAB_DIR": str(home)}
        self.mounts = Path("/proc/mounts").read_text()
        self.up = subprocess.Popen(
            [LAB, "up", "--fake", "1"], env=self.env, stderr=subprocess.PIPE, text=True
        )

    def nodes(self):
        mark = f"uniserver-lab {self.home} ".encode()
        return {
            line.removeprefix(mark).partition(b"\0")[0].decode(): (pid, namespace)
            for pid, (line, namespace) in processes().items()
            if line.startswith(mark)
        }

    def down(self):
        subprocess.run([LAB, "down"], env=self.env, check=True)

    def left_nothing(self, nodes):
        namespaces = {namespace for _, namespace in nodes.values()}
        until(
            lambda: not namespaces & {each for _, each in processes().values()},
            "the lab's namespaces to end",
            timeout=10,
        )
        return not self.nodes() and Path("/proc/mounts").read_text() == self.mounts


@pytest.fixture
def starting(tmp_path):
    lab = Starting(tmp_path / "lab")
    try:
        until(lambda: len(lab.nodes()) == 2, "the control node and the host")
        yield lab
    finally:
        lab.up.kill()
        lab.down()
        lab.up.wait()
        lab.up.stderr.close()


def test_down_leaves_nothing_after_a_crash(starting):
    nodes = starting.nodes()
    starting.up.kill()
    starting.up.wait()
    assert starting.nodes() == nodes
    starting.down()
    assert starting.left_nothing(nodes)


def test_a_failed_start_names_its_log_and_leaves_nothing(starting):
    nodes = starting.nodes()
    database = (starting.home / "control/mariadb.pid").read_text().strip()
    enter = ["nsenter", f"--target={nodes['control'][0]}", "--pid"]
    subprocess.run([*enter, "kill", "-KILL", database], check=True)
    last = starting.up.communicate()[1].splitlines()[-1]
    assert starting.up.returncode == 1
    assert Path(last.rpartition("; read ")[2]).is_file()
    assert starting.left_nothing(nodes)


def test_env_lets_the_openstack_client_in():
    script = 'eval "$("$0" env)" && "$1" hypervisor list -f value -c State'
    command = ["bash", "-c", script, LAB, BIN / "openstack"]
    assert subprocess.check_output(command, text=True).split() == ["up"] * 3
