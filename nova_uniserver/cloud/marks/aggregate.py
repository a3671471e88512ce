"""Our marks for hosts and racks, kept in the metadata of host aggregates.

Nova changes such metadata key by key, so writers of different keys do not collide.
"""

import contextlib
import dataclasses
import enum
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

from nova_uniserver.cloud import codec
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import FORMAT, published_settings
from nova_uniserver.exception import Refused

#: The aggregate that holds all marks but a rack's, unless it has been renamed. It has
#: no hosts.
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
    confirm_off: bool = False


@dataclasses.dataclass(frozen=True)
class Confirmation:
    """An operator confirms that a host is Unavailable. A state can be forged."""

    until: float


class RecoveryStage(enum.StrEnum):
    FENCING = "fencing"
    #: It has been confirmed off, and is forced down next.
    OFF = "off"
    #: It is back, and nothing more is evacuated.
    RETURNING = "returning"


@dataclasses.dataclass(frozen=True)
class RecoveryRecord:
    """Our recovery of one host."""

    service: str
    since: float
    stage: RecoveryStage = RecoveryStage.FENCING
    ordered: bool = False
    #: No device can tell that it is off: an operator or its crash kernel said so.
    vouched: bool = False
    #: Whether the forced-down flag is ours to clear.
    forced: bool = False


@dataclasses.dataclass(frozen=True)
class FenceCount:
    """One fence, for the limit per hour."""

    time: float
    event: str = ""


@dataclasses.dataclass(frozen=True)
class Login:
    """Tells the commands which of Nova's records are ours."""

    user: str


@dataclasses.dataclass(frozen=True)
class Trust:
    """The fence devices that have read "on" while their host had a heartbeat."""

    #: Their fingerprints.
    devices: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Rack:
    id: int
    name: str
    quarantine: Until | None


_FOR_GOOD = Until(codec.LARGEST)
Mark = TypeVar(
    "Mark", Until, Order, Confirmation, RecoveryRecord, FenceCount, Login, Trust
)
_KINDS = {
    Until: "pause",
    Order: "order",
    Confirmation: "confirmed",
    RecoveryRecord: "recovery",
    FenceCount: "fence",
    Login: "login",
    Trust: "trust",
}
_STARTS = (
    *(f"{_PREFIX}{name}:" for name in _KINDS.values()),
    published_settings.PREFIX,
)


@dataclasses.dataclass(frozen=True)
class Marks:
    """All but the tallies are by host."""

    pauses: Mapping[str, Until]
    orders: Mapping[str, Order]
    records: Mapping[str, RecoveryRecord]
    tallies: Mapping[str, FenceCount]
    racks: Mapping[str, Rack]
    unreadable: tuple[str, ...] = ()
    #: That of the last recovery service to have been active.
    user: str | None = None
    trust: Mapping[str, Trust] = dataclasses.field(default_factory=dict)
    #: The names of the aggregates that hold marks.
    aggregates: tuple[str, ...] = (NAME,)
    #: The keys and values that published_settings reads.
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    confirmations: Mapping[str, Confirmation] = dataclasses.field(default_factory=dict)

    def paused(self, host: str = FLEET) -> bool:
        """A pause of the fleet covers each host."""
        found = (self.pauses.get(name) for name in (FLEET, host))
        return any(pause and pause.until > time.time() for pause in found)


