"""Checks that a failing host would be drained, and a dead one fenced and evacuated.

Nothing is switched: the fence devices are only asked for their status.
"""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent import futures

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks.node import (
    Node,
    failure,
    success,
    warning,
)
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.compute.guests import store
from nova_uniserver.policy.names import some
from nova_uniserver.policy.scheduling.stores import Match, match
from nova_uniserver.recovery.detection import probe
from nova_uniserver.recovery.fencing import readings
from nova_uniserver.recovery.fencing.devices import Devices
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.plans import HostPlanner

_AT_ONCE = 16
_DISK_LOSS = "so only servers on volumes would be recovered"
_DISK_REMEDY = (
    "Put instances_path on shared storage or use RBD; if it is shared already, name "
    "it in [uniserver] disk_store"
)


def check_drains(node: Node) -> Iterator[Result]:
    if not node.controls:
        return
    summaries = {
        name: each.summary for name, each in node.hosts.items() if each.summary
    }
    if old := [name for name, each in summaries.items() if not each.drained_by_service]:
        yield warning(
            f"These hosts still drain themselves: {some(old)}",
            "Upgrade them, and keep their [uniserver_auth] until then",
        )
    relying = [
        name
        for name, each in summaries.items()
        if each.drained_by_service and not each.status.dry_run
    ]
    if relying and not _service_has_run(node):
        yield failure(
            f"Nothing drains {some(relying)}, since no recovery service of this "
            "release has been active in this cloud",
            "Start or upgrade nova-uniserver-recovery on a controller, without dry_run",
        )
    yield success("No host lacks a recovery service for them")


def _service_has_run(node: Node) -> bool:
    """Return whether a recovery service that drains hosts has ever been active.

    Every release marks its user, but only one that drains creates the user's class.
    """
    if not (user := node.marks.user):
        return False
    answer = PlacementApi(node.compute.access).call("GET", "/resource_classes")
    return marks.user_class(user) in {c["name"] for c in answer["resource_classes"]}


def check_fence_agents(node: Node) -> Iterator[Result]:
    if not node.recovers:
        return
    settings = conf.fencing.settings(node.options)
    if not settings.devices_file:
        yield warning(
            "No host can be fenced, so a dead one waits for an operator",
            "Set [uniserver_fencing] devices_file",
        )
        return
    devices = Devices(settings.devices_file)
    hosts = [each for each in node.hosts.values() if not each.service.disabled]
    if bare := [each.name for each in hosts if not devices.switches(each.name)]:
        yield warning(
            f"No device can switch off {some(bare)}",
            f"Add a section for each to {settings.devices_file}",
        )
    names = (each.name for each in hosts)
    found = readings.read(devices.switches, names, settings.agent_timeout)
    faults = (_fault(host, each) for host in hosts for each in found[host.name])
    living = [each.name for each in hosts if each.alive and settings.probe_command]
    with futures.ThreadPoolExecutor(_AT_ONCE) as pool:
        answers = list(pool.map(lambda name: probe.responds(name, settings), living))
    if broken := list(filter(None, faults)):
        yield failure(
            some(broken),
            f"Fix the device, or its address and login in {settings.devices_file}",
        )
    if mute := [name for name, said in zip(living, answers, strict=True) if not said]:
        yield failure(
            f"The hypervisor of {some(mute)} gives no second opinion",
            "Let this node reach one of probe_ports there, or fix probe_command",
        )
    yield success("Each host's devices and hypervisor answer")


def _fault(host: HostOverview, reading: readings.PowerReading) -> str | None:
    name = f"[{host.name} {reading.device.label}]"
    if reading.cause:
        return f"{name} does not answer status ({reading.cause})"
    if host.alive and reading.power is readings.Power.OFF:
        return f"{name} says off while the host runs, so it may be another machine's"
    return None


def check_storage(node: Node) -> Iterator[Result]:
    if node.computes and not store.shared(node.options):
        yield warning(f"This host's disks are local, {_DISK_LOSS}", _DISK_REMEDY)
    if node.controls:
        yield from _fleet_storage(node)
    yield success("The disks are shared")


def _fleet_storage(node: Node) -> Iterator[Result]:
    stores = collections.defaultdict(list)
    for host in node.hosts.values():
        if host.usable and host.summary and not host.status.dry_run:
            stores[host.status.store].append(host.name)
    if local := stores.pop("", None):
        yield warning(
            f"The disks of {some(local)} are local, {_DISK_LOSS}", _DISK_REMEDY
        )
    published = {host.status.store for host in node.hosts.values()}
    if alone := _unshared_hosts(stores, published):
        yield warning(
            f"No other host shares the disks of {some(alone)}, {_DISK_LOSS}",
            "Mount the same storage on another, or give both the same disk_store",
        )
    if not (stores or local):
        yield warning(
            "No host has published its storage, as none does in a dry run",
            "Run nova-uniserver check on the hosts",
        )


def _unshared_hosts(
    stores: Mapping[str, Sequence[str]], published: Collection[str]
) -> list[str]:
    """Return the hosts whose store matches that of no other, given hosts by store."""
    alone: list[str] = []
    for own, names in stores.items():
        sharing = {
            name
            for other, hosts in stores.items()
            if match(own, other, published) is not Match.NONE
            for name in hosts
        }
        alone += (name for name in names if not sharing - {name})
    return alone


def check_room(node: Node) -> Iterator[Result]:
    if not node.controls:
        return
    options = node.options_in_force()
    planner = HostPlanner(node.compute, node.hosts, options)

    def load(name: str) -> tuple[int, int]:
        flavors = [each.flavor for each in planner.servers.get(name, ())]
        return sum(f["ram"] for f in flavors), sum(f["vcpus"] for f in flavors)

    names = [name for name, host in node.hosts.items() if host.usable]
    if not names:
        yield warning("No host is up and enabled", "Check again once one is")
        return
    name = max(names, key=load)
    planned = planner.of(node.hosts[name], hindered=False)
    outcomes = [(each.priority, each.outcome) for each in planned if each.outcome]
    if short := [priority for priority, each in outcomes if each.lacks_room]:
        high = max(short) >= options.uniserver.high_priority_threshold
        yield (failure if high else warning)(
            f"If {name} died, {len(short)} of its servers would find no room, of "
            f"priority up to {max(short)}",
            f"Add or free room; nova-uniserver host plan {name} lists them",
        )
    elif lost := [each.reason for _, each in outcomes if not each.destination]:
        yield warning(
            f"If {name} died, {len(lost)} of its servers would stay down whatever the "
            f"room, the first because {lost[0]}",
            f"See nova-uniserver host plan {name}",
        )
    evicted = sum(len(each.victims) for _, each in outcomes)
    price = f", by evicting {evicted}" if evicted else ""
    yield success(f"There is room for the servers of {name}{price}")
