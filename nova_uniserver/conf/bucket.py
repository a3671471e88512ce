"""Options of the bucket predictor."""

from oslo_config import cfg

from nova_uniserver.conf import types
from nova_uniserver.policy.health.predictors import Bucket

_DAY = 86400

GROUP = "uniserver_bucket"
OPTS = [
    types.whole(
        "capacity", 10, 1, 10**9, "Errors within period that make a host Unreliable."
    ),
    types.number(
        "period", _DAY, 0.01, 30 * _DAY, "Seconds after which an error has leaked out."
    ),
]


def predictor(conf: cfg.ConfigOpts) -> Bucket:
    group = conf[GROUP]
    return Bucket(group.capacity, group.period, conf.uniserver.unreliable_threshold)
