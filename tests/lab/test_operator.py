"""An operator's tools, on the real queue, Keystone, libvirt and BMCs."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.unit.sources.sysfs import Sysfs
from tools.labcloud import configs
from tools.labcloud.control import RECOVERY
from tools.labcloud.plan import BIN
from tools.labcloud.waiting import until

HERE = Path(__file__).parent
LABEL = 'CPU0 "DIMM" A1'
SCRAPE = """
import sys, urllib.request
sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1]).read())
"""


def metrics(node, port):
    text = node.output([sys.executable, "-c", SCRAPE, f"http://127.0.0.1:{port}/"])
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    return text


def test_promtool_tests_the_alert_rules():
    subprocess.run(["promtool", "test", "rules", HERE / "alerts.yml"], check=True)


def test_errors_in_an_edac_tree_move_the_guest_and_name_the_dimm(site):
    host = site.hosts["host1"]
    sysfs, files = Sysfs(host.home / "sys"), (host.home / "nova.conf", host.overrides)
    sysfs.dimm(LABEL, 5_000_000)
    site.restart(
        "host1",
        {
            "uniserver_injector": {"enabled": False},
            "uniserver_sources": {"enabled": "auto", "sysfs_root": sysfs.root},
        },
    )
    (server,) = site.boot(2, host="host1")
    assert site.state("host1") == "Reliable"
    before = site.console(server)[-1]

    for name in ("dimm0/dimm_ce_count", "ce_count"):
        sysfs.write(f"mc/mc0/{name}", 5_000_100)

    site.await_rescue(server, "host1", before)
    heard = host.output([sys.executable, HERE / "listener.py", files[0], "host1"])
    publisher, _, payload = json.loads(heard.splitlines()[-1])
    assert publisher == "nova-uniserver-compute:host1"
    assert payload["nova_object.data"]["facts"] == {"part": LABEL}
    assert r'part="CPU0 \"DIMM\" A1"} 1.0' in metrics(host, 9741)
    shown = subprocess.check_output(
        [BIN / "openstack", "uniserver", "host", "show", "host1", "-f", "json"],
        env={"PATH": os.defpath, **site.plan.environment()},
    )
    assert (json.loads(shown)["part"], json.loads(shown)["drain"]) == (
        LABEL,
        {"moved": 1},
    )

    assert host.output(
        ["nova-uniserver", "reset", *(f"--config-file={f}" for f in files)]
    )
    until(lambda: site.state("host1") == "Reliable", "the reset to be published")


def test_check_finds_nothing_and_each_service_has_metrics(site):
    check = ["nova-uniserver", "check", f"--config-file={configs.path('nova')}"]
    assert site.control.attach(check) == 0
    for port in (9750, 9751):
        assert 'service="scheduler"' in metrics(site.control, port)
    assert "uniserver_recovery_active{" in metrics(site.control, 9742)


def test_the_health_check_finds_a_frozen_recovery_service(site):
    control, check = site.control, ["nova-uniserver-health", "--timeout=2"]
    (standby,) = set(RECOVERY) - {control.active_recovery()}
    assert control.output(check).count("is healthy") == len(RECOVERY)
    control.signal(standby, "STOP")
    try:
        assert control.attach(check) == 1
    finally:
        control.signal(standby, "CONT")
    until(lambda: control.output(check), "the check to pass again")
