"""Which servers may be evicted for a newcomer.

Its *peers* are the members of its group and the servers that its hints name. A tenant
chooses them, so they are spared only at the cost of that tenant's own servers.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping

from nova_uniserver.policy.capabilities import Obstacle
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import eviction_plan
from nova_uniserver.policy.scheduling.preemption import PreemptionSettings

_OFF_STATES = ("stopped", "paused", "suspended")
_GOING_OFF = ("powering-off", "pausing", "suspending")
_COMING_ON = ("powering-on", "reboot", "unpausing", "resuming")


@dataclasses.dataclass(frozen=True, slots=True)
class Resident:
    """A server on a host that a newcomer wants."""

    id: str
    name: str
    rank: Rank
    busy: bool = False
    locked: bool = False
    #: Why it cannot be shelved, or would not come back.
    obstacle: Obstacle | None = None
    project: str = ""


def busy(state: str, task: str | None, *, guest_on: bool) -> bool:
    """Return whether the server is changing.

    An active one whose guest is off is about to be started by its host, or to be marked
    stopped by Nova.
    """
    return task is not None or (state == "active" and not guest_on)


def low_priority(rank: Rank, settings: PreemptionSettings) -> bool:
    """Return whether its flavor's priority is one that may be evicted."""
    return rank.marked and rank.priority <= settings.max_evictable_priority


def protection(resident: Resident) -> Obstacle | None:
    """Return why the server is not evicted, whatever its priority."""
    if resident.rank.exempt:
        return Obstacle.EXEMPT
    if resident.obstacle:
        return resident.obstacle
    if resident.locked:
        return Obstacle.LOCKED
    return Obstacle.BUSY if resident.busy else None


def evictable(resident: Resident, newcomer: Rank, settings: PreemptionSettings) -> bool:
    """Return whether it may be a victim. It must be safe to shelve, for any action."""
    return (
        low_priority(resident.rank, settings)
        and resident.rank.priority < newcomer.priority
        and not protection(resident)
    )


def is_off(state: str, task: str | None, *, guest_off: bool) -> bool:
    """Return whether a victim in this state must come back stopped.

    A guest that has shut itself down is ACTIVE until Nova notices.
    """
    if (task or "").startswith(_COMING_ON):
        return False
    return state in _OFF_STATES or task in _GOING_OFF or guest_off


@dataclasses.dataclass(frozen=True)
class PeerVerdict:
    """What one host's peers mean for a plan on that host."""

    #: They must go if the newcomer is to come.
    required: frozenset[str] = frozenset()
    #: It could be evicted, but must stay, since the newcomer wants to be with it.
    kept: Resident | None = None


@dataclasses.dataclass(frozen=True)
class Peers:
    members: frozenset[str] = frozenset()
    #: How many members one host may have, with the newcomer.
    most: float = math.inf
    #: Empty if no filter heeds the hint.
    same_host: frozenset[str] = frozenset()
    different_host: frozenset[str] = frozenset()

    @property
    def all(self) -> frozenset[str]:
        return self.members | self.same_host | self.different_host

    def slots(self, present: Iterable[str]) -> float:
        """Return how many members of the group may join these servers on one host."""
        return max(0, self.most - len(self.members.intersection(present)))

    def judge(
        self, servers: Iterable[str], evictable: Mapping[str, Resident]
    ) -> PeerVerdict:
        """Return who must go and who must stay, of the servers on one host."""
        if not (named := self.all):
            return PeerVerdict()
        present = named.intersection(servers)

        def least_first(servers: Collection[str]) -> list[str]:
            able = (each for each in evictable if each in servers)
            return sorted(able, key=lambda each: evictable[each].rank.priority)

        near = self.same_host & present
        kept = least_first(near)[-1] if near and near <= evictable.keys() else None
        required = set(least_first(self.different_host - {kept}))
        members = (self.members & present) - required
        if len(members) >= self.most:
            surplus = len(members) - int(self.most) + 1
            required.update(least_first(members - {kept})[:surplus])
        return PeerVerdict(frozenset(required), evictable[kept] if kept else None)


def beside_kept_peer(
    host: eviction_plan.CandidateHost,
    kept: eviction_plan.Evictable,
    own: Collection[str],
    request: eviction_plan.Demand,
) -> eviction_plan.CandidateHost:
    """Return the host without the victims that would go only because a peer is kept.

    Those of the peer's priority or below remain, and so do the project's own.
    """
    whole = dataclasses.replace(host, victims=[*host.victims, kept])
    best = eviction_plan.plan([whole], request)
    needed = (
        best.disruption.highest_priority if isinstance(best, eviction_plan.Plan) else 0
    )
    ceiling = max(kept.priority, needed)
    victims = [v for v in host.victims if v.priority <= ceiling or v.id in own]
    return dataclasses.replace(host, victims=victims)
