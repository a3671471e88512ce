import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import command
from tests.unit.sources.sysfs import Sysfs

MAIN = "import sys; from nova_uniserver.cmd.cli import main; sys.exit(main())"


def errors(root: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-c", MAIN, "errors", "--sysfs-root", root, "-f", "json"],
        capture_output=True,
        text=True,
    )


def refusal(root: Path) -> str:
    result = errors(root)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def test_rows_hold_every_error_once(sysfs: Sysfs) -> None:
    sysfs.controller(0, ce=10, ue=1)
    sysfs.controller(2, ce=5)
    sysfs.cache(ce=4)
    result = errors(sysfs.root)
    assert result.returncode == 0
    assert [list(row.values()) for row in json.loads(result.stdout)] == [
        ["edac", "memory", "corrected", 5, "mc0/dimm3"],
        ["edac", "memory", "corrected", 7, ""],
        ["edac", "memory", "uncorrected", 1, "mc0/dimm3"],
        ["edac", "memory", "corrected", 3, "mc2/dimm3"],
        ["edac", "memory", "uncorrected", 0, ""],
        ["edac", "cpu", "corrected", 4, "cpu/cpu0/L1-cache"],
        ["edac", "cpu", "uncorrected", 0, ""],
    ]


def test_what_two_sources_hold_is_shown_once(sysfs: Sysfs, ras) -> None:
    sysfs.dimm("DIMM_A1", 3, ue=1)
    ras.memory(8)
    done = command.run("errors", "--sysfs-root", sysfs.root, "--rasdaemon-db", ras.path)
    assert [(row["source"], row["count"]) for row in done.result] == [
        ("edac", 1),
        ("rasdaemon", 8),
    ]


def test_a_bad_database_is_named_beside_the_other_sources(sysfs: Sysfs) -> None:
    sysfs.dimm("DIMM_A1", 3)
    path = sysfs.root / "none.db"
    done = command.run("errors", "--sysfs-root", sysfs.root, "--rasdaemon-db", path)
    assert (done.status, done.result[0]["count"]) == (1, 3)
    assert [each.partition(";")[0] for each in done.messages] == [
        f"rasdaemon: {path}: does not exist"
    ]


def test_counters_that_cannot_move_are_blind_and_say_why(sysfs: Sysfs) -> None:
    sysfs.controller()
    (sysfs.root / "kernel/debug/ras/cec").mkdir(parents=True)
    done = command.run("errors", "--sysfs-root", sysfs.root)
    assert (done.status, len(done.result)) == (1, 2)
    assert any("ras=cec_disable" in each for each in done.messages)


@pytest.mark.parametrize("edac", [True, False])
def test_a_rasdaemon_that_is_not_woken_is_named(sysfs: Sysfs, ras, edac) -> None:
    if edac:
        sysfs.controller()
    (folder := sysfs.root / "kernel/tracing/instances/rasdaemon").mkdir(parents=True)
    (folder / "buffer_percent").write_text("50\n")
    done = command.run("errors", "--sysfs-root", sysfs.root, "--rasdaemon-db", ras.path)
    assert done.status == (0 if edac else 1)
    assert ["buffer_percent" in each for each in done.messages] == [True]


def test_a_row_that_may_be_a_fatal_error_is_named(sysfs: Sysfs, ras) -> None:
    ras.memory(4)
    ras.memory(1, "Info", "DIMM_B2", driver_detail="APEI location: node:0")
    done = command.run("errors", "--sysfs-root", sysfs.root, "--rasdaemon-db", ras.path)
    assert (done.status, [row["count"] for row in done.result]) == (0, [4])
    assert ["DIMM_B2" in each for each in done.messages] == [True]


def test_machine_without_a_controller_says_blind_and_why(sysfs: Sysfs) -> None:
    assert refusal(sysfs.root).startswith("blind: edac: no memory controller in ")


def test_mistyped_root_is_named(tmp_path: Path) -> None:
    assert refusal(tmp_path / "sis") == f"blind: {tmp_path}/sis is not a directory"


def test_one_bad_file_gives_its_cause_and_no_partial_total(sysfs: Sysfs) -> None:
    sysfs.controller(0, ce=10)
    sysfs.controller(1)
    sysfs.write("mc/mc1/ue_count", "n/a")
    assert refusal(sysfs.root).startswith(
        f"blind: edac: {sysfs.edac}/mc/mc1/ue_count: 'n/a' is not"
    )
