"""What the hosts' meters have read, and which hosts are hot."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import NamedTuple

from nova_uniserver.policy.scheduling.placement import Purpose


@dataclasses.dataclass(frozen=True)
class MeterSettings:
    enabled: bool = False
    interval: float = 120.0
    max_inlet_temperature: float | None = None
    hysteresis: float = 2.0
    max_hot_share: float = 0.3

    @property
    def lifetime(self) -> float:
        """The seconds for which a reading is evidence."""
        return max(3 * self.interval, 60.0)


class Sample(NamedTuple):
    """One answer of a host's BMC. None stands for no plausible value."""

    on: bool
    watts: float | None = None
    inlet: float | None = None


class Meter(NamedTuple):
    """What is known of one host. Its last two figures never expire."""

    #: Until when watts and inlet are evidence.
    until: int = 0
    watts: float | None = None
    #: In degrees Celsius.
    inlet: float | None = None
    #: What it has last drawn while it was on without a server, and while it was off.
    idle_watts: float | None = None
    off_watts: float | None = None

    def at(self, now: float) -> "Meter":
        """Return the meter without the readings that are stale at this time."""
        return self if now < self.until else self._replace(watts=None, inlet=None)

    def after(self, sample: Sample, until: float, *, empty: bool) -> "Meter":
        """Return the meter with a new sample. Air does not pass a host that is off."""
        idle = sample.watts if sample.on and empty else None
        off = None if sample.on else sample.watts
        return Meter(
            int(until),
            sample.watts,
            sample.inlet if sample.on else None,
            idle or self.idle_watts,
            off or self.off_watts,
        )


class Heat(enum.IntEnum):
    """How a host's inlet temperature limits its use. The lowest is the best."""

    NONE = 0
    #: It is hot, and so is much of the fleet. It only comes last.
    WIDESPREAD = 1
    HOT = 2

    def refuses(self, purpose: Purpose) -> bool:
        """Return whether such a server must stay away. A rescue never must."""
        return self is Heat.HOT and purpose in (Purpose.BOOT, Purpose.MAINTENANCE)


@dataclasses.dataclass(frozen=True)
class HotHosts:
    #: By host, when the evidence that it is hot expires.
    until: Mapping[str, int] = dataclasses.field(default_factory=dict)
    #: So many are hot that refusing them would do more harm than the heat.
    widespread: bool = False

    def at(self, now: float) -> list[str]:
        """Return the hosts that are hot at this time."""
        return sorted(host for host, until in self.until.items() if now < until)

    def heat(self, host: str, now: float) -> Heat:
        if now >= self.until.get(host, 0):
            return Heat.NONE
        return Heat.WIDESPREAD if self.widespread else Heat.HOT


def hot_hosts(
    meters: Mapping[str, Meter], before: HotHosts, now: float, settings: MeterSettings
) -> HotHosts:
    """Return the hosts above the limit, and those that have not cooled enough yet."""
    if (limit := settings.max_inlet_temperature) is None:
        return HotHosts()
    inlets = {h: t for h, each in meters.items() if (t := each.at(now).inlet)}
    hot = {
        host: meters[host].until
        for host, inlet in inlets.items()
        if inlet > limit - settings.hysteresis * (host in before.until)
    }
    return HotHosts(hot, len(hot) > max(1, settings.max_hot_share * len(inlets)))