class MarkStore:
    """Finds its aggregate by the marks in it, since an admin may rename it."""

    def __init__(self, api: ComputeApi, rack_key: str | None = None) -> None:
        self._api, self._rack_key = api, rack_key
        #: As they were last read. The last is the one for new marks.
        self._own: list[Any] = []

    def read(self) -> Marks:
        racks: dict[str, Rack] = {}
        for each in self._list():
            if self._rack_key in each["metadata"]:
                rack = Rack(each["id"], each["name"], _quarantine(each["metadata"]))
                racks |= dict.fromkeys(each["hosts"], rack)
        own = self._own
        metadata = self._completed(
            {
                key: text
                for each in own
                for key, text in each["metadata"].items()
                if key.startswith(_STARTS)
            }
        )
        bad: list[str] = []
        pauses, records = (
            _all(Until, metadata, bad),
            _all(RecoveryRecord, metadata, bad),
        )
        # Whatever these two may have said, it is safe to leave their host alone.
        pauses |= {key.split(":", 2)[2]: _FOR_GOOD for key in bad}
        orders, tallies = _all(Order, metadata, bad), _all(FenceCount, metadata, bad)
        login, trust = _all(Login, metadata, bad).get(FLEET), _all(Trust, metadata, bad)
        confirmations = _all(Confirmation, metadata, bad)
        return Marks(
            pauses,
            orders,
            records,
            tallies,
            racks,
            tuple(bad),
            login.user if login else None,
            trust,
            tuple(each["name"] for each in own),
            {
                k: v
                for k, v in metadata.items()
                if k.startswith(published_settings.PREFIX)
            },
            confirmations,
        )

    def write(self, *changes: tuple[type[Any], str, Any]) -> None:
        """Each is a kind of mark, its name, and the mark or None to remove it."""
        self._store({key_of(kind, name): _encode(mark) for kind, name, mark in changes})

    def write_settings(self, changes: Mapping[str, str | None]) -> None:
        """Make the changes that published_settings has asked for."""
        self._store(changes)

    def quarantine(self, rack: Rack, until: float | None) -> None:
        self._set(rack.id, {_QUARANTINE: _encode(Until(until) if until else None)})

    def erase(self) -> Iterator[tuple[str, str]]:
        """Yields what has been removed, and the name of its aggregate."""
        for each in self._list():
            start = _PREFIX if each in self._own else _QUARANTINE
            ours = [key for key in each["metadata"] if key.startswith(start)]
            if each in self._own and not each["hosts"]:
                self._api.call("DELETE", f"/os-aggregates/{each['id']}")
                yield "aggregate", each["name"]
            elif ours:
                self._set(each["id"], dict.fromkeys(ours))
                yield "metadata", each["name"]

    def _completed(self, metadata: dict[str, str]) -> dict[str, str]:
        """Return the marks to go by, given those that Nova has."""
        return metadata

    def _list(self) -> list[Any]:
        found = self._api.call("GET", "/os-aggregates")["aggregates"]
        aggregates = sorted(found, key=lambda each: each["id"])
        own = (
            each
            for each in aggregates
            if each["name"] == NAME
            or any(key.startswith(_STARTS) for key in each["metadata"])
        )
        self._own = sorted(own, key=lambda each: each["name"] == NAME)
        return aggregates

    def _store(self, metadata: Mapping[str, str | None]) -> None:
        if not self._own:
            self._list()
        if not self._own:
            self._create()
            self._list()
        *others, last = self._own
        for each in others:
            if held := {k: v for k, v in metadata.items() if k in each["metadata"]}:
                self._set(each["id"], held)
        self._set(last["id"], metadata)

    def _create(self) -> None:
        try:
            self._api.call("POST", "/os-aggregates", {"aggregate": {"name": NAME}})
        except Refused as error:
            # Somebody else may have made it meanwhile.
            if error.status != HTTPStatus.CONFLICT:
                raise

    def _set(self, aggregate: int, metadata: Mapping[str, str | None]) -> None:
        body = {"set_metadata": {"metadata": metadata}}
        self._api.call("POST", f"/os-aggregates/{aggregate}/action", body)


def quarantined(metadata: Mapping[str, str]) -> bool:
    """Of one aggregate."""
    mark = _quarantine(metadata)
    return mark is not None and mark.until > time.time()


def _quarantine(metadata: Mapping[str, str]) -> Until | None:
    # Only a preference rests on it, so a mangled one must not stop the scheduler.
    with contextlib.suppress(KeyError, codec.Unreadable):
        return codec.decode(Until, codec.parse(metadata[_QUARANTINE]))
    return None


def key_of(kind: type[Any], name: str) -> str:
    return f"{_PREFIX}{_KINDS[kind]}:{name}"


def _all(
    kind: type[Mark], metadata: Mapping[str, str], bad: list[str]
) -> dict[str, Mark]:
    start, found = key_of(kind, ""), {}
    for key, text in metadata.items():
        if key.startswith(start):
            try:
                found[key.removeprefix(start)] = codec.decode(kind, codec.parse(text))
            except codec.Unreadable:
                bad.append(key)
    return found


def _encode(mark: Any) -> str | None:
    return None if mark is None else codec.encode(mark, format=FORMAT)
