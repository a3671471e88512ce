"""Reads and writes the small records that a host keeps beside its state file."""

import os
from pathlib import Path
from typing import Any

from nova_uniserver.cloud import codec
from nova_uniserver.reporting import events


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
    """Replace the file in one step, or remove it if the record is None."""
    if record is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.new")
    # A volume's connection can hold a password.
    draft.touch(0o600)
    with draft.open("w", encoding="utf-8") as file:
        file.write(codec.encode(record))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
