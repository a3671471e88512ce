"""Reads a refused request, and the hosts that could take it, for the decision."""

import collections
import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple
from urllib import parse

from nova import exception

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.placement import MICROVERSION, Usage
from nova_uniserver.compat import scheduler
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import eviction_decision as decision
from nova_uniserver.policy.scheduling import eviction_plan
from nova_uniserver.policy.scheduling.eviction_decision import Candidate, Newcomer
from nova_uniserver.policy.scheduling.eviction_plan import UNKNOWN, Plan, Resources
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.policy.scheduling.preemption import SpecialNeeds
from nova_uniserver.scheduler import request
from nova_uniserver.scheduler.dependencies import Dependencies
from nova_uniserver.scheduler.preemption import history, residents

# The parameters of Nova's query that the list of providers understands too.
_CONSTRAINTS = ("member_of", "in_tree")
_TRAITS = ("required", "root_required")
_UNGROUPED = (*_CONSTRAINTS, *_TRAITS, "resources", "limit", "group_policy")


class Followers(NamedTuple):
    """The members of an affinity group that will follow a server to its new host."""

    #: By which the server may evict for all of them.
    rank: Rank
    sizes: Mapping[str, Resources]


class RoomRequest:
    """A newcomer, with what it takes to place it through Nova."""

    def __init__(
        self,
        deps: Dependencies,
        context: Any,
        spec: Any,
        servers: Sequence[str],
        purpose: Purpose,
        followers: Followers | None,
    ) -> None:
        context, spec = context.elevated(), spec.obj_clone()
        self.context, self.spec, self.servers = context, spec, servers
        rank = followers.rank if followers else request.rank(spec, deps.priorities)
        self.followers = followers.sizes if followers else {}
        devices = spec.pci_requests and spec.pci_requests.requests
        # The size is that of one server. Nova's request filters change the spec.
        question, self.size = deps.nova.needs(context, spec)
        #: Finds the providers with its traits, aggregates and zone, full or not.
        self.query = constraints(question)
        grouped = any(name not in _UNGROUPED for name, _ in parse.parse_qsl(question))
        room = eviction_plan.total([self.size, *self.followers.values()])
        together = scheduler.group_policy(spec) == "affinity"
        self.newcomer = Newcomer(
            rank,
            purpose,
            eviction_plan.Demand(room, len(servers), together),
            spec.project_id,
            request.peers(spec, servers),
            SpecialNeeds(bool(spec.numa_topology or devices), grouped),
            with_group=followers is not None,
        )

    def allocation(self, provider: str) -> dict[str, Any]:
        """Return one server's allocation request, in placement's form."""
        return {
            "allocations": {provider: {"resources": dict(self.size)}},
            "mappings": {"": [provider]},
        }


@dataclasses.dataclass
class FilterRejection(Exception):
    provider: str
    #: How many of the request's servers Nova's filters pass on that host.
    slots: int


