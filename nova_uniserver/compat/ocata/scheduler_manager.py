"""The scheduler manager of a Nova that has scheduler drivers, and claims nothing.

Its methods are those of the newest, in the module scheduler.
"""

import contextlib
import random
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import oslo_messaging
from nova import context as nova_context
from nova import exception, objects, servicegroup
from nova.scheduler import filter_scheduler, manager, utils, weights
from oslo_config import cfg
from oslo_serialization import jsonutils

from nova_uniserver.compat import cells
from nova_uniserver.compat.ocata.claims import HoldMarks, InMemoryClaims
from nova_uniserver.compat.ocata.compute_api import Send
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.scheduling import eviction_plan
from nova_uniserver.policy.scheduling.eviction_plan import Resources


class Selection(NamedTuple):
    compute_node_uuid: str
    service_host: str
    nodename: str
    limits: Any


class OldSchedulerManager(manager.SchedulerManager):
    sums_up = False

    def __init__(self, *args: Any, **more: Any) -> None:
        super().__init__(*args, **more)
        if type(self.driver) is not filter_scheduler.FilterScheduler:
            raise BadInput("[scheduler] driver: must be filter_scheduler")
        self.host_manager = self.driver.host_manager
        self.placement_client = InMemoryClaims(
            self.driver.scheduler_client.reportclient
        )
        self._admin = nova_context.get_admin_context()
        if cfg.CONF.uniserver.dry_run:
            return
        if cfg.CONF.uniserver_preemption.preempt_on and (why := self.unsafe_holds()):
            option = "[uniserver_preemption] preempt_on"
            raise BadInput(f"{option}: must be empty, as {why}")
        self.driver._schedule = self._schedule

    @oslo_messaging.expected_exceptions(exception.NoValidHost)
    def select_destinations(
        self,
        ctxt: Any,
        request_spec: Any = None,
        filter_properties: Any = None,
        spec_obj: Any = None,
    ) -> Any:
        if spec_obj is None:
            spec_obj = objects.RequestSpec.from_primitives(
                ctxt, request_spec, filter_properties
            )
        if not cfg.CONF.uniserver.dry_run:
            self._bring_up_to_date(spec_obj)

        def select(spec: Any) -> list[list[Selection]]:
            return [
                [Selection(self._provider(host, node), host, node, each["limits"])]
                for each in self.driver.select_destinations(ctxt, spec)
                for host, node in [(each["host"], each["nodename"])]
            ]

        chosen = self.place(select, ctxt, spec_obj, self._servers(spec_obj))
        return jsonutils.to_primitive(
            [
                {"host": s.service_host, "nodename": s.nodename, "limits": s.limits}
                for s, *_ in chosen
            ]
        )

    def keeping_holds(self, placement: Send, marks: HoldMarks) -> Send:
        return self.placement_client.in_front_of(placement, marks)

    def unsafe_holds(self) -> Reason | None:
        found = objects.ServiceList.get_by_binary(self._admin, "nova-scheduler")
        for each in found:
            if each.host != self.host and servicegroup.API().service_is_up(each):
                return Reason(
                    "second_scheduler",
                    f"a scheduler runs on {each.host} too, and with this Nova it could "
                    "take the room that is made",
                )
        return None

    def needs(self, context: Any, spec: Any) -> tuple[str, Resources]:
        return "", self.driver._get_resources_per_request_spec(spec)

    def host_states(
        self, context: Any, providers: Collection[str], spec: Any
    ) -> Iterator[Any]:
        """Yield new host states, since Nova's own are shared by all requests."""
        hosts = self.host_manager
        found = objects.ServiceList.get_by_binary(context, "nova-compute")
        services = {each.host: dict(each) for each in found}
        for node in objects.ComputeNodeList.get_all_by_uuids(context, list(providers)):
            if node.host in services:
                state = hosts.host_state_cls(node.host, node.hypervisor_hostname)
                state.update(
                    node,
                    services[node.host],
                    hosts._get_aggregates_info(node.host),
                    hosts._get_instance_info(context, node),
                )
                state.uuid, state.cell_uuid = node.uuid, cells.ONLY
                state.measured_disk_gb = node.disk_available_least
                yield state

    def vacate(self, state: Any, servers: Sequence[Resources]) -> None:
        """Show the filters a host without these servers. Some count resources."""
        freed = eviction_plan.total(servers)
        state.num_instances -= len(servers)
        state.vcpus_used -= freed.get("VCPU", 0)
        state.free_ram_mb += freed.get("MEMORY_MB", 0)
        state.free_disk_mb += 1024 * freed.get("DISK_GB", 0)
        # The host measures anew only with its next periodic report.
        if state.measured_disk_gb is not None:
            state.free_disk_mb = min(state.free_disk_mb, 1024 * state.measured_disk_gb)

    def refresh_group(self, context: Any, spec: Any) -> None:
        group = objects.InstanceGroup.get_by_instance_uuid(context, spec.instance_uuid)
        group.hosts = group.get_hosts(exclude=[spec.instance_uuid])
        spec.instance_group = group

    def choose(self, state: Any, spec: Any, *_: Any) -> Selection:
        _count(state, spec)
        return Selection(state.uuid, state.host, state.nodename, state.limits)

    def _bring_up_to_date(self, spec: Any) -> None:
        """Update the spec of a move, which Nova passes as it was at the boot."""
        if spec.num_instances > 1 and cells.of(spec):
            spec.num_instances = 1
        if spec.instance_group:
            with contextlib.suppress(exception.InstanceGroupNotFound):
                self.refresh_group(self._admin, spec)

    def _get_sorted_hosts(self, spec: Any, states: Any, index: int) -> list[Any]:
        passed = self.host_manager.get_filtered_hosts(states, spec, index)
        weighed = self.host_manager.get_weighed_hosts(list(passed or ()), spec)
        hosts = [each.obj for each in weighed]
        best = hosts[: cfg.CONF.filter_scheduler.host_subset_size]
        return [*random.sample(best, len(best)), *hosts[len(best) :]]

    def _schedule(self, context: Any, spec: Any) -> list[Any]:
        """Claim the best host with room for each server, in place of the driver."""
        hosts = self.driver._get_all_host_states(context.elevated(), spec)
        claims, servers = self.placement_client, self._servers(spec)
        (_, size), chosen = self.needs(context, spec), []
        # A tenant can forge the hint of a rebuild, but not force a host.
        stays = utils.request_is_rebuild(spec) and spec.force_hosts
        for index, server in enumerate(servers):
            hosts = self._get_sorted_hosts(spec, hosts, index)
            for host in hosts:
                provider = self._provider(host.host, host.nodename)
                if stays or claims.take(server, provider, size):
                    _count(host, spec)
                    chosen.append(weights.WeighedHost(host, 0))
                    break
            else:
                for each in servers:
                    claims.remove_provider_tree_from_instance_allocation(None, each, "")
                break
        return chosen

    def _servers(self, spec: Any) -> list[str]:
        """Return all servers that are booted together. Nova names only one."""
        if spec.num_instances == 1 or cells.of(spec):
            return [spec.instance_uuid]
        waiting = [
            each.instance for each in objects.BuildRequestList.get_all(self._admin)
        ]
        own = {
            each.reservation_id for each in waiting if each.uuid == spec.instance_uuid
        }
        together = [each for each in waiting if each.reservation_id in own]
        return [each.uuid for each in sorted(together, key=lambda s: s.launch_index)]

    def _provider(self, host: str, node: str) -> str:
        found = objects.ComputeNode.get_by_host_and_nodename(self._admin, host, node)
        return str(found.uuid)


def _count(state: Any, spec: Any) -> None:
    state.consume_from_request(spec)
    if spec.instance_group:
        spec.instance_group.hosts.append(state.host)
