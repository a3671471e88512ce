"""check finds each fault that it names, and nothing in a sound cloud."""

import dataclasses
import importlib
import subprocess
import sys
from unittest import mock

import pytest

from nova_uniserver import conf
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.compat import contract
from nova_uniserver.demo import endpoints, fake_bmc
from nova_uniserver.demo.cloud import merged
from nova_uniserver.demo.waiting import wait_until
from tests import command
from tests.unit.sources.sysfs import Sysfs
from tools.labcloud.plan import write_ini

pytest.importorskip("oslo_upgradecheck", reason="this release lacks oslo.upgradecheck")
services = importlib.import_module("nova_uniserver.checks.services")

OURS = [f"nova-uniserver-{each}" for each in ("compute", "scheduler", "recovery")]


def test_each_fault_when_it_is_planted(open_cluster):
    cluster = open_cluster(2, vcpus=2)
    cluster.watch()
    wait_until(lambda: cluster.marks().user, "the recovery service to sign")
    cluster.recovery.stop()
    cluster.boot(3, 2, host="a")
    folder = cluster.directory
    Sysfs(folder / "sys").controller()
    login = {
        "auth_type": "v3password",
        "auth_url": endpoints.KEYSTONE,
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
            "probe_command": fake_bmc.probe_command(folder),
            "probe_ports": "",
        },
        "uniserver_auth": {**login, "user_id": endpoints.SERVICE_USER},
        "service_user": {
            **login,
            "user_id": endpoints.NOVA,
            "send_service_user_token": True,
        },
    }

    def faults(*words, programs=OURS, **changes):
        path = write_ini(folder / "check.conf", merged(sound, changes))
        with mock.patch.object(services, "running", lambda: programs):
            done = command.run("check", "--config-file", path, *words)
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
    finds("room", "it is exempt", uniserver={"exempt_projects": endpoints.ADMIN})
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
    finds(
        "credentials", "log in as one user", uniserver_auth={"user_id": endpoints.ADMIN}
    )
    finds("moved options", "[uniserver_auth] auth_type", "--role", "compute")
    finds("options", "at least retry_interval", uniserver_drain={"retry_interval": 900})
    finds("service token", "failure", service_user={"send_service_user_token": False})
    with mock.patch.dict(
        endpoints.ENDPOINTS, {"instance-ha": endpoints.ENDPOINTS["compute"]}
    ):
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

    cluster.boot(None, 1, host="b")
    cluster.machines["a"].bmc.break_bmc()
    (cluster.machines["b"].bmc.path / "on").unlink()
    slow = cluster.add(
        "slow",
        {
            "DEFAULT": {"report_interval": 20},
            "uniserver": {"disk_store": "other"},
            "uniserver_sources": {"enabled": []},
        },
    )
    cluster.add("stock", stock=True)
    slow.getErrorsUniserver = None
    wait_until(lambda: "BLIND" in cluster.admin.marks("slow"), "blindness")
    found = faults(uniserver_fencing={"agent_timeout": 20})
    for name, words in [
        ("launchers", "Nothing watches the errors of stock"),
        ("sources", "Blind: slow"),
        ("storage", "No other host shares the disks of slow"),
        ("fence agents", "[a bmc] does not answer status"),
        ("fence agents", "[b bmc] says off while the host runs"),
        ("fence agents", "No device can switch off slow, stock"),
        ("timings", "Raise [uniserver_fencing] silence to 44"),
        ("room", "failure: If a died, 1 of its servers would find no room"),
    ]:
        assert words in found.get(name, ""), found


def check(path, *words):
    done = command.run("check", "--config-file", path, *words)
    return {row["check"]: (row["result"], row["details"]) for row in done.result}


def test_a_host_is_checked_without_a_login_and_told_what_has_moved(tmp_path):
    Sysfs(tmp_path / "sys").controller()
    host = {
        "DEFAULT": {"compute_driver": "fake", "state_path": tmp_path},
        "uniserver": {"disk_store": "shared"},
        "uniserver_sources": {"sysfs_root": tmp_path / "sys"},
    }
    path = write_ini(tmp_path / "nova.conf", host)
    with mock.patch.object(services, "running", lambda: OURS[:1]):
        found = check(path, "--placement-config", tmp_path / "unread")
    # This host's file has no [service_user].
    assert found.pop("service token")[0] == "failure"
    assert {result for result, _ in found.values()} == {"success"}
    assert {"launchers", "hooks", "sources", "storage", "timings"} <= found.keys()
    for name in ("drains", "filter", "masakari", "fence agents", "priorities", "room"):
        assert name not in found
        assert name in found["controller"][1]

    moved = {
        "uniserver_drain": {"cold_migration": True, "max_concurrent": 1},
        "uniserver_auth": {"application_credential_secret": "hunter2", "timeout": 9},
    }
    result, details = check(write_ini(path, host, moved))["moved options"]
    assert result == "warning"
    for group, options in moved.items():
        assert f"[{group}] {', '.join(options)}, set in {path}" in details
    assert "hunter2" not in details


def test_a_controller_tells_which_hosts_no_recovery_service_drains(open_cluster):
    cluster = open_cluster(2)
    login = {
        "auth_type": "v3password",
        "auth_url": endpoints.KEYSTONE,
        "password": "none",
        "project_id": "service",
        "user_id": endpoints.SERVICE_USER,
    }
    path = write_ini(cluster.directory / "check.conf", {"uniserver_auth": login})

    def drains():
        found = check(path)
        assert not {"controller", "moved options"} & found.keys()
        return found["drains"]

    assert drains()[0] == "failure"
    assert "a, b" in drains()[1]

    cluster.watch()
    wait_until(lambda: drains()[0] == "success", "the service's marks")
    cluster.recovery.stop()
    user_class = marks.user_class(endpoints.SERVICE_USER)
    placement = PlacementApi(conf.auth.access(conf.load([str(path)])))
    # A recovery service of the earlier release leaves only its user's mark.
    placement.call("DELETE", f"/resource_classes/{user_class}")
    assert drains()[0] == "failure"

    read = host_summary.read

    def of_the_earlier_release(cpu_info):
        return dataclasses.replace(read(cpu_info), drained_by_service=False)

    with mock.patch.object(host_summary, "read", of_the_earlier_release):
        result, details = drains()
    assert result == "warning"
    assert "a, b" in details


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
        wait_until(lambda: wanted <= set(services.running()), "both")
        assert not {"nova-x", "nova-y"} & set(services.running())
