"""The shipped unit and drop-ins, as systemd reads them. Nothing is started."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from nova.conf import base

from nova_uniserver.recovery import service

SHIPPED = Path(__file__).resolve().parents[2] / "etc/systemd"
FILES = {
    "nova-compute": "nova-compute.service.d/uniserver.conf",
    "nova-scheduler": "nova-scheduler.service.d/uniserver.conf",
    "nova-uniserver-recovery": "nova-uniserver-recovery.service",
}
# It fails the verification unless a drop-in replaces its command.
STOCK = "[Service]\nExecStart=/nonexistent/nova\n"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("unit", FILES)
def test_systemd_accepts_the_unit_without_a_warning(tmp_path, unit):
    (tmp_path / f"{unit}.service").write_text(STOCK)
    text = (SHIPPED / FILES[unit]).read_text()
    installed = tmp_path / FILES[unit]
    installed.parent.mkdir(exist_ok=True)
    installed.write_text(
        text.replace("/opt/nova/bin", str(Path(sys.executable).parent))
    )

    done = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / f"{unit}.service"],
        capture_output=True,
        text=True,
    )

    # A misspelt setting is only a warning. The machine's own units may cause others.
    ours = [line for line in done.stderr.splitlines() if "nova" in line]
    assert (done.returncode, ours) == (0, [])


@pytest.mark.parametrize("unit", FILES)
def test_systemd_waits_longer_than_the_service_takes_to_stop(unit):
    lines = (SHIPPED / FILES[unit]).read_text().splitlines()
    settings = dict(line.partition("=")[::2] for line in lines)
    if unit == "nova-uniserver-recovery":
        needed = service.STOP_TIMEOUT
    else:
        # Older releases keep the default of oslo.service.
        needed = getattr(base, "NOVA_DEFAULT_GRACEFUL_SHUTDOWN_TIMEOUT", 60)

    assert int(settings["TimeoutStopSec"]) > needed
    assert (settings["KillSignal"], settings["KillMode"]) == ("SIGTERM", "mixed")
