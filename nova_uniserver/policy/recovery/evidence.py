"""Decides whether a host is certainly dead, so that its fence need not await silence.

The guards count the hosts that have stopped together. When the first heartbeat is
overdue, the others may not even be due. So each other host must be accounted for: it
has shown life since the death, or it is overdue too, and then counts as silent.
A scheduler, a conductor and the queue must have outlived the host as well.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import guards
from nova_uniserver.policy.recovery.guards import (
    CONTROLLERS,
    GuardSettings,
    WatchedHost,
)
from nova_uniserver.policy.recovery.probes import Sign

POWER_OFF = Reason("reads_off", "its heartbeat is overdue and its power reads off")
CRASHED = Reason("crashed", "its heartbeat is overdue and its crash kernel has called")


class Evidence(NamedTuple):
    """What shows that a host with an overdue heartbeat is dead."""

    reason: Reason
    #: The other hosts that have responded to a probe since.
    responsive: frozenset[str] = frozenset()
    #: Another host has answered a call through the queue since.
    queue_works: bool = False


def hosts_to_check(
    overdue: Collection[WatchedHost],
    total: int,
    settings: GuardSettings,
) -> list[WatchedHost]:
    """Return the overdue hosts that may be fenced early, given evidence.

    There are none if the guards would stop all fences once these hosts are silent.
    """
    silent = [host._replace(quiet=settings.silence) for host in overdue]
    if guards.find_trouble(silent, total, dict.fromkeys(CONTROLLERS, 0), settings):
        return []
    return [h for h in overdue if h.expected_up and h.quiet < settings.silence]


def refutes(sign: Sign | None, reason: Reason) -> bool:
    """Return whether the probe's result contradicts a reading or a call."""
    # A crash kernel refuses connections.
    return sign is not None and (sign, reason) != (Sign.KERNEL, CRASHED)


def unaccounted(dead: WatchedHost, hosts: Collection[WatchedHost]) -> list[str]:
    """Return the hosts that may have died with this one, and are not overdue yet."""
    return [
        host.name
        for host in hosts
        if not (host.overdue or host.down or host.paused or _outlived(host, dead))
    ]


def is_conclusive(
    dead: WatchedHost,
    evidence: Evidence,
    hosts: Collection[WatchedHost],
    controllers: Mapping[str, Sequence[WatchedHost]],
) -> bool:
    """Return whether the host may be fenced without waiting for any other."""

    def is_alive(node: WatchedHost) -> bool:
        responds = node.name in evidence.responsive and not node.overdue
        return responds or _outlived(node, dead)

    # Only a compute host's heartbeat passes through the queue.
    beat = any(_outlived(host, dead) and not host.down for host in hosts)
    return (
        (evidence.queue_works or beat)
        and all(any(map(is_alive, controllers.get(each, ()))) for each in CONTROLLERS)
        and evidence.responsive.issuperset(unaccounted(dead, hosts))
    )


def _outlived(host: WatchedHost, dead: WatchedHost) -> bool:
    """Return whether a host has sent a heartbeat since the dead one's was due."""
    return host.sent_within <= dead.missed
