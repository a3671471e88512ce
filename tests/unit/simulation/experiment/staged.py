"""A simulated cloud in which the test says what happens."""

import dataclasses
import math
import types

from nova_uniserver import conf
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.simulation.experiment import policies
from nova_uniserver.simulation.experiment.draws import BootRequest
from nova_uniserver.simulation.experiment.settings import Settings
from nova_uniserver.simulation.experiment.trial import Trial

DAY = 86400
DEFAULTS = Settings.read(conf.load())


def assuming(**changes):
    assumed = dataclasses.replace(DEFAULTS.assumed, **changes)
    return dataclasses.replace(DEFAULTS, assumed=assumed)


def lasting(*priorities, time=0):
    return [BootRequest(time, each, math.inf) for each in priorities]


def play(requests, courses, policy=policies.FULL, settings=DEFAULTS, **more):
    """Return a trial's figures. Each course is a host; the first gets server 0."""
    margins = [Margins.NOMINAL] * len(courses)
    given = {"duration": DAY, "margins": margins, "requests": requests} | more
    trial = Trial(types.SimpleNamespace(**given), policy, settings, switch_cures=False)
    return trial.run(courses).figures
