"""The injector's file of values."""

import array
import hashlib
import io
import re
import reprlib
import stat
from collections.abc import Iterator
from pathlib import Path

from nova_uniserver.exception import BadInput

MAX_BYTES = 32 * 2**20
MAX_LINES = 1_000_000
MAX_LINE = 65_536

# Narrower than float(), which reads "0_1" as 1.
_NUMBER = re.compile(r"[-+]?([0-9]++(\.[0-9]*+)?|\.[0-9]++)([eE][-+]?[0-9]++)?")
# Such as #DIV/0!, which is a lost value and only looks like a comment.
_FAILED_CELL = re.compile(r"#(N/A|[A-Z/0]++[!?])")
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")
# What a spreadsheet leaves around the only cell of a row.
_BEFORE = ' \t\N{NO-BREAK SPACE}"'
_AFTER = _BEFORE + ",;"


class ValuesFile:
    """The values as of the last refresh. Raises BadInput for a bad file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._content_hash = b""
        self.values = array.array("d")
        self.digest = ""
        self.refresh()

    def refresh(self) -> None:
        # The content is compared, since two writes can share one timestamp.
        content = _read(self._path)
        content_hash = hashlib.sha256(content).digest()
        if content_hash != self._content_hash:
            self.values = _parse(self._path, content)
            self.digest = _digest(self.values)
            self._content_hash = content_hash

    def starts_with(self, length: int, digest: str) -> bool:
        """Return whether the file still begins with the values that it once held."""
        return digest == self.digest or digest == _digest(self.values[:length])


def _digest(values: "array.array[float]") -> str:
    return hashlib.sha256(values).hexdigest()[:32]


def _read(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadInput(f"{path}: is not a regular file")
        if status.st_size > MAX_BYTES:
            raise BadInput(f"{path}: is over the limit of {MAX_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None


def _lines(path: Path, content: bytes) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, one at a time, to keep the memory small."""
    file = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", "surrogateescape")
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if number > MAX_LINES:
            raise BadInput(f"{path}: is over the limit of {MAX_LINES:,} lines")
        if len(line := line.removesuffix("\n")) > MAX_LINE:
            raise BadInput(
                f"{path}: line {number}: is over the limit of {MAX_LINE:,} characters"
            )
        if not line.isascii() and _NOT_UTF_8.search(line):
            raise BadInput(f"{path}: line {number}: is not UTF-8 text")
        yield number, line


def _parse(path: Path, content: bytes) -> "array.array[float]":
    values = array.array("d")
    for number, line in _lines(path, content):
        text = line.lstrip(_BEFORE).rstrip(_AFTER)
        try:
            if (value := _value(text)) is not None:
                values.append(value)
        except ValueError as error:
            raise BadInput(
                f"{path}: line {number}: {reprlib.repr(text)} {error}"
            ) from None
    return values


def _value(line: str) -> float | None:
    if _FAILED_CELL.fullmatch(line):
        raise ValueError("is a spreadsheet's error, not a number")
    if not (text := line.partition("#")[0].rstrip(_AFTER)):
        return None
    if not _NUMBER.fullmatch(text):
        raise ValueError(
            "is not a number; write one value such as 0.25 on each line, with a "
            "decimal point, and start any other line with #"
        )
    if not 0 <= (value := float(text)) <= 1:
        raise ValueError("is not between 0 and 1")
    return value
