"""Reads and writes the small records that a host keeps beside its state file."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from nova_uniserver.cloud import codec
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

T = TypeVar("T")


def load(path: Path, kind: type[codec.Stored]) -> codec.Stored | None:
    """Return the record, or None if the file is missing or cannot be used."""
    try:
        return codec.decode(kind, codec.parse(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, codec.Unreadable) as error:
        events.LOG.warning("Ignoring %s: %s", path, error)
        return None


def save(path: Path, record: Any) -> None:
    """Write the record, or remove the file if the record is None."""
    if record is None:
        path.unlink(missing_ok=True)
    else:
        # A volume's connection can hold a password.
        write(path, codec.encode(record), 0o600)


def write(path: Path, text: str, mode: int = 0o666) -> None:
    """Replace the file in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.new")
    draft.touch(mode)
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def touch(path: Path) -> None:
    """Make an empty file if possible. A full disk must not change what a host does."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


class ServerFile(Generic[T]):
    """One record for each server, in memory and in a file for the next service."""

    def __init__(self, settings: Any, suffix: str, kind: type[T]) -> None:
        self._path = settings.state_file.with_suffix(suffix)
        self._executor, self._lock = settings.executor, threading.Lock()
        fields = [("by_server", Mapping[str, kind])]  # type: ignore[valid-type]
        self._content = dataclasses.make_dataclass("Content", fields)
        stored: Any = load(self._path, self._content)
        self._records: dict[str, T] = dict(stored.by_server) if stored else {}

    def get(self, server: str) -> T | None:
        return self._records.get(server)

    def items(self) -> list[tuple[str, T]]:
        return list(self._records.items())

    def put(self, server: str, record: T) -> None:
        with self._lock:
            self._records[server] = record
            self._save()

    def pop(self, server: str, only: T | None = None) -> T | None:
        """Remove the server's record and return it, unless it has replaced `only`."""
        with self._lock:
            record = self._records.get(server)
            if record is None or (only is not None and record is not only):
                return None
            del self._records[server]
            self._save()
            return record

    def _save(self) -> None:
        try:
            save(self._path, self._content(self._records) if self._records else None)
        except OSError as error:
            text = f"cannot write {self._path}: {error}"
            self._executor.report(Kind.STATE_UNSAVED, text, reason="file_unwritable")
