"""Options of the sources."""

import dataclasses
from pathlib import Path

from oslo_config import cfg

from nova_uniserver.conf import types
from nova_uniserver.exception import BadInput

SOURCES = "nova_uniserver.sources"

GROUP = "uniserver_sources"
OPTS = [
    cfg.ListOpt(
        "enabled",
        default=["edac"],
        help=f"The Linux sources of errors: names of plug-ins in {SOURCES}. They "
        "are read unless the injector is on or the hypervisor counts errors itself.",
    ),
    cfg.StrOpt(
        "sysfs_root",
        default="/sys",
        help="The directory at which the host's sysfs is mounted.",
    ),
    types.number(
        "timeout",
        5,
        0.01,
        600,
        "Seconds to wait for a source. What it answers later counts at a later poll.",
    ),
]


@dataclasses.dataclass(frozen=True)
class SourceSettings:
    enabled: tuple[str, ...]
    sysfs_root: Path
    timeout: float


def settings(conf: cfg.ConfigOpts) -> SourceSettings:
    group = conf[GROUP]
    for name in group.enabled:
        if group.enabled.count(name) > 1:
            raise BadInput(
                f"[{GROUP}] enabled: {name!r} is listed twice, which would count its "
                "errors twice"
            )
    if not group.sysfs_root:
        raise BadInput(f"[{GROUP}] sysfs_root: must name a directory, such as /sys")
    return SourceSettings(tuple(group.enabled), Path(group.sysfs_root), group.timeout)
