"""A devstack node in a temporary directory."""

import shlex
import subprocess
import sys
from pathlib import Path

from oslo_config import cfg

from nova_uniserver import conf
from tests.unit.devstack.keystone import PASSWORD

CHECKOUT = Path(__file__).parents[3]
CONTROLLER = "keystone,n-api,n-sch,placement-api,q-svc,g-api,c-api"
_APIS = ("placement", "neutron", "glance", "cinder")


class Node:
    def __init__(self, root: Path, keystone_url: str) -> None:
        self.root = root
        self.bin = root / "data/venv/bin"
        self.env = {
            "ROOT": str(root),
            "CHECKOUT": str(CHECKOUT),
            "PATH": f"{self.bin}:/usr/bin:/bin",
            "HOSTNAME": root.name,
            "ENABLED_SERVICES": f"{CONTROLLER},n-cpu",
            "VIRT_DRIVER": "libvirt",
            "GLOBAL_VENV": "True",
            "NOVA_USE_SERVICE_TOKEN": "True",
            "KEYSTONE_SERVICE_URI": keystone_url,
            "SERVICE_PASSWORD": PASSWORD,
        }
        for directory in (self.bin, root / "etc", root / "systemd"):
            directory.mkdir(parents=True)
        self.program("python3", f'exec {shlex.quote(sys.executable)} "$@"')
        for name in ("systemctl", "ssh"):
            self.program(name, f'echo {name} "$@" >>"$ROOT/calls"')
        (root / "calls").touch()
        (root / "etc/nova.conf").write_text(
            f"[DEFAULT]\nstate_path = {root}/data/nova\n"
            "[filter_scheduler]\nenabled_filters = ComputeFilter,SameHostFilter\n"
            "[keystone_authtoken]\nusername = nova\n"
        )
        for api in _APIS:
            (root / f"etc/{api}.conf").write_text("[keystone_authtoken]\n")
        with (root / "etc/placement.conf").open("a") as placement:
            placement.write("[placement]\n")
        (root / "etc/tempest.conf").write_text("[service_available]\nnova = True\n")

    def program(self, name: str, script: str) -> None:
        (self.bin / name).write_text(f"#!/bin/bash\n{script}\n")
        (self.bin / name).chmod(0o755)

    def attempt(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command, env=self.env, cwd=self.root, capture_output=True, text=True
        )

    def _shell(self, script: str) -> subprocess.CompletedProcess[str]:
        prelude = 'source "$CHECKOUT/tests/unit/devstack/stand-ins.sh"'
        return self.attempt("bash", "-euxc", f"{prelude}\n{script}")

    def run(self, script: str) -> subprocess.CompletedProcess[str]:
        """Runs as stack.sh does, with errexit and xtrace."""
        result = self._shell(script)
        assert result.returncode == 0, result.stderr
        return result

    def refusal(self, script: str) -> str:
        """What a script that must fail says, without the trace."""
        result = self._shell(script)
        assert result.returncode != 0
        assert "Traceback" not in result.stderr
        lines = result.stderr.splitlines()
        return "\n".join(line for line in lines if not line.startswith("+"))

    def calls(self, name: str) -> list[str]:
        lines = (self.root / "calls").read_text().splitlines()
        calls = (line.partition(" ") for line in lines)
        return [arguments for called, _, arguments in calls if called == name]

    def command(self, unit: str) -> list[str]:
        """What systemd would start: an empty ExecStart drops the earlier ones."""
        path = self.root / f"systemd/devstack@{unit}.service"
        commands = []
        for file in (path, *sorted(Path(f"{path}.d").glob("*.conf"))):
            for value in read(file)["Service"]["ExecStart"]:
                commands = [*commands, value] if value else []
        (command,) = commands
        return command.split()

    def options(self, unit: str) -> cfg.ConfigOpts:
        """Our options, as the unit's service would read them."""
        return conf.load(self.command(unit)[2::2])

    def ini(self, name: str) -> dict[str, dict[str, list[str]]]:
        return read(self.root / "etc" / name)

    def files(self) -> dict[str, str]:
        return {
            str(path.relative_to(self.root)): path.read_text()
            for path in self.root.rglob("*")
            if path.is_file() and path.name != "calls"
        }


def read(path: Path) -> dict[str, dict[str, list[str]]]:
    groups: dict[str, dict[str, list[str]]] = {}
    cfg.ConfigParser(str(path), groups).parse()
    return groups
