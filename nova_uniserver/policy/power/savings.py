"""Adds up the energy that parking and extended margins have saved."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

_JOULES_PER_KWH = 3.6e6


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
        energy = each.watts * seconds / _JOULES_PER_KWH
        if not each.parked:
            margins += energy
        elif each.measured:
            measured += energy
        else:
            estimated += energy
    return EnergySaved(total.since, max(now, total.until), measured, estimated, margins)
