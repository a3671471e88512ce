"""What a user installs is complete, and holds nothing else."""

import collections
import configparser
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# Launchers choose Nova's concurrency at import, so each needs its own process.
LOAD = """
import importlib.metadata, sys
points = importlib.metadata.distribution("nova-uniserver").entry_points
for group, name in (each.split(":") for each in sys.argv[1:]):
    (point,) = points.select(group=group, name=name)
    loaded = point.load()
    assert point.attr is None or callable(loaded)
print(*sys.modules)
"""


def declared_entry_points():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return [
        (group, *(part.strip() for part in line.split("=")))
        for group, lines in setup["options.entry_points"].items()
        for line in lines.strip().splitlines()
    ]


def python(*arguments, cwd):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def batches():
    """Each launcher alone, and all other entry points together."""
    found = collections.defaultdict(list)
    for group, name, target in declared_entry_points():
        found[name if group == "console_scripts" else "plug-ins"].append(
            (group, name, target)
        )
    return [pytest.param(points, id=name) for name, points in found.items()]


@pytest.mark.parametrize("points", batches())
def test_the_entry_points_load_without_scipy(tmp_path, points):
    names = (f"{group}:{name}" for group, name, _ in points)
    modules = set(python("-c", LOAD, *names, cwd=tmp_path).split())

    assert {target.partition(":")[0] for *_, target in points} <= modules
    assert not {"scipy", "simpy"} & modules


@pytest.mark.parametrize(
    ("missing", "words"),
    [
        ("numpy", ["simulate", "--scenario=report"]),
        ("scipy", ["simulate", "--scenario=report"]),
        ("simpy", ["simulate", "--scenario=report"]),
        ("dateutil", ["replay", "errors.csv"]),
    ],
)
def test_a_command_names_the_extra_that_it_lacks(tmp_path, missing, words):
    script = (
        f"import sys; sys.modules[{missing!r}] = None\n"
        "from nova_uniserver.cmd.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.endswith(f"{missing}: pip install 'nova-uniserver[{words[0]}]'")
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert missing in setup["options.extras_require"][words[0]]
    assert missing not in setup["options"]["install_requires"]


def test_the_wheel_holds_the_package_and_nothing_else(tmp_path):
    # A copy keeps the build's leftovers out of the checkout, and stale ones out
    # of the wheel.
    source = tmp_path / "source"
    leftovers = (".*", "__pycache__", "*.egg-info", "build", "_build", "dist", "cover")
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(*leftovers))
    package = {
        path.relative_to(source).as_posix()
        for path in (source / "nova_uniserver").rglob("*")
        if path.is_file()
    }

    # This makes the wheel from the source archive, and so tests both.
    python("-m", "build", "--no-isolation", f"--outdir={tmp_path}", cwd=source)

    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        shipped = {name.partition("/")[2] for name in archive.getnames()}
    assert {str(p.relative_to(source)) for p in source.glob("etc/**/*")} <= shipped

    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    metadata = {name for name in names if ".dist-info/" in name}
    assert names - metadata == package
    assert "nova_uniserver/py.typed" in names
    assert {"LICENSE", "entry_points.txt"} <= {Path(name).name for name in metadata}
