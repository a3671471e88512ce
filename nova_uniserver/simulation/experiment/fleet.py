"""The fair experiment: failures are drawn first, and only some announce themselves."""

import bisect
import dataclasses
import functools
import math
import random
from collections.abc import Iterator, Sequence

import numpy as np

from nova_uniserver.conf.simulation import Assumptions
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.simulation.experiment import draws
from nova_uniserver.simulation.experiment.draws import BootRequest, Change, Course
from nova_uniserver.simulation.experiment.policies import Insight
from nova_uniserver.simulation.experiment.settings import Settings

HOSTS = 200
_HOUR = 3600
_MEAN_SIZE = sum(a * b for a, b in zip(draws.SIZES, draws.SHARES, strict=True))


class SimulatedFleet:
    """One seed's draws. Each kind has its own generator, for the sake of sweeps."""

    def __init__(self, hosts: int, seed: int, settings: Settings) -> None:
        self._settings, self._seed = settings, seed
        self._assumed = assumed = settings.assumed
        self.duration = assumed.duration
        self.margins = draws.spread_margins(hosts, assumed.extended_share)
        # A failure after the end may announce itself before it.
        end, size = self.duration + assumed.max_warning, assumed.rack_size
        self.failures = [
            times
            for first in range(0, hosts, size)
            for times in draw_failures(
                self.margins[first : first + size],
                end,
                assumed,
                self._chance(f"rack {first}"),
            )
        ]
        chance = self._chance("announced")
        self.announced = [
            [time for time in times if chance.random() < assumed.announced_share]
            for times in self.failures
        ]
        chance = self._chance("bursts")
        self.bursts: list[list[float]] = [[] for _ in range(hosts)]
        for _ in range(round(assumed.bursts * sum(map(len, self.announced)))):
            self.bursts[chance.randrange(hosts)].append(chance.uniform(0, end))

    @functools.cached_property
    def requests(self) -> list[BootRequest]:
        """The requests, drawn late so that they are not sent to each process."""
        return _requests(len(self.margins), self._assumed, self._chance("requests"))

    def course(self, host: int, insight: Insight) -> Course:
        groups: list[list[float]] = []
        if insight in (Insight.ERRORS, Insight.TRUTH):
            groups += [self.announcement(time) for time in self.announced[host]]
        if insight is Insight.ERRORS:
            groups += [self.burst(time) for time in self.bursts[host]]
        errors = sorted(time for group in groups for time in group)
        course = list(
            draws.follow(errors, self.failures[host], self.duration, self._settings)
        )
        if insight is Insight.TRUTH:
            pairs = zip(groups, self.announced[host], strict=True)
            return _warned(course, [(max(min(e), 0), end) for e, end in pairs if e])
        return draws.without_states(course) if insight is Insight.NOTHING else course

    def announcement(self, failure: float) -> list[float]:
        """Return the times of the errors that announce a failure."""
        assumed, chance = self._assumed, self._generator(failure)
        spread = assumed.max_warning / assumed.min_warning
        length = assumed.min_warning * spread ** chance.random()
        rise = assumed.last_error_rate / assumed.first_error_rate
        mean_rate = assumed.first_error_rate * (rise - 1) / math.log(rise)
        shares = chance.random(chance.poisson(mean_rate * length / _HOUR))
        ahead = length * (1 - np.log1p(shares * (rise - 1)) / math.log(rise))
        return list((failure - ahead).tolist())

    def burst(self, start: float) -> list[float]:
        chance = self._generator(start)
        count = int((self._assumed.burst_errors + 1) ** chance.random())
        return list((start + self._assumed.burst_time * chance.random(count)).tolist())

    def _chance(self, purpose: str) -> random.Random:
        return random.Random(f"{self._seed} {purpose}")

    def _generator(self, time: float) -> np.random.Generator:
        """Return the generator of one group of errors. All would not fit in memory."""
        return np.random.default_rng([self._seed, round(time * 1000)])


def _requests(
    hosts: int, assumed: Assumptions, chance: random.Random
) -> list[BootRequest]:
    servers = assumed.load * hosts * draws.CORES / _MEAN_SIZE

    def request(time: float) -> BootRequest:
        (priority,) = chance.choices(draws.PRIORITIES, draws.SHARES)
        return BootRequest(time, priority, chance.expovariate(1 / assumed.lifetime))

    def arrivals() -> Iterator[float]:
        time = 0.0
        while True:
            time += chance.expovariate(servers / assumed.lifetime)
            if time >= assumed.duration:
                return
            yield time

    # The cloud starts as full as it stays. Large ones go first, so that all fit.
    present = sorted((request(0) for _ in range(math.ceil(servers))), reverse=True)
    return [*present, *map(request, arrivals())]


def _warned(course: Course, warnings: Sequence[tuple[float, float]]) -> Course:
    """Return the course, with the host not Reliable during any of the warnings."""
    times = [each.time for each in course]
    changes = []
    for time in sorted({*times, *(start for start, _ in warnings)}):
        last = bisect.bisect_right(times, time)
        state = course[last - 1].state if last else State.RELIABLE
        if state is State.RELIABLE and any(a <= time < b for a, b in warnings):
            state = State.UNRELIABLE
        changes.append(Change(time, state))
    return changes


@dataclasses.dataclass
class _Wear:
    """The Weibull hazard of one host, which fails when `left` is used up."""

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


def draw_failures(
    rack: Sequence[Margins], end: float, assumed: Assumptions, chance: random.Random
) -> list[list[float]]:
    """Return the times at which each host of one rack fails."""
    hosts = [_in_service(margins, assumed, chance) for margins in rack]
    failures: list[list[float]] = [[] for _ in rack]
    now = raised_until = 0.0
    while now < end:
        raised = now < raised_until
        factor = assumed.rack_hazard if raised else 1
        time, first = min((host.end(now, factor), n) for n, host in enumerate(hosts))
        then = min(time, raised_until if raised else end, end)
        for host in hosts:
            host.left -= factor * (host.hazard(then) - host.hazard(now))
        now = then
        if now == time:
            failures[first].append(now)
            hosts[first].renewed = now + assumed.repair_time
            hosts[first].left = chance.expovariate(1)
            raised_until = now + assumed.rack_hazard_time
    return failures


def _in_service(margins: Margins, assumed: Assumptions, chance: random.Random) -> _Wear:
    """Return a host of a random age, since new ones would all fail early."""
    extended, shape = margins is Margins.EXTENDED, assumed.failure_shape
    mttf = assumed.extended_mttf if extended else assumed.nominal_mttf
    scale = mttf / math.gamma(1 + 1 / shape)
    age = scale * math.pow(chance.gammavariate(1 / shape, 1), 1 / shape)
    return _Wear(shape, scale, -age, chance.expovariate(1))
