"""Whether the snapshot that an eviction made is still needed.

Nova does not show which image holds a shelved server's disk, and an operator can reset
a server that has no disk to ACTIVE. So a state proves nothing. A snapshot goes only on
evidence that its server is deleted or has its disk on a host.
"""

import dataclasses
from collections.abc import Sequence

from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery.restore import Requester, ServerAction

_ON_A_HOST = ("active", "stopped", "paused", "suspended", "rescued", "resized")
# After any of these, the disk on the host may not be the one that was shelved.
_REPLACE_DISK = ("shelveOffload", "unshelve", "rebuild", "evacuate", "resetState")

SERVER_DELETED = Reason("server_deleted", "its server has been deleted")
SERVER_UNSHELVED = Reason("server_unshelved", "its server has been unshelved")
SHELVE_FAILED = Reason("shelve_failed", "its server was never shelved")
UNNEEDED = (SERVER_DELETED, SERVER_UNSHELVED, SHELVE_FAILED)
ONLY_DISK = Reason("only_disk", "it may be its server's only disk")
SERVER_BUSY = Reason("busy", "its server is busy")
#: The server may belong to another region that uses the same Glance.
SERVER_UNKNOWN = Reason("server_unknown", "Nova shows no such server that we shelved")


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
    #: A server that was built from the snapshot. Read only if nothing else keeps it.
    base_of: str | None = None


def judge(case: SnapshotCase) -> Reason:
    """Return why the snapshot is kept, or one of the reasons in UNNEEDED."""
    since = _from_our_shelve(case.actions)
    if not since or case.state is None:
        return SERVER_UNKNOWN
    if case.base_of:
        return Reason("snapshot_in_use", f"server {case.base_of} was built from it")
    if case.state == "deleted":
        return SERVER_DELETED
    if case.unshelved:
        return SERVER_UNSHELVED
    if case.task:
        return SERVER_BUSY
    if case.state.startswith("shelved"):
        return ONLY_DISK
    if not case.complete:
        return SHELVE_FAILED
    doubt = not case.records_resets or any(each.name in _REPLACE_DISK for each in since)
    kept_its_disk = case.on_a_host and case.state in _ON_A_HOST and not doubt
    return SHELVE_FAILED if kept_its_disk else ONLY_DISK


def may_have_lost_disk(actions: Sequence[ServerAction]) -> bool:
    """Return whether an offload may have removed the disk of a server that stayed."""
    return any(
        each.name == "shelveOffload" or (each.name == "shelve" and each.failed)
        for each in _from_our_shelve(actions)
    )


def _from_our_shelve(actions: Sequence[ServerAction]) -> Sequence[ServerAction]:
    """Return our last shelve and the actions after it, or none if we made none."""
    ours = [(each.name, each.by) == ("shelve", Requester.US) for each in actions]
    return actions[: ours.index(True) + 1] if any(ours) else ()
