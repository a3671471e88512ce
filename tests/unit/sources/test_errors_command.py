import json
import subprocess
import sys
from pathlib import Path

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
    assert json.loads(result.stdout) == [
        {"source": "edac", "component": component, "severity": severity, "count": count}
        for component, severity, count in [
            ("memory", "corrected", 15),
            ("memory", "uncorrected", 1),
            ("cpu", "corrected", 4),
            ("cpu", "uncorrected", 0),
        ]
    ]


def test_machine_without_a_controller_says_blind_and_why(sysfs: Sysfs) -> None:
    assert refusal(sysfs.root).startswith("blind: edac: no memory controller in ")


def test_mistyped_root_is_named(tmp_path: Path) -> None:
    assert refusal(tmp_path / "sis") == f"blind: {tmp_path}/sis is not a directory"


def test_one_bad_file_gives_its_cause_and_no_partial_total(sysfs: Sysfs) -> None:
    sysfs.controller(0, ce=10)
    sysfs.controller(1)
    sysfs.write("mc/mc1/ue_count", "n/a")
    assert refusal(sysfs.root).startswith(f"{sysfs.edac}/mc/mc1/ue_count: 'n/a' is not")
