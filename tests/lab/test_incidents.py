"""The report of a real host's failure holds after its recovery service is killed."""

import datetime
import json
import subprocess
import time

from tools.labcloud.client import HOST
from tools.labcloud.plan import BIN
from tools.labcloud.waiting import until


def test_a_drain_and_a_death_are_one_report(site):
    def run(*words):
        command = [BIN / "openstack", "uniserver", *words, "-f", "json"]
        return json.loads(subprocess.check_output(command, env=site.plan.environment()))

    def complete():
        report = run("incident", "show", "host1")
        listed = {each["id"] for each in report["servers"]}
        return report["recovered"] and {high, low} <= listed and report

    until(
        lambda: all(
            run("incident", "show", each["id"])["ended"]
            for each in run("incident", "list", "--host", "host1")[:1]
        ),
        "the end of an earlier test's incident",
    )
    high, low = site.boot(3, 0, host="host1")
    before, host = site.console(high)[-1], site.use("host1")
    host.inject()
    site.await_rescue(high, "host1", before)
    parts = {(each["host"], each["status"]) for each in run("part", "list")}
    assert ("host1", "failing") in parts
    site.await_settled()
    host.kill()
    died = time.time()
    until(lambda: site.server(low)[HOST] != "host1", "its evacuation")
    active = until(site.control.active_recovery, "an active recovery service")
    site.control.stop(active, cleanly=False)
    site.control.start(active)
    assert site.await_idle(low)["status"] == "ACTIVE"

    report = until(complete, "the report")
    servers = {each["id"]: each for each in report["servers"]}
    assert report["failure"] == "unreliable, died"
    assert (servers[high]["outcome"], servers[high]["downtime"]) == (
        "live-migrated",
        None,
    )
    assert servers[low]["outcome"] == "evacuated"
    down, back = (
        datetime.datetime.fromisoformat(servers[low][each]).timestamp()
        for each in ("down", "back")
    )
    assert died - 20 < down <= died < back <= time.time()
    assert run("incident", "list")[0]["id"] == report["id"]
