"""check finds each fault that it names, and nothing in a sound cloud."""

import importlib
import subprocess
import sys
from unittest import mock

import pytest

from nova_uniserver.compat import contract
from nova_uniserver.demo import front, panel
from nova_uniserver.demo.cloud import merged
from nova_uniserver.demo.waiting import wait_until
from tests import command
from tests.unit.sources.sysfs import Sysfs
from tools.labcloud.plan import write_ini

pytest.importorskip("oslo_upgradecheck", reason="this release lacks oslo.upgradecheck")
launchers = importlib.import_module("nova_uniserver.checks.launchers")

OURS = [f"nova-uniserver-{each}" for each in ("compute", "scheduler", "recovery")]


def test_each_fault_when_it_is_planted(open_ward):
    ward = open_ward(2, vcpus=2)
    ward.watch()
    wait_until(lambda: ward.marks().user, "the recovery service to sign")
    ward.recovery.stop()
    ward.boot(3, 2, host="a")
    folder = ward.directory
    Sysfs(folder / "sys").controller()
    placement = write_ini(
        folder / "placement.conf", {"keystone_authtoken": {"service_type": "placement"}}
    )
    login = {
        "auth_type": "v3password",
        "auth_url": front.KEYSTONE,
        "password": "none",
        "project_id": "service",
    }
    sound = {
        "DEFAULT": {"compute_driver": "fake", "host": "new", "state_path": folder},
        "api_database": {"connection": "sqlite://"},
        "uniserver": {"disk_store": "shared"},
        "uniserver_sources": {"sysfs_root": folder / "sys"},
        "uniserver_fencing": {
            "devices_file": folder / "devices",
            "probe_command": panel.probe_command(folder),
            "probe_ports": "",
        },
        "uniserver_auth": {**login, "user_id": front.SERVICE_USER},
        "service_user": {
            **login,
            "user_id": front.NOVA,
            "send_service_user_token": True,
        },
    }

    def faults(*words, programs=OURS, **changes):
        path = write_ini(folder / "check.conf", merged(sound, changes))
        with mock.patch.object(launchers, "running", lambda: programs):
            done = command.run(
                "check", "--config-file", path, "--placement-config", placement, *words
            )
        found = {r["check"]: f"{r['result']}: {r['details']}" for r in done.result}
        bad = {
            name: text for name, text in found.items() if not text.startswith("success")
        }
        levels = [1 + text.startswith("failure") for text in bad.values()]
        assert done.status == max(levels, default=0)
        return bad

    def finds(name, words, *arguments, **changes):
        found = faults(*arguments, **changes)
        assert words in found.get(name, ""), found

    assert faults() == {}
    finds("options", "did you mean dry_run", uniserver={"dryrun": True})
    injector = {"enabled": True, "values_file": folder / "none"}
    finds("options", "none", uniserver_injector=injector)
    margins = {f"{each}_command": "/none" for each in ("nominal", "extended", "read")}
    finds(
        "margins",
        "/none is not installed",
        uniserver_margins={"driver": "command", **margins},
    )
    with mock.patch.object(contract, "TESTED", 1):
        finds("hooks", "has not been tested")
    finds("room", "it is exempt", uniserver={"exempt_projects": front.ADMIN})
    finds("launchers", "recovery does not run", programs=OURS[:2])
    finds(
        "launchers",
        "failure: Nova's own nova-compute",
        programs=[*OURS, "nova-compute"],
    )
    finds("filter", "places without UniServerFilter", programs=["nova-scheduler"])
    finds(
        "filter",
        "does not offer",
        filter_scheduler={"enabled_filters": "UniServerFilter"},
    )
    finds(
        "sources",
        "failure: This host is blind",
        uniserver_sources={"sysfs_root": folder},
    )
    finds(
        "sources", "warning: aer: no device", uniserver_sources={"enabled": "edac,aer"}
    )
    finds("credentials", "HTTP 403", uniserver_auth={"user_id": "member"})
    finds("credentials", "log in as one user", uniserver_auth={"user_id": front.ADMIN})
    finds("credentials", "holds an admin's password", "--role", "compute")
    finds("service token", "failure", service_user={"send_service_user_token": False})
    with mock.patch.dict(front.ENDPOINTS, {"instance-ha": front.ENDPOINTS["compute"]}):
        finds("masakari", "its segments cannot be read")
    finds(
        "ceph users",
        "Cannot tell",
        DEFAULT={"compute_driver": "libvirt.LibvirtDriver"},
        libvirt={"connection_uri": f"qemu+unix:///system?socket={folder}/none"},
    )
    finds("storage", "This host's disks are local", uniserver={"disk_store": "local"})
    finds(
        "fence agents",
        "No host can be fenced",
        "--role",
        "recovery",
        uniserver_fencing={"devices_file": ""},
    )
    finds(
        "fence agents",
        "no second opinion",
        uniserver_fencing={"probe_command": "false {host}"},
    )
    finds("timings", "must be at least 24", uniserver_fencing={"silence": 20})
    finds("timings", "between two heartbeats", DEFAULT={"service_down_time": 10})
    finds("timings", "A victim has 16 s", DEFAULT={"long_rpc_timeout": 60})

    write_ini(placement, {})
    ward.boot(None, 1, host="b")
    ward.machines["a"].panel.break_bmc()
    (ward.machines["b"].panel.path / "on").unlink()
    slow = ward.add(
        "slow",
        {
            "DEFAULT": {"report_interval": 20},
            "uniserver": {"disk_store": "other"},
            "uniserver_sources": {"enabled": []},
        },
    )
    ward.add("stock", stock=True)
    slow.getErrorsUniserver = None
    wait_until(lambda: "BLIND" in ward.admin.marks("slow"), "blindness")
    found = faults(uniserver_fencing={"agent_timeout": 20})
    for name, words in [
        ("launchers", "Nothing watches the errors of stock"),
        ("sources", "Blind: slow"),
        ("placement", "service_type = placement"),
        ("storage", "No other host shares the disks of slow"),
        ("fence agents", "[a bmc] does not answer status"),
        ("fence agents", "[b bmc] says off while the host runs"),
        ("fence agents", "No device can switch off slow, stock"),
        ("timings", "Raise [uniserver_fencing] silence to 44"),
        ("room", "failure: If a died, 1 of its servers would find no room"),
    ]:
        assert words in found.get(name, ""), found


def test_a_launcher_is_known_through_a_link_and_a_title(tmp_path):
    (ours := tmp_path / "nova-uniserver-x").write_text("input()")
    (link := tmp_path / "nova-x").symlink_to(ours)
    title = f"nova-y: master process [{tmp_path}/nova-uniserver-y --config-file f]"
    with (
        subprocess.Popen(
            [sys.executable, link], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
        ),
        subprocess.Popen([title], executable="cat", stdin=subprocess.PIPE),
    ):
        wanted = {"nova-uniserver-x", "nova-uniserver-y"}
        wait_until(lambda: wanted <= set(launchers.running()), "both")
        assert not {"nova-x", "nova-y"} & set(launchers.running())
