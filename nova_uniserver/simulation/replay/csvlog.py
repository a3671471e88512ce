"""Reads a CSV file with the errors of any number of hosts."""

import collections
import csv
import difflib
import io
import itertools
import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import TextIO, TypeVar

from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component, ErrorCount, Place, Severity
from nova_uniserver.simulation.replay import values
from nova_uniserver.simulation.replay.records import MAX_YEARS, Record, Say

MAX_BYTES = 100_000_000
#: The most characters in a row, which a quoted cell may spread over several lines.
MAX_ROW = 65_536
MAX_HEADER_LINE = 100
_SEPARATORS = ",;\t|"
# What the error handler "surrogateescape" makes of a byte that is no UTF-8.
_UNDECODED = re.compile("[\udc80-\udcff]")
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

_LABELS = ("part", "bank")
_POSITIONS = ("row", "column", "address")

_Value = TypeVar("_Value")
#: A row's host, time, severity, and its cells in the columns of the place.
_Key = tuple[str, float, Severity, tuple[str, ...]]


def has_header(head: str) -> bool:
    """Return whether a file that begins with this text is a CSV log."""
    try:
        _find_header(_Lines(io.StringIO(head, newline="")))
    except (BadInput, csv.Error):
        return False
    return True


def read(file: TextIO, say: Say) -> list[Record]:
    """Return a record for each distinct row. The file keeps its line ends."""
    lines = _Lines(file)
    separator, header = _find_header(lines)
    line = lines.row_start
    lines.end_row()
    places = [name for name in (*_LABELS, *_POSITIONS) if name in header]
    first_lines: dict[float, int] = {}
    unusable = {
        name: f"line {line}: more than one column is named {name}"
        for name in places
        if header.count(name) > 1
    }
    totals = collections.Counter[_Key]()
    try:
        _check_header(header)
        for row in _rows(lines, separator, header):
            line = lines.row_start
            host = _cell(row, "host", values.parse_host)
            time = _cell(row, "time", values.parse_time)
            severity = _cell(row, "severity", values.parse_severity)
            count = _cell(row, "count", values.parse_count) if "count" in row else 1
            totals[host, time, severity, tuple(row[name] for name in places)] += count
            first_lines.setdefault(time, line)
            for name in _POSITIONS:
                if row.get(name) and name not in unusable:
                    try:
                        _cell(row, name, values.parse_position)
                    except ValueError as error:
                        unusable[name] = f"line {line}: {error}"
        if not totals:
            raise ValueError("no rows below the header")
    except csv.Error as error:
        raise BadInput(
            f"line {lines.row_start}: {error}; check its quotes and separators"
        ) from None
    except ValueError as error:
        raise BadInput(f"line {line}: {error}") from None
    _check_times(first_lines)
    # Such a column may hold something else, such as an IP address or a row of racks.
    for name, cause in unusable.items():
        say(f"{cause}; the column {name} is ignored")
    records = []
    for (host, time, severity, cells), count in totals.items():
        known = {n: c for n, c in zip(places, cells, strict=True) if n not in unusable}
        # A count of 0 is no error, but shows that the host was watched then.
        error_count = _error(severity, count, known) if count else None
        records.append(Record(host, time, error_count))
    return records


def _error(severity: Severity, count: int, cells: Mapping[str, str]) -> ErrorCount:
    part, bank = (values.parse_label(cells.get(name, "")) for name in _LABELS)
    positions = (values.parse_position(cells.get(name, "")) for name in _POSITIONS)
    place = Place(bank, *positions)
    return ErrorCount(
        Component.MEMORY, severity, count, part, None if place == Place() else place
    )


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


def _cell(row: Mapping[str, str], name: str, parse: Callable[[str], _Value]) -> _Value:
    """Parse one cell of a row. A ValueError says what is wrong with the cell."""
    if not (text := row[name]):
        raise ValueError(f"{name} is empty")
    try:
        return parse(text)
    except ValueError as error:
        raise ValueError(f"{name} {text[:40]!r} {error}") from None


def _check_times(first_lines: Mapping[float, int]) -> None:
    """Refuse times that can be read one by one but make no sense together."""
    first, last = min(first_lines), max(first_lines)
    if last - first > MAX_YEARS * 365.25 * 86400:
        middle = statistics.median(first_lines)
        stray, other = (
            (first, last) if middle - first > last - middle else (last, first)
        )
        raise BadInput(
            f"line {first_lines[stray]}: time is more than {MAX_YEARS} years "
            f"from that on line {first_lines[other]}, the most that a log may span"
        )
    for kind, (low, high) in _DATES_AS_NUMBERS.items():
        if low <= first and last <= high:
            raise BadInput(
                f"line {first_lines[first]}: the times look like {kind}, not "
                "epoch seconds; write them as ISO 8601, such as 2024-02-01T13:30:00Z"
            )


class _Lines:
    """Reads a file's lines, and never more of one row than it may hold."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._number = self._in_row = 0
        self.row_start = 1

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(MAX_ROW + 1):
            self._number += 1
            self._in_row += len(line)
            if not line.isascii() and _UNDECODED.search(line):
                raise BadInput(
                    f"line {self._number}: not UTF-8 text; save the file as CSV UTF-8"
                )
            if self._in_row > MAX_ROW:
                raise BadInput(
                    f"line {self.row_start}: the row is longer than "
                    f"{MAX_ROW:,} characters; check its quotes and line ends"
                )
            yield line

    def end_row(self) -> None:
        self._in_row, self.row_start = 0, self._number + 1


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise BadInput(f"larger than the limit of {MAX_BYTES:,} bytes")


def _rows(text: _Lines, separator: str, header: list[str]) -> Iterator[dict[str, str]]:
    """Yield each row that holds data, by column. A short row gets empty cells."""
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells[len(header) :]):
            raise csv.Error(f"more cells than the header's {len(header)}")
        if _holds_data(cells, header):
            yield dict(zip(header, cells + [""] * len(header), strict=False))
        text.end_row()


def _find_header(lines: _Lines) -> tuple[str, list[str]]:
    """Return the separator and names of the first line with the required columns."""
    closest_line, fewest_missing = 1, list(_REQUIRED)
    for text in itertools.islice(lines, MAX_HEADER_LINE):
        for separator in _SEPARATORS:
            row = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
            names = [_name(cell) for cell in row]
            missing = [name for name in _REQUIRED if name not in names]
            if not missing:
                return separator, names
            if len(missing) < len(fewest_missing):
                closest_line, fewest_missing = lines.row_start, missing
        lines.end_row()
    raise BadInput(
        f"line {closest_line}: no column named {', '.join(fewest_missing)}; "
        f"expected a header such as {','.join(_REQUIRED)}"
    )


def _name(cell: str) -> str:
    # Files that were joined end to end have a byte-order mark at each header.
    return cell.strip().lstrip("\ufeff#").strip().lower()


def _holds_data(row: list[str], header: list[str]) -> bool:
    """Return whether this is more than an empty row, a comment or the header again."""
    if not any(row) or (row[0].startswith("#") and not any(row[1:])):
        return False
    return _name(row[0]) != header[0] or [_name(cell) for cell in row] != header
