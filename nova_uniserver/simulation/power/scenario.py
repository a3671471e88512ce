"""The scenario power, and its policies."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from nova_uniserver.conf.types import DAY, HOUR
from nova_uniserver.simulation.experiment.draws import Course
from nova_uniserver.simulation.experiment.policies import Insight, Policy
from nova_uniserver.simulation.experiment.scenarios import Scenario
from nova_uniserver.simulation.experiment.settings import Settings
from nova_uniserver.simulation.experiment.trial import TrialOutcome
from nova_uniserver.simulation.power.trial import PowerPolicy, PowerTrial, ideal
from nova_uniserver.simulation.power.week import Week


class PowerScenario(Scenario):
    def play(
        self,
        chosen: Sequence[Policy],
        hosts: int,
        settings: Settings,
        seed: int,
        starmap: Callable[..., Iterable[Course]] = itertools.starmap,
    ) -> list[TrialOutcome]:
        week = Week(hosts, seed, settings)
        return [
            PowerTrial(week, each, settings).run([()] * hosts)
            if isinstance(each, PowerPolicy)
            else ideal(week, settings)
            for each in chosen
        ]


POWER = PowerScenario(
    Week,
    (
        PowerPolicy("always-on", Insight.CRASHES),
        PowerPolicy("margins", Insight.CRASHES, governs=True),
        PowerPolicy("parking", Insight.CRASHES, parks=True),
        PowerPolicy("both", Insight.CRASHES, governs=True, parks=True),
        Policy("ideal", Insight.TRUTH),
    ),
    hosts=200,
    seeds=1,
    defaults={"uniserver_simulation": {"duration": 7 * DAY, "lifetime": 4 * HOUR}},
    switch_cures=False,
)
