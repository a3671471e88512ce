"""Could each host be fenced? Nothing is switched: the devices are asked for status."""

from collections.abc import Iterator
from concurrent import futures

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks.node import RECOVERY, Node, failure, verdict, warning
from nova_uniserver.policy.names import some
from nova_uniserver.recovery.detection import probe
from nova_uniserver.recovery.fencing import readings
from nova_uniserver.recovery.fencing.devices import Devices
from nova_uniserver.status.hosts import HostOverview

_AT_ONCE = 16


def check(node: Node) -> Result | None:
    if RECOVERY not in node.roles:
        return None
    return verdict(_findings(node), "Each host's devices and hypervisor answer")


def _findings(node: Node) -> Iterator[Result]:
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
    found = readings.read(devices, (h.name for h in hosts), settings.agent_timeout)
    faults = (_fault(host, each) for host in hosts for each in found[host.name])
    living = [each.name for each in hosts if each.alive and settings.probe_command]
    with futures.ThreadPoolExecutor(_AT_ONCE) as pool:
        answers = list(pool.map(lambda name: probe.responds(name, settings), living))
    if broken := list(filter(None, faults)):
        yield failure(
            some(broken),
            f"Mend the device, or its address and login in {settings.devices_file}",
        )
    if mute := [name for name, said in zip(living, answers, strict=True) if not said]:
        yield failure(
            f"The hypervisor of {some(mute)} gives no second opinion",
            "Let this node reach one of probe_ports there, or fix probe_command",
        )


def _fault(host: HostOverview, reading: readings.PowerReading) -> str | None:
    name = f"[{host.name} {reading.device.label}]"
    if reading.cause:
        return f"{name} does not answer status ({reading.cause})"
    if host.alive and reading.power is readings.Power.OFF:
        return f"{name} says off while the host runs, so it may be another machine's"
    return None
