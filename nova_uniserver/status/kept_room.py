"""Finds the low-priority servers that are not evicted, and the room they keep."""

from collections.abc import Mapping
from concurrent import futures
from typing import NamedTuple

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.features import FeatureReader
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.policy.capabilities import Obstacle
from nova_uniserver.policy.scheduling import eviction_plan, victims
from nova_uniserver.status.hosts import HostOverview

_READERS = 8
_CLASSES = ("VCPU", "MEMORY_MB", "DISK_GB")
# A list shows soft-deleted servers only if it is asked for changes.
_SOFT_DELETED = {"vm_state": "soft-delete", "changes-since": "1970-01-01T00:00:00Z"}


class KeptRoom(NamedTuple):
    server: Server
    obstacle: Obstacle
    #: Its vCPUs, MiB of memory and GiB of disk. In a resize, on both of its hosts.
    size: tuple[int, ...]


def find(
    compute: ComputeApi, hosts: Mapping[str, HostOverview], options: cfg.ConfigOpts
) -> list[KeptRoom]:
    """Return each protected server of low priority that holds room."""
    priorities = conf.priority.settings(options)
    settings = conf.preemption.settings(options)
    reader, placement = FeatureReader(compute), PlacementApi(compute.access)

    def inspect(server: Server) -> KeptRoom | None:
        host = hosts.get(server.host or "")
        verifies = host.status.verifies_images if host else None
        environment = conf.auth.environment(options, verifies)
        obstacle = victims.protection(
            server.resident(priorities, environment)
        ) or victims.protection(
            server.resident(priorities, environment, reader.read(server))
        )
        if not obstacle:
            return None
        consumers = [server.id]
        if server.state == "resized" or server.task:
            # A migration holds the room on its source.
            consumers += [each["uuid"] for each in compute.migrations_of(server.id)[:1]]
        claims = filter(None, map(placement.claim, consumers))
        held = eviction_plan.total(
            part for each in claims for part in each.resources.values()
        )
        size = tuple(held.get(each, 0) for each in _CLASSES)
        return KeptRoom(server, obstacle, size) if held else None

    servers = {s.id: s for query in ({}, _SOFT_DELETED) for s in compute.servers(query)}
    low = [
        each
        for each in servers.values()
        if each.host and victims.low_priority(each.rank(priorities), settings)
    ]
    with futures.ThreadPoolExecutor(_READERS) as pool:
        return list(filter(None, pool.map(inspect, low)))
