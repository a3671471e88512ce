"""Turns what the commands show into gauges. Each function reads one group of them."""

import collections
from collections.abc import Iterator

from nova_uniserver import conf
from nova_uniserver.policy.recovery.capacity import Verdict
from nova_uniserver.policy.scheduling.budget import Account, EvictionCause
from nova_uniserver.reporting.gauges import Gauge
from nova_uniserver.status import evictions, parts, summary
from nova_uniserver.status.capacity import CapacityReader
from nova_uniserver.status.overview import FleetOverview
from nova_uniserver.status.servers import ServerStatus
from nova_uniserver.status.summary import HostTrouble

_BUDGETS = {"rescues": EvictionCause.EVACUATION, "requests": EvictionCause.REQUEST}
_RESOURCES = ("VCPU", "MEMORY_MB", "DISK_GB")
# The status of a stranded server that is in no danger, and holds up a maintenance.
_BLOCKED = "blocked"


def fleet(overview: FleetOverview) -> Iterator[Gauge]:
    """Yield what lists show, so that these gauges stay current in a large failure."""
    found = summary.read(overview, plans=False)
    yield Gauge.single("fleet_hosts", "All compute hosts.", found.hosts)
    yield Gauge(
        "hosts_in_trouble",
        "Hosts by their worst trouble.",
        ["trouble"],
        {(each.value,): len(found.trouble.get(each, ())) for each in HostTrouble},
    )
    yield Gauge(
        "host_trouble",
        "1 for the worst trouble of a host that has any.",
        ["host", "trouble"],
        {(h, each.value): 1 for each, hosts in found.trouble.items() for h in hosts},
    )
    yield Gauge.single(
        "hosts_in_maintenance", "Hosts in maintenance.", len(found.maintenance)
    )
    yield Gauge(
        "host_parking",
        "1 for the stage of each host that is parked, or on its way there or back.",
        ["host", "stage"],
        dict.fromkeys(found.parked.items(), 1),
    )
    of_fleet = sum(not each.host for each in found.pauses)
    yield Gauge.single("fleet_paused", "1 while the whole fleet is paused.", of_fleet)
    yield Gauge.single(
        "hosts_paused", "Hosts with a pause of their own.", len(found.pauses) - of_fleet
    )
    yield Gauge(
        "pause_end_timestamp_seconds",
        "When a pause ends. That of the whole fleet has no host.",
        ["host", "author", "reason"],
        {(p.host, p.author, p.reason): p.until for p in found.pauses},
    )
    yield Gauge.single(
        "servers_down",
        "Servers that are meant to run, on hosts that are down.",
        found.servers_down,
    )
    yield Gauge(
        "part_listed",
        "1 for each row of part list.",
        ["host", "component", "part", "status"],
        {
            (row.host, row.component or "", row.part or "", row.status.value): 1
            for row in parts.of_hosts(overview.hosts.values())
        },
    )


def servers(overview: FleetOverview) -> Iterator[Gauge]:
    """Yield what takes calls for each server that has to move, or may be a victim."""
    counts = collections.Counter(
        _BLOCKED if row.planned and row.status is ServerStatus.STRANDED else row.status
        for row in overview.servers_to_move()
    )
    statuses = [s.value for s in ServerStatus if s is not ServerStatus.EVICTED]
    yield Gauge(
        "servers_to_move",
        "Servers that have to leave a host that is down or drained.",
        ["status"],
        {(each,): counts[each] for each in (*statuses, _BLOCKED)},
    )
    budget = conf.preemption.settings(overview.options).per_hour.unshared()
    used = evictions.of_last_hour(overview.api, overview.options)
    yield Gauge.single(
        "eviction_budget", "max_evictions_per_hour, for each budget.", budget.size
    )
    yield Gauge(
        "eviction_budget_left",
        "Evictions that the budget still allows, given those of the last hour.",
        ["budget"],
        {(n,): max(0, budget.left(Account(c), used)) for n, c in _BUDGETS.items()},
    )


def capacity(overview: FleetOverview) -> Iterator[Gauge]:
    """Yield what would happen if hosts died now."""
    reader = CapacityReader(overview, readers=1)
    found = reader.coverage()
    yield Gauge(
        "capacity_survives",
        "1 for the answer to whether the high-priority servers survive each such loss.",
        ["loss", "required", "answer"],
        {
            (each.loss, str(each.required).lower(), v.value): each.verdict is v
            for each in found
            for v in Verdict
        },
    )
    yield Gauge(
        "capacity_servers_down",
        "High-priority servers that the worst such loss would leave down.",
        ["loss"],
        {(each.loss,): len(each.survey.down) for each in found},
    )
    yield Gauge(
        "capacity_evictions",
        "The most servers that one such loss would evict.",
        ["loss"],
        {(each.loss,): sum(each.survey.evicted.values()) for each in found},
    )
    yield Gauge(
        "capacity_missing",
        "The size of the servers that would find no room, in placement's units.",
        ["loss", "resource_class"],
        {
            (each.loss, name): amount
            for each in found
            for name, amount in (
                dict.fromkeys(_RESOURCES, 0) | each.survey.missing
            ).items()
        },
    )
    hosts = reader.unrecoverable().hosts
    yield Gauge.single(
        "hosts_unrecoverable", "Hosts whose death would leave servers down.", len(hosts)
    )
    yield Gauge(
        "host_unrecoverable",
        "1 for each such host, with the reason code.",
        ["host", "reason"],
        {(host, why.code): 1 for host, why in hosts.items()},
    )
