"""Options of the flipflop predictor."""

from oslo_config import cfg

from nova_uniserver.conf import types
from nova_uniserver.policy.health.predictors import FlipFlop

GROUP = "uniserver_flipflop"
OPTS = [
    types.whole(
        "bins", 24, 1, 1000, "Bins of error counts to consider, each bin_width long."
    ),
    types.number(
        "gain", 0.15, 0.001, 1, "Weight of the newest bin in the agile moving average."
    ),
    types.number(
        "tolerance",
        0.25,
        0,
        0.99,
        "Share of the estimate by which a bin may differ from it, and leave it as it "
        "is.",
    ),
    types.whole("horizon", 6, 1, 1000, "Bins over which the estimate is added up."),
]


def predictor(conf: cfg.ConfigOpts) -> FlipFlop:
    group = conf[GROUP]
    return FlipFlop(
        bins=group.bins,
        bin_width=conf.uniserver.bin_width,
        gain=group.gain,
        tolerance=group.tolerance,
        horizon=group.horizon,
        errors_per_failure=conf.uniserver.errors_per_failure,
    )
