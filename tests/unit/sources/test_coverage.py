"""Which sources a host uses by default, and which components they really watch."""

import dataclasses
import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nova_uniserver import conf, programs
from nova_uniserver.policy.errors import Component
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.sources import reader
from nova_uniserver.sources.injector import InjectorSource
from nova_uniserver.sources.kernel import Kernel
from tests import command
from tests.unit.sources.polling import Host
from tests.unit.sources.ras import Ras
from tests.unit.sources.sysfs import Sysfs
from tests.unit.sources.test_reader import FakeSource

pytestmark = pytest.mark.usefixtures("patient")
DEFAULT = conf.sources.settings(conf.load()).enabled
CEC = {
    "proc/sys/kernel/osrelease": "5.4.0-9-generic\n",
    "proc/cmdline": "ro quiet\n",
    "boot/config-5.4.0-9-generic": "CONFIG_RAS=y\nCONFIG_RAS_CEC=y\n",
}
NEW_KERNEL = {"proc/sys/kernel/osrelease": "6.1.0-9-amd64\n"}
NEW_CEC = CEC | NEW_KERNEL | {"boot/config-6.1.0-9-amd64": "CONFIG_RAS_CEC=y\n"}
PERCENT = "sys/kernel/tracing/instances/rasdaemon/buffer_percent"
OLD_RASDAEMON = {"usr/sbin/rasdaemon": "\x7fELF trace_pipe_raw"}


@pytest.fixture
def sysfs(tmp_path):
    return Sysfs(tmp_path / "sys")


