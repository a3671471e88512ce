"""Options of the bucket predictor."""

from oslo_config import cfg

from nova_uniserver.conf.types import DAY, number, whole
from nova_uniserver.policy.health.predictors import Bucket

GROUP = "uniserver_bucket"
OPTS = [
    whole(
        "capacity", 10, (1, 10**9), "Errors within period that make a host Unreliable."
    ),
    number(
        "period", DAY, (0.01, 30 * DAY), "Seconds after which an error has leaked out."
    ),
]


def predictor(conf: cfg.ConfigOpts) -> Bucket:
    group = conf[GROUP]
    return Bucket(group.capacity, group.period, conf.uniserver.unreliable_threshold)
