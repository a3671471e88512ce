"""The marks that we keep in Nova and placement, where only an admin can write."""

import dataclasses
import functools
import hashlib
import uuid
from collections.abc import Mapping

from nova_uniserver.cloud import codec
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.recovery import restore
from nova_uniserver.policy.scheduling.placement import HostStatus, StoragePath

#: Later formats may add stats, traits and fields, but never change what these mean.
FORMAT = 1

PREFIX = "CUSTOM_UNISERVER_"
STATE_TRAITS = {state: PREFIX + state.name for state in State}
EXTENDED = PREFIX + "EXTENDED"
BLIND = PREFIX + "BLIND"
DRY_RUN = PREFIX + "DRY_RUN"
SHARED_DISKS = PREFIX + "SHARED_DISKS"
STOPPED = PREFIX + "STOPPED"
STORAGE_LOST = PREFIX + "STORAGE_LOST"
USER_PREFIX = PREFIX + "USER_"
#: The traits that a host writes itself. It leaves all others alone.
HOST_TRAITS = frozenset(
    {*STATE_TRAITS.values(), EXTENDED, BLIND, DRY_RUN, SHARED_DISKS, STOPPED}
    | {STORAGE_LOST}
)

#: The owner of every hold in placement.
HOLD_PROJECT = "uniserver-hold"
#: In the place of a newcomer, in the hold that keeps servers off a host under test.
FENCE_TEST = "(fence test)"
#: Our own entries in a server's list of actions.
EVICT_ACTION, KEEP_STOPPED_ACTION = restore.EVICT_ENTRY, restore.KEEP_STOPPED_ENTRY
MAKE_ROOM_ACTION = restore.ENTRY_PREFIX + "make_room"
# "univ" in hexadecimal. It lets us find our consumers and requests by their ids.
_UUID_START = "756e6976"
REQUEST_PREFIX = f"req-{_UUID_START}"
# Placement's limit for a user id.
_NOTE_LENGTH = 255
# The stats that _status takes, in its order.
_FIELDS = (
    "state",
    "margins",
    "blind",
    "dry_run",
    "store",
    "verifies_images",
    "storage",
    "suspect",
)
_STATS = [f"uniserver_{name}" for name in _FIELDS]


@dataclasses.dataclass(frozen=True)
class HoldNote:
    """Describes one part of a hold. It is stored in the place of its user id."""

    taken: float
    #: From then on anybody may end it.
    expires: float
    newcomer: str
    #: The server whose allocation this is, if it is not free room.
    victim: str | None = None
    #: What the newcomer will leave unused on this host.
    spare: Mapping[str, int] = dataclasses.field(default_factory=dict)


def user_class(user: str) -> str:
    """Return the resource class by which the recovery service names its user.

    A host has no login of ours, and cannot read an aggregate from inside a cell.
    Every release of placement has resource classes, but not all have traits.
    """
    return USER_PREFIX + hashlib.sha256(user.encode()).hexdigest().upper()


def hold_consumer(server: str | None = None) -> str:
    """Return a new consumer, or the one that holds room for a member of a group."""
    return _UUID_START + (server or str(uuid.uuid4()))[len(_UUID_START) :]


def request_id() -> str:
    return f"req-{hold_consumer()}"


def is_hold_id(consumer: str) -> bool:
    """Return whether the consumer has the ID of a hold."""
    return consumer.startswith(_UUID_START)


def hold_user(note: HoldNote) -> str:
    """Return the note as text that fits into the user id of an allocation."""
    taken, expires = round(note.taken, 1), round(note.expires, 1)
    rounded = dataclasses.replace(note, taken=taken, expires=expires)
    text = codec.encode(rounded, format=FORMAT)
    # The spare room can be left out: it only saves other requests an eviction.
    short = len(text) <= _NOTE_LENGTH or not note.spare
    return text if short else hold_user(dataclasses.replace(note, spare={}))


def hold_note(project: str, user: str) -> HoldNote | None:
    """Return the note of a hold. One whose end cannot be read has expired."""
    if project != HOLD_PROJECT:
        return None
    expired = HoldNote(0, 0, "")
    try:
        return codec.salvage(expired, codec.parse(user))
    except codec.Unreadable:
        return expired


def traits(status: HostStatus) -> set[str]:
    flags = {
        STATE_TRAITS[status.state]: True,
        EXTENDED: status.margins is Margins.EXTENDED,
        BLIND: status.blind,
        DRY_RUN: status.dry_run,
        SHARED_DISKS: bool(status.store),
        STORAGE_LOST: status.storage is not StoragePath.OK,
    }
    return {trait for trait, applies in flags.items() if applies}


def stats(status: HostStatus) -> dict[str, str]:
    """Return the status as entries of the compute node's stats, which filters see."""
    verifies = status.verifies_images
    return {
        **({} if verifies is None else {"uniserver_verifies_images": str(verifies)}),
        "uniserver_format": str(FORMAT),
        "uniserver_state": status.state.value,
        "uniserver_margins": status.margins.value,
        "uniserver_blind": str(status.blind),
        "uniserver_dry_run": str(status.dry_run),
        "uniserver_store": status.store,
        "uniserver_storage": status.storage.value,
        "uniserver_suspect": str(status.suspect),
    }


def status(stats: Mapping[str, str] | None) -> HostStatus:
    """Return the status in these stats. An unknown value never passes for health."""
    if not stats or "uniserver_state" not in stats:
        return HostStatus()
    return _status(*map(stats.get, _STATS))


# The scheduler reads every host for every request, and most are alike.
@functools.lru_cache(1024)
def _status(*values: str | None) -> HostStatus:
    state, margins, blind, dry_run, store, verifies, storage, suspect = values
    paths = {None: StoragePath.OK} | {each.value: each for each in StoragePath}
    return HostStatus(
        {each.value: each for each in State}.get(state or "", State.UNRELIABLE),
        Margins.NOMINAL if margins == Margins.NOMINAL else Margins.EXTENDED,
        blind=blind != "False",
        dry_run=dry_run == "True",
        store=store or "",
        verifies_images=None if verifies is None else verifies != "False",
        storage=paths.get(storage, StoragePath.LOST),
        suspect=suspect not in (None, "False"),
    )
