"""Is placement set not to grant two claims that race for the same room?"""

from pathlib import Path

from oslo_config import cfg
from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks.node import Node, failure, verdict

_USUAL = Path("/etc/placement/placement.conf")
_OPTION = "allocation_conflict_retry_count"


def check(node: Node) -> Result | None:
    """No API shows the setting, so this applies only beside placement's file."""
    if not (node.placement_config or _USUAL.exists()):
        return None
    path = node.placement_config or _USUAL
    theirs = conf.load([str(path)], strict=False)
    theirs.register_opt(cfg.IntOpt(_OPTION, default=10), "placement")
    if theirs.placement[_OPTION] == 1:
        return verdict((), "It does not retry a claim")
    return failure(
        "Placement retries claims, and so can overcommit a host",
        f"Set [placement] {_OPTION} = 1 in {path}",
    )