def lay_out(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(
            content if type(content) is bytes else content.encode()
        )


def test_by_default_every_source_is_read(sysfs, disks):
    sysfs.dimm("A1", 0)
    sysfs.card("x")
    ras = Ras(sysfs.root / "ras.db")
    disks.scan("sda")
    disks.disk(scsi_grown_defect_list=0)
    host = Host(sysfs.root, *DEFAULT, smartctl_command=disks.command)
    sysfs.dimm("A1", 1)
    sysfs.card("x", cor=1)
    ras.memory(label="A1")
    ras.add("mce_record", status=-(1 << 63) | 0x135)
    disks.disk(scsi_grown_defect_list=1)
    assert {key.split()[0] for key in host.poll()} == set(Component)
    assert (host.faults, host.result.unwatched) == ("", {})


def test_a_missing_source_is_a_fault_only_if_it_is_named_or_has_worked(sysfs):
    sysfs.controller()
    host = Host(sysfs.root, *DEFAULT, smartctl_command=[str(sysfs.root / "none")])
    assert (host.blind, host.faults) == (False, "")
    assert set(host.result.unwatched) == set(Component) - {Component.MEMORY}
    assert Host(sysfs.root, *DEFAULT, "aer").faults.startswith("aer: ")
    card = sysfs.card("x", cor=9)
    assert host.poll() == {}
    assert Component.PCIE not in host.result.unwatched
    shutil.rmtree(card)
    for _ in range(2):
        host.poll(rebooted=True)
        assert host.faults.startswith("aer: ")


def test_a_copy_of_sysfs_starts_no_program(sysfs, monkeypatch):
    sysfs.controller()
    started = []
    monkeypatch.setattr(shutil, "which", lambda name, **more: name)
    monkeypatch.setattr(programs, "run", lambda *args: started.append(args))
    assert command.run("errors", "--sysfs-root", sysfs.root).status == 0
    assert started == []


class Sudo:
    """A sudo that logs each call, and refuses until it has a rule."""

    def __init__(self, disks, monkeypatch):
        self.root = root = disks.root
        (root / "bin").mkdir()
        (root / "log").write_text("")
        (root / "bin/sudo").write_text(
            f"#!/bin/sh\necho >>{root}/log\n"
            f'[ -e {root}/rule ] && exec sh {root}/answer "$@"\n'
            "echo 'sudo: a password is required' >&2; exit 1\n"
        )
        (root / "bin/sudo").chmod(0o755)
        monkeypatch.setenv("PATH", f"{root}/bin", prepend=os.pathsep)
        self.has_smartctl, which = True, shutil.which
        monkeypatch.setattr(
            shutil,
            "which",
            lambda name, **more: (
                self.has_smartctl and name if name == "smartctl" else which(name)
            ),
        )
        defaults = conf.sources.settings(conf.load())
        settings = dataclasses.replace(
            defaults, sysfs_root=root, smart_devices=[["sda"]]
        )
        self.reader = reader.Reader(
            reader.linux_sources(settings), {}, rebooted=False, timeout=60
        )

    def calls_in(self, hours):
        for hour in hours:
            self.result = self.reader.read(hour * 3600)
            assert self.result.faults == ()
        return len((self.root / "log").read_text())


def test_sudo_is_not_asked_for_a_smartctl_that_is_missing(disks, monkeypatch):
    sudo = Sudo(disks, monkeypatch)
    sudo.has_smartctl = False
    assert sudo.calls_in(range(3)) == 0


def test_sudo_that_refuses_is_asked_ever_more_rarely_but_is_asked(disks, monkeypatch):
    sudo = Sudo(disks, monkeypatch)
    assert sudo.calls_in(range(240)) == 7
    assert "sudoers" in sudo.result.unwatched[Component.DISK]
    disks.disk()
    (disks.root / "rule").touch()
    assert sudo.calls_in([254, 255]) == 9
    assert Component.DISK not in sudo.result.unwatched


def test_other_sources_do_not_make_up_for_the_memory(sysfs):
    sysfs.card("x")
    host = Host(sysfs.root, "edac", "aer")
    sysfs.card("x", cor=2)
    assert (host.poll(), host.blind) == ({"pcie corrected x": 2}, True)
    assert "no memory controller" in host.result.unwatched[Component.MEMORY]


@pytest.mark.parametrize(
    ("files", "blind"),
    [
        ({"sys/kernel/debug/ras/cec/pfn": ""}, True),
        (CEC, True),
        (NEW_CEC, True),
        (
            CEC | NEW_KERNEL | {"proc/config.gz": gzip.compress(b"CONFIG_RAS_CEC=y\n")},
            True,
        ),
        (CEC | {"proc/cmdline": "ro ras=cec_disable\n"}, False),
        (CEC | {"boot/config-5.4.0-9-generic": "# CONFIG_RAS_CEC is not set\n"}, False),
        (CEC | {"sys/devices/system/edac/mc/mc0/mc_name": "ghes_edac\n"}, False),
        ({"sys/devices/system/machinecheck/machinecheck0/ignore_ce": "1\n"}, True),
    ],
)
def test_edac_whose_counters_cannot_move_is_blind(tmp_path, sysfs, files, blind):
    sysfs.dimm("A1", 0)
    lay_out(tmp_path, files)
    host = Host(sysfs.root, "edac")
    sysfs.dimm("A1", 0, ue=1)
    assert (host.poll(), host.blind) == ({"memory uncorrected A1": 1}, blind)


@pytest.mark.parametrize(
    ("files", "blind"),
    [
        ({}, False),
        ({PERCENT: "50\n"}, True),
        ({PERCENT.replace("kernel", "kernel/debug"): "50\n"}, True),
        ({PERCENT: "50\n", "proc/sys/kernel/osrelease": "5.4.0\n"}, False),
        (NEW_KERNEL | OLD_RASDAEMON, True),
        (NEW_KERNEL | OLD_RASDAEMON | {PERCENT: "0\n"}, False),
        (NEW_KERNEL | {"usr/sbin/rasdaemon": "\x7fELF buffer_percent"}, False),
        (CEC, True),
        (NEW_CEC, False),
        ({"sys/devices/system/cpu/online": "0\n"}, True),
    ],
)
def test_rasdaemon_that_gets_no_events_is_blind(tmp_path, sysfs, files, blind):
    sysfs.root.mkdir()
    Ras(sysfs.root / "ras.db")
    lay_out(tmp_path, files)
    assert Host(sysfs.root, "rasdaemon").blind == blind


def test_the_release_is_read_from_a_real_proc(tmp_path, sysfs):
    sysfs.root.mkdir()
    (tmp_path / "proc").symlink_to("/proc")
    lay_out(tmp_path, {f"boot/config-{os.uname().release}": "CONFIG_RAS_CEC=y\n"})
    settings = conf.sources.SourceSettings((), sysfs.root, 1)
    disabled = "ras=cec_disable" in Path("/proc/cmdline").read_text()
    assert bool(Kernel(settings).hides_from_edac()) != disabled


def test_rasdaemon_without_machine_checks_sees_memory_only_through_edac(sysfs):
    sysfs.root.mkdir()
    Ras(sysfs.root / "ras.db", {"mc_event": "err_count INTEGER, err_type TEXT"})
    assert Host(sysfs.root, "rasdaemon").blind
    sysfs.controller()
    assert not Host(sysfs.root, "rasdaemon").blind


def test_a_database_that_was_left_behind_watches_nothing_and_is_no_fault(tmp_path, ras):
    host = Host(tmp_path, *DEFAULT, rasdaemon_process="rasdaemon-left")
    assert (host.blind, host.faults) == (True, "")
    (daemon := tmp_path / "rasdaemon-left").symlink_to("/bin/cat")
    with subprocess.Popen([daemon], stdin=subprocess.PIPE):
        assert (host.poll(), host.blind) == ({}, False)
    assert (host.poll(), host.blind, bool(host.faults)) == ({}, True, True)


def test_a_user_who_cannot_enter_debugfs_or_the_database_gets_advice(tmp_path_factory):
    script = """
import os, tempfile
from pathlib import Path
from tests.unit.sources import test_coverage as t
t.reader.linux_sources(t.conf.sources.settings(t.conf.load()))
if os.geteuid() == 0:
    os.seteuid(65534)
with tempfile.TemporaryDirectory() as name:
    root = Path(name, "sys")
    t.Sysfs(root).controller()
    t.lay_out(root.parent, t.CEC)
    t.Ras(root / "ras.db").path.chmod(0)
    (root / "kernel/debug").mkdir(0, parents=True)
    host = t.Host(root, *t.DEFAULT)
    print(host.faults, host.result.unwatched[t.Component.MEMORY], sep="|")
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    faults, _, advice = done.stdout.partition("|")
    assert (done.returncode, faults) == (0, ""), done.stderr
    assert "ras=cec_disable" in advice
    assert "setfacl" in advice


def test_a_plug_in_that_says_nothing_about_what_it_watches_blinds_nobody():
    result = reader.Reader([FakeSource()], {}, rebooted=False, timeout=60).read(0)
    assert (result.blind, result.unwatched) == (False, {})


@pytest.mark.parametrize(("enabled", "blind"), [("auto", True), ("", False)])
def test_the_injector_watches_memory_only_as_the_only_source(tmp_path, enabled, blind):
    (tmp_path / "values").write_text("1\n")
    (tmp_path / "nova.conf").write_text(
        f"[uniserver_injector]\nenabled = true\nvalues_file = {tmp_path}/values\n"
        f"[uniserver_sources]\nenabled = {enabled}\nsysfs_root = {tmp_path}\n"
    )
    options = conf.load([str(tmp_path / "nova.conf")])
    sources = reader.host_sources(
        reader.linux_sources(conf.sources.settings(options)),
        [InjectorSource(conf.injector.settings(options), lambda: Margins.NOMINAL)],
    )
    service = reader.Reader(sources, {}, rebooted=False, timeout=60)
    service.read(0)
    result = service.read(10)
    assert (bool(result.errors), result.blind) == (True, blind)


def test_what_the_hypervisor_and_edac_both_count_is_one_error(sysfs):
    sysfs.dimm("A1", 0)
    total = {"component": "memory", "severity": "corrected", "count": 0}
    linux = reader.linux_sources(Host(sysfs.root, "edac").settings)
    sources = reader.host_sources(linux, hypervisor_call=lambda: [total])
    service = reader.Reader(sources, {}, rebooted=False, timeout=60)
    service.read(0)
    sysfs.dimm("A1", 3)
    total["count"] = 3
    assert [(e.count, e.part) for e in service.read(1).errors] == [(3, "A1")]


def test_a_slow_source_is_unwatched_until_its_first_answer_is_waited_for(
    tmp_path, disks
):
    disks.disk(passed=False)
    os.mkfifo(gate := tmp_path / "gate")
    command = ["sh", "-c", f'read _ <{gate}; exec "$@"', "-", *disks.command]
    settings = dataclasses.replace(disks.host("sda").settings, smartctl_command=command)
    service = reader.Reader(
        reader.linux_sources(settings), {}, rebooted=False, timeout=0.01
    )
    assert Component.DISK in service.read(0).unwatched
    gate.write_text("\n")
    assert service.read(1, wait_for_all=True).conditions
