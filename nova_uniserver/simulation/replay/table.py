"""Finds the header and the rows in a CSV file that a person may have saved."""

import csv
import io
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from nova_uniserver.exception import BadInput

MAX_BYTES = 100_000_000
MAX_HEADER_LINE = 100
_SEPARATORS = ",;\t|"

Row = tuple[int, list[str]]


def rows(path: str | Path, required: Collection[str]) -> Iterator[Row]:
    """Each row with its line number, the header first and in lower case.

    The header is the first line that names all required columns. Every row is
    as wide as the header.
    """
    text = io.StringIO(_text(path), newline="")
    header_line, separator, header = _find_header(path, text, required)
    yield header_line, header
    width = len(header)
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for row in reader:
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


def _text(path: str | Path) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path}: larger than the limit of {MAX_BYTES:,} bytes")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise BadInput(
            f"{path}: line {line}: not UTF-8 text; save the file as CSV UTF-8"
        ) from None


def _find_header(
    path: str | Path, lines: Iterator[str], required: Collection[str]
) -> tuple[int, str, list[str]]:
    closest_line, fewest_missing = 1, list(required)
    for line, text in enumerate(itertools.islice(lines, MAX_HEADER_LINE), 1):
        for separator in _SEPARATORS:
            cells = next(
                csv.reader(
                    [text[: csv.field_size_limit()]],
                    delimiter=separator,
                    skipinitialspace=True,
                )
            )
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
