import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.functional import releases

PROGRAM = Path(sys.executable).with_name("nova-uniserver")


def demo(directory, *arguments):
    command = [PROGRAM, "demo", "-f", "json", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def assert_rescued(result, failing):
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)
    assert list(rows[0]) == [
        "server",
        "priority",
        "first_host",
        "host",
        "status",
        "outcome",
    ]
    started_there = [row for row in rows if row["first_host"] == failing]
    assert {row["priority"] for row in started_there} == {0, 1, 2, 3}
    for row in started_there:
        high = row["priority"] >= 2
        assert (row["host"] != failing, row["outcome"] == "migrated") == (high, high)
    assert {row["status"] for row in rows} == {"ACTIVE"}
    assert f"Host {failing} is Unreliable, because" in result.stderr
    (victim,) = (row for row in rows if "evicted" in row["outcome"])
    assert (victim["priority"], victim["outcome"]) == (0, "evicted, restored")
    assert victim["first_host"] != victim["host"] == failing
    assert result.stderr.index(" shelves ") < result.stderr.index(" unshelves ")
    dead = [row for row in rows if row["first_host"] == "compute-4"]
    assert [row["outcome"] for row in dead] == ["evacuated"] * 2
    assert "compute-4" not in {row["host"] for row in rows}
    story = [
        "dies without",
        "it is off",
        "evacuates server 'shop'",
        "evacuates server 'report'",
    ]
    assert sorted(story, key=result.stderr.index) == story


@releases.PLACEMENT
def test_the_injector_fails_a_host(tmp_path):
    assert_rescued(demo(tmp_path), "compute-1")


@releases.PLACEMENT
def test_a_log_fails_a_host(tmp_path):
    (tmp_path / "log.csv").write_text(
        "host,time,severity,count,address\n"
        # One stuck cell is no alarm, however many errors it has.
        "rack4-07,2024-03-01T10:00:00Z,corrected,500,0x12345000\n"
        "other,2024-03-02T10:00:00Z,uncorrected,1\n"
        "rack4-07,2024-05-01T10:00:00Z,corrected,80\n"
        "rack4-07,2024-05-01T19:00:00Z,uncorrected,1\n"
    )
    result = demo(tmp_path, "--errors", "log.csv", "--host", "rack4-07")
    assert_rescued(result, "rack4-07")
    assert "2024-05-01 10:00 UTC" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--host", "x"], "go together"),
        (["--errors", "absent.csv", "--host", "x"], "absent.csv"),
        (["--errors", "log.csv", "--host", "node2"], "did you mean 'node1'"),
    ],
)
def test_bad_arguments_get_one_line(tmp_path, arguments, cause):
    (tmp_path / "log.csv").write_text(
        "host,time,severity\nnode1,1700000000,corrected\n"
    )
    result = demo(tmp_path, *arguments)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in line
