"""What a newcomer's server group and hints mean for the choice of victims.

Its *peers* are the members of its group and the servers that its hints name. A tenant
chooses them, so they are spared only at the cost of that tenant's own servers.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping

from nova_uniserver.policy.scheduling import eviction_plan
from nova_uniserver.policy.scheduling.victims import Resident


@dataclasses.dataclass(frozen=True)
class PeerVerdict:
    """What one host's peers mean for a plan on that host."""

    #: They must go if the newcomer is to come.
    required: frozenset[str] = frozenset()
    #: It could be evicted, but must stay, since the newcomer wants to be with it.
    anchor: Resident | None = None


@dataclasses.dataclass(frozen=True)
class Peers:
    members: frozenset[str] = frozenset()
    #: Of the members on one host, with the newcomer.
    most: float = math.inf
    #: Empty if no filter heeds the hint.
    same_host: frozenset[str] = frozenset()
    different_host: frozenset[str] = frozenset()

    @property
    def all(self) -> frozenset[str]:
        return self.members | self.same_host | self.different_host

    def judge(
        self, present: Collection[str], evictable: Mapping[str, Resident]
    ) -> PeerVerdict:
        """Return who must go and who must stay, of the servers on one host."""

        def least_first(servers: Collection[str]) -> list[str]:
            able = (each for each in evictable if each in servers)
            return sorted(able, key=lambda each: evictable[each].rank.priority)

        near = self.same_host.intersection(present)
        anchor = least_first(near)[-1] if near and near <= evictable.keys() else None
        required = set(least_first(self.different_host - {anchor}))
        members = self.members.intersection(present) - required
        if len(members) >= self.most:
            surplus = len(members) - int(self.most) + 1
            required.update(least_first(members - {anchor})[:surplus])
        return PeerVerdict(frozenset(required), evictable[anchor] if anchor else None)


def spared(project: str, instead: Iterable[Resident]) -> bool:
    """Return whether a newcomer's peers may stay, if these are evicted instead."""
    return all(each.project == project for each in instead)


def beside_anchor(
    host: eviction_plan.CandidateHost,
    anchor: eviction_plan.Victim,
    own: Collection[str],
    request: eviction_plan.Request,
) -> eviction_plan.CandidateHost:
    """Return the host without the victims that would go only because the anchor stays.

    Those of the anchor's priority or below remain, and so do the project's own.
    """
    whole = dataclasses.replace(host, victims=[*host.victims, anchor])
    best = eviction_plan.plan([whole], request)
    needed = best.harm.highest_priority if isinstance(best, eviction_plan.Plan) else 0
    ceiling = max(anchor.priority, needed)
    victims = [v for v in host.victims if v.priority <= ceiling or v.id in own]
    return dataclasses.replace(host, victims=victims)
