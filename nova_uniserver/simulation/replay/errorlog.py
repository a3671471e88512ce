"""Reads a log of hardware errors: a CSV of host, time, severity and count."""

import collections
import csv
import datetime
import difflib
import functools
import itertools
import os
import re
import statistics
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TextIO, TypeVar

from dateutil import parser  # type: ignore[import-untyped, unused-ignore]

from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component, ErrorCount, Severity

#: All errors of one host at one time.
Entry = tuple[float, tuple[ErrorCount, ...]]
Log = dict[str, list[Entry]]

MAX_YEARS = 40
MAX_COUNT = 10**12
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

_YEAR_10000 = 253_402_300_800
_USE_ISO = "write epoch seconds or ISO 8601, such as 2024-02-01T13:30:00Z"

_SEVERITIES = {
    **{severity.value: severity for severity in Severity},
    "ce": Severity.CORRECTED,
    "correctable": Severity.CORRECTED,
    "ue": Severity.UNCORRECTED,
    "uncorrectable": Severity.UNCORRECTED,
}
_PLAIN = re.compile(r"\+?(?P<whole>\d+)(?:[.,](?P<part>\d*))?")
_GROUPED = re.compile(
    r"\+?(?P<whole>\d{1,3}(?P<mark>[.,'\u2019\s])\d{3}(?:(?P=mark)\d{3})*)"
    r"(?:(?!(?P=mark))[.,](?P<part>\d*))?"
)
_THOUSANDS_OR_DECIMALS = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")
_SCIENTIFIC = re.compile(r"\d+(?:[.,](?P<part>\d*))?[eE](?P<power>[+-]?\d{1,3})")
# Both date parsers would take the minutes of 13.30 for a fraction.
_DOTTED_CLOCK = re.compile(r"\d,?[ T]+\d\d?[.,]\d\d(?!\d)")
# dateutil would read UTC+2 as POSIX does, two hours west.
_UTC_BEFORE_OFFSET = re.compile(r"(?:UTC|GMT)\s*(?=[+-]\d)")

_Value = TypeVar("_Value")


def read(path: str | Path) -> Log:
    """Return each host's entries, oldest first, one for each distinct time.

    Hosts whose names differ only in case are one, under the first spelling.
    """
    try:
        with Path(path).open(
            encoding="utf-8-sig", errors="surrogateescape", newline=""
        ) as file:
            return _read(_Lines(file))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None


def _read(lines: "_Lines") -> Log:
    separator, header = _find_header(lines)
    line = lines.row_start
    lines.end_row()
    spellings: dict[str, str] = {}
    first_lines: dict[float, int] = {}
    totals: dict[str, collections.Counter[tuple[float, Severity]]]
    totals = collections.defaultdict(collections.Counter)
    try:
        _check_header(header)
        for row in _rows(lines, separator, header):
            line = lines.row_start
            host, time = _cell(row, "host", parse_host), _cell(row, "time", parse_time)
            severity = _cell(row, "severity", parse_severity)
            count = _cell(row, "count", parse_count) if "count" in row else 1
            totals[spellings.setdefault(host.casefold(), host)][time, severity] += count
            first_lines.setdefault(time, line)
        if not totals:
            raise ValueError("no rows below the header")
    except csv.Error as error:
        raise BadInput(
            f"line {lines.row_start}: {error}; check its quotes and separators"
        ) from None
    except ValueError as error:
        raise BadInput(f"line {line}: {error}") from None
    _check_times(first_lines)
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


def _entries(totals: Mapping[tuple[float, Severity], int]) -> list[Entry]:
    entries: dict[float, tuple[ErrorCount, ...]] = {}
    for (time, severity), count in sorted(totals.items()):
        # A count of 0 is no error, but shows that the host was watched then.
        errors = (ErrorCount(Component.MEMORY, severity, count),) if count else ()
        entries[time] = entries.get(time, ()) + errors
    return list(entries.items())


