"""Adds up the energy that parking and extended margins have saved."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.power.energy import PowerModel, kwh
from nova_uniserver.policy.power.meters import Meter


class Saving(NamedTuple):
    """What one host saves at present."""

    watts: float
    parked: bool
    measured: bool = False
    #: Since when it is known to save that much without a break.
    since: float = 0.0


@dataclasses.dataclass(frozen=True)
class EnergySaved:
    """The totals in kWh, with the span of time that they cover."""

    since: float
    until: float
    parked_measured: float = 0.0
    parked_estimated: float = 0.0
    margins_estimated: float = 0.0


def of_parking(meter: Meter, model: PowerModel, since: float) -> Saving:
    """Return what a parked host saves. Its servers' own power has only moved."""
    idle, off = meter.idle_watts, meter.off_watts
    watts = (idle or model.idle_watts) - (off or model.parked_watts)
    return Saving(max(watts, 0), parked=True, measured=bool(idle and off), since=since)


def of_margins(load: float, model: PowerModel, since: float) -> Saving:
    """Return what extended margins save. No meter shows the same load at nominal."""
    watts = model.watts(load) - model.watts(load, Margins.EXTENDED)
    return Saving(watts, parked=False, since=since)


def add(
    total: EnergySaved | None, savings: Iterable[Saving], now: float
) -> EnergySaved:
    """Return the totals up to now. No second before total.until is counted again."""
    if total is None:
        return EnergySaved(now, now)
    measured, estimated = total.parked_measured, total.parked_estimated
    margins = total.margins_estimated
    for each in savings:
        seconds = max(0.0, now - max(total.until, each.since))
        energy = kwh(each.watts, seconds)
        if not each.parked:
            margins += energy
        elif each.measured:
            measured += energy
        else:
            estimated += energy
    return EnergySaved(total.since, max(now, total.until), measured, estimated, margins)
