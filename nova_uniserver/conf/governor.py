"""Options of the governor, which chooses the hosts that run at extended margins."""

from oslo_config import cfg

from nova_uniserver.conf.types import DAY, HOUR, from_group, number, whole
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.power.governor import GovernorSettings

GROUP = "uniserver_governor"
#: A lease is renewed so many times before it would end.
RENEWALS = 3
OPTS = [
    cfg.BoolOpt(
        "enabled",
        default=False,
        help="Let the recovery service choose the margins of the hosts that have "
        "[uniserver_margins] mode = governed.",
    ),
    number("interval", 120, (0.01, HOUR), "Seconds between two decisions."),
    whole(
        "lease",
        1800,
        (1, DAY),
        "Seconds after which a host returns to nominal margins by itself, unless the "
        "recovery service has renewed its order. At least three times the interval.",
    ),
    number(
        "min_reserve",
        GovernorSettings.min_reserve,
        (0, 1),
        "The least share of the hosts' processors and memory that stays free at "
        "nominal margins, for new high-priority servers.",
    ),
    number(
        "horizon",
        GovernorSettings.horizon,
        (0, DAY),
        "Seconds. As much room stays free at nominal margins as high priority has "
        "lately grown by within this time.",
    ),
    whole(
        "max_extensions",
        GovernorSettings.max_extensions,
        (1, 10_000),
        "The most hosts that one decision switches to extended margins.",
    ),
    cfg.BoolOpt(
        "extend_high_priority",
        default=GovernorSettings.extend_high_priority,
        help="Also extend hosts that have high-priority or exempt servers, which then "
        "fail more often. It has no effect with high_priority_hosts = nominal.",
    ),
    number(
        "switch_timeout",
        20,
        (0.01, 600),
        "Seconds for which the scheduler lets a high-priority request wait for hosts "
        "to switch back to nominal margins.",
    ),
]


def settings(conf: cfg.ConfigOpts) -> GovernorSettings:
    group = conf[GROUP]
    if group.lease < RENEWALS * group.interval:
        raise BadInput(
            f"[{GROUP}] lease: must be at least {RENEWALS} times the interval, or it "
            "would end before it is renewed"
        )
    return from_group(GovernorSettings, group)
