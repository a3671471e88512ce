"""Does this node's Nova have all that our services hook into?"""

import functools
import importlib.util
import subprocess
import sys
from collections.abc import Iterator

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import programs
from nova_uniserver.checks.node import RECOVERY, Node, failure, verdict, warning
from nova_uniserver.compat import contract

_TIMEOUT = 120


def check(node: Node) -> Result | None:
    roles = [role for role in node.roles if role != RECOVERY]
    if not (roles and importlib.util.find_spec("nova")):
        return None
    return verdict(_findings(roles), "Nova has all that we hook into")


@functools.cache
def _ask(*roles: str) -> subprocess.CompletedProcess[str] | None:
    """In a process of its own, since Nova may patch the interpreter as it loads."""
    return programs.run([sys.executable, "-m", contract.__name__, *roles], _TIMEOUT)


def _findings(roles: list[str]) -> Iterator[Result]:
    remedy = "Install a release of nova-uniserver that knows this Nova"
    done = _ask(*roles)
    if done is None or done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] if done else "it takes too long"
        yield failure(f"Nova cannot be loaded: {cause}", "Mend its installation")
    elif breaches := done.stdout.strip():
        yield failure(breaches, remedy)
    if version := contract.untested():
        yield warning(f"Nova {version} has not been tested", remedy)
