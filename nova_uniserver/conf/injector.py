"""Options of the injector."""

import dataclasses
import math
from pathlib import Path

from oslo_config import cfg

from nova_uniserver.conf.types import Finite, from_group, number, whole
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.health.injection import InjectionRule

GROUP = "uniserver_injector"
OPTS = [
    cfg.BoolOpt(
        "enabled",
        default=False,
        help="Report made-up errors in addition to the real ones, for tests and "
        "experiments. The host acts on them as it would on real ones.",
    ),
    cfg.StrOpt(
        "values_file",
        help="The path of a file with one value from 0 to 1 on each line, as "
        "tools/weibull_gen.py writes it. Needed when the injector is enabled.",
    ),
    number("interval", 10, (0.001, 86400), "Seconds between two values."),
    cfg.ListOpt(
        "probabilities",
        item_type=Finite(min=0, max=1),
        default=[0.7, 0.2, 0.1],
        help="The chances that an injection holds 1, 2 and 3 corrected memory "
        "errors: three numbers from 0 to 1 that add up to 1.",
    ),
    number(
        "nominal_threshold",
        0.99,
        (0, 1),
        "A value at or above this injects errors while the margins are nominal.",
    ),
    number(
        "extended_threshold",
        0.9,
        (0, 1),
        "A value at or above this injects errors while the margins are extended.",
    ),
    whole(
        "seed",
        0,
        (0, 2**63 - 1),
        "Seeds the choice of 1, 2 or 3 errors. The same file and seed give the same "
        "errors.",
    ),
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class InjectorSettings(InjectionRule):
    values_file: Path
    interval: float


def rule(conf: cfg.ConfigOpts) -> InjectionRule:
    group = conf[GROUP]
    chances = tuple(group.probabilities)
    if len(chances) != 3 or not math.isclose(sum(chances), 1, abs_tol=1e-6):
        raise BadInput(
            f"[{GROUP}] probabilities: needs three numbers that add up to 1, "
            f"not {len(chances)} that add up to {sum(chances):g}"
        )
    return from_group(InjectionRule, group, probabilities=chances)


def settings(conf: cfg.ConfigOpts) -> InjectorSettings | None:
    """Return the injector's settings, or None if it is off."""
    group = conf[GROUP]
    if not group.enabled:
        return None
    if not group.values_file:
        raise BadInput(f"[{GROUP}] values_file: must be set when enabled is true")
    return InjectorSettings(
        values_file=Path(group.values_file),
        interval=group.interval,
        **dataclasses.asdict(rule(conf)),
    )
