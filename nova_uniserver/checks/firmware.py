"""Tells a host whose firmware handles memory errors first what to enable.

The flag that says so is in the ACPI table HEST, which only root can read. But the
kernel makes a GHES device for each of that table's firmware-first sources of errors,
and loads ghes_edac where it trusts them for memory. Every user can see both.
"""

import contextlib
from collections.abc import Collection
from pathlib import Path

from nova_uniserver.conf.sources import GROUP, SourceSettings

_BMC = "bmc"


def finding(settings: SourceSettings, answered: Collection[str]) -> str:
    """Return why errors may reach only the BMC's log, or "" if that is read."""
    if _BMC in answered or not (evidence := _evidence(settings.sysfs_root)):
        return ""
    return f"{evidence}, and nothing reads the BMC's event log"


def remedy(settings: SourceSettings) -> str:
    steps = [
        "load the modules ipmi_si and ipmi_devintf",
        "install ipmitool",
        "let the service's user run it with sudo",
    ]
    if _BMC not in settings.names:
        steps.append(f"add {_BMC} to [{GROUP}] enabled")
    return (
        f"To read that log, {', '.join(steps[:-1])}, and {steps[-1]}. In the "
        "firmware's setup, turn on the logging of correctable errors"
    )


def _evidence(sysfs: Path) -> str:
    with contextlib.suppress(OSError):
        names = sysfs.glob("devices/system/edac/mc/mc*/mc_name")
        if any(each.read_bytes().strip() == b"ghes_edac" for each in names):
            return (
                "The firmware handles memory errors first and passes on only some "
                "(the EDAC driver is ghes_edac)"
            )
    with contextlib.suppress(OSError):
        if any(sysfs.glob("bus/platform/devices/GHES.*")):
            return (
                "The firmware handles some errors first (it has GHES devices), so it "
                "may keep memory errors from the kernel"
            )
    return ""
