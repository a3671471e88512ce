"""Bounds what a host could offer, so that few of many must be read from placement."""

import dataclasses
import functools
import sys
from collections.abc import Collection

from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.policy import planner
from nova_uniserver.policy.planner import Harm, Resources
from nova_uniserver.scheduler import residents
from nova_uniserver.scheduler.candidates import Candidate

#: So many hosts are simply all read.
FEW = 8
#: Below and above the harm of any plan.
UNKNOWN, HOPELESS = Harm(-sys.maxsize, 0), Harm(sys.maxsize, 0)


@dataclasses.dataclass(frozen=True)
class Prospects:
    placement: PlacementApi
    request: planner.Request
    providers: Collection[str]
    #: Where our own hold makes the free room look smaller than it is.
    held: Collection[str]
    #: False if placement cannot tell what is free everywhere.
    possible: bool

    def bound(self, host: Candidate) -> Harm:
        """No plan with this host does less harm."""
        provider = host.state.uuid
        plain = self.possible and self.request.count == 1 and provider not in self.held
        if len(self.providers) <= FEW or host.clearing or not plain:
            return UNKNOWN
        free = self._free.get(provider, dict.fromkeys(residents.SIZED, 0))
        need = {
            name: amount
            for name, amount in self.request.resources.items()
            if name in residents.SIZED and name in free
        }
        lack = planner.excess(need, free)
        if not lack and need == self.request.resources:
            # Room has appeared since Nova looked.
            return UNKNOWN
        return planner.least_harm(host.sized, lack) or HOPELESS

    @functools.cached_property
    def _free(self) -> dict[str, Resources]:
        """A provider that is missing has none of these classes left."""
        free: dict[str, Resources] = {}
        for name in residents.SIZED:
            if any(provider not in free for provider in self.providers):
                free |= self.placement.free(name)
        return free