class _Lines:
    """Reads a file's lines, and never more of one row than it may hold."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._number = self._total = self._in_row = 0
        self.row_start = 1
        self._check_size(os.fstat(file.fileno()).st_size)

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(MAX_ROW + 1):
            self._number += 1
            self._in_row += len(line)
            self._total += len(line)
            if not line.isascii() and _UNDECODED.search(line):
                raise BadInput(
                    f"line {self._number}: not UTF-8 text; save the file as CSV UTF-8"
                )
            if self._in_row > MAX_ROW:
                raise BadInput(
                    f"line {self.row_start}: the row is longer than "
                    f"{MAX_ROW:,} characters; check its quotes and line ends"
                )
            # A pipe has no size beforehand.
            self._check_size(self._total)
            yield line

    def end_row(self) -> None:
        self._in_row, self.row_start = 0, self._number + 1

    def _check_size(self, size: int) -> None:
        if size > MAX_BYTES:
            raise BadInput(f"larger than the limit of {MAX_BYTES:,} bytes")


def _rows(text: _Lines, separator: str, header: list[str]) -> Iterator[dict[str, str]]:
    """Yield each row that holds data, by column. A short row gets empty cells."""
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    for row in reader:
        values = [cell.strip() for cell in row]
        if any(values[len(header) :]):
            raise csv.Error(f"more cells than the header's {len(header)}")
        if _holds_data(values, header):
            yield dict(zip(header, values + [""] * len(header), strict=False))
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


def parse_host(text: str) -> str:
    if text.startswith("#") or not text.isprintable():
        raise ValueError("is not the name of a host")
    return unicodedata.normalize("NFC", text)


def parse_severity(text: str) -> Severity:
    try:
        return _SEVERITIES[text.lower()]
    except KeyError:
        raise ValueError(f"is not one of {', '.join(Severity)}") from None


def parse_count(text: str) -> int:
    number = _number(text)
    if number is None or not number.is_integer() or number > MAX_COUNT:
        raise ValueError(f"is not a whole number from 0 to {MAX_COUNT:,}")
    return int(number)


@functools.lru_cache(maxsize=1024)
def parse_time(text: str) -> float:
    """Return epoch seconds. A date without a zone is in UTC."""
    number = _number(text)
    if number is None:
        moment = _date(text)
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    if number >= _YEAR_10000:
        raise ValueError(f"is too large for seconds; {_USE_ISO}")
    return number


def _number(text: str) -> float | None:
    if match := _SCIENTIFIC.fullmatch(text):
        if len(match["part"] or "") >= int(match["power"]):
            # Every digit down to the units is there.
            return float(text.replace(",", "."))
        raise ValueError(
            "is in scientific notation, which has lost digits; "
            "format the column as a plain number and save it again"
        )
    if _THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise ValueError("may have thousands or decimals; write the digits alone")
    if match := _PLAIN.fullmatch(text) or _GROUPED.fullmatch(text):
        whole = re.sub(r"\D", "", match["whole"])
        return float(f"{whole}.{match['part'] or 0}")
    return None


def _date(text: str) -> datetime.datetime:
    text = " ".join(text.upper().replace(".M.", "M").split())
    text = _UTC_BEFORE_OFFSET.sub("", text)
    if _DOTTED_CLOCK.search(text):
        raise ValueError(f"has no colon in its time of day; {_USE_ISO}")
    try:
        return datetime.datetime.fromisoformat(text)
    except ValueError:
        readings = _readings(text)
    if len(readings) > 1:
        raise ValueError(f"is ambiguous or incomplete; {_USE_ISO}")
    return readings.pop()


def _readings(text: str) -> set[datetime.datetime]:
    """Return every moment that the text could mean.

    dateutil guesses the order of the fields and fills in missing ones, so it is
    called with each order and with two different fillings.
    """
    orders = [(False, True)]
    if not re.match(r"\d{4}\D", text):
        orders = [(False, False), (True, False), (False, True)]
    fillings = (datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 2))
    try:
        return {
            parser.parse(
                text, default=filling, dayfirst=day, yearfirst=year, tzinfos=_zone
            )
            for (day, year), filling in itertools.product(orders, fillings)
        }
    except LookupError:
        raise ValueError(f"names a time zone, not its offset; {_USE_ISO}") from None
    except (ValueError, ArithmeticError):
        raise ValueError(f"is not a date; {_USE_ISO}") from None


def _zone(name: str | None, offset: int | None) -> datetime.tzinfo | None:
    if offset is not None:
        return datetime.timezone(datetime.timedelta(seconds=offset))
    if name:
        # CST, IST and many more stand for several zones.
        raise LookupError(name)
    return None
