"""Options of the recovery service."""

from oslo_config import cfg

from nova_uniserver.conf import drain, evacuation, preemption, types
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.recovery.moves import MoveLimits
from nova_uniserver.policy.recovery.restore import RecoverySettings

_DAY = 86400

GROUP = "uniserver_recovery"
OPTS = [
    types.number(
        "interval",
        10,
        0.01,
        3600,
        "Seconds between two looks for evicted servers and stale holds.",
    ),
    cfg.Opt(
        "max_moves",
        type=types.Whole(min=2, max=2000),
        help="Evacuations, drains and restores at a time, in the whole cloud. Drains "
        "and restores take at most half of them. The default is twice "
        "[uniserver_evacuation] max_concurrent.",
    ),
    types.number(
        "restore_delay",
        60,
        0.01,
        _DAY,
        "Seconds from an eviction to the earliest restore, doubled with each further "
        "eviction of that server within a day. Failed restores back off alike.",
    ),
    types.number(
        "max_restore_delay",
        3600,
        0.01,
        _DAY,
        "Seconds at which that doubling stops. At least restore_delay.",
    ),
    types.number(
        "hang_timeout",
        300,
        1,
        _DAY,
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
    return RecoverySettings(
        interval=group.interval,
        restore_delay=group.restore_delay,
        max_restore_delay=group.max_restore_delay,
        lost_after=conf[preemption.GROUP].timeout,
    )
