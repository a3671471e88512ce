"""The guards that concern the whole fleet. fencing.py applies them to each host.

Trouble that looks fleet-wide is more likely a fault of the queue, the network or the
control plane than many deaths. So it stops all fences that no operator has ordered.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from nova_uniserver.policy.reasons import Reason

#: The seconds over which fences are counted against their limit.
WINDOW = 3600.0
#: Without these an evacuation cannot work.
CONTROLLERS = ("nova-conductor", "nova-scheduler")


@dataclasses.dataclass(frozen=True)
class GuardSettings:
    silence: float
    settle_time: float
    max_silent: int
    max_silent_share: float
    max_fences_per_hour: int


class WatchedHost(NamedTuple):
    name: str
    #: Seconds since its last heartbeat.
    quiet: float
    rack: str | None = None
    #: An operator has disabled it, and it is not known to have died since.
    disabled: bool = False
    paused: bool = False
    #: It is forced down, by us or by anybody else, and needs no further fence.
    down: bool = False
    #: An operator has ordered its recovery within the window.
    ordered: bool = False
    #: It is disabled or in maintenance, and nobody has checked yet whether it has died.
    unchecked: bool = False
    #: Its next heartbeat should have come, and was due this many seconds ago.
    overdue: bool = False
    missed: float = 0.0
    #: Its last heartbeat was sent at most this many seconds ago.
    sent_within: float = math.inf
    in_maintenance: bool = False
    #: It is in maintenance, and is not known to have servers.
    presumed_empty: bool = False

    @property
    def failure_domain(self) -> str:
        """Its rack, or else itself. The hosts of one rack count as one failure."""
        return f"rack {self.rack}" if self.rack else f"host {self.name[:200]}"

    @property
    def expected_up(self) -> bool:
        return not (self.down or self.disabled or self.paused or self.presumed_empty)


class Trouble(NamedTuple):
    """What stops all fencing. The details change while the reason lasts."""

    reason: Reason
    details: str
    #: An evacuation would get lost too.
    stops_evacuations: bool = False


class FleetCondition(NamedTuple):
    trouble: Trouble | None = None
    #: There is trouble, or settle_time has not passed since the last disturbance.
    unstable: bool = False
    disturbed_at: float = -math.inf
    #: The hosts that are silent, and expected to be up.
    silent: frozenset[str] = frozenset()


def find_trouble(
    late: Collection[WatchedHost],
    total: int,
    controllers: Mapping[str, float],
    settings: GuardSettings,
) -> Trouble | None:
    """Return what stops all fencing, given the late hosts and the number of all hosts.

    Controllers has the shortest silence of each of Nova's binaries.
    """
    for binary in CONTROLLERS:
        if controllers.get(binary, math.inf) >= settings.silence:
            reason = Reason("control_plane_down", "the control plane is down")
            return Trouble(reason, f"no {binary} has a heartbeat", True)
    # Hosts that an operator has picked still count, or the rest would follow.
    counted = [host for host in late if host.ordered or host.expected_up]
    # Once a fence is due, so do the unchecked hosts, which may have died with its host.
    if any(host.expected_up and host.quiet >= settings.silence for host in late):
        spared = (h for h in late if (h.disabled or h.presumed_empty) and not h.ordered)
        unchecked = (host for host in spared if host.unchecked)
        counted += [host for host in unchecked if not (host.down or host.paused)]
    failures = len({host.failure_domain for host in counted})
    beating = total - len(late)
    if failures > settings.max_silent:
        limit = f"max_silent ({settings.max_silent})"
    elif failures and failures / (failures + beating) > settings.max_silent_share:
        limit = f"max_silent_share ({settings.max_silent_share:g})"
    else:
        return None
    return Trouble(
        Reason("too_many_silent", "too many hosts are silent"),
        f"{len(counted)} of {total}, as {failures} racks or single hosts, "
        f"is over {limit}",
    )


def assess_fleet(
    before: FleetCondition,
    late: Collection[WatchedHost],
    trouble: Trouble | None,
    now: float,
    settings: GuardSettings,
    *,
    gap: bool,
) -> FleetCondition:
    """Return the fleet's condition after a poll. A gap is a time without a full view.

    Trouble and gaps start settle_time anew. After an outage hosts return one by one,
    so each that returns during that time starts it anew too.
    """
    silent = [host for host in late if host.quiet >= settings.silence]
    returned = before.unstable and before.silent - {host.name for host in silent}
    disturbed_at = now if trouble or gap or returned else before.disturbed_at
    unstable = bool(trouble) or now < disturbed_at + settings.settle_time
    expected = frozenset(host.name for host in silent if host.expected_up)
    return FleetCondition(trouble, unstable, disturbed_at, expected)


def over_limit(host: WatchedHost, recent: Collection[str], limit: int) -> bool:
    """Return whether a fence would exceed the limit, given those of recent domains."""
    racks = {each for each in recent if each.startswith("rack ")}
    single_hosts = sum(each not in racks for each in recent)
    return len(racks - {host.failure_domain}) + single_hosts >= limit
