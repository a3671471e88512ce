"""Estimates what a host draws, where no meter tells."""

import dataclasses

from nova_uniserver.policy.health.margins import Margins

JOULES_PER_KWH = 3.6e6


@dataclasses.dataclass(frozen=True)
class PowerModel:
    """Power rises in a straight line from idle to peak, with the load."""

    peak_watts: float
    #: The share of the peak that a host draws without any load.
    idle_share: float
    #: What a host draws while it is off, for its BMC.
    parked_watts: float
    #: The extended voltage divided by the nominal one.
    voltage_ratio: float

    @property
    def idle_watts(self) -> float:
        return self.peak_watts * self.idle_share

    def watts(self, load: float, margins: Margins = Margins.NOMINAL) -> float:
        """Return the power of a host that is on, at a load from 0 to 1.

        Extended margins lower only the part above idle, by the square of the voltage.
        """
        factor = self.voltage_ratio**2 if margins is Margins.EXTENDED else 1
        busy = (self.peak_watts - self.idle_watts) * min(max(load, 0), 1)
        return self.idle_watts + busy * factor


def kwh(watts: float, seconds: float) -> float:
    return watts * seconds / JOULES_PER_KWH
