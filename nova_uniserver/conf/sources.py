"""Options of the sources."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from oslo_config import cfg

from nova_uniserver.conf import types
from nova_uniserver.exception import BadInput

SOURCES = "nova_uniserver.sources"

_RASDAEMON_DB = "/var/lib/rasdaemon/ras-mc_event.db"

GROUP = "uniserver_sources"
OPTS = [
    cfg.ListOpt(
        "enabled",
        default=["edac"],
        help="The Linux sources of errors: edac, rasdaemon, aer, smart, or other "
        f"plug-ins in {SOURCES}. They are read unless the injector is on or the "
        "hypervisor counts errors itself.",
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
        "Seconds after which a source that has not answered is a fault. What it "
        "answers later counts at a later poll.",
    ),
    cfg.StrOpt("rasdaemon_db", default=_RASDAEMON_DB, help="rasdaemon's database."),
    cfg.StrOpt(
        "rasdaemon_process",
        default="rasdaemon",
        help="It is a fault while no process has this name, since the database then "
        "only seems quiet. Empty it where the service cannot see the host's processes.",
    ),
    cfg.StrOpt(
        "smartctl_command",
        default="sudo -n smartctl",
        help="Runs smartctl 7.0 or later with the right to open disks. No shell runs "
        "it.",
    ),
    cfg.MultiStrOpt(
        "smart_device",
        default=[],
        help="The arguments that name one disk to smartctl, such as /dev/sda or "
        "/dev/bus/0 -d megaraid,3. Repeat it for each. Unset, smartctl --scan tells.",
    ),
    types.number(
        "smart_interval", 3600, 0.01, 604800, "Seconds between two looks at the disks."
    ),
]


@dataclasses.dataclass(frozen=True)
class SourceSettings:
    enabled: tuple[str, ...]
    sysfs_root: Path
    timeout: float
    rasdaemon_db: Path = Path(_RASDAEMON_DB)
    smartctl_command: Sequence[str] = ("smartctl",)
    smart_devices: Sequence[Sequence[str]] = ()
    smart_interval: float = 3600
    rasdaemon_process: str = ""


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
    for name in ("rasdaemon_db", "smartctl_command"):
        if not group[name].strip():
            raise BadInput(f"[{GROUP}] {name}: must not be empty")
    return SourceSettings(
        tuple(group.enabled),
        Path(group.sysfs_root),
        group.timeout,
        Path(group.rasdaemon_db),
        types.words(conf, GROUP, "smartctl_command"),
        [each.split() for each in group.smart_device if each.strip()],
        group.smart_interval,
        group.rasdaemon_process,
    )
