"""The UniServer experiment, in which a host dies when it turns Unavailable."""

import itertools
import math
import random

from nova_uniserver.policy.health import injection
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.simulation.experiment import draws
from nova_uniserver.simulation.experiment.draws import BootRequest, Change, Course
from nova_uniserver.simulation.experiment.policies import Insight
from nova_uniserver.simulation.experiment.settings import Settings
from nova_uniserver.sources import weibull

HOSTS, REQUESTS, SPACING = 20, 256, 30
#: The shortest and the longest, by priority. The others stay to the end.
_LIFETIMES = {0: (180, 180), 1: (180, 360)}
#: What the report leaves out, by group and option. With the services' defaults no
#: host could turn Unavailable in its two hours.
DEFAULTS = {
    "uniserver": {
        "bin_width": 60,
        "probation": 600,
        "errors_per_failure": 10,
        "unreliable_threshold": 0.2,
        "unavailable_threshold": 0.4,
    },
    "uniserver_injector": {"extended_threshold": 0.8, "nominal_threshold": 1},
}


class Report:
    """One seed's draws. More hosts get more requests in the same time."""

    duration = float(REQUESTS * SPACING)

    def __init__(self, hosts: int, seed: int, settings: Settings) -> None:
        self._settings, chance = settings, random.Random(seed)
        self.margins = draws.spread_margins(hosts, settings.assumed.extended_share)
        count = round(REQUESTS * hosts / HOSTS)
        edges = [0, *(round(count * n) for n in itertools.accumulate(draws.SHARES))]
        order = [p for p in draws.PRIORITIES for _ in range(edges[p], edges[p + 1])]
        chance.shuffle(order)
        self.requests = [
            BootRequest(
                index * self.duration / count,
                priority,
                chance.uniform(*_LIFETIMES[priority])
                if priority in _LIFETIMES
                else math.inf,
            )
            for index, priority in enumerate(order)
        ]
        self._seeds = [chance.getrandbits(32) for _ in range(hosts)]

    def values(self, host: int) -> list[float]:
        """Return the Weibull series for the host's injector."""
        assumed = self._settings.assumed
        count = math.ceil(self.duration / self._settings.injection_interval)
        shape, scale = assumed.weibull_shape, assumed.weibull_scale
        return weibull.draw(shape, scale, count, self._seeds[host])

    def course(self, host: int, insight: Insight) -> Course:
        if self.margins[host] is Margins.NOMINAL:
            return []
        settings = self._settings
        errors = [
            index * settings.injection_interval
            for index, value in enumerate(self.values(host))
            for _ in range(
                injection.errors_for(settings.injection, Margins.EXTENDED, value, index)
            )
        ]
        course = [
            Change(time, None if state is State.UNAVAILABLE else state)
            for time, state in draws.follow(errors, (), self.duration, settings)
        ]
        return draws.without_states(course) if insight is Insight.NOTHING else course
