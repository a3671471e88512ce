"""Our marks for hosts and racks, kept in the metadata of host aggregates.

Nova changes such metadata key by key, so writers of different keys do not collide.
"""

import contextlib
import dataclasses
import enum
import json
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import FORMAT
from nova_uniserver.exception import Refused

#: The aggregate that holds all marks but a rack's. It has no hosts.
NAME = "uniserver"
_PREFIX = "uniserver:"
_QUARANTINE = f"{_PREFIX}quarantine"
#: In the place of a host's name.
FLEET = ""


@dataclasses.dataclass(frozen=True)
class Until:
    """A pause or a quarantine."""

    until: float


@dataclasses.dataclass(frozen=True)
class Order:
    """An operator asks for a host's recovery."""

    #: Its last heartbeat then. Another one voids the order.
    stamp: str | None
    confirm_off: bool


class Stage(enum.StrEnum):
    FENCING = "fencing"
    #: It has been confirmed off, and is forced down next.
    OFF = "off"
    #: It is back, and nothing more is evacuated.
    RETURNING = "returning"


@dataclasses.dataclass(frozen=True)
class Record:
    """Our recovery of one host."""

    service: str
    since: float
    stage: str = Stage.FENCING
    ordered: bool = False
    #: No device can tell that it is off: an operator or its crash kernel said so.
    vouched: bool = False
    #: Whether the forced-down flag is ours to clear.
    forced: bool = False


@dataclasses.dataclass(frozen=True)
class Tally:
    """One fence, for the limit per hour."""

    time: float
    event: str


@dataclasses.dataclass(frozen=True)
class Login:
    """Tells the commands which of Nova's records are ours."""

    user: str


@dataclasses.dataclass(frozen=True)
class Rack:
    id: int
    name: str
    quarantine: Until | None


_FOR_GOOD = Until(253402300799)
Mark = TypeVar("Mark", Until, Order, Record, Tally, Login)
_KINDS = {
    Until: "pause",
    Order: "order",
    Record: "recovery",
    Tally: "fence",
    Login: "login",
}


@dataclasses.dataclass(frozen=True)
class Marks:
    """All but the tallies are by host."""

    pauses: Mapping[str, Until]
    orders: Mapping[str, Order]
    records: Mapping[str, Record]
    tallies: Mapping[str, Tally]
    racks: Mapping[str, Rack]
    unreadable: tuple[str, ...] = ()
    #: That of the last recovery service to have been active.
    user: str | None = None

    def paused(self, host: str = FLEET) -> bool:
        """A pause of the fleet covers each host."""
        found = (self.pauses.get(name) for name in (FLEET, host))
        return any(pause and pause.until > time.time() for pause in found)


class Board:
    def __init__(self, api: ComputeApi, rack_key: str | None = None) -> None:
        self._api, self._rack_key = api, rack_key
        self._id: int | None = None

    def read(self) -> Marks:
        aggregates = self._api.call("GET", "/os-aggregates")["aggregates"]
        own: Any = next((each for each in aggregates if each["name"] == NAME), {})
        self._id, metadata = own.get("id"), own.get("metadata", {})
        racks: dict[str, Rack] = {}
        for each in sorted(aggregates, key=lambda each: each["id"]):
            if self._rack_key in each["metadata"]:
                rack = Rack(each["id"], each["name"], _quarantine(each["metadata"]))
                racks |= dict.fromkeys(each["hosts"], rack)
        bad: list[str] = []
        pauses, records = _all(Until, metadata, bad), _all(Record, metadata, bad)
        # Whatever these two may have said, it is safe to leave their host alone.
        pauses |= {key.split(":", 2)[2]: _FOR_GOOD for key in bad}
        orders, tallies = _all(Order, metadata, bad), _all(Tally, metadata, bad)
        login = _all(Login, metadata, bad).get(FLEET)
        user = login.user if login else None
        return Marks(pauses, orders, records, tallies, racks, tuple(bad), user)

    def write(self, *changes: tuple[type[Any], str, Any]) -> None:
        """Each is a kind of mark, its name, and the mark or None to remove it."""
        if self._id is None:
            self._create()
            self.read()
        self._set(self._id, {_key(kind, name): mark for kind, name, mark in changes})

    def quarantine(self, rack: Rack, until: float | None) -> None:
        self._set(rack.id, {_QUARANTINE: Until(until) if until else None})

    def erase(self) -> Iterator[tuple[str, str]]:
        """Yields what has been removed, and the name of its aggregate."""
        for each in self._api.call("GET", "/os-aggregates")["aggregates"]:
            start = _PREFIX if each["name"] == NAME else _QUARANTINE
            ours = [key for key in each["metadata"] if key.startswith(start)]
            if each["name"] == NAME and not each["hosts"]:
                self._api.call("DELETE", f"/os-aggregates/{each['id']}")
                yield "aggregate", NAME
            elif ours:
                self._set(each["id"], dict.fromkeys(ours))
                yield "metadata", each["name"]

    def _create(self) -> None:
        try:
            self._api.call("POST", "/os-aggregates", {"aggregate": {"name": NAME}})
        except Refused as error:
            # Somebody else may have made it meanwhile.
            if error.status != HTTPStatus.CONFLICT:
                raise

    def _set(self, aggregate: int | None, marks: Mapping[str, Any]) -> None:
        metadata = {key: mark and _encode(mark) for key, mark in marks.items()}
        body = {"set_metadata": {"metadata": metadata}}
        self._api.call("POST", f"/os-aggregates/{aggregate}/action", body)


def quarantined(metadata: Mapping[str, str]) -> bool:
    """Of one aggregate."""
    mark = _quarantine(metadata)
    return mark is not None and mark.until > time.time()


def _quarantine(metadata: Mapping[str, str]) -> Until | None:
    # Only a preference rests on it, so a mangled one must not stop the scheduler.
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return _decode(Until, metadata[_QUARANTINE])
    return None


def _key(kind: type[Any], name: str) -> str:
    return f"{_PREFIX}{_KINDS[kind]}:{name}"


def _all(
    kind: type[Mark], metadata: Mapping[str, str], bad: list[str]
) -> dict[str, Mark]:
    start, found = _key(kind, ""), {}
    for key, text in metadata.items():
        if key.startswith(start):
            try:
                found[key.removeprefix(start)] = _decode(kind, text)
            except (KeyError, TypeError, ValueError):
                bad.append(key)
    return found


def _encode(mark: Any) -> str:
    fields = {"format": FORMAT, **dataclasses.asdict(mark)}
    return json.dumps(fields, separators=(",", ":"))


def _decode(kind: type[Mark], text: str) -> Mark:
    fields = json.loads(text)
    values: dict[str, Any] = {}
    for each in dataclasses.fields(kind):
        value = fields[each.name]
        values[each.name] = float(value) if each.type is float else value
    return kind(**values)
