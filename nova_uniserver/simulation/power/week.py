"""The requests and failures of one seed, which are the same for every policy."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from nova_uniserver.conf.simulation import Assumptions
from nova_uniserver.conf.types import DAY
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.simulation.experiment import draws
from nova_uniserver.simulation.experiment.draws import BootRequest, Course
from nova_uniserver.simulation.experiment.policies import Insight
from nova_uniserver.simulation.experiment.settings import Settings

_MEAN_SIZE = sum(a * b for a, b in zip(draws.SIZES, draws.SHARES, strict=True))
_PER_SECOND = 2 * math.pi / DAY


class Fault(NamedTuple):
    """A moment at which a host fails, if it is on and at one of these margins."""

    time: float
    host: int
    margins: frozenset[Margins]


class Week:
    def __init__(self, hosts: int, seed: int, settings: Settings) -> None:
        assumed = settings.assumed
        self.seed, self.duration = seed, assumed.duration
        self.margins = [Margins.NOMINAL] * hosts
        self.requests = _requests(hosts, assumed, random.Random(f"{seed} requests"))
        self.faults = list(_faults(hosts, assumed, random.Random(f"{seed} faults")))

    def course(self, host: int, insight: Insight) -> Course:
        """Return no changes, since they depend on what a policy does with the host."""
        return ()


def _requests(
    hosts: int, assumed: Assumptions, chance: random.Random
) -> list[BootRequest]:
    """Return requests whose load follows a cosine, and begins at its daily peak."""
    peak = assumed.load * hosts * draws.CORES / _MEAN_SIZE
    mean, swing = (peak * (1 + sign * assumed.night_share) / 2 for sign in (1, -1))

    def request(time: float) -> BootRequest:
        (priority,) = chance.choices(draws.PRIORITIES, draws.SHARES)
        return BootRequest(time, priority, chance.expovariate(1 / assumed.lifetime))

    def rate(time: float) -> float:
        """Return the arrivals that replace the departures and make the load's slope."""
        angle = _PER_SECOND * time
        servers = mean + swing * math.cos(angle)
        return servers / assumed.lifetime - swing * _PER_SECOND * math.sin(angle)

    most = peak / assumed.lifetime + swing * _PER_SECOND
    times = _poisson(most, assumed.duration, chance)
    later = [request(each) for each in times if chance.random() * most < rate(each)]
    # Large ones go first, so that all fit.
    return sorted((request(0) for _ in range(math.ceil(peak))), reverse=True) + later


def _faults(hosts: int, assumed: Assumptions, chance: random.Random) -> Iterator[Fault]:
    rates = {
        Margins.NOMINAL: 1 / assumed.nominal_mttf,
        Margins.EXTENDED: 1 / assumed.extended_mttf,
    }
    most = max(rates.values())
    for time in _poisson(hosts * most, assumed.duration, chance):
        level = chance.random() * most
        margins = frozenset(each for each in rates if level < rates[each])
        yield Fault(time, chance.randrange(hosts), margins)


def _poisson(rate: float, end: float, chance: random.Random) -> Iterator[float]:
    time = 0.0
    while (time := time + chance.expovariate(rate)) < end:
        yield time
