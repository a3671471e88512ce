"""Draws when the hosts of one rack fail."""

import dataclasses
import math
import random
from collections.abc import Sequence

from nova_uniserver.conf.simulation import Assumptions
from nova_uniserver.policy.health.margins import Margins


@dataclasses.dataclass
class _Wear:
    """A host fails when it has met so much hazard."""

    shape: float
    scale: float
    #: When its age was 0, and the hazard that it can still take.
    renewed: float
    left: float

    def hazard(self, time: float) -> float:
        return math.pow(max(time - self.renewed, 0) / self.scale, self.shape)

    def end(self, now: float, factor: float) -> float:
        hazard = self.hazard(now) + max(self.left, 0) / factor
        return self.renewed + self.scale * math.pow(hazard, 1 / self.shape)


def draw(
    rack: Sequence[Margins], end: float, assumed: Assumptions, chance: random.Random
) -> list[list[float]]:
    """The times of each host's failures."""
    hosts = [_in_service(margins, assumed, chance) for margins in rack]
    failures: list[list[float]] = [[] for _ in rack]
    now = calm_from = 0.0
    while now < end:
        stirred = now < calm_from
        factor = assumed.rack_hazard if stirred else 1
        time, first = min((host.end(now, factor), n) for n, host in enumerate(hosts))
        then = min(time, calm_from if stirred else end, end)
        for host in hosts:
            host.left -= factor * (host.hazard(then) - host.hazard(now))
        now = then
        if now == time:
            failures[first].append(now)
            hosts[first].renewed = now + assumed.repair_time
            hosts[first].left = chance.expovariate(1)
            calm_from = now + assumed.rack_hazard_time
    return failures


def _in_service(margins: Margins, assumed: Assumptions, chance: random.Random) -> _Wear:
    """At the age of a host picked at random. New ones would all fail early."""
    extended, shape = margins is Margins.EXTENDED, assumed.failure_shape
    mttf = assumed.extended_mttf if extended else assumed.nominal_mttf
    scale = mttf / math.gamma(1 + 1 / shape)
    age = scale * math.pow(chance.gammavariate(1 / shape, 1), 1 / shape)
    return _Wear(shape, scale, -age, chance.expovariate(1))
