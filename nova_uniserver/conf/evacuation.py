"""Options for evacuating fenced hosts."""

from oslo_config import cfg

from nova_uniserver.conf.types import DAY, from_group, number, whole
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.recovery.evacuation import EvacuationSettings

GROUP = "uniserver_evacuation"
OPTS = [
    whole(
        "max_concurrent", 8, (1, 1000), "Evacuations at a time, over all dead hosts."
    ),
    whole(
        "max_attempts",
        5,
        (1, 100),
        "Evacuations of one server that may fail. Finding no room does not count, "
        "nor does an outage of Neutron, Cinder or Ceph.",
    ),
    number(
        "retry_interval",
        10,
        (0.01, DAY),
        "Seconds from a server's first try to its second, doubled with each further "
        "one. A server that waits for room goes as soon as room appears.",
    ),
    number(
        "max_retry_interval",
        900,
        (0.01, DAY),
        "Seconds at which that doubling stops. At least retry_interval.",
    ),
    number(
        "timeout",
        1800,
        (1, DAY),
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
    return from_group(EvacuationSettings, group)
