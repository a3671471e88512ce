"""The options with which the schedulers and the recovery service run, as marks.

A value in an aggregate's metadata holds 255 characters, so each record is cut into
numbered parts. Nova adds all keys of one request in one transaction.
"""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from nova_uniserver.cloud import codec
from nova_uniserver.cloud.marks import FORMAT

PREFIX = "uniserver:settings:"
SCHEDULER, RECOVERY = "scheduler", "recovery"

# Seconds after which a record is written again, is taken to be that of a service that
# has stopped, and is removed.
_RENEW, _STALE, _EXPIRED = 300, 900, 86400
_PART = 255
_LONGEST_HOST = 200


@dataclasses.dataclass(frozen=True)
class Publication:
    role: str
    host: str
    time: int
    #: As conf.shared.values() returns them.
    values: Mapping[str, Any]

    @property
    def label(self) -> str:
        service = "the recovery service" if self.role == RECOVERY else "the scheduler"
        return f"{service} on {self.host}"

    def current(self, now: float) -> bool:
        """Return whether the service has renewed it lately."""
        return now - self.time < _STALE


def read(metadata: Mapping[str, str]) -> list[Publication]:
    """Return the records that can be read, the most recent last."""
    return sorted(_records(metadata).values(), key=lambda each: each.time)


def changes(metadata: Mapping[str, str], own: Publication) -> dict[str, str | None]:
    """Return the keys to set and to remove, if the stored record is not up to date."""
    stem = _stem(own)
    stored = _records(metadata).get(stem)
    recent = stored and abs(own.time - stored.time) < _RENEW
    if stored and recent and (stored.host, stored.values) == (own.host, own.values):
        return {}
    text = codec.encode(own, format=FORMAT)
    parts = (text[start : start + _PART] for start in range(0, len(text), _PART))
    new = {f"{stem}:{number}": part for number, part in enumerate(parts)}
    return {**dict.fromkeys(_keys(metadata, stem)), **new}


def expired(metadata: Mapping[str, str], now: float) -> list[str]:
    """Return the keys of the services that have been gone for long."""
    return [
        key
        for stem, record in _records(metadata).items()
        if now - record.time > _EXPIRED
        for key in _keys(metadata, stem)
    ]


def _stem(record: Publication) -> str:
    # Only one recovery service is active, and it replaces its predecessor's record.
    if record.role == RECOVERY:
        return PREFIX + RECOVERY
    host = re.sub(r"[^a-z0-9._-]", "_", record.host.lower())[:_LONGEST_HOST]
    return f"{PREFIX}{record.role}:{host}"


def _keys(metadata: Mapping[str, str], stem: str) -> list[str]:
    return [key for key in metadata if key.rpartition(":")[0] == stem]


def _records(metadata: Mapping[str, str]) -> dict[str, Publication]:
    stems = collections.Counter(
        key.rpartition(":")[0] for key in metadata if key.startswith(PREFIX)
    )
    found = {}
    for stem, count in stems.items():
        text = "".join(metadata.get(f"{stem}:{number}", "") for number in range(count))
        # Its service writes a mangled one again.
        with contextlib.suppress(codec.Unreadable):
            found[stem] = codec.decode(Publication, codec.parse(text))
    return found
