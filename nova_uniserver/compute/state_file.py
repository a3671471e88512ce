"""The one file in which a host remembers its health across restarts."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nova_uniserver.policy.errors import Component
from nova_uniserver.policy.health import Health, History
from nova_uniserver.policy.lifecycle import Cause, State
from nova_uniserver.policy.prediction import Sample
from nova_uniserver.sources.base import Cursor

VERSION = 1


class Unreadable(Exception):
    """The file is there but cannot be used."""


@dataclasses.dataclass(frozen=True)
class Record:
    boot_id: str
    stopped_cleanly: bool
    health: Health
    cursors: Mapping[str, Cursor]
    #: It has left extended margins because it was not Reliable.
    retreated: bool = False


def location(state_path: str, host: str) -> Path:
    """Named for the host, because hosts may share their state_path."""
    return Path(state_path, "uniserver", f"{host}.json")


def load(path: Path) -> Record | None:
    try:
        return _decode(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except KeyError as error:
        raise Unreadable(f"{path}: {error} is missing") from None
    except Exception as error:
        raise Unreadable(f"{path}: {error}") from None


def set_aside(path: Path, now: float) -> Path:
    """The file stays until a save replaces it, or a start would pass for the first."""
    kept = path.with_name(f"{path.name}.unreadable-{now:.0f}")
    kept.hardlink_to(path)
    return kept


def save(path: Path, record: Record) -> None:
    """Either all of it outlasts a crash, or the old file does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.new")
    with draft.open("w", encoding="utf-8") as file:
        json.dump({"version": VERSION, **dataclasses.asdict(record)}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def _decode(data: Any) -> Record:
    if data["version"] != VERSION:
        raise ValueError(f"its format is {data['version']!r}, not {VERSION}")
    health = data["health"]
    return Record(
        boot_id=str(data["boot_id"]),
        stopped_cleanly=data["stopped_cleanly"] is True,
        health=Health(
            state=State(health["state"]),
            since=_finite(health["since"]),
            cause=Cause(health["cause"]),
            reason=str(health["reason"]),
            probation_ends=_finite(health["probation_ends"]),
            histories={
                Component(name): _history(history)
                for name, history in health["histories"].items()
            },
            part=str(health.get("part", "")),
        ),
        cursors={name: dict(cursor) for name, cursor in data["cursors"].items()},
        retreated=data.get("retreated") is True,
    )


def _history(data: Any) -> History:
    first = data["first_uncorrected"]
    return History(
        _samples(data["samples"]),
        None if first is None else _finite(first),
        {part: _samples(each) for part, each in data.get("parts", {}).items()},
    )


def _samples(data: Any) -> tuple[Sample, ...]:
    return tuple(Sample(_finite(time), int(_finite(n))) for time, n in data)


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{value} is not a finite number")
    return float(value)
