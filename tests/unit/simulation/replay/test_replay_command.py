import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from tests import command

START = 1_700_000_000
LAUNCHER = "import sys; from nova_uniserver.cmd.cli import main; sys.exit(main())"


def replay(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", LAUNCHER, "replay", "-f", "json", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture
def log(tmp_path: Path) -> Path:
    path = tmp_path / "log.csv"
    path.write_text(
        "host,time,severity,count\n"
        "a,2024-02-01T00:00:00Z,corrected,100\n"
        "a,2024-02-01T02:00:00Z,uncorrected,1\n"
        "b,2024-02-01T01:00:00Z,corrected,1\n"
    )
    return path


def test_the_result_goes_to_standard_output_and_progress_does_not(log: Path) -> None:
    result = replay(log)
    assert result.returncode == 0
    assert {
        "predictor": "trend",
        "failures": 1,
        "caught": 1,
        "alarms": 1,
        "flagged_share": 0.5,
        "median_lead_s": 7200,
        "avoided": 0,
        "on_suspect": 0,
        "default": False,
    } in json.loads(result.stdout)
    assert "trend: scored 2 of 2 hosts" in result.stderr


def test_a_higher_threshold_in_a_config_file_loses_the_catch(log: Path) -> None:
    config = log.with_name("nova.conf")
    config.write_text("[uniserver]\nunreliable_threshold = 0.9\n")
    rows = json.loads(replay(log, "--config-file", config).stdout)
    (row,) = (row for row in rows if row["predictor"] == "trend")
    assert (row["caught"], row["median_lead_s"]) == (0, None)


def default_row(path: Path, rows: list[str], *more: str | Path) -> dict[str, Any]:
    path.write_text("\n".join(["host,time,severity,part,bank,row,column", *rows]))
    result = command.run("replay", path, *more).result
    (row,) = (each for each in result if each["default"] is True)
    return dict(row)


def test_one_stuck_cell_never_drains_its_host(log: Path) -> None:
    times = (START + 86400 * n // 50 for n in range(50 * 183))
    row = default_row(log, [f"a,{time},corrected,A1,0,7,9" for time in times])
    assert (row["alarms"], row["flagged_share"]) == (0, 0)


def test_sixty_cells_of_one_dimm_in_three_hours_drain_their_host(log: Path) -> None:
    rows = [f"a,{START + 180 * n},corrected,A1,{n % 4},{n},{n}" for n in range(60)]
    assert default_row(log, rows)["alarms"] == 1


def test_a_failure_in_a_retired_row_is_avoided_and_the_next_is_on_a_suspect(
    log: Path,
) -> None:
    days = {0: "ce,A1,0,7,1", 1: "ce,A1,0,7,2", 9: "fatal,A1,0,7,3", 40: "ue,A1,0,8,1"}
    row = default_row(log, [f"a,{START + 86400 * d},{x}" for d, x in days.items()])
    counts = [row[name] for name in ("failures", "caught", "avoided", "on_suspect")]
    assert counts == [2, 0, 1, 1]


def test_a_bad_row_gets_one_line_and_no_result(log: Path) -> None:
    log.write_text(log.read_text() + "b,01/02/2024,corrected,1\n")
    result = replay(log)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"{log}: line 5: time '01/02/2024' is ambiguous")


@pytest.mark.parametrize(
    ("more", "words"), [([], "Failures caught, of 1"), (["--host", "A"], "Unavailable")]
)
def test_a_plot_shows_each_predictor(log: Path, more: list[str], words: str) -> None:
    picture = log.with_name("plot.svg")
    rows = command.run("replay", log, "--plot", picture, *more).result
    assert [row["predictor"] for row in rows] == [
        "bucket",
        "flipflop",
        "spread",
        "trend",
    ]
    for text in (words, "bucket", "flipflop", "spread", "trend"):
        assert f"<!-- {text} -->" in picture.read_text()


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--host", "a"], "--host needs --plot"),
        (["--plot", "x.doc"], "does not end in .png"),
        (["--plot", "/nonexistent/x.png"], "is not a directory"),
        (["--plot", "x.png", "--host", "aa"], "did you mean 'a'"),
    ],
)
def test_a_plot_that_cannot_be_drawn_says_why(
    log: Path, more: list[str], cause: str
) -> None:
    (line,) = command.run("replay", log, *more).messages
    assert cause in line
