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

from nova_uniserver import clock, conf
from nova_uniserver.cloud import marks, records
from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.placement import Claim
from nova_uniserver.compat import cells
from nova_uniserver.compat.scheduler import Select
from nova_uniserver.exception import Conflict, Refused, Unreachable
from nova_uniserver.policy import migrations
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.scheduling import affinity, eviction_plan, refusals
from nova_uniserver.policy.scheduling.affinity import GroupHost, Member
from nova_uniserver.policy.scheduling.eviction_plan import Resources
from nova_uniserver.policy.scheduling.placement import admits
from nova_uniserver.policy.scheduling.stores import Match
from nova_uniserver.scheduler import refusal, request
from nova_uniserver.scheduler.dependencies import Dependencies
from nova_uniserver.scheduler.filter import UniServerFilter
from nova_uniserver.scheduler.moves import facts
from nova_uniserver.scheduler.moves.facts import MoveFacts, on_volumes
from nova_uniserver.scheduler.preemption import observation
from nova_uniserver.scheduler.preemption.observation import Followers, RoomRequest
from nova_uniserver.scheduler.refusal import REFUSALS

#: Calls the function, and after a refusal makes room for the spec and its followers.
Preempt = Callable[[Callable[[], Any], Any, Followers], Any]

# The resource classes that are on a host's own provider.
_HELD = ("VCPU", "PCPU", "MEMORY_MB", "DISK_GB")
_TRIES = 3
_PAUSE = 0.1


@dataclasses.dataclass(frozen=True)
class _OtherMembers:
    """The other members, at one moment."""

    plan: affinity.GroupPlan
    #: By member, as each would be scheduled.
    specs: Mapping[str, Any]
    #: When each earlier request that has no host yet was made.
    ahead: Sequence[float]


