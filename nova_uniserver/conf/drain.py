"""Options of the drain."""

from oslo_config import cfg

from nova_uniserver.conf.types import DAY, from_group, number, whole
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.recovery.drain import DrainSettings, OnDeadline

GROUP = "uniserver_drain"
OPTS = [
    whole(
        "max_concurrent",
        1,
        (1, 100),
        "Migrations that may leave one host at once. Nova queues what exceeds "
        "max_concurrent_live_migrations, and the deadline runs meanwhile, so raise "
        "the two together.",
    ),
    number(
        "deadline",
        120,
        (0.1, DAY),
        "Seconds that any live migration may take, before deadline_per_gib is added.",
    ),
    number(
        "deadline_per_gib",
        20,
        (0, DAY),
        "Seconds added to the deadline for each GiB of memory, and of disk that the "
        "migration copies.",
    ),
    cfg.StrOpt(
        "on_deadline",
        default=OnDeadline.ABORT.value,
        choices=[each.value for each in OnDeadline],
        help="What happens to a migration of ours at its deadline. abort leaves the "
        "server on its host until its next try. force_complete pauses it until the "
        "copy is done, or switches to post-copy if Nova permits that; a server in "
        "post-copy is lost if its source dies.",
    ),
    number(
        "retry_interval",
        10,
        (0.01, 3600),
        "Seconds before a failed migration is tried again, doubled with each further "
        "failure. Also how often a draining host is read for new arrivals.",
    ),
    number(
        "max_retry_interval",
        300,
        (0.01, DAY),
        "Seconds at which that doubling stops. At least retry_interval.",
    ),
    cfg.BoolOpt(
        "migrate_locked",
        default=True,
        help="Live-migrate locked servers too. They are never cold-migrated or "
        "deleted.",
    ),
    cfg.BoolOpt(
        "cold_migration",
        default=False,
        help="Cold-migrate servers that cannot move live: stopped ones, and those "
        "with a passthrough device, a vTPM or encrypted memory. A running one is "
        "shut down and booted again.",
    ),
    cfg.BoolOpt(
        "delete_when_unavailable",
        default=False,
        help="DELETE the low-priority servers of an Unavailable host, and their disks, "
        "once an operator has confirmed its state with `host confirm`. Until then "
        "they are migrated. Unmarked, exempt and locked servers are spared, and so "
        "are all while the trouble looks fleet-wide.",
    ),
]


def settings(conf: cfg.ConfigOpts) -> DrainSettings:
    group = conf[GROUP]
    if group.max_retry_interval < group.retry_interval:
        raise BadInput(
            f"[{GROUP}] max_retry_interval: {group.max_retry_interval} must be at "
            f"least retry_interval ({group.retry_interval})"
        )
    return from_group(DrainSettings, group, on_deadline=OnDeadline(group.on_deadline))
