"""The hosts that would pass all of Nova's checks once their victims are gone."""

import collections
import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nova import exception

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks.aggregate import MarkStore
from nova_uniserver.cloud.placement import MICROVERSION
from nova_uniserver.policy.scheduling import preemption
from nova_uniserver.policy.scheduling.eviction_plan import (
    Plan,
    Resources,
    Victim,
    total,
)
from nova_uniserver.policy.scheduling.peers import PeerVerdict
from nova_uniserver.policy.scheduling.victims import Resident, evictable
from nova_uniserver.scheduler.preemption import residents
from nova_uniserver.scheduler.preemption.newcomer import Declined, Newcomer
from nova_uniserver.scheduler.preemption.residents import ResidentRecord
from nova_uniserver.scheduler.preemption.tools import Tools


@dataclasses.dataclass(frozen=True)
class Candidate:
    #: Nova's HostState.
    state: Any
    tier: int
    #: Those that may be evicted, by id.
    victims: Mapping[str, Resident]
    #: The same, with the most that their flavors say that they can hold.
    sized: Sequence[Victim]
    #: The same for all of its servers together.
    recorded: Resources
    #: A server is being shelved or deleted here, perhaps for another request.
    clearing: bool
    peers: PeerVerdict


@dataclasses.dataclass
class Misfit(Exception):
    provider: str
    #: How many of the newcomers Nova's filters let onto it.
    slots: int


@dataclasses.dataclass(frozen=True)
class Candidates:
    tools: Tools
    context: Any
    newcomer: Newcomer

    def find(self, spared: Collection[str]) -> list[Candidate]:
        """In the order of Nova's weighers."""
        tools, newcomer = self.tools, self.newcomer
        pauses = MarkStore(tools.compute).read()
        if pauses.paused():
            raise Declined("the fleet is paused")
        providers = tools.placement.find(newcomer.query)
        states = self._states(providers)
        victims: dict[str, list[ResidentRecord]] = {s.host: [] for s in states.values()}
        peers, among = newcomer.peers, newcomer.later_arrivals
        named, present = peers.all, collections.defaultdict(set)
        sizes: dict[str, list[Resources]] = {host: [] for host in victims}
        clearing = set()
        paused = set(filter(pauses.paused, pauses.pauses))
        for entry in residents.read(tools.cells, states.values(), tools.priorities):
            each = entry.resident
            sizes[entry.host].append(entry.most)
            if each.id in named:
                present[entry.host].add(each.id)
            spare = each.id in spared or entry.host in paused
            spare |= among is not None and each.id not in among
            if not spare and evictable(each, newcomer.rank, tools.settings):
                victims[entry.host].append(entry)
            elif entry.leaving:
                clearing.add(entry.host)
        verdicts = collections.defaultdict[str, PeerVerdict](PeerVerdict)
        for host, servers in present.items():
            able = {each.resident.id: each.resident for each in victims[host]}
            verdicts[host] = peers.judge(servers, able)
            anchor = verdicts[host].anchor
            victims[host] = [e for e in victims[host] if e.resident is not anchor]
        for state in states.values():
            tools.nova.vacate(state, [each.most for each in victims[state.host]])
            if required := verdicts[state.host].required:
                _remove(state, required)
        spec, hosts = newcomer.spec.obj_clone(), tools.nova.host_manager
        passed = list(hosts.get_filtered_hosts(list(states.values()), spec) or ())
        return [
            Candidate(
                state,
                self._tier(state) or 0,
                {each.resident.id: each.resident for each in victims[state.host]},
                [each.as_victim() for each in victims[state.host]],
                total(sizes[state.host]),
                state.host in clearing,
                verdicts[state.host],
            )
            for state in (each.obj for each in hosts.get_weighed_hosts(passed, spec))
        ]

    def rehearse(self, plan: Plan, *, gone: bool = False) -> list[Any]:
        """Place the servers as Nova would, on the hosts as they are now.

        Returns a Selection for each. Raises Misfit if a filter objects.
        """
        nova, spec = self.tools.nova, self._spec()
        states = self._states([share.host for share in plan.shares])
        servers, selections = iter(self.newcomer.servers), []
        for share in plan.shares:
            if not (state := states.get(share.host)):
                raise Misfit(share.host, 0)
            _remove(state, {victim.id for victim in share.victims})
            nova.vacate(state, [] if gone else [v.resources for v in share.victims])
            for placed in range(share.servers):
                spec.instance_uuid = next(servers)
                if not nova.host_manager.get_filtered_hosts([state], spec, placed):
                    raise Misfit(share.host, placed)
                wanted = self.newcomer.allocation_request(share.host)
                selections.append(nova.choose(state, spec, wanted, MICROVERSION))
        return selections

    def _spec(self) -> Any:
        """With its server group as it is now, since an eviction takes long."""
        spec = self.newcomer.spec.obj_clone()
        # A group that moves as a whole has been given its hosts.
        if spec.instance_group and not self.newcomer.company:
            with contextlib.suppress(exception.InstanceGroupNotFound):
                self.tools.nova.refresh_group(self.context, spec)
        return spec

    def _states(self, providers: Collection[str]) -> dict[str, Any]:
        found = self.tools.nova.host_states(self.context, providers, self.newcomer.spec)
        states = {
            state.uuid: state
            for state in found
            if state.hypervisor_type != "ironic" and self._tier(state) is not None
        }
        for uuid, state in states.items():
            state.allocation_candidates = [self.newcomer.allocation_request(uuid)]
        return states

    def _tier(self, state: Any) -> int | None:
        newcomer, status = self.newcomer, marks.status(state.stats)
        return preemption.tier(status, newcomer.rank, newcomer.purpose, self.tools.rule)


def _remove(state: Any, servers: Collection[str]) -> None:
    """Give a host its own list of servers, without these. Nova shares the list."""
    state.instances = {k: v for k, v in state.instances.items() if k not in servers}
