"""Runs many seeds on all processors, and sums them up."""

import dataclasses
import functools
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from scipy import stats

from nova_uniserver.simulation.experiment.policies import Policy
from nova_uniserver.simulation.experiment.scenarios import Scenario
from nova_uniserver.simulation.experiment.settings import Settings
from nova_uniserver.simulation.experiment.trial import TrialOutcome

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    mean: float
    #: Half the width of the confidence interval. One seed gives none.
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        mean, count = statistics.fmean(values), len(values)
        if count == 1:
            return cls(mean, None)
        factor = float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1))
        return cls(mean, factor * statistics.stdev(values) / math.sqrt(count))


@dataclasses.dataclass(frozen=True)
class Result:
    policy: str
    #: One for each seed.
    outcomes: Sequence[TrialOutcome]

    def __getitem__(self, figure: str) -> Estimate:
        return Estimate.of([each.figures[figure] for each in self.outcomes])


def gather(
    scenario: Scenario,
    policies: Sequence[Policy],
    hosts: int,
    seeds: int,
    settings: Settings,
    progress: Callable[[int], None],
) -> list[Result]:
    """Run the policies for each seed. Progress gets the number of seeds done."""
    play = functools.partial(scenario.play, policies, hosts, settings)
    played = []
    # One seed would leave all processors but one idle, so they share its hosts.
    workers = min(hosts if seeds == 1 else seeds, len(os.sched_getaffinity(0)))
    with multiprocessing.Pool(workers) as pool:
        alone = [play(1, pool.starmap)] if seeds == 1 else []
        for outcomes in alone or pool.imap(play, range(1, seeds + 1)):
            played.append(outcomes)
            progress(len(played))
    return [
        Result(policy.name, [outcomes[number] for outcomes in played])
        for number, policy in enumerate(policies)
    ]
