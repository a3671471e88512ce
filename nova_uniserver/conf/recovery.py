"""Options of the recovery service."""

from oslo_config import cfg

from nova_uniserver.conf import drain, evacuation, preemption
from nova_uniserver.conf.types import DAY, Whole, from_group, number
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.recovery.moves import MoveLimits
from nova_uniserver.policy.recovery.restore import RecoverySettings

GROUP = "uniserver_recovery"
OPTS = [
    number(
        "interval",
        10,
        (0.01, 3600),
        "Seconds between two looks for evicted servers and stale holds.",
    ),
    cfg.Opt(
        "max_moves",
        type=Whole(min=2, max=2000),
        help="Evacuations, drains and restores at a time, in the whole cloud. Drains "
        "and restores take at most half of them. The default is twice "
        "[uniserver_evacuation] max_concurrent.",
    ),
    number(
        "restore_delay",
        60,
        (0.01, DAY),
        "Seconds from an eviction to the earliest restore, doubled with each further "
        "eviction of that server within a day. Failed restores back off alike.",
    ),
    number(
        "max_restore_delay",
        3600,
        (0.01, DAY),
        "Seconds at which that doubling stops. At least restore_delay.",
    ),
    number(
        "hang_timeout",
        300,
        (1, DAY),
        "Seconds without progress in one of the service's loops after which "
        "nova-uniserver-health fails. Waiting for an API that is down does not count.",
    ),
    cfg.StrOpt(
        "coordination_url",
        secret=True,
        help="The tooz backend on which several recovery services choose the active "
        "one, such as redis://controller:6379?timeout=10. A single service needs none.",
    ),
]


def limits(conf: cfg.ConfigOpts) -> MoveLimits:
    """Return how many moves may be under way."""
    evacuations = conf[evacuation.GROUP].max_concurrent
    fleet = conf[GROUP].max_moves or 2 * evacuations
    return MoveLimits(fleet, evacuations, conf[drain.GROUP].max_concurrent)


def settings(conf: cfg.ConfigOpts) -> RecoverySettings:
    group = conf[GROUP]
    if group.max_restore_delay < group.restore_delay:
        raise BadInput(f"[{GROUP}] max_restore_delay: is below restore_delay")
    lost_after = conf[preemption.GROUP].timeout
    return from_group(RecoverySettings, group, lost_after=lost_after)
