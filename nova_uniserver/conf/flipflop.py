"""Options of the flipflop predictor."""

from oslo_config import cfg

from nova_uniserver.conf.types import from_group, number, whole
from nova_uniserver.policy.health.predictors import FlipFlop

GROUP = "uniserver_flipflop"
OPTS = [
    whole(
        "bins", 24, (1, 1000), "Bins of error counts to consider, each bin_width long."
    ),
    number(
        "gain",
        0.15,
        (0.001, 1),
        "Weight of the newest bin in the agile moving average.",
    ),
    number(
        "tolerance",
        0.25,
        (0, 0.99),
        "Share of the estimate by which a bin may differ from it, and leave it as it "
        "is.",
    ),
    whole("horizon", 6, (1, 1000), "Bins over which the estimate is added up."),
]


def predictor(conf: cfg.ConfigOpts) -> FlipFlop:
    return from_group(FlipFlop, {**conf.uniserver, **conf[GROUP]})
