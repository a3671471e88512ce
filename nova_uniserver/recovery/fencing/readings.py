"""Reads many fence devices once, for the commands."""

import collections
import dataclasses
import enum
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures

from nova_uniserver.policy.recovery.blocklist import Entry
from nova_uniserver.recovery.fencing import agents
from nova_uniserver.recovery.fencing.blocklist import ceph
from nova_uniserver.recovery.fencing.devices import Device, Level

_AT_ONCE = 16


class Power(enum.StrEnum):
    ON = "on"
    OFF = "off"
    UNKNOWN = "unknown"


@dataclasses.dataclass
class PowerReading:
    device: Device
    power: Power = Power.UNKNOWN
    #: Why the power is unknown.
    cause: str | None = None
    #: What a device that blocklists has read. It tells nothing of the power.
    entry: Entry | None = None

    def __str__(self) -> str:
        return (
            f"{self.power} ({self.cause})"
            if self.cause
            else str(self.entry or self.power)
        )


def read(
    devices: Callable[[str], Iterable[Device]], hosts: Iterable[str], timeout: float
) -> dict[str, list[PowerReading]]:
    """Return, by host, a reading of each of its devices."""
    found = {host: list(map(PowerReading, devices(host))) for host in hosts}
    queues: dict[object, list[PowerReading]] = collections.defaultdict(list)
    for readings in found.values():
        for each in readings:
            queues[each.device.endpoint].append(each)

    def fill_in(queue: Sequence[PowerReading]) -> None:
        for each in queue:
            try:
                if each.device.blocklists:
                    each.entry = ceph.view(each.device, (), timeout).entry
                else:
                    on = agents.is_on(each.device, timeout)
                    each.power = Power.ON if on else Power.OFF
            except agents.AgentFailed as cause:
                each.cause = str(cause)

    with futures.ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(fill_in, queues.values()))
    return found


def power(levels: Sequence[Level], readings: Sequence[PowerReading]) -> Power:
    """Return on if any device reads on, or else off if a whole level reads off."""
    if any(each.power is Power.ON for each in readings):
        return Power.ON
    off = [each.device for each in readings if each.power is Power.OFF]
    whole = any(all(each in off for each in level.devices) for level in levels)
    return Power.OFF if whole else Power.UNKNOWN
