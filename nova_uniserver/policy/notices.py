"""Which servers get notices, what a notice says, and how long a server waits after one.

A notice is a value in the server's metadata, which its owner can forge or delete. So a
wait never rests on that value. The only thing that is read from it is the owner's
acknowledgement, which can only end a wait early.
"""

import dataclasses
import datetime
import enum
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nova_uniserver.policy.health.guests import RESTART_PREFIX
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import drain, restore
from nova_uniserver.policy.recovery.drain import DrainAction, DrainStep
from nova_uniserver.policy.recovery.restore import Requester

#: The key of the notice in a server's metadata.
KEY = "uniserver:notice"
#: Asks for notices, as an extra spec or in a server's metadata.
OPT_IN = "uniserver:notices"
#: The extra spec by which a flavor promises time. It also asks for notices.
SECONDS = "uniserver:notice_seconds"
#: A victim's task_state while it waits. Nova then refuses the actions by which its
#: owner could keep it from being shelved, and still lets the owner write metadata.
#: Nova's notifications fail on a task that Nova does not know. It gives these two to
#: no active server, and a compute service that starts leaves them alone.
TASK = "restoring"
#: Replaces that task to end the wait, when a dead host's server needs the room.
TASK_DUE = "unrescuing"
#: A host's entry in a server's actions, when it starts the guest after its own boot.
BOOT_ENTRY = restore.ENTRY_PREFIX + "start_after_boot"
#: Seconds for which a notice of an evacuation or a restart stays.
KEPT = 3600.0
#: The states in which Nova lets anybody write a server's metadata.
WRITABLE = ("active", "paused", "suspended", "stopped")
# Seconds within which a victim's shelve or its wait follows the scheduler's entry.
_EVICTION_BEGINS = 60.0
# After these actions an earlier evacuation or restart is no longer news.
_LATER_MOVES = ("shelve", "live-migration", "migrate")
_TRUE = ("1", "t", "true", "on", "y", "yes")


class What(enum.StrEnum):
    LIVE_MIGRATION = "live_migration"
    COLD_MIGRATION = "cold_migration"
    SHELVE = "shelve"
    DELETE = "delete"
    EVACUATED = "evacuated"
    RESTARTED = "restarted"


_DEPARTURES = {
    DrainAction.LIVE_MIGRATE: What.LIVE_MIGRATION,
    DrainAction.COLD_MIGRATE: What.COLD_MIGRATION,
    DrainAction.DELETE: What.DELETE,
}
_DRAIN_CAUSES = {
    "host_unreliable": "host_failing",
    "host_unavailable": "host_failing",
    "group_leaves": "affinity_group",
}


@dataclasses.dataclass(frozen=True)
class NoticeSettings:
    #: The most that a flavor can promise.
    max_seconds: float


@dataclasses.dataclass(frozen=True)
class Notice:
    #: Nobody can guess it for a wait, so no notice is acknowledged in advance.
    id: str
    what: What
    #: One of a few fixed words. It names no host and no other server.
    why: str
    not_before: float
    #: The host that a drain takes the server from. The owner is not told.
    host: str = ""

    @property
    def facts(self) -> dict[str, str]:
        """Return what the owner is told."""
        when = datetime.datetime.fromtimestamp(math.ceil(self.not_before), datetime.UTC)
        return {
            "what": self.what.value,
            "why": self.why,
            "not_before": f"{when:%Y-%m-%dT%H:%M:%SZ}",
            "id": self.id,
        }

    @property
    def text(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.facts.items())

    def is_acknowledged(self, value: str) -> bool:
        """Return whether this value of the server's metadata acknowledges it."""
        return value.strip() == f"ack-{self.id}"

    def is_shown(self, value: str) -> bool:
        return value == self.text or self.is_acknowledged(value)

    def is_over(self, value: str, now: float) -> bool:
        """Return whether the wait is over, given the value in the server's metadata."""
        return now >= self.not_before or self.is_acknowledged(value)


def has_our_task(state: str, task: str | None) -> bool:
    """Return whether a server's task is a scheduler's, for a wait after a notice."""
    return state == "active" and task in (TASK, TASK_DUE)