@dataclasses.dataclass
class HostReader(decision.HostView):
    """Answers the decision's questions from Nova's filters, the cells and placement."""

    deps: Dependencies
    wanted: RoomRequest
    #: The providers on which the request's own hold reduces the free room.
    held: Collection[str] = ()

    def __post_init__(self) -> None:
        #: Nova's HostState of each candidate, by provider.
        self.states: dict[str, Any] = {}
        self._records: dict[str, list[residents.ResidentRecord]] = {}
        self._totals: dict[str, Usage] | None = None

    def candidates(self, situation: decision.Situation) -> list[Candidate]:
        """Return the hosts that pass Nova's filters without their possible victims."""
        deps, found = self.deps, {}
        states = self._states(deps.placement.find(self.wanted.query))
        self.states |= states
        self._records, self._totals = collections.defaultdict(list), None
        for record in residents.read(deps.cells, states.values(), deps.priorities):
            self._records[record.host].append(record)
        for uuid, state in states.items():
            tier, records = self._tier(state) or 0, self._records[state.host]
            host = situation.candidate(
                uuid, state.host, tier, [r.resident for r in records]
            )
            sizes = [r.most for r in records if r.resident.id in host.victims]
            deps.nova.vacate(state, sizes)
            if host.peers.required:
                _remove(state, host.peers.required)
            found[uuid] = host
        spec, manager = self.wanted.spec.obj_clone(), deps.nova.host_manager
        passed = list(manager.get_filtered_hosts(list(states.values()), spec) or ())
        return [found[h.obj.uuid] for h in manager.get_weighed_hosts(passed, spec)]

    def usage(self, host: str) -> decision.HostUsage:
        return holds.host_usage(self.deps.placement, host)

    def bound(self, host: Candidate) -> eviction_plan.Disruption:
        """Bound the disruption by the flavors and by the usage of all hosts."""
        need, records = self.wanted.newcomer.request, self._records[host.name]
        few = len(self.states) <= decision.FIRST_BATCH
        if few or need.count > 1 or host.id in self.held or not self.deps.nova.sums_up:
            return UNKNOWN
        # A server that leaves, or usage that no server accounts for, may mean a hold.
        if any(r.leaving for r in records) or not (usage := self._total(host.id)):
            return UNKNOWN
        recorded = eviction_plan.total(each.most for each in records)
        if any(usage.used.get(n, 0) > recorded.get(n, 0) for n in residents.SIZED):
            return UNKNOWN
        if not (lack := eviction_plan.excess(need.resources, usage.free)):
            # Room has appeared since Nova refused.
            return UNKNOWN
        # Of any other class, a single victim may hold enough.
        sized = {name: lack[name] for name in residents.SIZED if name in lack}
        victims = [r.as_victim() for r in records if r.resident.id in host.victims]
        return eviction_plan.least_disruption(victims, sized)

    def rejection(self, plan: Plan) -> tuple[str, int] | None:
        try:
            self.selections(plan)
        except FilterRejection as error:
            return error.provider, error.slots
        return None

    def only_project(self, project: str) -> bool:
        return history.only_project(project)

    def selections(self, plan: Plan, *, victims_gone: bool = False) -> list[Any]:
        """Return Nova's Selection for each server, or raise FilterRejection."""
        nova, spec = self.deps.nova, self.wanted.spec.obj_clone()
        # An eviction takes long. A group that moves as a whole was given its hosts.
        if spec.instance_group and not self.wanted.newcomer.with_group:
            with contextlib.suppress(exception.InstanceGroupNotFound):
                nova.refresh_group(self.wanted.context, spec)
        states = self._states([part.host for part in plan.parts])
        servers, selections = iter(self.wanted.servers), []
        for part in plan.parts:
            if not (state := states.get(part.host)):
                raise FilterRejection(part.host, 0)
            _remove(state, {victim.id for victim in part.victims})
            nova.vacate(
                state, [] if victims_gone else [v.resources for v in part.victims]
            )
            for placed in range(part.servers):
                spec.instance_uuid = next(servers)
                if not nova.host_manager.get_filtered_hosts([state], spec, placed):
                    raise FilterRejection(part.host, placed)
                claim = self.wanted.allocation(part.host)
                selections.append(nova.choose(state, spec, claim, MICROVERSION))
        return selections

    def _states(self, providers: Collection[str]) -> dict[str, Any]:
        nova, wanted = self.deps.nova, self.wanted
        states = {
            state.uuid: state
            for state in nova.host_states(wanted.context, providers, wanted.spec)
            if state.hypervisor_type != "ironic" and self._tier(state) is not None
        }
        for uuid, state in states.items():
            state.allocation_candidates = [self.wanted.allocation(uuid)]
        return states

    def _tier(self, state: Any) -> int | None:
        return self.wanted.newcomer.tier(marks.status(state.stats), self.deps.rule)

    def _total(self, provider: str) -> Usage | None:
        if self._totals is None:
            self._totals = {}
            for name in residents.SIZED:
                if self.states.keys() - self._totals.keys():
                    self._totals |= self.deps.placement.usages(name)
        return self._totals.get(provider)


def constraints(question: str) -> list[tuple[str, str]]:
    """Return the part of Nova's query to placement that does not depend on room."""
    pairs = parse.parse_qsl(question)
    query = [(name, value) for name, value in pairs if name in _CONSTRAINTS]
    traits = [value for name, value in pairs if name in _TRAITS]
    return [*query, ("required", ",".join(traits))] if traits else query


def _remove(state: Any, servers: Collection[str]) -> None:
    """Give a host its own list of servers, without these. Nova shares the list."""
    state.instances = {k: v for k, v in state.instances.items() if k not in servers}
