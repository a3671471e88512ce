"""Tells from EDAC's finer counters which DIMMs a controller's errors are on.

The controller's own count is the authority. These only give it names.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from nova_uniserver.sources import sysfs
from nova_uniserver.sources.base import SourceError


def counts(counter: Path) -> dict[str, int]:
    """By label, for a controller's ce_count or ue_count. Zeros are left out."""
    found: dict[str, int] = {}
    for file, label_file, place in _files(counter.parent, counter.name):
        with contextlib.suppress(SourceError):
            if count := sysfs.counter(file):
                # The ranks of one DIMM share its label.
                label = _label(label_file) or f"{counter.parent.name}/{place}"
                found[label] = found.get(label, 0) + count
    return found


def share_out(
    total: int, before: Mapping[str, int], now: Mapping[str, int]
) -> dict[str, int]:
    """The total, by label. What no DIMM accounts for is under the empty one."""
    shares = {}
    for label, count in now.items():
        if (share := min(total, count - before.get(label, 0))) > 0:
            shares[label], total = share, total - share
    return shares | {"": total} if total or not shares else shares


def _files(controller: Path, name: str) -> Iterator[tuple[Path, Path | None, str]]:
    """Kernels that have both layouts count each error in both."""
    folders = sysfs.entries(controller)
    dimms = [each for each in folders if re.fullmatch(r"(dimm|rank)\d+", each.name)]
    if dimms := [each for each in dimms if (each / f"dimm_{name}").exists()]:
        for each in dimms:
            yield each / f"dimm_{name}", each / "dimm_label", each.name
        return
    for row in (each for each in folders if re.fullmatch(r"csrow\d+", each.name)):
        if name == "ue_count":
            yield row / name, None, row.name
        for file in sysfs.entries(row):
            if channel := re.fullmatch(rf"(ch\d+)_{name}", file.name):
                label = row / f"{channel[1]}_dimm_label"
                yield file, label, f"{row.name}/{channel[1]}"


def _label(file: Path | None) -> str:
    with contextlib.suppress(SourceError):
        return sysfs.text(file) if file else ""
    return ""
