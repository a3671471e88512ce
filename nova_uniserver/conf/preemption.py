"""Options of the scheduler's evictions."""

from oslo_config import cfg, types

from nova_uniserver.conf.types import DAY, number, whole
from nova_uniserver.policy.priority import HIGHEST, LOWEST
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.policy.scheduling.preemption import (
    EvictionAction,
    PreemptionSettings,
)

GROUP = "uniserver_preemption"
OPTS = [
    cfg.ListOpt(
        "preempt_on",
        item_type=types.String(
            choices=[p.value for p in Purpose if p is not Purpose.MAINTENANCE]
        ),
        default=[Purpose.DRAIN.value, Purpose.EVACUATION.value, Purpose.BOOT.value],
        help="What a high-priority server may evict for: drain (ours), evacuation, "
        "boot (also a resize or its owner's unshelve) and move (an operator's "
        "migration). The last two need a marked flavor. Empty, nobody is evicted.",
    ),
    whole(
        "max_evictable_priority",
        1,
        (LOWEST, HIGHEST - 1),
        "The highest priority that may be evicted. A victim's priority is always "
        "below the newcomer's.",
    ),
    cfg.StrOpt(
        "eviction_action",
        default=EvictionAction.SHELVE.value,
        choices=[each.value for each in EvictionAction],
        help="shelve keeps a victim's root disk and volumes, and restores it when "
        "room returns. delete destroys it for good. An eviction for a drain always "
        "shelves, because a drain rests on a published state alone.",
    ),
    number(
        "timeout",
        480,
        (0.1, DAY),
        "Seconds that victims may take to go, before another host is tried. It is "
        "cut so that three tries fit into 80% of long_rpc_timeout.",
    ),
    whole(
        "max_evictions_per_hour",
        100,
        (0, 1_000_000),
        "Servers that all schedulers together may evict within any hour for drains "
        "and evacuations. As many again may be evicted for all other requests. With 0, "
        "nobody is evicted.",
    ),
    number(
        "max_project_share",
        0.5,
        (0.01, 1),
        "The share of max_evictions_per_hour and of max_concurrent that one project's "
        "requests may use, out of what the other projects have left. It does not "
        "apply while only one project has servers.",
    ),
    whole(
        "max_concurrent",
        16,
        (1, 1000),
        "Rescues for which one scheduler worker makes room at once. It makes room for "
        "as many other requests, and lets as many wait for their project's quota. "
        "Each occupies a thread of the scheduler and one of a conductor, so keep it "
        "below a third of executor_thread_pool_size.",
    ),
    number(
        "retry_interval",
        900,
        (0, DAY),
        "Seconds for which a server evicts nobody after it failed to reach the room "
        "that was made for it, doubled with each further failure.",
    ),
]


def settings(conf: cfg.ConfigOpts) -> PreemptionSettings:
    group = conf[GROUP]
    return PreemptionSettings(
        preempt_on=frozenset(map(Purpose, group.preempt_on)),
        max_evictable_priority=group.max_evictable_priority,
        action=EvictionAction(group.eviction_action),
        timeout=group.timeout,
        max_per_hour=group.max_evictions_per_hour,
        max_concurrent=group.max_concurrent,
        retry_interval=group.retry_interval,
        project_share=group.max_project_share,
    )
