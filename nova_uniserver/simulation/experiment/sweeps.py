"""Runs a scenario again and again, with one thing changed."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from nova_uniserver.simulation.experiment import policies, scenarios
from nova_uniserver.simulation.experiment.policies import Policy
from nova_uniserver.simulation.experiment.scenarios import Scenario
from nova_uniserver.simulation.experiment.settings import Settings

_DAY = 86400


@dataclasses.dataclass(frozen=True)
class Point:
    #: The option's name, and its value here.
    setting: str
    value: float
    settings: Settings


@dataclasses.dataclass(frozen=True)
class Sweep:
    scenario: Scenario
    policies: Sequence[Policy]
    points: Callable[[Settings], Iterator[Point]]
    #: What its plot shows.
    figures: Sequence[str]


def _assume(settings: Settings, name: str, value: float) -> Point:
    assumed = dataclasses.replace(settings.assumed, **{name: value})  # type: ignore[arg-type]
    return Point(name, value, dataclasses.replace(settings, assumed=assumed))


def _values(name: str, *values: float) -> Callable[[Settings], Iterator[Point]]:
    return lambda settings: (_assume(settings, name, value) for value in values)


def _quarantines(settings: Settings) -> Iterator[Point]:
    for time in (0, settings.quarantine_time or _DAY):
        changed = dataclasses.replace(settings, quarantine_time=time)
        yield Point("quarantine_time", time, changed)


def _unstated(settings: Settings) -> Iterator[Point]:
    """Yield a lower and a higher value of each setting that the report omits."""
    for name, factor in (
        ("weibull_shape", 1.25),
        ("weibull_scale", 1.25),
        ("migration_time", 4),
        ("switch_interval", 2),
    ):
        value = getattr(settings.assumed, name)
        yield from _values(name, value / factor, value * factor)(settings)
    health = settings.health
    low, high = health.unreliable_threshold, health.unavailable_threshold
    for name, values in (
        ("unreliable_threshold", (low / 2, (low + high) / 2)),
        ("unavailable_threshold", ((low + high) / 2, min(1.5 * high, 1))),
        ("probation", (health.probation / 2, health.probation * 2)),
    ):
        for value in (round(each, 9) for each in values):
            changed = dataclasses.replace(health, **{name: value})  # type: ignore[arg-type]
            yield Point(name, value, dataclasses.replace(settings, health=changed))


_BOTH = (policies.REACTIVE, policies.FULL)
_HARM = ("high_killed", "high_downtime_h")
BY_NAME = {
    "announced": Sweep(
        scenarios.FLEET,
        policies.OURS,
        _values("announced_share", 0, 0.25, 0.5, 0.75, 1),
        _HARM,
    ),
    "extended": Sweep(
        scenarios.FLEET,
        _BOTH,
        _values("extended_share", 0, 0.25, 0.5, 0.75, 1),
        ("high_downtime_h", "energy"),
    ),
    "quarantine": Sweep(scenarios.FLEET, _BOTH, _quarantines, _HARM),
    "detection": Sweep(
        scenarios.FLEET,
        _BOTH,
        _values("detection_time", 15, 60, 240, 900),
        ("high_downtime_h",),
    ),
    "unstated": Sweep(
        scenarios.REPORT,
        policies.OF_THE_REPORT,
        _unstated,
        ("high_killed", "unserved_2", "unserved_3"),
    ),
}
