"""Finds the header and the rows in a CSV file that a person may have saved."""

import csv
import itertools
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

from nova_uniserver.exception import BadInput

MAX_BYTES = 100_000_000
#: The most characters in a row, which a quoted cell may spread over several lines.
MAX_ROW = 65_536
MAX_HEADER_LINE = 100
_SEPARATORS = ",;\t|"
# What the error handler "surrogateescape" makes of a byte that is no UTF-8.
_UNDECODED = re.compile("[\udc80-\udcff]")

Row = tuple[int, list[str]]


def rows(path: str | Path, required: Collection[str]) -> Iterator[Row]:
    """Each row with its line number, the header first and in lower case.

    The header is the first line that names all required columns. Every row is
    as wide as the header.
    """
    try:
        with Path(path).open(
            encoding="utf-8-sig", errors="surrogateescape", newline=""
        ) as file:
            yield from _rows(path, _Lines(path, file), required)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None


class _Lines:
    """Reads a file's lines, and never more of one row than it may hold."""

    def __init__(self, path: str | Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._number = self._total = self._in_row = 0
        self._row_start = 1
        self._check_size(os.fstat(file.fileno()).st_size)

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(MAX_ROW + 1):
            self._number += 1
            self._in_row += len(line)
            self._total += len(line)
            if not line.isascii() and _UNDECODED.search(line):
                raise BadInput(
                    f"{self._path}: line {self._number}: not UTF-8 text; save the "
                    "file as CSV UTF-8"
                )
            if self._in_row > MAX_ROW:
                raise BadInput(
                    f"{self._path}: line {self._row_start}: the row is longer than "
                    f"{MAX_ROW:,} characters; check its quotes and line ends"
                )
            # A pipe has no size beforehand.
            self._check_size(self._total)
            yield line

    def end_row(self) -> None:
        self._in_row, self._row_start = 0, self._number + 1

    def _check_size(self, size: int) -> None:
        if size > MAX_BYTES:
            raise BadInput(
                f"{self._path}: larger than the limit of {MAX_BYTES:,} bytes"
            )


def _rows(path: str | Path, text: _Lines, required: Collection[str]) -> Iterator[Row]:
    header_line, separator, header = _find_header(path, text, required)
    yield header_line, header
    width = len(header)
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for row in reader:
            text.end_row()
            cells = [cell.strip() for cell in row]
            if any(cells[width:]):
                raise csv.Error(f"more cells than the header's {width}")
            if _holds_data(cells, header):
                yield line, cells[:width] + [""] * (width - len(cells))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(
            f"{path}: line {line}: {error}; check its quotes and separators"
        ) from None


def _find_header(
    path: str | Path, lines: _Lines, required: Collection[str]
) -> tuple[int, str, list[str]]:
    closest_line, fewest_missing = 1, list(required)
    for line, text in enumerate(itertools.islice(lines, MAX_HEADER_LINE), 1):
        lines.end_row()
        for separator in _SEPARATORS:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
            names = [_name(cell) for cell in cells]
            missing = [name for name in required if name not in names]
            if not missing:
                return line, separator, names
            if len(missing) < len(fewest_missing):
                closest_line, fewest_missing = line, missing
    raise BadInput(
        f"{path}: line {closest_line}: no column named {', '.join(fewest_missing)}; "
        f"expected a header such as {','.join(required)}"
    )


def _name(cell: str) -> str:
    # Files that were joined end to end have a byte-order mark at each header.
    return cell.strip().lstrip("\ufeff#").strip().lower()


def _holds_data(cells: list[str], header: list[str]) -> bool:
    """Whether this is more than an empty row, a comment or the header again."""
    if not any(cells) or (cells[0].startswith("#") and not any(cells[1:])):
        return False
    return _name(cells[0]) != header[0] or [_name(c) for c in cells] != header