class GroupMove:
    """One member's request."""

    def __init__(
        self,
        deps: Dependencies,
        context: Any,
        spec: Any,
        move: MoveFacts,
        select: Select,
    ) -> None:
        self._deps, self._context, self._select = deps, context, select
        self._spec, self._move, self._server = spec, move, spec.instance_uuid
        self._rank = request.rank(spec, deps.priorities)
        evacuation = conf.evacuation.settings(cfg.CONF)
        self._settings = affinity.GroupSettings(
            deps.rule,
            evacuation.evacuate_stopped,
            evacuation.rebuild_local_disks,
            conf.drain.settings(cfg.CONF).cold_migration or move.planned,
        )
        self._closed = move.marks.in_force
        #: The provider on which the server has a claim that Nova has not heard of.
        self._claimed: str | None = None

    def place(self, preempt: Preempt) -> Any:
        """Claim a host and return its selection, or raise and leave no claim."""
        try:
            for _ in range(_TRIES):
                group = self._await_turn()
                if group.plan.hosts:
                    return self._join(group, preempt)
                selections = self._lead(group, preempt)
                # Of two workers that choose at once, at least the later sees the other.
                group_hosts = self._read().plan.hosts
                if all(each.provider == self._claimed for each in group_hosts):
                    return selections
                self._give_back()
            raise refusal.because(refusals.GROUP_BUSY)
        except Exception:
            self._give_back()
            raise

    def _await_turn(self) -> _OtherMembers:
        """Wait a limited time for the members whose moves began earlier."""
        end = clock.monotonic() + affinity.TURN_TIME
        while True:
            group, lost = self._read(), clock.now() - affinity.TURN_TIME
            if clock.monotonic() > end or all(made < lost for made in group.ahead):
                return group
            time.sleep(_PAUSE)

    def _lead(self, group: _OtherMembers, preempt: Preempt) -> Any:
        """Choose the host for the whole group, and hold room there for the others."""
        move, followers = self._move, group.plan.followers
        split = set(self._spec.instance_group.hosts) != {move.migration.source_compute}
        must_leave = move.evacuation or move.migration.source_compute in self._closed
        if split and not must_leave and move.source.state is State.RELIABLE:
            # It only meant to follow members whose host now fails too.
            raise refusal.because(refusals.GROUP_HOST)
        for member in self._spec.instance_group.members:
            self._release(member)
        sizes = self._sizes(group)
        able = self._hosts_for_all(group) if followers else None
        spec = self._restricted(list(able.values()) if able else [])

        def select() -> Any:
            if able is None:
                return self._claim(spec)
            return self._claim_for_all(able, sizes)

        if group.ahead:
            # That request may be evicting for the group already.
            return select()
        rank = affinity.lowest([self._rank, *(each.rank for each in followers)])
        return self._note_claim(preempt(select, spec, Followers(rank, sizes)))

    def _claim_for_all(
        self, able: Mapping[str, str], sizes: Mapping[str, Resources]
    ) -> Any:
        need = eviction_plan.total([self._size(self._spec), *sizes.values()])
        hosts = {
            provider: able[provider]
            for provider, usage in self._deps.placement.usages("MEMORY_MB").items()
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
                holds.take_for_members(self._deps.placement, sizes, provider)
            except Conflict:
                self._give_back()
                hosts.pop(provider)
            else:
                return selections
        raise refusal.because(refusals.GROUP_ROOM)

    def _join(self, group: _OtherMembers, preempt: Preempt) -> Any:
        """Go to the host of the others, and renew the holds of those yet to come."""
        group_hosts, sizes = group.plan.hosts, self._sizes(group)
        spec = self._restricted([each.name for each in group_hosts])
        followers = Followers(self._rank, {})
        try:
            return self._note_claim(
                self._take_held_room(spec, followers)
                or preempt(lambda: self._claim(spec), spec, followers)
            )
        except REFUSALS as error:
            sizes = {self._server: self._size(spec), **sizes}
            if _by_group_filter(error):
                raise refusal.because(refusals.GROUP_HOST) from None
            raise
        finally:
            provider = self._claimed or group_hosts[0].provider
            for server, size in sizes.items():
                with contextlib.suppress(Conflict, Refused, Unreachable):
                    holds.take_for_members(
                        self._deps.placement, {server: size}, provider
                    )

    def _take_held_room(self, spec: Any, followers: Followers) -> Any:
        """Turn the server's hold into its claim, or else end it and return None."""
        deps, context, server = self._deps, self._context, self._server
        consumer = marks.hold_consumer(server)
        if not (hold := deps.placement.claim(consumer)):
            return None
        (provider,) = hold.resources
        with contextlib.suppress(observation.FilterRejection, Conflict):
            purpose = self._move.purpose
            wants = RoomRequest(deps, context, spec, [server], purpose, followers)
            holdable = not wants.newcomer.needs.obstacle
            if holdable and provider in deps.placement.find(wants.query):
                plan = eviction_plan.Plan((eviction_plan.PlanPart(provider, 1, ()),))
                selections = observation.HostReader(deps, wants).selections(plan)
                claim = Claim({provider: wants.size}, spec.project_id, spec.user_id)
                held = holds.Hold(deps.placement, deps.compute, [consumer])
                held.hand_over({server: claim})
                return [selections]
        # Nova must find the room itself, as it must for NUMA cells and devices.
        self._release(server)
        return None

    def _hosts_for_all(self, group: _OtherMembers) -> dict[str, str]:
        """Return by provider the hosts that would take each follower, full or not."""
        deps, move = self._deps, self._move
        found = []
        for spec in group.specs.values():
            question, _ = deps.nova.needs(self._context, spec.obj_clone())
            found.append(set(deps.placement.find(observation.constraints(question))))
        providers = set.intersection(*found)
        hosts = list(deps.nova.host_states(self._context, providers, self._spec))
        for member in group.plan.followers:
            spec = group.specs[member.id]
            rank, store, rule = member.rank, member.host.status.store, deps.rule
            hosts = [
                host
                for host in facts.in_the_volumes_zone(hosts, spec, move.cell)
                if move.match(host, spec, store) is not Match.NONE
                and admits(marks.status(host.stats), rank, move.purpose, False, rule)
            ]
            for host in hosts:
                host.allocation_candidates = [{"allocations": {}, "mappings": {}}]
            for each in deps.nova.host_manager.enabled_filters:
                if not isinstance(each, UniServerFilter):
                    hosts = list(each.filter_all(hosts, spec) or ())
        if not hosts:
            raise refusal.because(refusals.GROUP_NEEDS)
        return {host.uuid: host.host for host in hosts}

    def _read(self) -> _OtherMembers:
        own, members, specs, ahead = self._move.migration, [], {}, []
        others = set(self._spec.instance_group.members) - {self._server}
        with cells.as_admin(self._move.cell) as context:
            for uuid in sorted(others):
                # Read first: a member that arrives in between is then not missed.
                last = records.newest_migration(context, uuid)
                instance = records.instance(context, uuid)
                if not (instance and instance.node):
                    continue
                node = records.node_of(context, instance)
                if _on_its_way(instance, last):
                    node = self._destination(context, uuid, node)
                    if not last.dest_compute and last.id < own.id:
                        ahead.append(last.created_at.timestamp())
                spec = specs[uuid] = self._spec_of(uuid)
                request.adopt_flavor(spec, instance)
                down = records.forced_down(context, node.host)
                status = marks.status(node.stats)
                if node.host in self._closed:
                    # Nobody can join it there.
                    status = dataclasses.replace(
                        status, state=State.UNAVAILABLE, dry_run=False
                    )
                members.append(
                    Member(
                        uuid,
                        request.rank(spec, self._deps.priorities),
                        instance.vm_state,
                        GroupHost(node.host, node.uuid, status, down),
                        last.source_compute if last else None,
                        on_volumes(spec),
                    )
                )
        plan = affinity.plan(
            members, own.source_compute, self._rank, self._move.purpose, self._settings
        )
        return _OtherMembers(plan, {m.id: specs[m.id] for m in plan.followers}, ahead)

    def _destination(self, context: Any, server: str, node: Any) -> Any:
        """Return the node on which a moving server has a claim, or else its own."""
        claim = self._deps.placement.claim(server)
        others = list(claim.resources.keys() - {node.uuid}) if claim else []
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

    def _sizes(self, group: _OtherMembers) -> dict[str, Resources]:
        return {server: self._size(spec) for server, spec in group.specs.items()}

    def _size(self, spec: Any) -> Resources:
        _, resources = self._deps.nova.needs(self._context, spec.obj_clone())
        return {name: resources[name] for name in _HELD if resources.get(name)}

    def _restricted(self, hosts: list[str]) -> Any:
        """Return a spec with which Nova's filter passes these hosts, or all if none."""
        spec = self._spec.obj_clone()
        spec.instance_group.hosts = hosts
        return spec

    def _claim(self, spec: Any) -> Any:
        return self._note_claim(self._select(spec.obj_clone()))

    def _note_claim(self, selections: Any) -> Any:
        self._claimed = selections[0][0].compute_node_uuid
        return selections

    def _give_back(self) -> None:
        provider, self._claimed = self._claimed, None
        if provider:
            client = self._deps.nova.placement_client
            client.remove_provider_tree_from_instance_allocation(
                self._context, self._server, provider
            )

    def _release(self, server: str) -> None:
        deps = self._deps
        holds.release(deps.placement, deps.compute, marks.hold_consumer(server))


def _on_its_way(instance: Any, migration: Any) -> bool:
    ended = migrations.ARRIVED + migrations.UNDONE
    if migration is None or migration.status in ended:
        return False
    # An evacuation clears its task just before it changes the server's host.
    busy = instance.task_state or migration.status == "pre-migrating"
    return bool(busy and migration.source_compute == instance.host)


def _fits(need: Resources, free: Resources) -> bool:
    """Return whether it fits. A host without disks takes them from a shared pool."""
    lack = eviction_plan.excess(need, free).keys()
    return not lack or (lack == {"DISK_GB"} and "DISK_GB" not in free)


def _by_group_filter(error: Exception) -> bool:
    """Return whether Nova's filter has refused for the hosts that we gave it."""
    rule = refusals.by_filter("ServerGroupAffinityFilter")
    return refusals.rule_in(str(error)) == rule
