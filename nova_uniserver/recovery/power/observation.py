"""Reads the fleet for parking's decision. No server costs a call of its own."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping

from nova_uniserver import clock
from nova_uniserver.cloud import times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import Marks
from nova_uniserver.cloud.marks.parking import Parking, ParkingOrder
from nova_uniserver.cloud.marks.power import PowerStore
from nova_uniserver.cloud.placement import PlacementApi, Usage
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.capabilities import Environment, Obstacle
from nova_uniserver.policy.power import parking
from nova_uniserver.policy.power.parking import Shortage
from nova_uniserver.policy.priority import PrioritySettings
from nova_uniserver.policy.recovery.drain import GONE
from nova_uniserver.policy.recovery.what_if import ServerGroup
from nova_uniserver.policy.scheduling.eviction_plan import Resources
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.power.switches import Switches
from nova_uniserver.status import drains, hosts, room
from nova_uniserver.status.hosts import HostOverview

# Seconds between two lists of all servers, and by which two lists of changes overlap.
_RELIST, _OVERLAP = 3600.0, 120.0
# Seconds after which they are listed again if a host's room is not accounted for.
_RECHECK = 300.0
_CLASSES = ("VCPU", "PCPU", "MEMORY_MB", "DISK_GB")


@dataclasses.dataclass
class FleetObserver:
    compute: ComputeApi
    placement: PlacementApi
    monitor: HeartbeatMonitor
    switches: Switches
    priorities: PrioritySettings
    environment: Environment

    def __post_init__(self) -> None:
        self._servers: dict[str, Server] = {}
        self._listed = self._updated = -math.inf
        #: By provider. Placement's summary leaves out a host whose memory is full.
        self._capacities: dict[str, Resources] = {}
        self._groups: Mapping[str, ServerGroup] = {}

    def hosts(self, marks: Marks) -> list[parking.Host]:
        """Return each host with its servers."""
        found = hosts.hosts(self.compute, marks)
        usages, servers = self.placement.usages("MEMORY_MB"), self._servers_by_host()
        # Nova cannot list the groups while a cell is lost.
        with contextlib.suppress(Refused, Unreachable):
            self._groups = self._hard_groups()
        power, now, result = PowerStore(self.compute).read(), marks.read_at, []
        for name, host in found.items():
            mark, usage = marks.parking.get(name, Parking()), usages.get(host.provider)
            order = marks.parking_orders.get(name, ParkingOrder(0))
            capacity, awake = self._capacity(host, usage), now < order.awake_until
            own = [self._server(each, capacity) for each in servers.get(name, ())]
            # Nova's list silently leaves out a cell whose query fails.
            unlisted = (
                not own and host.usable and (not usage or any(usage.used.values()))
            )
            if unlisted and now - self._listed > _RECHECK:
                self._listed = -math.inf
            meter = power.meters.get(name)
            result.append(
                parking.Host(
                    name,
                    f"{host.service.zone}/{host.status.store}",
                    capacity,
                    own,
                    host.status,
                    mark.stage,
                    mark.since,
                    usable=self._is_usable(host, mark),
                    can_park=not (awake or unlisted) and self._can_park(host, marks),
                    spare=order.spare and not awake,
                    hot=bool(power.hot.heat(name, now)),
                    rack=host.rack or "",
                    idle_watts=meter.idle_watts if meter else None,
                    cycles=mark.all_cycles,
                    wake_failed=mark.wake_failed,
                    called_off=mark.called_off,
                )
            )
        return result

    def shortages(self, victims: Iterable[Server]) -> list[Shortage]:
        return [
            Shortage(room.resources_of(each), each.rank(self.priorities), victim=True)
            for each in victims
        ]

    def is_empty(self, host: str) -> bool:
        """Return whether no server is on the host, or has room on it."""
        servers = (s for s in self.compute.servers_on(host) if s.state not in GONE)
        return not (any(servers) or self.compute.consumers_on(host))

    def _is_usable(self, host: HostOverview, mark: Parking) -> bool:
        taken = host.maintenance and not host.held_by_parking
        if taken or host.recovery or host.service.forced_down:
            return False
        if mark.stage.may_be_off:
            # Nova disables a host whose libvirt stops first, and enables it again.
            return not (host.paused_until or host.service.disabled_by_operator)
        silent = self.monitor.silent(host.name)
        return host.alive and not (host.service.disabled or silent)

    def _can_park(self, host: HostOverview, marks: Marks) -> bool:
        return bool(
            host.summary
            and host.summary.can_shut_down
            and not (host.paused_until or host.summary.drill_ends)
            and self.monitor.beating(host.name)
            and self.switches.trusted(host.name, marks)
        )

    def _capacity(self, host: HostOverview, usage: Usage | None) -> Resources:
        provider = host.provider
        if usage:
            sizes = {name: used + usage.free[name] for name, used in usage.used.items()}
            self._capacities[provider] = sizes
        elif provider not in self._capacities:
            with contextlib.suppress(Refused):
                found = self.placement.inventories(provider).items()
                self._capacities[provider] = {n: each.capacity for n, each in found}
        known = self._capacities.get(provider, {})
        return {name: known[name] for name in _CLASSES if name in known}

    def _servers_by_host(self) -> dict[str, list[Server]]:
        now = clock.now()
        if 0 <= now - self._listed < _RELIST:
            changes = self.compute.servers(
                times.changes_since(self._updated - _OVERLAP)
            )
            known = self._servers | {each.id: each for each in changes}
        else:
            known = {each.id: each for each in self.compute.servers({})}
            self._listed = now
        self._servers = {
            i: s for i, s in known.items() if s.host and s.state not in GONE
        }
        self._updated, found = now, collections.defaultdict[str, list[Server]](list)
        for each in self._servers.values():
            found[each.host or ""].append(each)
        return found

    def _hard_groups(self) -> dict[str, ServerGroup]:
        found: dict[str, ServerGroup] = {}
        for view in self.compute.server_groups():
            if view["policy"] in ("affinity", "anti-affinity"):
                most = int(view["rules"].get("max_server_per_host", 1))
                members = frozenset(view["members"]).intersection(self._servers)
                apart = view["policy"] == "anti-affinity"
                group = ServerGroup(members, most if apart else None)
                found |= dict.fromkeys(members, group)
        return found

    def _server(self, view: Server, capacity: Resources) -> parking.Server:
        live, cold = drains.obstacles(view, view.features(), self.environment)
        rank, needs = view.rank(self.priorities), room.resources_of(view)
        leaves = not live or (live is Obstacle.STOPPED and not cold)
        return parking.Server(
            view.id,
            # Its disk may come from a provider that the hosts share.
            {name: amount for name, amount in needs.items() if name in capacity},
            rank,
            movable=leaves and not (rank.exempt or view.locked),
            group=self._groups.get(view.id),
        )
