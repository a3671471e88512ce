"""Reads an SQLite database without ever standing in its writer's way.

rasdaemon drops an event if a reader's lock delays its commit. So no lock is taken,
and an answer counts only if no commit can have torn it.
"""

import contextlib
import fcntl
import os
import sqlite3
import stat
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

from nova_uniserver import clock
from nova_uniserver.sources.base import NothingToRead, SourceError

T = TypeVar("T")
Query = Callable[[sqlite3.Connection, T | None], T]

#: Seconds after which a lock is more than a commit.
LOCK_TIMEOUT = 2.0
_PAUSE = 0.002
_MAGIC = b"SQLite format 3\0"
# In the header: the mark of a write-ahead log, and the count of commits.
_FORMAT, _WAL, _COMMITS = 18, 2, slice(24, 28)
# SQLite locks these bytes for writing while it changes the file.
_LOCKED_BYTES = (2**30 + 2, 510)
_FLOCK = "hhqqi4x"


def read(path: Path, query: Query[T]) -> tuple[T, int]:
    """Run a query without a lock. Return its answer and the file's inode.

    If a commit came between, the query is given its own last answer. It must then
    read the same rows again, and two equal answers count.
    """
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise SourceError(f"{path}: is not a regular file")
        with path.open("rb", buffering=0) as file:
            return _read(path, file, query), os.fstat(file.fileno()).st_ino
    except (FileNotFoundError, NotADirectoryError):
        raise NothingToRead(
            f"{path}: does not exist; is rasdaemon running with --record?"
        ) from None
    except PermissionError as error:
        raise NothingToRead(
            f"{path}: cannot be read: {error.strerror}; open its directory to this "
            f"user, as in setfacl -m u:nova:rx {path.parent}"
        ) from None
    except OSError as error:
        raise SourceError(f"{path}: cannot be read: {error.strerror}") from None


def _read(path: Path, file: BinaryIO, query: Query[T]) -> T:
    last: T | None = None
    deadline = clock.monotonic() + LOCK_TIMEOUT
    while True:
        header, cause = _header(file), "is locked by another program"
        if not _locked(file):
            if not header.startswith(_MAGIC):
                what = "no SQLite database" if header else "empty"
                raise SourceError(f"{path}: is {what}")
            try:
                answer = _run_query(path, header, query, last)
            except sqlite3.Error as error:
                last, cause = None, f"is corrupt: {error}"
                if _unchanged(file, header):
                    raise SourceError(f"{path}: {cause}") from None
            else:
                if _unchanged(file, header) or answer == last:
                    return answer
                first, last, cause = last is None, answer, "changes too fast to be read"
                if first:
                    continue
        if clock.monotonic() > deadline:
            raise SourceError(f"{path}: {cause}")
        time.sleep(_PAUSE)


def _run_query(path: Path, header: bytes, query: Query[T], last: T | None) -> T:
    # With a write-ahead log no reader delays a writer, and the newest rows are there.
    mode = "mode=ro" if header[_FORMAT:].startswith(bytes([_WAL])) else "immutable=1"
    uri = f"{path.absolute().as_uri()}?{mode}"
    with contextlib.closing(sqlite3.connect(uri, uri=True, timeout=0)) as database:
        database.text_factory = lambda data: data.decode(errors="replace")
        return query(database, last)


def _unchanged(file: BinaryIO, before: bytes) -> bool:
    return not _locked(file) and _header(file)[_COMMITS] == before[_COMMITS]


def _header(file: BinaryIO) -> bytes:
    return os.pread(file.fileno(), 100, 0)


def _locked(file: BinaryIO) -> bool:
    """Return whether a writer holds the lock. This takes no lock itself."""
    request = struct.pack(_FLOCK, fcntl.F_RDLCK, os.SEEK_SET, *_LOCKED_BYTES, 0)
    kind, *_ = struct.unpack(_FLOCK, fcntl.fcntl(file, fcntl.F_OFD_GETLK, request))
    return bool(kind != fcntl.F_UNLCK)
