"""Our marks for hosts and racks, kept in the metadata of host aggregates.

Nova changes such metadata key by key, so writers of different keys do not collide.
"""

import contextlib
import dataclasses
import enum
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from nova_uniserver import clock
from nova_uniserver.cloud import codec
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import FORMAT, power, published_settings
from nova_uniserver.cloud.marks.parking import Parking, ParkingOrder, Wanted
from nova_uniserver.exception import Refused
from nova_uniserver.policy.notices import Notice
from nova_uniserver.policy.power.meters import HotHosts
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.policy.recovery.zones import ZoneLoss

#: The aggregate that holds all marks but a rack's, unless it has been renamed. It has
#: no hosts.
NAME = "uniserver"
#: Holds a large fleet's trust marks. Nova loads all of an aggregate for each write, so
#: beside the other marks they would slow each fence.
TRUST_NAME, _MOST_TRUST = "uniserver-trust", 100
_PREFIX = "uniserver:"
_QUARANTINE, _SETTINGS = f"{_PREFIX}quarantine", published_settings.PREFIX
#: Changes with each write to that aggregate, so that a reader need not read it again.
TRUST_REVISION = f"{_PREFIX}trust_revision"
#: Stands for the whole fleet, in the place of a host's name.
FLEET = ""


@dataclasses.dataclass(frozen=True)
class Until:
    """A pause or a quarantine."""

    until: float
    #: Why and by whom a pause was requested, if that is known.
    reason: str = ""
    author: str = ""


@dataclasses.dataclass(frozen=True)
class Order:
    """An operator's request to recover a host."""

    #: The host's last heartbeat when it was given. A later one cancels the order.
    stamp: str | None
    confirm_off: bool = False
    #: Set if the operator confirms that the host's whole zone is off.
    zone: ZoneLoss | None = None


@dataclasses.dataclass(frozen=True)
class Confirmation:
    """An operator confirms that a host is Unavailable. A state can be forged."""

    until: float
    #: When that state began. The confirmation does not cover a later failure.
    since: float = 0.0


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
    #: Set while the host's whole zone is lost.
    zone: ZoneLoss | None = None
    #: It is not known to be off, but is blocklisted in Ceph.
    blocked: bool = False


@dataclasses.dataclass(frozen=True)
class Block:
    """Our entry for a host in Ceph's blocklist, from before it is added."""

    service: str
    address: str
    since: float
    #: Servers may have been evacuated because of it.
    relied_on: bool = False


@dataclasses.dataclass(frozen=True)
class FenceCount:
    """One fence, for the limit per hour."""

    time: float
    event: str = ""


@dataclasses.dataclass(frozen=True)
class Login:
    """The recovery service's user, by which commands know its records in Nova."""

    user: str


@dataclasses.dataclass(frozen=True)
class RecoveryReport:
    """The active recovery service's evidence that it works. It renews this mark."""

    time: float
    host: str = ""
    #: Why it fences no host at present.
    trouble: str = ""
    #: Some of its loops that fail or hang.
    stalled: tuple[str, ...] = ()
    #: How many evicted servers await their restore, if it knows.
    evicted: int | None = None


@dataclasses.dataclass(frozen=True)
class Trust:
    """The fence devices that have read "on" while their host had a heartbeat."""

    #: Their fingerprints.
    devices: tuple[str, ...] = ()
    #: Whether they include all devices of a level, without which there is no fence.
    level: bool = False


@dataclasses.dataclass(frozen=True)
class Maintenance:
    """An operator's request to empty a host, and to keep it empty."""

    #: 0 stands for a mark that cannot be read.
    since: float
    reason: str = ""
    author: str = ""
    #: Other servers may be evicted for those that have to leave.
    evict: bool = False
    #: When the request was last made. Earlier failures to move a server do not count.
    renewed: float = 0.0
    #: Names the roll that owns it, and alone may end it unasked. "" is an operator,
    #: and parking has a name too.
    roll: str = ""


@dataclasses.dataclass(frozen=True)
class MaintenanceEnd:
    """A maintenance that is over, until the recovery service has finished its moves.

    It has a key of its own, so that its removal cannot remove a new maintenance.
    """

    since: float
    ended: float
    bring_back: bool = False
    #: Its return has been cancelled, and may have left an affinity group split.
    cancelled: bool = False


@dataclasses.dataclass(frozen=True)
class Rack:
    id: int
    name: str
    quarantine: Until | None


_FOR_GOOD = Until(codec.LARGEST)
Mark = TypeVar("Mark")
_KINDS = {
    Until: "pause",
    Order: "order",
    Confirmation: "confirmed",
    RecoveryRecord: "recovery",
    FenceCount: "fence",
    Login: "login",
    RecoveryReport: "report",
    Trust: "trust",
    Block: "block",
    Notice: "notice",
    Maintenance: "maintenance",
    MaintenanceEnd: "maintenance_end",
    Parking: "parking",
    ParkingOrder: "parking_order",
    Wanted: "parking_wanted",
}
_STARTS = (*(f"{_PREFIX}{name}:" for name in _KINDS.values()), _SETTINGS)


