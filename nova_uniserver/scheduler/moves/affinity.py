"""Moves an affinity group as a whole, for our own evacuations and drains.

Nova's filter passes only the hosts that the members are on, so that none could ever
leave. We give it other hosts: for the first member those that can take the whole
group, and for the others the host of the first. All state is in Nova and placement.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nova import objects
from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud import marks, records
from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.placement import Claim
from nova_uniserver.compat import cells
from nova_uniserver.compat.scheduler import Select
from nova_uniserver.exception import Conflict, Refused, Unreachable
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.scheduling import (
    affinity,
    eviction_plan,
    placement,
    refusals,
)
from nova_uniserver.policy.scheduling.affinity import GroupHost, Member
from nova_uniserver.policy.scheduling.eviction_plan import Resources
from nova_uniserver.policy.scheduling.stores import Match
from nova_uniserver.scheduler import refusal, request
from nova_uniserver.scheduler.filter import UniServerFilter
from nova_uniserver.scheduler.moves import group_holds, zones
from nova_uniserver.scheduler.moves.facts import MoveFacts, on_volumes
from nova_uniserver.scheduler.preemption import newcomer
from nova_uniserver.scheduler.preemption.candidates import Candidates, Misfit
from nova_uniserver.scheduler.preemption.newcomer import Company, Declined, Newcomer
from nova_uniserver.scheduler.preemption.tools import Tools
from nova_uniserver.scheduler.refusal import REFUSALS

#: Calls the function, and if that is refused, makes room for the spec and its company.
Preempt = Callable[[Callable[[], Any], Any, Company], Any]

_ENDED = (*records.FAILED, "done", "completed", "finished", "confirmed")
# The resource classes that are on a host's own provider.
_HELD = ("VCPU", "PCPU", "MEMORY_MB", "DISK_GB")
_TRIES = 3
_PAUSE = 0.1


@dataclasses.dataclass(frozen=True)
class _Group:
    """The other members, at one moment."""

    party: affinity.Party
    #: By member, as each would be scheduled.
    specs: Mapping[str, Any]
    #: When each earlier request that has no host yet was made.
    ahead: Sequence[float]


class GroupMove:
    """One member's request."""

    def __init__(
        self, tools: Tools, context: Any, spec: Any, move: MoveFacts, select: Select
    ) -> None:
        self._tools, self._context, self._select = tools, context, select
        self._spec, self._move, self._server = spec, move, spec.instance_uuid
        self._rank = request.rank(spec, tools.priorities)
        evacuation = conf.evacuation.settings(cfg.CONF)
        self._settings = affinity.GroupSettings(
            tools.rule,
            evacuation.evacuate_stopped,
            evacuation.rebuild_local_disks,
            conf.drain.settings(cfg.CONF).cold_migration,
        )
        #: The provider on which the server has a claim that Nova has not heard of.
        self._claimed: str | None = None

    def place(self, preempt: Preempt) -> Any:
        """Claim a host and return its selection, or raise and leave no claim."""
        try:
            for _ in range(_TRIES):
                group = self._await_turn()
                if group.party.anchors:
                    return self._join(group, preempt)
                selections = self._lead(group, preempt)
                # Of two workers that choose at once, at least the later sees the other.
                anchors = self._read().party.anchors
                if all(each.provider == self._claimed for each in anchors):
                    return selections
                self._give_back()
            raise refusal.because(refusals.GROUP_BUSY)
        except Exception:
            self._give_back()
            raise

    def _await_turn(self) -> _Group:
        """Requests take turns in the order of their migrations, across all workers."""
        end = time.monotonic() + affinity.TURN_TIME
        while True:
            group, lost = self._read(), time.time() - affinity.TURN_TIME
            if time.monotonic() > end or all(made < lost for made in group.ahead):
                return group
            time.sleep(_PAUSE)

    def _lead(self, group: _Group, preempt: Preempt) -> Any:
        """Choose the host for the whole group, and hold room there for the others."""
        move, companions = self._move, group.party.companions
        if (
            not move.evacuation
            and move.source.state is State.RELIABLE
            and (
                set(self._spec.instance_group.hosts) != {move.migration.source_compute}
            )
        ):
            # It only meant to follow members whose host now fails too.
            raise refusal.because(refusals.GROUP_HOST)
        for member in self._spec.instance_group.members:
            self._release(member)
        sizes = self._sizes(group)
        able = self._hosts_for_all(group) if companions else None
        spec = self._restricted(list(able.values()) if able else [])

        def plainly() -> Any:
            if able is None:
                return self._claim(spec)
            return self._claim_for_all(able, sizes)

        if group.ahead:
            # That request may be evicting for the group already.
            return plainly()
        rank = affinity.lowest([self._rank, *(each.rank for each in companions)])
        return self._noted(preempt(plainly, spec, Company(rank, sizes)))

    def _claim_for_all(
        self, able: Mapping[str, str], sizes: Mapping[str, Resources]
    ) -> Any:
        need = eviction_plan.total([self._size(self._spec), *sizes.values()])
        hosts = {
            provider: able[provider]
            for provider, usage in self._tools.placement.usages("MEMORY_MB").items()
            if provider in able and _fits(need, usage.free)
        }
        while hosts:
            try:
                selections = self._claim(self._restricted(list(hosts.values())))
            except REFUSALS as error:
                if _by_group_filter(error):
                    break
                raise
            provider = selections[0][0].compute_node_uuid
            try:
                group_holds.take(self._tools.placement, sizes, provider)
            except Conflict:
                self._give_back()
                hosts.pop(provider)
            else:
                return selections
        raise refusal.because(refusals.GROUP_ROOM)

    def _join(self, group: _Group, preempt: Preempt) -> Any:
        """Go to the host of the others, and renew the holds of those yet to come."""
        anchors, sizes = group.party.anchors, self._sizes(group)
        spec = self._restricted([each.name for each in anchors])
        company = Company(self._rank, {})
        try:
            return self._noted(
                self._take_held_room(spec, company)
                or preempt(lambda: self._claim(spec), spec, company)
            )
        except REFUSALS as error:
            sizes = {self._server: self._size(spec), **sizes}
            if _by_group_filter(error):
                raise refusal.because(refusals.GROUP_HOST) from None
            raise
        finally:
            provider = self._claimed or anchors[0].provider
            for server, size in sizes.items():
                with contextlib.suppress(Conflict, Refused, Unreachable):
                    group_holds.take(self._tools.placement, {server: size}, provider)

    def _take_held_room(self, spec: Any, company: Company) -> Any:
        """Turn the server's hold into its claim, or else end it and return None."""
        tools, context, server = self._tools, self._context, self._server
        consumer = marks.hold_consumer(server)
        if not (hold := tools.placement.claim(consumer)):
            return None
        (provider,) = hold.resources
        with contextlib.suppress(Declined, Misfit, Conflict):
            purpose = self._move.purpose
            wants = Newcomer.read(
                context, tools.nova, spec, [server], self._rank, purpose, company
            )
            if provider in tools.placement.find(wants.query):
                plan = eviction_plan.Plan((eviction_plan.Share(provider, 1, ()),))
                selections = Candidates(tools, context, wants).rehearse(plan)
                claim = Claim({provider: wants.size}, spec.project_id, spec.user_id)
                holds.Hold(tools.placement, tools.compute, [consumer]).hand_over(
                    {server: claim}
                )
                return [selections]
        # Nova must find the room itself, as it must for NUMA cells and devices.
        self._release(server)
        return None

    def _hosts_for_all(self, group: _Group) -> dict[str, str]:
        """Return by provider the hosts that would take each companion, full or not."""
        tools, move = self._tools, self._move
        found = []
        for spec in group.specs.values():
            question, _ = tools.nova.needs(self._context, spec.obj_clone())
            found.append(set(tools.placement.find(newcomer.constraints(question))))
        providers = set.intersection(*found)
        hosts = list(tools.nova.host_states(self._context, providers, self._spec))
        for member in group.party.companions:
            spec = group.specs[member.id]
            hosts = [
                host
                for host in zones.within_reach(hosts, spec, move.cell)
                if move.match(host, spec, member.host.status.store) is not Match.NONE
                and placement.admits(
                    marks.status(host.stats),
                    member.rank,
                    move.purpose,
                    False,
                    tools.rule,
                )
            ]
            for host in hosts:
                host.allocation_candidates = [{"allocations": {}, "mappings": {}}]
            for each in tools.nova.host_manager.enabled_filters:
                if not isinstance(each, UniServerFilter):
                    hosts = list(each.filter_all(hosts, spec) or ())
        if not hosts:
            raise refusal.because(refusals.GROUP_NEEDS)
        return {host.uuid: host.host for host in hosts}

    def _read(self) -> _Group:
        own, members, specs, ahead = self._move.migration, [], {}, []
        others = set(self._spec.instance_group.members) - {self._server}
        with cells.as_admin(self._move.cell) as context:
            for uuid in sorted(others):
                # Read first: a member that arrives in between is then not missed.
                last = records.newest_migration(context, uuid)
                instance = records.instance(context, uuid)
                if not (instance and instance.node):
                    continue
                node = objects.ComputeNode.get_by_host_and_nodename(
                    context, instance.host, instance.node
                )
                if _on_its_way(instance, last):
                    node = self._destination(context, uuid, node)
                    if not last.dest_compute and last.id < own.id:
                        ahead.append(last.created_at.timestamp())
                spec = specs[uuid] = self._spec_of(uuid)
                request.adopt_flavor(spec, instance)
                down = records.forced_down(context, node.host)
                members.append(
                    Member(
                        uuid,
                        request.rank(spec, self._tools.priorities),
                        instance.vm_state,
                        GroupHost(node.host, node.uuid, marks.status(node.stats), down),
                        last.source_compute if last else None,
                        on_volumes(spec),
                    )
                )
        party = affinity.party(
            members, own.source_compute, self._rank, self._move.purpose, self._settings
        )
        return _Group(party, {m.id: specs[m.id] for m in party.companions}, ahead)

    def _destination(self, context: Any, server: str, node: Any) -> Any:
        """Return the node on which a moving server has a claim, or else its own."""
        claim = self._tools.placement.claim(server)
        others = [
            each for each in (claim.resources if claim else ()) if each != node.uuid
        ]
        found = objects.ComputeNodeList.get_all_by_uuids(context, others)
        return next(iter(found), node)

    def _spec_of(self, server: str) -> Any:
        """Return a member's request, without what ties it to the other members."""
        spec = objects.RequestSpec.get_by_instance_uuid(self._context, server)
        spec.reset_forced_destinations()
        spec.instance_group = None
        hints = spec.scheduler_hints if "scheduler_hints" in spec else None
        spec.scheduler_hints = {
            key: value for key, value in (hints or {}).items() if key != "same_host"
        }
        return spec

    def _sizes(self, group: _Group) -> dict[str, Resources]:
        return {server: self._size(spec) for server, spec in group.specs.items()}

    def _size(self, spec: Any) -> Resources:
        _, resources = self._tools.nova.needs(self._context, spec.obj_clone())
        return {name: resources[name] for name in _HELD if resources.get(name)}

    def _restricted(self, hosts: list[str]) -> Any:
        """Return a spec with which Nova's filter passes these hosts, or all if none."""
        spec = self._spec.obj_clone()
        spec.instance_group.hosts = hosts
        return spec

    def _claim(self, spec: Any) -> Any:
        return self._noted(self._select(spec.obj_clone()))

    def _noted(self, selections: Any) -> Any:
        self._claimed = selections[0][0].compute_node_uuid
        return selections

    def _give_back(self) -> None:
        provider, self._claimed = self._claimed, None
        if provider:
            client = self._tools.nova.placement_client
            client.remove_provider_tree_from_instance_allocation(
                self._context, self._server, provider
            )

    def _release(self, server: str) -> None:
        tools = self._tools
        holds.release(tools.placement, tools.compute, marks.hold_consumer(server))


def _on_its_way(instance: Any, migration: Any) -> bool:
    if migration is None or migration.status in _ENDED:
        return False
    # An evacuation clears its task just before it changes the server's host.
    busy = instance.task_state or migration.status == "pre-migrating"
    return bool(busy and migration.source_compute == instance.host)


def _fits(need: Resources, free: Resources) -> bool:
    """A host without disks of its own takes them from a provider that it shares."""
    lack = eviction_plan.excess(need, free).keys()
    return not lack or (lack == {"DISK_GB"} and "DISK_GB" not in free)


def _by_group_filter(error: Exception) -> bool:
    """Return whether Nova's filter has refused for the hosts that we gave it."""
    return refusal.rule_of(error) == refusals.by_filter("ServerGroupAffinityFilter")
