"""The records of recent incidents, in the metadata of an aggregate of their own.

Nova loads all of an aggregate for each write, so beside the other marks they would slow
each fence. A value holds 255 characters, so each record is compressed, and cut into
numbered parts. Nova adds all keys of one request in one transaction.
"""

import base64
import collections
import functools
import logging
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from http import HTTPStatus
from typing import Any

from nova_uniserver.cloud import codec
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import FORMAT
from nova_uniserver.exception import Refused
from nova_uniserver.policy.incidents import Incident

LOG = logging.getLogger(__name__)
NAME = "uniserver-incidents"
PREFIX = "uniserver:incident:"
_PART = 255
# It follows a record, so that the parts left of a longer version do no harm.
_END = "."
# The keys that one request removes. Nova refuses a request of more than 112 KiB.
_BATCH = 500


class IncidentStore:
    """Reads and writes the records. It finds their aggregate even if it was renamed."""

    def __init__(self, api: ComputeApi) -> None:
        self._api = api
        #: The aggregate as last read or written. None if it must be read.
        self._aggregate: Any = None

    def read(self) -> list[Incident]:
        """Return the incidents, oldest first. A mangled record is left out."""
        self._aggregate = next(self._own(), None)
        parts = collections.defaultdict[str, dict[str, str]](dict)
        for key, text in _records(self._aggregate).items():
            name, _, number = key.removeprefix(PREFIX).partition(":")
            parts[name][number] = text
        found = []
        for name, texts in parts.items():
            try:
                found.append(_decode("".join(texts[each] for each in sorted(texts))))
            except (ValueError, zlib.error) as error:
                LOG.warning("The record of incident %r is unreadable: %s", name, error)
        return sorted(found, key=lambda each: (each.opened, each.id))

    def save(
        self,
        incidents: Iterable[Incident],
        write: Callable[[Callable[[], None]], object] = operator.call,
    ) -> None:
        """Make these the stored records. Write carries out each request."""
        wanted = [metadata(each) for each in incidents]
        try:
            stored = _records(self._aggregate)
            for record in wanted:
                if not record.items() <= stored.items():
                    write(functools.partial(self._set, record))
            # Nova commits a request's deletions first, so they go in a later one.
            keys = {key for record in wanted for key in record}
            stale = sorted(_records(self._aggregate).keys() - keys)
            for start in range(0, len(stale), _BATCH):
                batch = dict.fromkeys(stale[start : start + _BATCH])
                write(functools.partial(self._set, batch))
        except Refused as error:
            if error.status == HTTPStatus.NOT_FOUND:
                self._aggregate = None
            raise

    def erase(self) -> Iterator[tuple[str, str]]:
        """Remove all records, and yield what was removed with its aggregate's name."""
        for each in list(self._own()):
            if not each["hosts"]:
                self._api.call("DELETE", f"/os-aggregates/{each['id']}")
                yield "aggregate", each["name"]
            elif _records(each):
                self._aggregate = each
                self.save(())
                yield "metadata", each["name"]

    def _own(self) -> Iterator[Any]:
        listed = self._api.call("GET", "/os-aggregates")["aggregates"]
        found = (each for each in listed if each["name"] == NAME or _records(each))
        return iter(sorted(found, key=lambda each: (not _records(each), each["id"])))

    def _set(self, changes: Mapping[str, str | None]) -> None:
        self._aggregate = self._aggregate or next(self._own(), None) or self._create()
        path = f"/os-aggregates/{self._aggregate['id']}/action"
        body = {"set_metadata": {"metadata": changes}}
        self._aggregate = self._api.call("POST", path, body)["aggregate"]

    def _create(self) -> Any:
        body = {"aggregate": {"name": NAME}}
        return self._api.call("POST", "/os-aggregates", body)["aggregate"]


@functools.lru_cache(256)
def metadata(incident: Incident) -> Mapping[str, str]:
    """Return the keys and values that hold a record."""
    packed = zlib.compress(codec.encode(incident, format=FORMAT).encode())
    text = base64.b64encode(packed).decode() + _END
    return {
        f"{PREFIX}{incident.id}:{start // _PART:03}": text[start : start + _PART]
        for start in range(0, len(text), _PART)
    }


def _decode(text: str) -> Incident:
    packed = base64.b64decode(text.partition(_END)[0], validate=True)
    return codec.decode(Incident, codec.parse(zlib.decompress(packed)))


def _records(aggregate: Any) -> dict[str, str]:
    items = (aggregate or {}).get("metadata", {}).items()
    return {key: text for key, text in items if key.startswith(PREFIX)}
