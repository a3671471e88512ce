"""Marks a parked host as wanted, if it would have taken a request that is refused.

The host must have passed placement and Nova's filters. So a request that no host can
take wakes none, and there is never more than one mark for each parked host.
"""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from nova import context as nova_context
from nova import objects
from nova.scheduler.filters.compute_filter import ComputeFilter

from nova_uniserver import clock
from nova_uniserver.cloud import codec, marks
from nova_uniserver.cloud.marks import aggregate
from nova_uniserver.cloud.marks.parking import Parking, Wanted
from nova_uniserver.compat import abilities, aggregates, scheduler
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.policy.scheduling import placement
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.policy.scheduling.stores import Match
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.scheduler import request
from nova_uniserver.scheduler.dependencies import WHO, Dependencies
from nova_uniserver.scheduler.filter import UniServerFilter
from nova_uniserver.scheduler.moves import maintenance
from nova_uniserver.scheduler.refusal import REFUSALS

_PARKING = aggregate.key_of(Parking, "")
# In the order in which their room can be had.
_SOONEST = (
    ParkingStage.WAKING,
    ParkingStage.EMPTYING,
    ParkingStage.PARKED,
    ParkingStage.SHUTTING_DOWN,
)


class _Candidates(threading.local):
    #: The hosts on which placement has found room for this thread's request.
    hosts: Sequence[Any] = ()
    spec: Any = None
    #: How many of its servers have found a host.
    placed = 0


class ParkedHosts:
    def __init__(self, host_manager: Any, deps: Dependencies) -> None:
        self._host_manager, self._deps = host_manager, deps
        self._seen = _Candidates()
        self._outage = Outage(WHO, "ask for a parked host", reason="parked_hosts")

    def note(self, spec: Any, hosts: Sequence[Any], index: int) -> None:
        """Remember what Nova is about to filter for the server with this index."""
        self._seen.placed = index
        if not index:
            self._seen.hosts, self._seen.spec = hosts, spec

    @contextlib.contextmanager
    def tracing(self, context: Any) -> Iterator[None]:
        """Leave a mark if the request is refused. The refusal stands in any case."""
        try:
            yield
        except REFUSALS:
            if self._seen.hosts and abilities.CLAIMS and self._any_parking():
                try:
                    self._deps.executor.write(lambda: self._mark(context))
                except Exception as error:
                    self._outage.failed(error)
                else:
                    self._outage.worked()
            raise
        finally:
            self._seen.hosts, self._seen.spec = (), None

    def _any_parking(self) -> list[int]:
        """Return the aggregates with such marks, by Nova's copy, which is free."""
        known = list(self._host_manager.aggs_by_id.values())
        return [
            each.id
            for each in known
            if each.obj_attr_is_set("metadata")
            and any(key.startswith(_PARKING) for key in each.metadata or ())
        ]

    def _mark(self, context: Any) -> None:
        metadata = aggregates.metadata(_PARKING.removesuffix(":"))
        parked, orders, wanted = aggregate.parking_in(metadata)
        held = maintenance.read().parked
        stages = {
            host: mark.stage
            for host, mark in parked.items()
            if host in held and mark.stage in _SOONEST and not mark.overdue
        }
        spec = self._seen.spec
        leaves = set(spec.ignore_hosts or ()) if "ignore_hosts" in spec else set()
        # No host is woken so that another can be parked.
        if leaves & stages.keys():
            return
        hosts = self._fitting([h for h in self._seen.hosts if h.host in stages], spec)
        if not self._are_enough(hosts, spec):
            return
        spares = {host for host, order in orders.items() if order.spare}
        *_, host = min(
            (_SOONEST.index(stages[h.host]), h.host in spares, h.host) for h in hosts
        )
        victim = not leaves and context.user_id == self._deps.compute.user()
        priority = request.rank(spec, self._deps.priorities).priority
        old = wanted.get(host)
        outranks = not old or (old.victim and (not victim or priority > old.priority))
        if outranks and stages[host] is not ParkingStage.WAKING:
            mark = Wanted(round(clock.now(), 1), priority, victim)
            text = codec.encode(mark, format=marks.FORMAT)
            admin = nova_context.get_admin_context()
            ours = objects.Aggregate.get_by_id(admin, max(self._any_parking()))
            ours.update_metadata({aggregate.key_of(Wanted, host): text})

    def _fitting(self, hosts: list[Any], spec: Any) -> list[Any]:
        """Return the hosts that would pass the filters if they were in service."""
        deps, manager = self._deps, self._host_manager
        hosts = [h for h in hosts if not _disabled_by_operator(h.service)]
        if not hosts:
            return []
        rank, move = (
            request.rank(spec, deps.priorities),
            request.move(spec, deps.identity),
        )
        purpose = move.purpose if move else Purpose.BOOT
        hosts = [
            h
            for h in hosts
            if placement.admits(marks.status(h.stats), rank, purpose, False, deps.rule)
            if not (move and move.rescue)
            or move.match(h, spec, move.source.store) is not Match.NONE
        ]
        skipped = ComputeFilter, UniServerFilter
        filters = [f for f in manager.enabled_filters if not isinstance(f, skipped)]
        return list(
            manager.filter_handler.get_filtered_objects(filters, hosts, spec) or ()
        )

    def _are_enough(self, hosts: Sequence[Any], spec: Any) -> bool:
        """Return whether the hosts could take all servers that have found none."""
        missing = spec.num_instances - self._seen.placed
        if missing <= 1 or not hosts:
            return bool(hosts)
        policy, flavor = scheduler.group_policy(spec), spec.flavor
        apart = policy == "anti-affinity"
        most = scheduler.most_per_host(spec.instance_group) if apart else math.inf
        places = [
            min(
                h.total_usable_ram_mb * h.ram_allocation_ratio // flavor.memory_mb,
                h.vcpus_total * h.cpu_allocation_ratio // flavor.vcpus,
                most,
            )
            for h in hosts
        ]
        return bool((max if policy == "affinity" else sum)(places) >= missing)


def _disabled_by_operator(service: Any) -> bool:
    reason = service.get("disabled_reason") or ""
    return bool(service["disabled"]) and not reason.startswith("AUTO: ")
