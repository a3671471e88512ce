"""Bounds what a host could offer, so that few of many must be read from placement."""

import dataclasses
import functools
import sys
from collections.abc import Collection

from nova_uniserver.cloud.placement import PlacementApi, Usage
from nova_uniserver.policy.scheduling import eviction_plan
from nova_uniserver.policy.scheduling.eviction_plan import Harm
from nova_uniserver.scheduler.preemption import residents
from nova_uniserver.scheduler.preemption.candidates import Candidate

#: Hosts that are read at first. Each costs two calls, so more are read only while one
#: of them might offer a better plan.
FIRST_BATCH = 4
#: Below and above the harm of any plan.
UNKNOWN, HOPELESS = Harm(-sys.maxsize, 0), Harm(sys.maxsize, 0)


@dataclasses.dataclass(frozen=True)
class HostBounds:
    placement: PlacementApi
    request: eviction_plan.Request
    providers: Collection[str]
    #: Where our own hold makes the free room look smaller than it is.
    held: Collection[str]
    #: False if placement cannot tell what is used on all hosts at once.
    possible: bool

    def bound(self, host: Candidate) -> Harm:
        """No plan with this host does less harm."""
        provider = host.state.uuid
        plain = self.possible and self.request.count == 1 and provider not in self.held
        if len(self.providers) <= FIRST_BATCH or host.clearing or not plain:
            return UNKNOWN
        usage = self._usages.get(provider)
        # What its servers do not account for may be a hold, which may leave room.
        if usage is None or any(
            usage.used.get(name, 0) > host.recorded.get(name, 0)
            for name in residents.SIZED
        ):
            return UNKNOWN
        lack = eviction_plan.excess(self.request.resources, usage.free)
        if not lack:
            # Room has appeared since Nova looked.
            return UNKNOWN
        # Of any other class, a single victim may hold enough.
        sized = {name: lack[name] for name in residents.SIZED if name in lack}
        return eviction_plan.least_harm(host.sized, sized) or HOPELESS

    @functools.cached_property
    def _usages(self) -> dict[str, Usage]:
        usages: dict[str, Usage] = {}
        for name in residents.SIZED:
            if any(provider not in usages for provider in self.providers):
                usages |= self.placement.usages(name)
        return usages
