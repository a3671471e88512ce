"""Names that others have chosen stay text in each format."""

import csv
import io
import subprocess
import sys

import pytest

from nova_uniserver.cli import local
from tests import command
from tests.unit.sources.ras import Ras

NAMES = ["=1+1", "@SUM(A1)", 'a,"b"', "\x1b[2J\nnext", "$(touch x) `touch x` \\", "né"]


@pytest.fixture
def errors(tmp_path):
    ras = Ras(tmp_path / "ras.db")
    for name in NAMES:
        ras.memory(label=name)
    words = ("errors", "--sysfs-root", tmp_path, "--rasdaemon-db", ras.path)
    return lambda form: command.run(*words, form=form)


def test_json_is_exact(errors):
    assert [row["part"] for row in errors("json").result] == NAMES


def test_csv_holds_no_formula(errors):
    # That is cliff's dialect.
    rows = csv.DictReader(io.StringIO(errors("csv").stdout), escapechar="\\")
    parts = [row["part"] for row in rows]
    assert parts == ["'=1+1", "'@SUM(A1)", NAMES[2], r"\x1b[2J\nnext", *NAMES[4:]]


@pytest.mark.parametrize(("form", "frame"), [("table", 4), ("value", 0)])
def test_a_terminal_gets_one_harmless_line_for_each(errors, form, frame):
    lines = errors(form).stdout.splitlines()
    assert len(lines) == len(NAMES) + frame
    assert all(map(str.isprintable, lines))


def test_the_shell_format_runs_nothing(tmp_path, monkeypatch):
    name = NAMES[4] + '"; touch x; "'
    monkeypatch.setattr(
        local.HostCommand, "request", lambda *args, **more: {"part": name}
    )
    script = command.run("explain", form="shell").stdout + 'printf %s "$part"'
    shown = subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True)
    assert (shown.stdout.decode(), list(tmp_path.iterdir())) == (name, [])


def test_the_help_loads_nothing_slow():
    script = (
        "import sys; from nova_uniserver.cli.app import App; App().run(['help']); "
        "print(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    )
    assert "host plan" in done.stdout
    slow = {"nova", "openstack", "keystoneauth1", "oslo_log", "numpy", "matplotlib"}
    assert not slow & set(done.stdout.splitlines()[-1].split())
