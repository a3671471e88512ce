"""Reads a log of hardware errors: a CSV of host, time, severity and count."""

import collections
import difflib
import re
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.simulation.replay import cells, table

#: All errors of one host at one time.
Entry = tuple[float, tuple[ErrorCount, ...]]
Log = dict[str, list[Entry]]

MAX_YEARS = 40
_REQUIRED = ("host", "time", "severity")
_COUNT_IN_OTHER_WORDS = re.compile(
    r"(.*[^a-z])?(error)?(counts?|cnt)([^a-z].*)?|((num|number|no|n)\b.*|num_|n_)?errors"
    r"|n|qty|quantity"
)
# As epoch seconds these would be a few days of 1970, or millennia ahead.
_DATES_AS_NUMBERS = {
    "a spreadsheet's day numbers": (30_000, 70_000),
    "dates without hyphens": (1970_01_01, 2100_01_01),
    "dates and times without punctuation": (1970_01_01_0000, 2100_01_01_0000),
}

_Value = TypeVar("_Value")


def read(path: str | Path) -> Log:
    """Each host's entries, oldest first, one for each distinct time.

    Hosts whose names differ only in case are one, under the first spelling.
    """
    rows = table.rows(path, _REQUIRED)
    line, header = next(rows)
    spellings: dict[str, str] = {}
    first_lines: dict[float, int] = {}
    totals: dict[str, collections.Counter[tuple[float, Severity]]]
    totals = collections.defaultdict(collections.Counter)
    try:
        _check_header(header)
        for line, row in rows:
            host, time, severity, count = _parse(dict(zip(header, row, strict=True)))
            totals[spellings.setdefault(host.casefold(), host)][time, severity] += count
            first_lines.setdefault(time, line)
        if not totals:
            raise ValueError("no rows below the header")
    except ValueError as error:
        raise BadInput(f"{path}: line {line}: {error}") from None
    _check_times(path, first_lines)
    return {host: _entries(totals.pop(host)) for host in sorted(totals)}


def _check_header(header: list[str]) -> None:
    for name in (*_REQUIRED, "count"):
        if header.count(name) > 1:
            raise ValueError(f"more than one column is named {name}")
    if "count" in header:
        return
    # Ignoring such a column would quietly count each row as one error.
    for name in header:
        misspelt = len(name) <= 5 and difflib.get_close_matches(name, ["count"], 1, 0.8)
        if misspelt or _COUNT_IN_OTHER_WORDS.fullmatch(name):
            raise ValueError(
                f"column {name[:40]!r} may hold counts; name it count, or remove it"
            )


def _parse(row: Mapping[str, str]) -> tuple[str, float, Severity, int]:
    return (
        _cell(row, "host", cells.host),
        _cell(row, "time", cells.time),
        _cell(row, "severity", cells.severity),
        _cell(row, "count", cells.count) if "count" in row else 1,
    )


def _cell(row: Mapping[str, str], name: str, parse: Callable[[str], _Value]) -> _Value:
    text = row[name]
    if not text:
        raise ValueError(f"{name} is empty")
    try:
        return parse(text)
    except ValueError as error:
        raise ValueError(f"{name} {text[:40]!r} {error}") from None


def _check_times(path: str | Path, first_lines: Mapping[float, int]) -> None:
    """Refuse times that can be read one by one but make no sense together."""
    first, last = min(first_lines), max(first_lines)
    if last - first > MAX_YEARS * 365.25 * 86400:
        middle = statistics.median(first_lines)
        stray, other = (
            (first, last) if middle - first > last - middle else (last, first)
        )
        raise BadInput(
            f"{path}: line {first_lines[stray]}: time is more than {MAX_YEARS} years "
            f"from that on line {first_lines[other]}, the most that a log may span"
        )
    for kind, (low, high) in _DATES_AS_NUMBERS.items():
        if low <= first and last <= high:
            raise BadInput(
                f"{path}: line {first_lines[first]}: the times look like {kind}, not "
                "epoch seconds; write them as ISO 8601, such as 2024-02-01T13:30:00Z"
            )


def _entries(totals: Mapping[tuple[float, Severity], int]) -> list[Entry]:
    entries: dict[float, tuple[ErrorCount, ...]] = {}
    for (time, severity), count in sorted(totals.items()):
        # A count of 0 is no error, but shows that the host was watched then.
        errors = (ErrorCount(Component.MEMORY, severity, count),) if count else ()
        entries[time] = entries.get(time, ()) + errors
    return list(entries.items())
