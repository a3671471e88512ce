"""Reads the small files and the folders of sysfs."""

import os
import re
import reprlib
from collections.abc import Collection
from pathlib import Path

from nova_uniserver.sources.base import SourceError

# No sysfs file is longer than a page.
_MAX_BYTES = 4096


def entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SourceError(f"{folder}: cannot be read: {error.strerror}") from None


def snapshot(folder: Path, names: Collection[str]) -> dict[str, bytes | int | None]:
    """Return the bytes or the errno of these files in each of the folder's entries.

    It is a cheap way to see that nothing has changed.
    """
    found: dict[str, bytes | int | None] = {}
    for entry in entries(folder):
        for path in (f"{entry}/{name}" for name in names):
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    found[path] = os.read(descriptor, _MAX_BYTES + 1)
                finally:
                    os.close(descriptor)
            except OSError as error:
                found[path] = error.errno
    return found


def text(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise SourceError(f"{path}: is not a regular file")
        with path.open(encoding="utf-8", errors="replace") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SourceError(f"{path}: cannot be read: {error.strerror}") from error
    if len(content) > _MAX_BYTES:
        raise SourceError(f"{path}: is over the limit of {_MAX_BYTES} bytes")
    return content.strip()


def text_or_empty(path: Path) -> str:
    try:
        return text(path)
    except SourceError:
        return ""


def counter(path: Path) -> int:
    """Return a counter of 32 bits. Old kernels print it as a signed number."""
    word = text(path)
    if re.fullmatch(r"-[1-9][0-9]{0,9}", word) and int(word) >= -(2**31):
        return int(word) + 2**32
    return number(path, word, 2**32)


def number(path: Path, word: str, limit: int) -> int:
    """Parse a word of that file as a whole number below the limit."""
    if not (word.isascii() and word.isdigit()) or int(word) >= limit:
        raise SourceError(
            f"{path}: {reprlib.repr(word)} is not a whole number from 0 to {limit - 1}"
        )
    return int(word)
