"""The Grafana dashboard and the alert rules, on a Prometheus that scrapes the lab."""

import json
import os
import subprocess
import sys
from urllib import parse

import pytest

from tests.unit.sources.sysfs import Sysfs
from tools.labcloud.plan import BIN, ROOT
from tools.labcloud.waiting import until

DASHBOARD = json.loads((ROOT / "etc/nova/nova-uniserver-grafana.json").read_text())
PANELS = [each for each in DASHBOARD["panels"] if each["type"] != "row"]
ADDRESS = "127.0.0.1:9090"
REASON = 'a "new" switch\\ <b>'
GET = """
import sys, urllib.request
sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1]).read())
"""


@pytest.fixture
def prometheus(site):
    """Starts Prometheus inside the control node, and returns a way to call its API."""
    control = site.control
    targets = [f"127.0.0.1:{port}" for port in (9742, 9743, 9750, 9751)]
    targets.append(f"{site.hosts['host3'].address}:9741")
    settings = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": [str(ROOT / "etc/nova/nova-uniserver-alerts.yml")],
        "scrape_configs": [
            {"job_name": "lab", "static_configs": [{"targets": targets}]}
        ],
    }
    path = control.home / "prometheus.yml"
    path.write_text(json.dumps(settings))
    flags = [f"--config.file={path}", f"--web.listen-address={ADDRESS}"]
    command = ["prometheus", *flags, "--storage.tsdb.path=/run/prometheus"]
    control.start_until_logged("prometheus", command, b"ready to receive web requests")

    def call(resource, **query):
        url = f"http://{ADDRESS}/api/v1/{resource}?{parse.urlencode(query)}"
        answer = control.output([sys.executable, "-c", GET, url])
        assert answer, f"Prometheus refuses {query}"
        return json.loads(answer)["data"]

    yield call
    control.stop("prometheus", cleanly=False)


@pytest.fixture
def command(site):
    def run(*words):
        done = subprocess.run(
            [BIN / "openstack", "uniserver", *words, "-f", "json"],
            env={"PATH": os.defpath, **site.plan.environment()},
            stdout=subprocess.PIPE,
        )
        return done.returncode, json.loads(done.stdout)

    yield run
    run("resume", "host1")


def test_each_query_has_data_while_a_host_is_dead(site, prometheus, command):
    failing = site.hosts["host3"]
    sysfs = Sysfs(failing.home / "sys")
    sysfs.dimm("DIMM_A1", 0)
    site.restart(
        "host3",
        {
            "uniserver_injector": {"enabled": False},
            "uniserver_sources": {"enabled": "auto", "sysfs_root": sysfs.root},
            "uniserver_reporting": {"metrics_address": failing.address},
        },
    )
    site.restart_recovery(
        {
            "uniserver_reporting": {"gauge_interval": 2},
            "uniserver_capacity": {"interval": 2},
        }
    )
    site.boot(3, host="host1")
    until(lambda: command("capacity")[0] == 0, "room for the loss of any host")

    def results(query):
        return prometheus("query", query=query)["result"]

    def alerts():
        return {each["labels"]["alertname"] for each in prometheus("alerts")["alerts"]}

    assert command("pause", "host1", "--reason", REASON)[0] == 0
    site.boot(3, host="host2")
    for name in ("dimm0/dimm_ce_count", "ce_count"):
        sysfs.write(f"mc/mc0/{name}", 100)
    site.fill("host3")
    site.use("host1").kill()

    expected = {"ServersDown", "HostsUnfenced", "HostsPaused", "CapacityShort"}
    expected = {f"UniServer{each}" for each in expected}
    until(lambda: expected <= alerts(), f"{expected} to be pending")
    for panel in PANELS:
        for query in (each["expr"] for each in panel["targets"]):
            until(lambda q=query: results(q), f"data for {query}")
    shown = {
        panel["title"]: int(results(panel["targets"][0]["expr"])[0]["value"][1])
        for panel in PANELS
        if panel["type"] == "stat"
    }
    assert {title: value for title, value in shown.items() if value} == {
        "Recovery service": 1,
        "Unrecoverable hosts": 1,
        "Servers down": 1,
        "Hosts unfenced": 1,
    }
    (pause,) = (e["metric"] for e in results("uniserver_pause_end_timestamp_seconds"))
    assert (pause["host"], pause["author"], pause["reason"]) == (
        "host1",
        "admin",
        REASON,
    )
    (rules,) = (each["rules"] for each in prometheus("rules")["groups"])
    assert {each["health"] for each in rules} == {"ok"}
    # The standby counts nothing.
    assert len(results("uniserver_fleet_hosts")) == 1

    status, found = command("status")
    assert (status, found["recovery"]["state"]) == (0, "active")
    assert found["in_trouble"] == {"unfenced": ["host1"], "unreliable": ["host3"]}
    assert found["unrecoverable"]["host2"]["code"] == "no_valid_host"

    site.control.stop_recovery()
    until(lambda: command("status", "--quick")[0] == 1, "the report to expire")
    assert "UniServerNoActiveRecovery" in alerts()
