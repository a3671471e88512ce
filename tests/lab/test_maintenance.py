"""A guest leaves a host for its maintenance and returns, and never restarts."""

import json
import os
import subprocess

import pytest

from tools.labcloud.client import HOST
from tools.labcloud.plan import BIN
from tools.labcloud.waiting import until


@pytest.fixture
def maintenance(site):
    def run(*words, check=True):
        done = subprocess.run(
            [BIN / "openstack", "uniserver", "maintenance", *words, "-f", "json"],
            env={"PATH": os.defpath, **site.plan.environment()},
            stdout=subprocess.PIPE,
            check=check,
        )
        return json.loads(done.stdout) if check else None

    yield run
    run("end", "host1", check=False)


def test_an_empty_host_is_switched_off_and_gets_its_server_back(site, maintenance):
    host = site.use("host1")
    (server,) = site.boot(0, host="host1")
    before = site.console(server)[-1]

    (row,) = maintenance("start", "host1", "--reason", "new DIMM", "--wait")
    assert (row["stage"], row["moved"], row["author"]) == ("empty", 1, "admin")
    site.await_rescue(server, "host1", before)
    host.shut_down()
    until(
        lambda: any(
            "silent host host1" in s for s in site.recovery_told("maintenance")
        ),
        "the recovery service to leave it alone",
    )
    assert not site.admin.service("host1")["forced_down"]

    host.boot()
    host.start_service()
    maintenance("end", "host1", "--return")
    until(lambda: site.server(server)[HOST] == "host1", "its return")
    site.await_idle(server)
    lines = until(lambda: site.console(server), "a count")
    assert {line.boots for line in lines} == {before.boots}
    assert site.running_on(server) == ["host1"]
    assert not site.recovery_told("fenced")
