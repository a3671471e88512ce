"""The two scenarios, and what it takes to run one seed of either."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from oslo_config import cfg

from nova_uniserver.simulation.experiment import fleet, policies, report
from nova_uniserver.simulation.experiment.draws import Course, Draws
from nova_uniserver.simulation.experiment.policies import Insight, Policy
from nova_uniserver.simulation.experiment.settings import Settings
from nova_uniserver.simulation.experiment.trial import Trial, TrialOutcome

#: Values by group and option.
Options = Mapping[str, Mapping[str, float]]


@dataclasses.dataclass(frozen=True)
class Scenario:
    #: Takes the number of hosts and the seed.
    draw: Callable[[int, int, Settings], Draws]
    policies: Sequence[Policy]
    hosts: int
    seeds: int
    #: Defaults that replace the services' own.
    defaults: Options
    switch_cures: bool

    def settings(self, options: cfg.ConfigOpts) -> Settings:
        for group, values in self.defaults.items():
            for name, value in values.items():
                options.set_default(name, value, group)
        return Settings.read(options)

    def play(
        self,
        chosen: Sequence[Policy],
        hosts: int,
        settings: Settings,
        seed: int,
        starmap: Callable[..., Iterable[Course]] = itertools.starmap,
    ) -> list[TrialOutcome]:
        """Run one seed against each policy. A pool's starmap may draw the hosts."""
        draws = self.draw(hosts, seed, settings)
        courses: dict[Insight, list[Course]] = {
            insight: list(starmap(draws.course, [(n, insight) for n in range(hosts)]))
            for insight in {each.insight for each in chosen}
        }
        return [
            Trial(draws, policy, settings, switch_cures=self.switch_cures).run(
                courses[policy.insight]
            )
            for policy in chosen
        ]


REPORT = Scenario(
    report.Report,
    policies.OF_THE_REPORT,
    report.HOSTS,
    seeds=20,
    defaults=report.DEFAULTS,
    switch_cures=True,
)
FLEET = Scenario(
    fleet.SimulatedFleet,
    policies.OF_THE_REPORT + policies.OURS,
    fleet.HOSTS,
    seeds=10,
    defaults={},
    switch_cures=False,
)
BY_NAME = {"report": REPORT, "fleet": FLEET}
