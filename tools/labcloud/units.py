"""Reads from the shipped systemd units how our services are started and stopped.

systemd itself cannot run in a node, since it would change the machine's cgroups.
"""

import configparser
import dataclasses
import shlex
from pathlib import Path

from tools.labcloud.plan import ROOT

_FOLDER = ROOT / "etc/systemd"


@dataclasses.dataclass(frozen=True)
class Unit:
    start: tuple[str, ...] = ()
    kill_signal: str = "SIGTERM"
    #: With "mixed" only the main process gets the signal, else all of them do.
    kill_mode: str = "mixed"
    #: Seconds after which a service that has not stopped is killed.
    stop_timeout: float = 90

    def command(self, *config_files: Path) -> list[str]:
        """Return ExecStart, with the lab's program and its configuration files."""
        program, *arguments = self.start
        at = arguments.index("--config-file")
        arguments[at : at + 2] = [f"--config-file={path}" for path in config_files]
        return [Path(program).name, *arguments]


def _read(name: str) -> Unit:
    # As in systemd, the last value of a repeated key wins.
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    parser.read_string((_FOLDER / name).read_text())
    service = parser["Service"]
    return Unit(
        tuple(shlex.split(service["ExecStart"])),
        service["KillSignal"],
        service["KillMode"],
        float(service["TimeoutStopSec"]),
    )


COMPUTE = _read("nova-compute.service.d/uniserver.conf")
SCHEDULER = _read("nova-scheduler.service.d/uniserver.conf")
RECOVERY = _read("nova-uniserver-recovery.service")
