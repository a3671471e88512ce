"""Options that rank servers. Give every service the same."""

from oslo_config import cfg

from nova_uniserver.conf import name_lists
from nova_uniserver.conf.types import Whole, whole
from nova_uniserver.policy.priority import EXTRA_SPEC, HIGHEST, LOWEST, PrioritySettings

GROUP = "uniserver"
OPTS = [
    whole(
        "high_priority_threshold",
        2,
        (LOWEST, HIGHEST),
        "The priority from which a server counts as high priority.",
    ),
    whole(
        "default_priority",
        2,
        (LOWEST, HIGHEST),
        f"The priority of an unmarked server: one whose flavor has no {EXTRA_SPEC} "
        "and is not in flavor_priorities. It is never evicted or deleted.",
    ),
    cfg.Opt(
        "flavor_priorities",
        type=name_lists.FlavorNumbers(Whole(min=LOWEST, max=HIGHEST)),
        default={},
        help="Priorities by flavor name, such as db.large:3,batch:0. Servers keep "
        "the extra specs that they booted with, so this is how existing ones get a "
        f"priority. A server's own {EXTRA_SPEC} comes first.",
    ),
    cfg.Opt(
        "exempt_flavors",
        type=name_lists.FlavorNames(),
        default=[],
        help="Names of flavors whose servers are never moved, evicted, evacuated or "
        "restarted after a crash. Put quotes around a name that contains spaces.",
    ),
    cfg.Opt(
        "exempt_projects",
        type=name_lists.ProjectIds(),
        default=[],
        help="IDs (not names) of projects whose servers are never moved, evicted, "
        "evacuated or restarted after a crash.",
    ),
]


def settings(conf: cfg.ConfigOpts) -> PrioritySettings:
    group = conf[GROUP]
    return PrioritySettings(
        high_threshold=group.high_priority_threshold,
        default=group.default_priority,
        by_flavor=dict(group.flavor_priorities),
        exempt_flavors=frozenset(group.exempt_flavors),
        exempt_projects=frozenset(group.exempt_projects),
    )
