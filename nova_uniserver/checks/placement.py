"""Does placement accept the credential of a compute host?"""

from pathlib import Path

from oslo_config import cfg
from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks.node import Node, verdict, warning

_USUAL = Path("/etc/placement/placement.conf")
_GROUP = "keystone_authtoken"


def check(node: Node) -> Result | None:
    """No API shows the setting, so this applies only beside placement's file."""
    if not (node.placement_config or _USUAL.exists()):
        return None
    path = node.placement_config or _USUAL
    theirs = conf.load([str(path)], strict=False)
    theirs.register_opt(cfg.StrOpt("service_type"), _GROUP)
    if theirs[_GROUP].service_type:
        return verdict((), "It accepts a credential with access rules")
    return warning(
        "Placement refuses a host's credential, since that has access rules",
        f"Set [{_GROUP}] service_type = placement in {path}",
    )
