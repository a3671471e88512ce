"""The hosts' meters, the hot hosts and the energy saved, in an aggregate of their own.

Nova loads all of an aggregate for each write, so beside the other marks they would slow
each fence. A value holds 255 characters, so the lists of hosts are compressed and cut
into numbered parts. Nova stores all keys of one request in one transaction.
"""

import base64
import contextlib
import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from nova_uniserver.cloud import codec
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import FORMAT
from nova_uniserver.policy.power.meters import HotHosts, Meter
from nova_uniserver.policy.power.savings import EnergySaved

NAME = "uniserver-power"
_PREFIX = "uniserver:meters:"
#: The scheduler reads only the keys that begin with this.
HOT = f"{_PREFIX}hot:"
_READINGS, _SAVED = f"{_PREFIX}readings:", f"{_PREFIX}saved"
_PART = 255
# It follows a record, so that the parts left of a longer version do no harm.
_END = "."

_Record = TypeVar("_Record")


@dataclasses.dataclass(frozen=True)
class _Readings:
    hosts: Mapping[str, Meter] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class PowerRecord:
    meters: Mapping[str, Meter] = dataclasses.field(default_factory=dict)
    hot: HotHosts = dataclasses.field(default_factory=HotHosts)
    #: None until a recovery service has begun to count.
    saved: EnergySaved | None = None


class PowerStore:
    """Reads and writes the record. It finds its aggregate even if that was renamed."""

    def __init__(self, api: ComputeApi) -> None:
        self._api = api
        #: The aggregate as last read.
        self._id: int | None = None

    def read(self) -> PowerRecord:
        """Return the record. A mangled piece of it counts as missing."""
        own = self._own()
        self._id = own[0]["id"] if own else None
        metadata, saved = own[0]["metadata"] if own else {}, None
        with contextlib.suppress(KeyError, codec.Unreadable):
            saved = codec.decode(EnergySaved, codec.parse(metadata[_SAVED]))
        meters = _unpack(_Readings, _READINGS, metadata).hosts
        return PowerRecord(meters, hot_hosts(metadata), saved)

    def write(self, record: PowerRecord) -> None:
        """Replace the record that was last read, in one request."""
        if self._id is None:
            body = {"aggregate": {"name": NAME}}
            self._id = self._api.call("POST", "/os-aggregates", body)["aggregate"]["id"]
        self._set(self._id, metadata(record))

    def erase(self) -> Iterator[tuple[str, str]]:
        """Remove the record, and yield what was removed with its aggregate's name."""
        for each in self._own():
            if not each["hosts"]:
                self._api.call("DELETE", f"/os-aggregates/{each['id']}")
                yield "aggregate", each["name"]
            elif keys := _keys(each):
                self._set(each["id"], dict.fromkeys(keys))
                yield "metadata", each["name"]

    def _own(self) -> list[Any]:
        listed = self._api.call("GET", "/os-aggregates")["aggregates"]
        found = (each for each in listed if each["name"] == NAME or _keys(each))
        return sorted(found, key=lambda each: (not _keys(each), each["id"]))

    def _set(self, aggregate: int | None, changes: Mapping[str, str | None]) -> None:
        body = {"set_metadata": {"metadata": changes}}
        self._api.call("POST", f"/os-aggregates/{aggregate}/action", body)


def metadata(record: PowerRecord) -> dict[str, str]:
    """Return the keys and values that hold a record."""
    found = _pack(_Readings(record.meters), _READINGS) | _pack(record.hot, HOT)
    if record.saved:
        found[_SAVED] = codec.encode(record.saved, format=FORMAT)
    return found


def hot_hosts(metadata: Mapping[str, str]) -> HotHosts:
    """Return the hot hosts in this metadata. A mangled record is no evidence."""
    return _unpack(HotHosts, HOT, metadata)


def hot_hosts_in(aggregates: Iterable[Any]) -> HotHosts:
    """Return the hot hosts, given Nova's list of aggregates."""
    return hot_hosts(
        {k: each["metadata"][k] for each in aggregates for k in _keys(each)}
    )


def _keys(aggregate: Any) -> list[str]:
    return [key for key in aggregate["metadata"] if key.startswith(_PREFIX)]


def _pack(record: Any, prefix: str) -> dict[str, str]:
    packed = zlib.compress(codec.encode(record, format=FORMAT).encode())
    text = base64.b64encode(packed).decode() + _END
    starts = range(0, len(text), _PART)
    return {f"{prefix}{at // _PART:04}": text[at : at + _PART] for at in starts}


def _unpack(kind: type[_Record], prefix: str, metadata: Mapping[str, str]) -> _Record:
    text = "".join(metadata[k] for k in sorted(metadata) if k.startswith(prefix))
    with contextlib.suppress(ValueError, zlib.error):
        packed = base64.b64decode(text.partition(_END)[0], validate=True)
        return codec.decode(kind, codec.parse(zlib.decompress(packed)))
    return kind()
