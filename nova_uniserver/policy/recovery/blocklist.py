"""Decides when a host is blocklisted in Ceph, whose disks that protects, and how long.

The host may still run. So a block counts only for a server that cannot write anywhere
else, and it stays until no guest is left that could write once it is lifted.
"""

import dataclasses
import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from nova_uniserver.policy.reasons import Reason

#: Why a host that is back is not released.
STILL_BLOCKED = Reason(
    "still_blocklisted",
    "it stays blocklisted in Ceph until none of its old guests runs, and its servers "
    "have no disks; if it has not rebooted, reboot it while it is forced down",
)
#: Why a block is lifted while the guests that it has cut off may run.
CALLED_OFF = Reason("heartbeat_back", "its heartbeat is back, and no server has left")


class Entry(enum.StrEnum):
    """What Ceph's blocklist has for the whole of a host's address."""

    NONE = "not blocklisted"
    OURS = "blocklisted"
    FOREIGN = "blocklisted by somebody else"


@dataclasses.dataclass(frozen=True)
class Image:
    """The addresses of an RBD image's clients. A lock outlasts its holder's death."""

    watchers: tuple[str, ...] = ()
    lockers: tuple[str, ...] = ()
    #: Why they are not known.
    error: str = ""


@dataclasses.dataclass(frozen=True)
class CephView:
    """What a cluster shows of one host."""

    address: str
    entry: Entry
    fsid: str
    monitors: tuple[str, ...]
    #: Those of the requested images that exist, by POOL/NAME.
    images: Mapping[str, Image]


class Disk(NamedTuple):
    #: Such as "its root disk".
    label: str
    #: The names that its RBD image may have, as POOL/NAME. Other storage has none.
    images: tuple[str, ...] = ()
    #: Nova tells a disk's cluster by its fsid, and Cinder by its monitors. A store
    #: that an operator has named tells none.
    cluster: frozenset[str] = frozenset()
    multiattach: bool = False


class Guest(NamedTuple):
    running: bool
    disks: Sequence[Disk] = ()
    #: Why its disks are not known.
    error: str = ""


def image_names(guests: Iterable[Guest]) -> list[str]:
    return sorted({name for g in guests for disk in g.disks for name in disk.images})


def _image(disk: Disk, view: CephView) -> Image | None:
    """Return the disk's image. A mirror in this cluster of another's does not count."""
    image = next((view.images[n] for n in disk.images if n in view.images), None)
    if disk.cluster:
        return image if disk.cluster & {view.fsid, *view.monitors} else None
    used = image and view.address in (*image.watchers, *image.lockers)
    return image if used else None


def proves_address(guests: Iterable[Guest], view: CephView) -> bool | None:
    """Return whether these guests of a living host reach Ceph from its address.

    Return None if nothing shows it. Other hosts watch a multiattach volume too.
    """
    disks = (disk for each in guests for disk in each.disks if not disk.multiattach)
    images = (_image(disk, view) for disk in disks)
    watched = [each for each in images if each and each.watchers]
    return any(view.address in each.watchers for each in watched) if watched else None


def still_watches(view: CephView) -> bool:
    """Return whether the host renews a watch, or did so until a moment ago."""
    return any(view.address in each.watchers for each in view.images.values())


def refusal(
    guests: Sequence[Guest], view: CephView, other_hosts: Collection[str]
) -> str | None:
    """Return why a silent host is not blocklisted."""
    if view.entry is Entry.OURS:
        return None
    if view.entry is Entry.FOREIGN:
        # Ceph has one entry for each address, and that one may end at any time.
        return f"{view.address} is {view.entry}; remove that entry, or await its end"
    if still_watches(view):
        return "the host still renews its RBD watches, so its guests may be running"
    lockers = {address for each in view.images.values() for address in each.lockers}
    if lockers and view.address not in lockers:
        return f"its disks are locked from {min(lockers)}, not from {view.address}"
    found = [obstacle(each, view, other_hosts) for each in guests if each.running]
    if all(found):
        example = f", for one because {found[0]}" if found else ""
        return f"a block would bring none of its servers back{example}"
    return None


def obstacle(
    guest: Guest, view: CephView, other_hosts: Collection[str]
) -> Reason | None:
    """Return why a block of its host would not cut a guest off from all its disks."""
    if guest.error:
        return Reason("disks_unknown", f"its disks are not known: {guest.error}")
    for disk in guest.disks:
        if not (image := _image(disk, view)):
            text = f"{disk.label} is not in the Ceph cluster that blocklists its host"
            return Reason("disk_not_blocklisted", text)
        if image.error:
            text = f"Ceph does not show {disk.label}: {image.error}"
            return Reason("disks_unknown", text)
        if view.address in image.lockers:
            # The guest has written from there. A watcher is a mirror, or a backup.
            continue
        # The host may have another address than the one that is blocked.
        users = set(image.lockers).difference(other_hosts)
        users |= set(image.watchers).difference(other_hosts if disk.multiattach else ())
        if users := users - {view.address}:
            text = f"{disk.label} is in use from {min(users)}, which is not blocklisted"
            return Reason("disk_in_use", text)
    return None


def reason_to_lift(
    *, relied_on: bool, forced_down: bool, no_guests: bool, replaced: bool
) -> Reason | None:
    """Return why the block of a host that sends heartbeats may be lifted.

    No_guests is the host's own, current word. Replaced means that Nova has another
    service of the same name, which starts only on a host without guests.
    """
    if no_guests:
        return Reason("old_guests_gone", "none of its old guests runs")
    if replaced:
        return Reason("host_replaced", "its compute service is a new one")
    return None if relied_on or forced_down else CALLED_OFF
