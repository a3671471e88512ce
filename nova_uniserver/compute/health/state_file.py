"""The one file in which a host remembers its health across restarts."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from nova_uniserver.cloud import codec
from nova_uniserver.compute import files
from nova_uniserver.policy.errors import Address
from nova_uniserver.policy.health.margins import MarginHistory
from nova_uniserver.policy.health.model import Health
from nova_uniserver.sources.base import Cursor

VERSION = 1
_WRITTEN = ".written"


class UnreadableStateFile(Exception):
    """The file is there but cannot be used."""


@dataclasses.dataclass(frozen=True)
class StateRecord:
    boot_id: str
    stopped_cleanly: bool
    health: Health
    cursors: Mapping[str, Cursor] = dataclasses.field(default_factory=dict)
    #: It has left extended margins because it was not Reliable.
    retreated: bool = False
    #: The time that the health was true for. Later time is no evidence of health.
    watched_until: float | None = None
    #: Rises at each start, stop and change of state, and is published too.
    revision: int = 0
    #: The pages that have lost data in this boot, and must not be copied.
    poisoned_pages: tuple[Address, ...] = ()
    margin_history: MarginHistory = dataclasses.field(default_factory=MarginHistory)


def location(state_path: str, host: str) -> Path:
    """Return the path. It names the host, because hosts may share their state_path."""
    return Path(state_path, "uniserver", f"{host}.json")


def load(path: Path) -> StateRecord | None:
    try:
        fields = codec.parse(path.read_bytes())
        if (version := fields.get("version")) != VERSION:
            raise ValueError(f"its format is {version!r}, not {VERSION}")
        return codec.decode(StateRecord, fields)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:
        raise UnreadableStateFile(f"{path}: {error}") from None


def take_deletion(path: Path) -> bool:
    """Return whether a missing file was deleted, and not lost or never written.

    An empty file tells, which is made after a write and is lost with the folder. It
    is removed here, so that a deletion counts for one start only.
    """
    try:
        path.with_suffix(_WRITTEN).unlink()
    except OSError:
        return False
    return True


def set_aside(path: Path, now: float) -> Path:
    """Keep a copy of an unusable file, and return the copy's path.

    The file stays until a save replaces it, or a start would pass for the first.
    """
    kept = path.with_name(f"{path.name}.unreadable-{now:.0f}")
    kept.hardlink_to(path)
    return kept


def save(path: Path, record: StateRecord) -> None:
    """Write the record, so that either all of it outlasts a crash or the old one."""
    files.write(path, codec.encode(record, version=VERSION))
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
    with contextlib.suppress(OSError):
        path.with_suffix(_WRITTEN).touch(exist_ok=False)
