"""Options of the spread predictor, which also takes those of trend."""

from oslo_config import cfg

from nova_uniserver.conf import trend
from nova_uniserver.conf.types import DAY, number, whole
from nova_uniserver.policy.health.cells import MAX_CELLS
from nova_uniserver.policy.health.predictors import Bucket, Spread

GROUP = "uniserver_spread"
OPTS = [
    whole(
        "cells",
        10,
        (2, MAX_CELLS),
        "Cells of one part that make a host Unreliable, if each has an error "
        "within period. Cells in retired pages count too.",
    ),
    number("period", DAY, (0.01, 30 * DAY), "Seconds for which a cell's error counts."),
]


def predictor(conf: cfg.ConfigOpts) -> Spread:
    group = conf[GROUP]
    cells = Bucket(group.cells, group.period, conf.uniserver.unreliable_threshold)
    return Spread(trend.predictor(conf), cells)
