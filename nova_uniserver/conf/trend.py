"""Options of the trend predictor."""

from oslo_config import cfg

from nova_uniserver.conf.types import from_group, number, whole
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.health.predictors import Trend

GROUP = "uniserver_trend"
OPTS = [
    whole(
        "bins", 24, (2, 1000), "Bins of error counts to consider, each bin_width long."
    ),
    whole("window", 6, (1, 999), "Bins in one moving average. Less than bins."),
    whole("horizon", 6, (1, 1000), "Bins over which the trend is extended."),
    number(
        "burst_errors",
        5,
        (0, 1e12),
        "Errors within a sixtieth of a bin that make a burst count. Up to two milder "
        "ones, each at most a bin long, carry no risk. With 0 all count.",
    ),
]


def predictor(conf: cfg.ConfigOpts) -> Trend:
    group = conf[GROUP]
    if group.window >= group.bins:
        raise BadInput(
            f"[{GROUP}] window: {group.window} must be less than bins "
            f"({group.bins}), because a line needs two points"
        )
    return from_group(Trend, {**conf.uniserver, **group})
