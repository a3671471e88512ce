"""Runs the margins commands against simulated chips. No real voltage changes."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.compute.health import state_events
from nova_uniserver.compute.margins import guards, progress_file, workloads
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.scheduling.placement import HostStatus
from tests import command
from tests.unit.sources.sysfs import Sysfs

# MHz: the nominal and the lowest working mV, from UniServer's D6.5.
SKYLAKE = {3300: (1147, 929), 3000: (1075, 865), 2500: (922, 741), 2000: (850, 666)}
X_GENE = {3000: (880, 840), 2200: (880, 830), 1300: (880, 790), 400: (880, 790)}
ONE = {3000: (880, 860)}
# The machine's own guests, and other tests' runs, are no part of a simulated host.
PROGRAM = """
import pathlib, sys
sys.modules["nova"] = None
from nova_uniserver.compute.margins import guards
guards.LOCK, guards.PROCESSES = "\\0" + sys.argv[1], pathlib.Path(sys.argv.pop(1))
from nova_uniserver.cmd.cli import main
sys.exit(main())
"""


class Chip:
    def __init__(self, folder):
        self.folder, self.progress = folder, folder / "state" / "progress.json"
        self.sysfs = Sysfs(folder / "sys")
        self.sysfs.dimm("DIMM_A1", 0)
        (self.counter,) = folder.glob("sys/**/mc0/ce_count")
        (folder / "proc").mkdir()
        (folder / "levels").touch()
        (folder / "nova.conf").write_text(
            f"[uniserver_sources]\nsysfs_root = {self.sysfs.root}\n"
        )
        self.regulator("true")
        self.build(ONE)

    def script(self, name, text):
        (self.folder / name).write_text(f"#!/bin/sh\ncd {self.folder}\n{text}\n")
        (self.folder / name).chmod(0o755)

    def regulator(self, first):
        self.script("set", f"{first}\necho $1 $2 > now; echo $1 $2 >> levels")

    def build(self, limits, below="exit 1"):
        """Give the chip its limits, and what its workload does below them."""
        self.limits = limits
        cases = "".join(f"{mhz}) low={mv};; " for mhz, (_, mv) in limits.items())
        self.script(
            "work",
            f"echo >> runs; read mhz mv < now; case $mhz in {cases} esac\n"
            f"if [ $mv -lt $low ]; then {below}; fi",
        )

    @property
    def levels(self):
        lines = (self.folder / "levels").read_text().splitlines()
        return [tuple(map(int, line.split())) for line in lines]

    @property
    def is_nominal(self):
        return dict(self.levels) == {mhz: mv for mhz, (mv, _) in self.limits.items()}

    def words(self, verb, *more):
        return [
            *("margins", verb, "--duration", "0.001"),
            *(f"--point={mhz}:{mv}" for mhz, (mv, _) in self.limits.items()),
            *("--set-command", self.folder / "set", "--workload", self.folder / "work"),
            *("--progress-file", self.progress),
            *("--config-file", self.folder / "nova.conf", *more),
        ]

    def run(self, *more, verb="characterize"):
        return command.run(*self.words(verb, *more))

    def validate(self, seconds):
        return self.run("--duration", seconds, verb="validate")

    def spawn(self, *more, verb="characterize"):
        program = [sys.executable, "-c", PROGRAM, self.folder / "proc"]
        words = [*program, *self.words(verb, *more), "-f", "json"]
        return subprocess.run(words, capture_output=True, text=True, timeout=120)


@pytest.fixture
def chip(tmp_path, monkeypatch):
    monkeypatch.setattr(guards, "PROCESSES", tmp_path / "proc")
    monkeypatch.setattr(guards, "LOCK", f"\0{tmp_path / 'proc'}")
    return Chip(tmp_path)


def extended(done):
    assert (done.status, done.messages) == (0, [])
    return [row["extended_mv"] for row in done.result]


def refusal(done):
    assert (done.status, done.stdout) == (1, "")
    return done.messages[0]


@pytest.mark.parametrize("limits", [SKYLAKE, X_GENE], ids=["skylake", "x-gene"])
def test_each_voltage_is_within_one_step_and_never_below(chip, limits):
    chip.build(limits)
    found = extended(chip.run())
    for mv, (_, limit) in zip(found, limits.values(), strict=True):
        assert limit <= mv < limit + 10
    assert all(mv >= limits[mhz][1] - 10 for mhz, mv in chip.levels)
    assert chip.is_nominal


def test_a_kill_at_each_failing_level_counts_as_its_failure(chip):
    chip.build({3300: SKYLAKE[3300], 400: X_GENE[400]}, below="kill -KILL $PPID")
    for failing in (3300, 927), (400, 780):
        assert chip.spawn().returncode == -signal.SIGKILL
        assert chip.levels[-1] == failing
    done = chip.spawn()
    assert json.loads(done.stdout) == [
        {"mhz": 3300, "nominal_mv": 1147, "extended_mv": 937},
        {"mhz": 400, "nominal_mv": 880, "extended_mv": 790},
    ]
    assert "died at 400 MHz at 780 mV" in done.stderr
    assert chip.levels[chip.levels.index((3300, 927)) + 1] == (3300, 1147)
    assert chip.is_nominal


def test_each_refusal_after_a_kill_says_that_the_voltage_may_be_low(chip):
    chip.build(ONE, below="kill -KILL $PPID")
    chip.spawn()
    for word in "--step=5", "--floor=870", "--workload=no-such-program":
        assert "may still be low" in refusal(chip.run(word))
    assert "may still be low" in refusal(chip.validate(1))
    assert extended(chip.run()) == [860]
    assert "may still be low" not in refusal(chip.run("--step=5"))


def test_the_level_is_on_record_before_it_is_set(chip):
    chip.regulator(f"cp {chip.progress} at-$2")
    chip.run()
    assert progress_file.load(chip.folder / "at-850").testing == (3000, 850)


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT", "TSTP"])
def test_an_operators_signal_restores_the_voltage_and_fails_no_level(chip, name):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    chip.build(ONE, below=f"kill -{name} $PPID; exit 1")
    assert f"SIG{name}" in refusal(chip.run())
    signal.signal(signal.SIGHUP, before)
    assert chip.is_nominal
    chip.build({3000: (880, 840)})
    assert extended(chip.run()) == [840]


def test_a_workload_that_hangs_is_killed_with_its_children(chip, monkeypatch):
    monkeypatch.setattr(workloads, "GRACE", 2)
    os.mkfifo(chip.folder / "held")
    held = os.open(chip.folder / "held", os.O_RDONLY | os.O_NONBLOCK)
    chip.build(ONE, below="(echo child; exec sleep 600) > held & wait")
    assert extended(chip.run()) == [860]
    os.set_blocking(held, True)
    with os.fdopen(held) as pipe:
        assert pipe.read() == "child\n"


def test_a_short_workload_is_repeated_for_the_duration(chip, monkeypatch):
    runs = chip.folder / "runs"
    runs.touch()
    (chip.folder / "now").write_text("3000 880\n")
    monkeypatch.setattr(workloads.clock, "monotonic", lambda: runs.stat().st_size)
    workload = workloads.Workload((str(chip.folder / "work"),))
    assert workloads.Runner(5, lambda: None).repeat(workload, 5) is None
    assert runs.stat().st_size == 5


def test_a_new_corrected_error_fails_its_level_and_an_old_one_does_not(chip):
    chip.sysfs.dimm("DIMM_A1", 7)
    chip.build(ONE, below=f"echo 8 > eight; mv eight {chip.counter}")
    assert extended(chip.run()) == [860]


def test_a_level_at_which_the_host_becomes_blind_does_not_pass(chip):
    chip.build(ONE, below="rm -rf sys/devices")
    assert "become blind" in refusal(chip.run())
    assert progress_file.load(chip.progress).points[0].extended_mv == 860
    assert chip.is_nominal


def test_a_blind_host_is_told_so_beside_the_progress(chip, caplog):
    caplog.set_level(logging.INFO)
    shutil.rmtree(chip.sysfs.root / "devices")
    assert extended(chip.run()) == [860]
    assert "corrected memory errors can pass" in caplog.text
    assert "3000 MHz at 870 mV, at most 0:00:01 left" in caplog.text


def test_a_failure_at_the_nominal_voltage_gives_no_result(chip):
    chip.build({3000: (880, 900)})
    assert "nominal voltage" in refusal(chip.run())
    chip.build(ONE)
    assert extended(chip.run()) == [860]


def test_a_workload_that_can_no_longer_be_run_fails_no_level(chip):
    chip.regulator("[ $2 = 870 ] && rm work")
    assert "cannot be run" in refusal(chip.run())
    assert not progress_file.load(chip.progress).points[0].limit_found
    assert chip.is_nominal


def test_a_failing_set_command_is_an_error_and_a_higher_floor_avoids_it(chip):
    chip.regulator("[ $2 = 860 ] && echo $1 $2 >> levels && exit 3")
    assert "exits with 3" in refusal(chip.run())
    assert chip.is_nominal
    assert extended(chip.run("--floor", "865")) == [870]


def test_a_voltage_that_cannot_be_restored_is_reported(chip):
    chip.build(ONE, below="touch broken; exit 1")
    chip.regulator("[ -e broken ] && exit 1")
    assert "NOT restored" in refusal(chip.run())


def test_a_chip_that_never_fails_stops_at_the_default_floor(chip):
    chip.build({3000: (880, 0)})
    assert extended(chip.run("--step", "50")) == [680]
    assert min(chip.levels) == (3000, 680)


def test_a_guest_stops_the_run_and_keeps_the_next_from_starting(chip):
    guest = chip.folder / "guest" / "77"
    guest.mkdir(parents=True)
    (guest / "comm").write_text("qemu-system-x86\n")
    (guest / "cmdline").write_text("/usr/bin/qemu-system-x86_64\0-name\0guest=a\0")
    chip.build(ONE, below="mv guest/77 proc; sleep 600")
    assert "runs guests" in refusal(chip.run())
    assert chip.is_nominal
    assert not progress_file.load(chip.progress).points[0].limit_found
    before = chip.levels
    assert "runs guests" in refusal(chip.run())
    assert chip.levels == before


def test_a_guest_is_found_among_the_real_processes():
    words = ["/usr/libexec/qemu-kvm", "-c", "echo; read line"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, executable="/bin/sh", **pipes) as guest:
        guest.stdout.readline()
        assert guest.pid in guards.guests()
    assert not {guest.pid, os.getpid()} & set(guards.guests())


def test_a_second_run_is_refused(chip):
    with guards.guarded():
        assert "another margins command" in refusal(chip.run())
    assert chip.levels == []


@pytest.mark.parametrize(
    "change",
    ["--step=5", "--duration=2", "--point=400:880", "--workload=true", "--floor=870"],
)
def test_a_file_from_other_arguments_is_refused_and_kept(chip, change):
    chip.run()
    before = chip.progress.read_bytes(), chip.levels
    assert change.partition("=")[0] in refusal(chip.run(change))
    assert (chip.progress.read_bytes(), chip.levels) == before


@pytest.mark.parametrize(
    ("old", "new"), [("}", ""), ("860", "863"), ('"step":10', '"step":0'), ("mhz", "x")]
)
def test_a_damaged_file_is_refused_and_kept(chip, old, new):
    chip.run()
    chip.progress.write_text(damaged := chip.progress.read_text().replace(old, new))
    assert "cannot be used" in refusal(chip.run())
    assert chip.progress.read_text() == damaged
    assert progress_file.mean_time_to_failure(chip.progress) == 0


@pytest.mark.parametrize(
    "word",
    [
        *("--point=3.3:1.147", "--point=1147:3300", "--point=3000:890", "--point=400"),
        *("--step=0", "--duration=0", "--duration=nan", "--floor=900", "--floor=0"),
        *("--workload=no-such-program", "--workload=true && false", "--set-command="),
    ],
)
def test_a_bad_argument_is_named_before_any_voltage_is_set(chip, word):
    assert word.partition("=")[0] in refusal(chip.run(word))
    assert (chip.levels, chip.progress.exists()) == ([], False)


def logged_risk(path: Path):
    class Executor:
        def report(self, _kind, text, **_fields):
            self.text = text

    status = HostStatus(State.RELIABLE, margins=Margins.EXTENDED)
    summary, executor = HostSummary(status, 0, "", "", None, 10), Executor()
    state_events.report(executor, None, summary, "start", path)
    return executor.text


def test_the_time_validated_replaces_the_fixed_time_to_failure(chip):
    assert "0.000579 per 300 s" in logged_risk(chip.progress)
    assert "no complete result" in refusal(chip.validate(1))
    chip.build({3000: (880, 860), 400: (880, 870)})
    chip.run()
    assert "not validated" in logged_risk(chip.progress)
    before = len(chip.levels)
    assert [row["validated_s"] for row in chip.validate(0.004).result] == [0.002] * 2
    assert {each for each in chip.levels[before:] if each[1] < 880} == {
        (3000, 860),
        (400, 870),
    }
    assert chip.is_nominal
    assert progress_file.mean_time_to_failure(chip.progress) == 0.004
    chip.progress.write_text(chip.progress.read_text().replace("0.002", "15000"))
    assert "0.00995 per 300 s" in logged_risk(chip.progress)


@pytest.mark.parametrize("crash", [False, True])
def test_a_failure_in_validation_raises_the_voltage_and_voids_its_time(chip, crash):
    chip.run()
    chip.validate(0.002)
    chip.build({3000: (880, 870)}, below="kill -KILL $PPID" if crash else "exit 1")
    if crash:
        chip.spawn("--duration=0.004", verb="validate")
        assert progress_file.mean_time_to_failure(chip.progress) == 0
    done = chip.validate(0.004)
    assert (done.status, done.result) == (
        1,
        [{"mhz": 3000, "nominal_mv": 880, "extended_mv": 870, "validated_s": 0}],
    )
    assert chip.is_nominal
    assert extended(chip.validate(0.002)) == [870]


@pytest.mark.skipif(not shutil.which("stress-ng"), reason="needs stress-ng")
def test_stress_ng_accepts_the_default_workloads_and_can_verify_each():
    listed = subprocess.check_output(["stress-ng", "--verifiable"], text=True).split()
    for each in workloads.DEFAULTS:
        assert each.words[1].removeprefix("--") in listed
        subprocess.run([*each.command(1), "--dry-run"], check=True)
