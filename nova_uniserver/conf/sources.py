"""Options of the sources."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from oslo_config import cfg

from nova_uniserver.conf import bmc
from nova_uniserver.conf.bmc import BmcSettings
from nova_uniserver.conf.types import number, words
from nova_uniserver.exception import BadInput

SOURCES = "nova_uniserver.sources"

#: In `enabled`, it stands for each of our own sources that the host offers.
AUTO = "auto"

_RASDAEMON_DB = "/var/lib/rasdaemon/ras-mc_event.db"
_SMARTCTL = "sudo -n smartctl"
# A BMC's device, and the firmware's notes of one whose driver may be loaded later.
_BMC_DEVICES = (
    "class/ipmi/ipmi*",
    "firmware/dmi/entries/38-*",
    "bus/acpi/devices/IPI0001:*",
)

GROUP = "uniserver_sources"
OPTS = [
    cfg.ListOpt(
        "enabled",
        default=[AUTO],
        help="The Linux sources of errors: edac, rasdaemon, aer, smart, bmc, dimms, "
        f"pstore, or other plug-ins in {SOURCES}. {AUTO} stands for each of those "
        "seven that the host offers. A source that is named here and is missing raises "
        "an alert.",
    ),
    cfg.StrOpt(
        "sysfs_root",
        default="/sys",
        help="The directory at which the host's sysfs is mounted.",
    ),
    number(
        "timeout",
        5,
        (0.01, 600),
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
        default=_SMARTCTL,
        help="Runs smartctl 7.0 or later with the right to open disks. No shell runs "
        "it.",
    ),
    cfg.MultiStrOpt(
        "smart_device",
        default=[],
        help="The arguments that name one disk to smartctl, such as /dev/sda or "
        "/dev/bus/0 -d megaraid,3. Repeat it for each. Unset, smartctl --scan tells.",
    ),
    number(
        "smart_interval",
        3600,
        (0.01, 604800),
        "Seconds between two polls of the disks.",
    ),
]


@dataclasses.dataclass(frozen=True)
class SourceSettings:
    enabled: tuple[str, ...]
    sysfs_root: Path
    timeout: float
    rasdaemon_db: Path = Path(_RASDAEMON_DB)
    smartctl_command: Sequence[str] = tuple(_SMARTCTL.split())
    smart_devices: Sequence[Sequence[str]] = ()
    smart_interval: float = 3600
    rasdaemon_process: str = ""
    bmc: BmcSettings = dataclasses.field(default_factory=BmcSettings)

    @property
    def reads_this_machine(self) -> bool:
        """Return whether sysfs_root is a mounted sysfs, and not a copy or a mock-up."""
        return self.sysfs_root == Path("/sys") or os.path.ismount(self.sysfs_root)

    @property
    def names(self) -> tuple[str, ...]:
        """Return the sources to read. Beside a copy of sysfs, no default is used."""
        if AUTO not in self.enabled:
            return self.enabled
        here = self.reads_this_machine
        own_command = list(self.smartctl_command) != _SMARTCTL.split()
        tried = {
            "edac": True,
            "rasdaemon": here or self.rasdaemon_db != Path(_RASDAEMON_DB),
            "aer": True,
            "pstore": here,
            "dimms": here,
            "smart": here or own_command or bool(self.smart_devices),
            "bmc": bool(self.bmc.redfish)
            or tuple(self.bmc.ipmitool_command) != bmc.IPMITOOL
            or (here and any(any(self.sysfs_root.glob(p)) for p in _BMC_DEVICES)),
        }
        names = [*(name for name in tried if tried[name]), *self.enabled]
        return tuple(name for name in dict.fromkeys(names) if name != AUTO)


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
        words(conf, GROUP, "smartctl_command"),
        [each.split() for each in group.smart_device if each.strip()],
        group.smart_interval,
        group.rasdaemon_process,
        bmc.settings(conf),
    )
