"""The file that holds a host's characterization, and outlasts a crash of the host."""

import os
from pathlib import Path

from nova_uniserver.cloud import codec
from nova_uniserver.compute import files
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.health.margins import EXTENDED_MTTF
from nova_uniserver.policy.power import characterization
from nova_uniserver.policy.power.characterization import Progress
from nova_uniserver.reporting import events

_FORMAT = 1
_LARGEST = 2**20


def load(path: Path) -> Progress | None:
    """Return the progress, or None if the file is missing or empty."""
    try:
        if not path.exists():
            return None
        if not path.is_file() or path.stat().st_size > _LARGEST:
            raise codec.Unreadable("it is no regular file of at most 1 MiB")
        if not (text := path.read_bytes().strip()):
            return None
        fields = codec.parse(text)
        if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
            raise codec.Unreadable(f"it is no progress file of format {_FORMAT}")
        progress = codec.decode(Progress, fields)
        if not characterization.is_consistent(progress):
            raise codec.Unreadable("its voltages contradict each other")
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}") from None
    except codec.Unreadable as error:
        raise BadInput(
            f"{path} cannot be used, and is left as it is: {error}. To start again, "
            "name another --progress-file"
        ) from None
    return progress


def save(path: Path, progress: Progress) -> None:
    """Return only when the progress is on the disk, with the name that leads to it."""
    path = path.resolve()
    try:
        changed = [path.parent, *(d.parent for d in path.parents if not d.exists())]
        files.write(path, codec.encode(progress, format=_FORMAT))
        # The compute service reads it as another user.
        path.chmod(0o644)
        for folder in changed:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}") from None


def mean_time_to_failure(path: Path) -> float:
    """Return the time validated, or UniServer's if the host has no such file."""
    try:
        progress = load(path)
    except BadInput as error:
        events.LOG.warning("%s", error)
        return 0
    return characterization.time_validated(progress) if progress else EXTENDED_MTTF
