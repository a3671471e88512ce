"""Whether the snapshot that an eviction made is still needed.

Nova does not show which image holds a shelved server's disk, and an operator can reset
a server that has no disk to ACTIVE. So a state proves nothing. A snapshot goes only on
evidence that its server is deleted or has its disk on a host.
"""

import dataclasses
import enum
from collections.abc import Sequence

from nova_uniserver.policy.recovery.restore import Requester, ServerAction

_ON_A_HOST = ("active", "stopped", "paused", "suspended", "rescued", "resized")
# After any of these, the disk on the host may not be the one that was shelved.
_UNSETTLING = ("shelveOffload", "unshelve", "rebuild", "evacuate", "resetState")


class SnapshotUse(enum.StrEnum):
    SERVER_DELETED = "its server has been deleted"
    SERVER_UNSHELVED = "its server has been unshelved"
    SHELVE_FAILED = "its server was never shelved"

    ONLY_DISK = "it may be its server's only disk"
    SERVER_BUSY = "its server is busy"
    #: The server may belong to another region that uses the same Glance.
    SERVER_UNKNOWN = "Nova shows no such server that we have shelved"

    @property
    def deletes(self) -> bool:
        return self in (self.SERVER_DELETED, self.SERVER_UNSHELVED, self.SHELVE_FAILED)


@dataclasses.dataclass(frozen=True, slots=True)
class SnapshotCase:
    """A snapshot's server, as it was read after the snapshot had been listed."""

    #: Nova's vm_state and task_state. A server that Nova does not show, not even
    #: among the deleted ones, has neither.
    state: str | None
    task: str | None
    on_a_host: bool
    #: Newest first. Nova keeps those of a deleted server until they are archived.
    actions: Sequence[ServerAction]
    #: A host has completed an unshelve that was requested after our last shelve.
    unshelved: bool
    #: The snapshot's upload has ended.
    complete: bool
    #: False on Ocata, whose actions show neither a reset nor an offload.
    records_resets: bool = True


def judge(case: SnapshotCase) -> SnapshotUse:
    since = since_our_shelve(case.actions)
    if since is None or case.state is None:
        return SnapshotUse.SERVER_UNKNOWN
    if case.state == "deleted":
        return SnapshotUse.SERVER_DELETED
    if case.unshelved:
        return SnapshotUse.SERVER_UNSHELVED
    if case.task:
        return SnapshotUse.SERVER_BUSY
    if case.state.startswith("shelved"):
        return SnapshotUse.ONLY_DISK
    if not case.complete:
        return SnapshotUse.SHELVE_FAILED
    doubt = not case.records_resets or any(each.name in _UNSETTLING for each in since)
    kept_its_disk = case.on_a_host and case.state in _ON_A_HOST and not doubt
    return SnapshotUse.SHELVE_FAILED if kept_its_disk else SnapshotUse.ONLY_DISK


def since_our_shelve(actions: Sequence[ServerAction]) -> Sequence[ServerAction] | None:
    """Return the actions after our last shelve, or None if we made none."""
    for index, each in enumerate(actions):
        if each.name == "shelve" and each.by is Requester.US:
            return actions[:index]
    return None
