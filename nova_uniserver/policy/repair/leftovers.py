"""Which of a server's volume attachments a move has left behind, and may be deleted."""

import dataclasses
from collections.abc import Sequence

from nova_uniserver.policy.migrations import ENDED
from nova_uniserver.policy.reasons import Reason

LEFT_BEHIND = Reason("attachment_left_behind", "a move has left it behind")
# The kinds of connection for which a backend does nothing when one is terminated.
_NO_EXPORT = ("rbd",)


@dataclasses.dataclass(frozen=True)
class VolumeAttachment:
    id: str
    volume: str
    #: In Cinder's words: reserved, attaching, attached and so on.
    status: str
    #: The driver_volume_type of its connection, or None if it is only a reservation.
    kind: str | None = None
    #: Cinder shows it only for the status attached, and only to an admin.
    host: str | None = None
    #: When it was connected, in ISO 8601, or "".
    since: str = ""


@dataclasses.dataclass(frozen=True)
class LastMove:
    status: str
    destination: str | None


def is_idle(
    state: str, task: str | None, host: str | None, move: LastMove | None
) -> bool:
    """Return whether no move of the server is under way.

    The task alone does not tell, since an operator can reset it. The record alone does
    not either, since it stays open if the source dies after the server has arrived.
    """
    if task or state in ("building", "resized"):
        return False
    if move is None or state == "shelved_offloaded":
        return True
    return move.status in ENDED or (host is not None and move.destination == host)


def plan(
    attachments: Sequence[VolumeAttachment], named: str, state: str, host: str | None
) -> list[tuple[VolumeAttachment, Reason]]:
    """Return the attachments to delete, as LEFT_BEHIND, and those to alert about."""
    offloaded = state == "shelved_offloaded"
    if not (host or offloaded):
        return []
    unused = removable(attachments, named, None if offloaded else host)
    text = "the server may depend on it, though Nova names another"
    return [
        (each, LEFT_BEHIND if each in unused else Reason("attachment_in_doubt", text))
        for each in attachments
        if each in unused or (each.id != named and state != "error")
    ]


def removable(
    attachments: Sequence[VolumeAttachment], named: str, guest_host: str | None
) -> list[VolumeAttachment]:
    """Return those of one server's attachments of one volume that may be deleted.

    Named is the one in its block device mapping, and guest_host is None if its guest
    exists nowhere. Without the named one nothing goes, or the volume could become free.
    """
    kept = next((each for each in attachments if each.id == named), None)
    if kept is None:
        return []
    return [
        each
        for each in attachments
        if each is not kept and (guest_host is None or _unused(each, kept, guest_host))
    ]


def _unused(other: VolumeAttachment, kept: VolumeAttachment, guest_host: str) -> bool:
    """Return whether the guest keeps its disk when this attachment is deleted.

    Many backends export a volume once for each host, and end that export with any of
    the host's attachments.
    """
    if other.kind is None:
        return True
    if kept.host != guest_host:
        # The mapping may be wrong, and the guest may use the other one.
        return False
    if other.kind in _NO_EXPORT:
        return True
    if other.host:
        return other.host != guest_host
    # Only a move to another host adds an attachment to one that is in use.
    return bool(kept.since) and other.since > kept.since
