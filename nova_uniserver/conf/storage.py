"""Options for hosts that lose their storage."""

from oslo_config import cfg

from nova_uniserver.conf.types import DAY, from_group, number, whole
from nova_uniserver.policy.recovery.storage import StorageSettings

GROUP = "uniserver_storage"
OPTS = [
    number(
        "probe_interval",
        10,
        (0.01, 600),
        "Seconds between two probes of a host's shared storage. A store that has not "
        "answered for three times as long is lost. The recovery service polls for "
        "such hosts at the same interval.",
    ),
    cfg.BoolOpt(
        "recover_hosts",
        default=True,
        help="Fence and evacuate a host whose guests are stuck on a store that other "
        "hosts still reach. If false, the recovery service only raises an alert.",
    ),
    number(
        "storage_timeout",
        180,
        (0.1, DAY),
        "Seconds for which the recovery service must have seen a host without its "
        "store, before it recovers that host as a dead one.",
    ),
    whole(
        "max_lost",
        2,
        (1, 20),
        "If more hosts than this have lost one store, the store is "
        "taken to be at fault, and none of them is fenced.",
    ),
    number(
        "slow_disk_factor",
        3,
        (1.5, 1e6),
        "A local disk raises an alert if its tail latency stays this many times above "
        "its own history at a similar load.",
    ),
]


def settings(conf: cfg.ConfigOpts) -> StorageSettings:
    return from_group(StorageSettings, conf[GROUP])
