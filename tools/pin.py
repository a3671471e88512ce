#!/usr/bin/env python3
"""Resolves each requirements/SET.in into the exact versions in SET.txt.

Pinned versions are kept, so adding a requirement changes nothing else. To move
one, delete its lines from the pins first.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "requirements"
# Every other set lists only what it adds to this one.
BASE = FOLDER / "demo.in"


def resolve(sets: Iterable[Path], keep: Iterable[str]) -> set[str]:
    """What pip would install for these sets, as name==version."""
    with tempfile.TemporaryDirectory() as scratch:
        constraints, report = Path(scratch, "keep.txt"), Path(scratch, "report.json")
        constraints.write_text("\n".join(keep))
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run"]
        command += ["--ignore-installed", f"--report={report}", f"-c{constraints}"]
        command += [f"-r{path}" for path in sets]
        if subprocess.run(command, cwd=ROOT, check=False).returncode:
            sys.exit("pin.py: pip could not resolve the requirements; nothing changed")
        chosen = json.loads(report.read_text())["install"]
    return {
        re.sub(r"[-_.]+", "-", each["metadata"]["name"]).lower()
        + f"=={each['metadata']['version']}"
        for each in chosen
        if not each["is_direct"]
    }


def current() -> set[str]:
    texts = (path.read_text() for path in FOLDER.glob("*.txt"))
    return {pin for text in texts for pin in re.findall(r"(?m)^\S+==\S+", text)}


def write(source: Path, pins: set[str]) -> None:
    lines = [f"# Made from {source.name} by tools/pin.py."]
    if source != BASE:
        lines.append(f"-r {BASE.stem}.txt")
    lines += sorted(pins, key=lambda pin: pin.partition("==")[0])
    source.with_suffix(".txt").write_text("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upgrade", action="store_true", help="move every version")
    keep = set() if parser.parse_args().upgrade else current()
    sources = sorted(FOLDER.glob("*.in"))
    # The sets share one environment, so their versions are chosen together.
    versions = resolve(sources, keep)
    base = resolve([BASE], versions)
    added = {
        source: resolve([BASE, source], versions) - base
        for source in sources
        if source != BASE
    }
    for source, pins in {BASE: base, **added}.items():
        write(source, pins)


if __name__ == "__main__":
    main()
