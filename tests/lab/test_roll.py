"""A roll in the openstack client survives SIGKILL. The benchmark covers the reboots."""

import json
import os
import signal
import subprocess

import pytest

from tools.labcloud.plan import BIN
from tools.labcloud.waiting import until

PROGRAM = """sh -c 'echo "$0" >>ran; while [ -e hold ]; do sleep 0.1; done'"""


@pytest.fixture
def hold(site, tmp_path):
    """Make an aggregate of host1, and keep the program from ending."""
    made = site.compute("POST", "/os-aggregates", {"aggregate": {"name": "rolled"}})
    path, member = f"/os-aggregates/{made['aggregate']['id']}", {"host": "host1"}
    site.compute("POST", f"{path}/action", {"add_host": member})
    (tmp_path / "hold").touch()
    yield tmp_path / "hold"
    (tmp_path / "hold").unlink(missing_ok=True)
    site.compute("POST", f"{path}/action", {"remove_host": member})
    site.compute("DELETE", path)


def test_a_killed_roll_resumes_and_runs_its_program_once(site, hold, tmp_path):
    (server,) = site.boot(3, host="host1")
    ran = tmp_path / "ran"
    command = [
        *(BIN / "openstack", "uniserver", "maintenance", "roll", "-f", "json"),
        *("--aggregate", "rolled", "--exec", PROGRAM, "--no-reboot"),
        *("--by", "1h", "--timeout", "3m"),
    ]
    own = {"PATH": os.defpath, "XDG_STATE_HOME": str(tmp_path)}
    paths = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    where = {"cwd": tmp_path, "env": site.plan.environment() | own | paths}

    for stage in (lambda: site.migrations(server), ran.exists):
        with subprocess.Popen(command, start_new_session=True, **where) as roll:
            try:
                until(stage, "the roll's next stage")
            finally:
                os.killpg(roll.pid, signal.SIGKILL)
    assert "host1" not in site.running_on(server)

    hold.unlink()
    (row,) = json.loads(subprocess.check_output(command, **where))
    assert (row["host"], row["result"]) == ("host1", "done")
    assert ran.read_text().split() == ["host1"]
    assert len(site.migrations(server)) == 1
