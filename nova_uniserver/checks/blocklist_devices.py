"""Checks the fence devices that blocklist a host in Ceph. Nothing is blocklisted."""

import collections
from collections.abc import Iterator
from concurrent import futures

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks.node import Node, failure, success, warning
from nova_uniserver.policy.names import some
from nova_uniserver.policy.recovery.blocklist import Entry
from nova_uniserver.recovery.fencing.agents import AgentFailed
from nova_uniserver.recovery.fencing.blocklist import ceph
from nova_uniserver.recovery.fencing.blocklist.disks import DiskReader
from nova_uniserver.recovery.fencing.devices import Device, Devices
from nova_uniserver.status.hosts import HostOverview

_AT_ONCE = 16
_UNPROVEN = "no running guest has a disk in that cluster"


def check(node: Node) -> Iterator[Result]:
    if not node.recovers:
        return
    settings = conf.fencing.settings(node.options)
    devices = Devices(settings.devices_file)
    if not any(map(devices.blocklist, devices.hosts)):
        return
    wired = {
        name: device
        for name, host in node.hosts.items()
        if host.alive and (device := devices.blocklist(name))
    }

    def examine(name: str) -> str | None:
        try:
            return _fault(node, node.hosts[name], wired[name], settings.agent_timeout)
        except AgentFailed as cause:
            return str(cause)

    hosts: dict[str | None, list[str]] = collections.defaultdict(list)
    with futures.ThreadPoolExecutor(_AT_ONCE) as pool:
        for name, fault in zip(wired, pool.map(examine, wired), strict=True):
            hosts[fault].append(name)
    if unproven := hosts.pop(_UNPROVEN, None):
        yield warning(
            f"The address of {some(unproven)} in Ceph is not trusted, because "
            f"{_UNPROVEN}",
            "Check again once one has",
        )
    if faults := [f"{some(names)}: {fault}" for fault, names in hosts.items() if fault]:
        yield failure(
            f"Blocklisting does not work for {some(faults)}",
            f"Fix that in Ceph, or in {settings.devices_file}",
        )
    yield success("Each living host could be blocklisted in Ceph")


def _fault(
    node: Node, host: HostOverview, device: Device, timeout: float
) -> str | None:
    reader, address = DiskReader(node.compute, host.summary), device.target.address
    if (entry := ceph.view(device, (), timeout).entry) is not Entry.NONE:
        return f"{address} is {entry}, though the host runs"
    ceph.check_rights(device, timeout)
    proof = reader.proves_address(host.name, device, timeout)
    if proof is None:
        trust = node.marks.trust.get(host.name.lower())
        return None if trust and device.fingerprint in trust.devices else _UNPROVEN
    return None if proof else f"its guests use another address than {address}"
