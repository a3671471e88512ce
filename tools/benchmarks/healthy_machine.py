"""Files that stand for a healthy server, so that each default source has its work.

smartctl and ipmitool are scripts here, which cost less than the real programs.
"""

import contextlib
import json
import shlex
import sqlite3
from pathlib import Path

from nova_uniserver.sources.ras_tables import TABLES
from tools.labcloud.plan import Options

CONTROLLERS, DIMMS, CARDS, DISKS = 2, 8, 32, 2
_SMARTCTL = """\
for last; do :; done
case "$last" in
--scan) echo {scan} ;;
*) echo '{{"smartctl": {{}}, "serial_number": "'"${{last##*/}}"'",
          "smart_status": {{"passed": true}}}}' ;;
esac
"""
_IPMITOOL = """\
echo 'Entries          : 0'
echo 'Free Space       : 16384 bytes'
"""


def options(root: Path) -> Options:
    """Return the options that point each default source at this folder."""
    return {
        "uniserver_sources": {
            # Beside a copy of sysfs, auto leaves these out.
            "enabled": "auto,dimms,pstore",
            "sysfs_root": root / "sys",
            "rasdaemon_db": root / "ras.db",
            "rasdaemon_process": "",
            "smartctl_command": shlex.join(["sh", str(root / "smartctl")]),
        },
        "uniserver_bmc": {
            "ipmitool_command": shlex.join(["sh", str(root / "ipmitool")])
        },
    }


def write(root: Path) -> None:
    disks = [{"name": f"/dev/disk{n}", "type": "scsi"} for n in range(DISKS)]
    files = {
        "smartctl": _SMARTCTL.format(scan=shlex.quote(json.dumps({"devices": disks}))),
        "ipmitool": _IPMITOOL,
        "run/udev/data/+dmi:id": "\n".join(
            f"E:MEMORY_DEVICE_{n}_{key}={value}"
            for n in range(CONTROLLERS * DIMMS)
            for key, value in (
                ("LOCATOR", f"CPU{n // DIMMS}_DIMM{n % DIMMS}"),
                ("SERIAL_NUMBER", f"3A7C91{n:02X}"),
            )
        ),
    }
    for controller in range(CONTROLLERS):
        own = {"seconds_since_reset": "1000", "ce_count": "0", "ue_count": "0"}
        for dimm in range(DIMMS):
            own[f"dimm{dimm}/dimm_label"] = f"CPU{controller}_DIMM{dimm}"
            own |= {f"dimm{dimm}/dimm_{kind}_count": "0" for kind in ("ce", "ue")}
        folder = f"sys/devices/system/edac/mc/mc{controller}"
        files |= {f"{folder}/{name}": text for name, text in own.items()}
    for card in range(CARDS):
        folder = f"sys/bus/pci/devices/0000:{card:02x}:00.0"
        files[f"{folder}/aer_dev_correctable"] = "TOTAL_ERR_COR 0"
        for kind in ("nonfatal", "fatal"):
            files[f"{folder}/aer_dev_{kind}"] = f"TOTAL_ERR_{kind.upper()} 0"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    _write_database(root / "ras.db")


def _write_database(path: Path) -> None:
    path.unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as database:
        for name, table in TABLES.items():
            columns = dict.fromkeys(
                ("timestamp", *table.needed, *table.optional, *table.place)
            )
            database.execute(
                f"CREATE TABLE {name} (id INTEGER PRIMARY KEY, {', '.join(columns)})"
            )