def is_true(value: str) -> bool:
    return value.strip().lower() in _TRUE


def wanted(extra_specs: Mapping[str, str], *, by_owner: bool) -> bool:
    """Return whether a server gets notices."""
    return by_owner or is_true(extra_specs.get(OPT_IN, "")) or _seconds(extra_specs) > 0


def promise(extra_specs: Mapping[str, str], limit: float, *, runs: bool) -> float:
    """Return the seconds that a server gets. A guest that is off gets none."""
    return min(_seconds(extra_specs), limit) if runs else 0


def _seconds(extra_specs: Mapping[str, str]) -> int:
    # Nova validates extra specs only from microversion 2.86.
    try:
        return max(int(extra_specs.get(SECONDS, "")), 0)
    except ValueError:
        return 0


def for_departure(
    step: DrainStep, host: str, given: Notice | None, new_id: str, not_before: float
) -> Notice:
    """Return the notice of a server that leaves a host in this step.

    A server waits once in a drain. Its owner can change how it leaves, by stopping it
    for example, and must not gain time by that.
    """
    what = _DEPARTURES[step.action]
    why = _DRAIN_CAUSES.get(step.reason.code, "maintenance")
    if not given or given.host != host:
        return Notice(new_id, what, why, not_before, host)
    if given.what is what:
        return given
    return Notice(new_id, what, why, min(given.not_before, not_before), host)


def hold_back(steps: Sequence[DrainStep], waiting: set[str]) -> list[DrainStep]:
    """Return the steps, with a wait in place of each departure that is not due.

    An affinity group waits as a whole, and not at all once a member has left.
    """
    groups = {each.server.group for each in steps if each.server.id in waiting} - {None}
    why = Reason("notice_period", "the time that a notice has promised is not over")
    return [
        DrainStep(DrainAction.WAIT, each.server, why)
        if each.action in drain.DEPARTURES
        and not each.server.follows
        and (each.server.id in waiting or each.server.group in groups)
        else each
        for each in steps
    ]


def leaving(host: drain.DrainingHost, steps: Sequence[DrainStep]) -> set[str]:
    """Return the servers that the host's drain still has to take away."""
    return {each.server.id for each in steps} | {
        each.id
        for each in host.servers
        if each.move or host.tries(each).requested is not None
    }


class PastAction(NamedTuple):
    """An entry in a server's list of actions."""

    name: str
    by: Requester
    time: float
    request: str
    failed: bool = False


def afterwards(
    actions: Sequence[PastAction], now: float, *, runs: bool
) -> Notice | None:
    """Return the notice of a recent evacuation or restart, if there was one.

    It follows from the actions alone, newest first, so a successor writes the same.
    """
    for each in actions:
        ours = each.by is Requester.US and not each.failed
        if now >= each.time + KEPT or each.name in _LATER_MOVES:
            break
        if ours and each.name == "evacuate":
            what, why = What.EVACUATED, "host_failed"
        elif runs and ours and each.name == "reboot":
            # We also restart the servers that are still on a fenced host at its return.
            evicted = any(
                (a.name, a.by, a.failed) == ("shelve", Requester.US, True)
                for a in actions
                if 0 <= each.time - a.time < KEPT
            )
            what, why = What.RESTARTED, "eviction_failed" if evicted else "host_failed"
        elif runs and each.name == BOOT_ENTRY:
            what, why = What.RESTARTED, "host_rebooted"
        elif runs and each.name.startswith(RESTART_PREFIX):
            what, why = What.RESTARTED, each.name.removeprefix(RESTART_PREFIX)
        else:
            continue
        digest = hashlib.sha256(each.request.encode()).hexdigest()
        return Notice(digest[:12], what, why, math.floor(each.time))
    return None


def eviction_begins(actions: Sequence[PastAction], now: float) -> bool:
    """Return whether a scheduler is about to send the server away."""
    for each in actions:
        if each.name == restore.EVICT_ENTRY:
            return not each.failed and now - each.time < _EVICTION_BEGINS
        if each.name == "shelve":
            break
    return False