@dataclasses.dataclass(frozen=True)
class Marks:
    """All marks at one moment, by host. The fence counts have keys of their own."""

    pauses: Mapping[str, Until]
    orders: Mapping[str, Order]
    records: Mapping[str, RecoveryRecord]
    fence_counts: Mapping[str, FenceCount]
    racks: Mapping[str, Rack]
    unreadable: tuple[str, ...] = ()
    #: The user of the recovery service that was last active.
    user: str | None = None
    trust: Mapping[str, Trust] = dataclasses.field(default_factory=dict)
    #: The names of the aggregates that hold marks.
    aggregates: tuple[str, ...] = (NAME,)
    #: The keys and values that published_settings reads.
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    confirmations: Mapping[str, Confirmation] = dataclasses.field(default_factory=dict)
    blocks: Mapping[str, Block] = dataclasses.field(default_factory=dict)
    maintenance: Mapping[str, Maintenance] = dataclasses.field(default_factory=dict)
    maintenance_ends: Mapping[str, MaintenanceEnd] = dataclasses.field(
        default_factory=dict
    )
    report: RecoveryReport | None = dataclasses.field(default=None, compare=False)
    #: By server, the notices of drains.
    notices: Mapping[str, Notice] = dataclasses.field(default_factory=dict)
    parking: Mapping[str, Parking] = dataclasses.field(default_factory=dict)
    parking_orders: Mapping[str, ParkingOrder] = dataclasses.field(default_factory=dict)
    wanted: Mapping[str, Wanted] = dataclasses.field(default_factory=dict)
    hot: HotHosts = dataclasses.field(default_factory=HotHosts, compare=False)
    #: When they were read. Whether a mark has expired is judged by this time.
    read_at: float = dataclasses.field(default_factory=clock.now, compare=False)

    def paused_until(self, host: str = FLEET) -> float | None:
        """Return when the host's pause ends, if it or the whole fleet is paused."""
        return self.latest_end(self.pauses.get(FLEET), self.pauses.get(host))

    def paused(self, host: str = FLEET) -> bool:
        return self.paused_until(host) is not None

    def parking_stage(self, host: str) -> ParkingStage:
        mark = self.parking.get(host)
        return mark.stage if mark else ParkingStage.ON

    def latest_end(self, *marks: Until | None) -> float | None:
        """Return when the last of these marks ends, or None if none is in force."""
        ends = (each.until for each in marks if each and each.until > self.read_at)
        return max(ends, default=None)


