"""Options of the placement rule."""

from oslo_config import cfg

from nova_uniserver.conf.types import number
from nova_uniserver.policy.scheduling.placement import (
    HighPriorityHosts,
    LowPriorityHosts,
    PlacementSettings,
)

GROUP = "uniserver"
OPTS = [
    cfg.StrOpt(
        "high_priority_hosts",
        default=HighPriorityHosts.RELIABLE.value,
        choices=[each.value for each in HighPriorityHosts],
        help="Where high-priority servers go: to Reliable hosts whatever their "
        "margins (reliable), or only to Reliable hosts at nominal margins (nominal).",
    ),
    cfg.StrOpt(
        "low_priority_hosts",
        default=LowPriorityHosts.EXTENDED.value,
        choices=[each.value for each in LowPriorityHosts],
        help="Where low-priority servers go first: to Reliable hosts at extended "
        "margins, with Unreliable hosts last (extended), or to Unreliable hosts as "
        "well, as in UniServer's experiment (unreliable).",
    ),
    number(
        "max_unreliable_share",
        0.5,
        (0, 1),
        "Share of the enabled hosts that may be Unreliable or Unavailable before the "
        "trouble counts as fleet-wide. Above it, high-priority servers may boot on "
        "Unreliable hosts, and drains evict and delete nobody.",
    ),
    number(
        "fleet_cache_time",
        30,
        (0, 3600),
        "Seconds for which a service reuses its count of the hosts in each state.",
    ),
    number(
        "weight_multiplier",
        100,
        (0, 1e6),
        "Weight of UniServerWeigher beside Nova's weighers, most of which have 1. "
        "With 0 it has no say.",
    ),
]


def settings(conf: cfg.ConfigOpts) -> PlacementSettings:
    group = conf[GROUP]
    return PlacementSettings(
        high_priority_hosts=HighPriorityHosts(group.high_priority_hosts),
        low_priority_hosts=LowPriorityHosts(group.low_priority_hosts),
        max_unreliable_share=group.max_unreliable_share,
    )
