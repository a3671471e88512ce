"""Options for evacuating fenced hosts."""

from oslo_config import cfg

from nova_uniserver.conf import types
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.recovery.evacuation import EvacuationSettings

_DAY = 86400

GROUP = "uniserver_evacuation"
OPTS = [
    types.whole(
        "max_concurrent", 8, 1, 1000, "Evacuations at a time, over all dead hosts."
    ),
    types.whole(
        "max_attempts",
        5,
        1,
        100,
        "Evacuations of one server that may fail. Finding no room does not count, "
        "nor does an outage of Neutron, Cinder or Ceph.",
    ),
    types.number(
        "retry_interval",
        10,
        0.01,
        _DAY,
        "Seconds from a server's first try to its second, doubled with each further "
        "one. A server that waits for room goes as soon as room appears.",
    ),
    types.number(
        "max_retry_interval",
        900,
        0.01,
        _DAY,
        "Seconds at which that doubling stops. At least retry_interval.",
    ),
    types.number(
        "timeout",
        1800,
        1,
        _DAY,
        "Seconds after which an evacuation that has reached no host counts as lost, "
        "and one that has is reported. At least long_rpc_timeout, since the scheduler "
        "may be evicting for it.",
    ),
    cfg.BoolOpt(
        "evacuate_stopped",
        default=False,
        help="Evacuate stopped servers too. They stay stopped.",
    ),
    cfg.BoolOpt(
        "rebuild_local_disks",
        default=False,
        help="Evacuate servers with local disks too. Each starts afresh from its "
        "image, and its old disks are DESTROYED when the host returns.",
    ),
]


def settings(conf: cfg.ConfigOpts) -> EvacuationSettings:
    group = conf[GROUP]
    if group.max_retry_interval < group.retry_interval:
        raise BadInput(f"[{GROUP}] max_retry_interval: is below retry_interval")
    return EvacuationSettings(**{opt.dest: group[opt.dest] for opt in OPTS})