class MarkStore:
    """Reads and writes marks. It finds their aggregate even if that was renamed."""

    def __init__(self, api: ComputeApi, rack_key: str | None = None) -> None:
        self._api, self._rack_key = api, rack_key
        #: The aggregates with our marks, as last read. New marks go into the last.
        self._own: list[Any] = []

    def read(self) -> Marks:
        racks: dict[str, Rack] = {}
        for each in (listed := self._list()):
            if self._rack_key in each["metadata"]:
                rack = Rack(each["id"], each["name"], _quarantine(each["metadata"]))
                racks |= dict.fromkeys(each["hosts"], rack)
        items = (item for each in self._own for item in each["metadata"].items())
        names = tuple(each["name"] for each in self._general())
        metadata = self._completed({k: v for k, v in items if k.startswith(_STARTS)})
        bad: list[str] = []
        pauses = _all(Until, metadata, bad)
        records = _all(RecoveryRecord, metadata, bad)
        maintenance = maintenance_in(metadata, bad)
        # If one of these marks is unreadable, it is safe to leave its host alone.
        pauses |= {key.split(":", 2)[2]: _FOR_GOOD for key in bad}
        login = _all(Login, metadata, bad).get(FLEET)
        return Marks(
            pauses=pauses,
            orders=_all(Order, metadata, bad),
            records=records,
            fence_counts=_all(FenceCount, metadata, bad),
            racks=racks,
            trust=_all(Trust, metadata, bad),
            confirmations=_all(Confirmation, metadata, bad),
            blocks=_all(Block, metadata, bad),
            notices=_all(Notice, metadata, bad),
            maintenance=maintenance,
            maintenance_ends=_all(MaintenanceEnd, metadata, bad),
            parking=_all(Parking, metadata, bad),
            parking_orders=_all(ParkingOrder, metadata, bad),
            wanted=_all(Wanted, metadata, []),
            report=_all(RecoveryReport, metadata, []).get(FLEET),
            hot=power.hot_hosts_in(listed),
            unreadable=tuple(bad),
            user=login.user if login else None,
            aggregates=names,
            settings={k: v for k, v in metadata.items() if k.startswith(_SETTINGS)},
        )

    def write(self, *changes: tuple[type[Any], str, Any]) -> None:
        """Store changes: each is a kind, a name, and the mark or None to remove it."""
        self._store({key_of(kind, name): _encode(mark) for kind, name, mark in changes})

    def write_settings(self, changes: Mapping[str, str | None]) -> None:
        """Make the changes that published_settings has returned."""
        self._store(changes)

    def quarantine(self, rack: Rack, until: float | None) -> None:
        """Quarantine the rack until this time, or end its quarantine."""
        self._set(rack.id, {_QUARANTINE: _encode(Until(until) if until else None)})

    def erase(self) -> Iterator[tuple[str, str]]:
        """Remove all marks, and yield what was removed with its aggregate's name."""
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

    def _fetch(self) -> list[Any]:
        return list(self._api.call("GET", "/os-aggregates")["aggregates"])

    def _list(self) -> list[Any]:
        aggregates = sorted(self._fetch(), key=lambda each: each["id"])
        own = (
            each
            for each in aggregates
            if each["name"] in (NAME, TRUST_NAME)
            or any(key.startswith(_STARTS) for key in each["metadata"])
        )
        self._own = sorted(own, key=lambda each: each["name"] == NAME)
        return aggregates

    def _general(self) -> list[Any]:
        return [each for each in self._own if each["name"] != TRUST_NAME]

    def _named(self, name: str) -> Any:
        return next((each for each in self._own if each["name"] == name), None)

    def _store(self, metadata: Mapping[str, str | None]) -> None:
        if not self._general():
            self._list()
        if not self._general():
            self._create(NAME)
        metadata = self._store_trust_apart(metadata)
        if not metadata:
            return
        *others, last = self._general()
        for each in others:
            if held := {k: v for k, v in metadata.items() if k in each["metadata"]}:
                self._set(each["id"], held)
        self._set(last["id"], metadata)

    def _store_trust_apart(
        self, metadata: Mapping[str, str | None]
    ) -> Mapping[str, str | None]:
        """Store the trust marks apart once there are many. Return the other changes."""
        start = key_of(Trust, "")
        trust = {k: v for k, v in metadata.items() if k.startswith(start)}
        held = {
            k for e in self._general() for k in e["metadata"] if k.startswith(start)
        }
        if not (
            trust and (self._named(TRUST_NAME) or len({*held, *trust}) > _MOST_TRUST)
        ):
            return metadata
        if not self._named(TRUST_NAME):
            self._create(TRUST_NAME)
        self._set(self._named(TRUST_NAME)["id"], trust)
        rest = {k: v for k, v in metadata.items() if k not in trust}
        revision = {TRUST_REVISION: uuid.uuid4().hex}
        return rest | dict.fromkeys(held & trust.keys()) | revision

    def _create(self, name: str) -> None:
        try:
            self._api.call("POST", "/os-aggregates", {"aggregate": {"name": name}})
        except Refused:
            # Somebody else may have made it meanwhile. Nova then answers 409 or 500.
            self._list()
            if not self._named(name):
                raise
        else:
            self._list()

    def _set(self, aggregate: int, metadata: Mapping[str, str | None]) -> Any:
        body = {"set_metadata": {"metadata": metadata}}
        return self._api.call("POST", f"/os-aggregates/{aggregate}/action", body)


def quarantined(metadata: Mapping[str, str]) -> bool:
    """Return whether an aggregate's metadata has a quarantine that is in force."""
    mark = _quarantine(metadata)
    return mark is not None and mark.until > clock.now()


def _quarantine(metadata: Mapping[str, str]) -> Until | None:
    # Only a preference rests on it, so a mangled one must not stop the scheduler.
    with contextlib.suppress(KeyError, codec.Unreadable):
        return codec.decode(Until, codec.parse(metadata[_QUARANTINE]))
    return None


def maintenance_in(
    metadata: Mapping[str, str], bad: list[str]
) -> dict[str, Maintenance]:
    """Return the hosts in maintenance, and add the unreadable keys to bad.

    Somebody may be working on a host whose mark is unreadable, so it counts too.
    """
    start = key_of(Maintenance, "")
    hosts = (key.removeprefix(start) for key in metadata if key.startswith(start))
    return dict.fromkeys(hosts, Maintenance(0)) | _all(Maintenance, metadata, bad)


def parking_in(
    metadata: Mapping[str, str],
) -> tuple[dict[str, Parking], dict[str, ParkingOrder], dict[str, Wanted]]:
    """Return by host the marks of parking that can be read."""
    orders = _all(ParkingOrder, metadata, [])
    return _all(Parking, metadata, []), orders, _all(Wanted, metadata, [])


def key_of(kind: type[Any], name: str) -> str:
    return f"{_PREFIX}{_KINDS[kind]}:{name}"


def _all(
    kind: type[Mark], metadata: Mapping[str, str], bad: list[str]
) -> dict[str, Mark]:
    """Return the marks of one kind by name, and add the unreadable keys to bad."""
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
