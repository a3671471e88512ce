"""Checks that our services run in the place of Nova's, and fit this Nova."""

import functools
import importlib.util
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import programs
from nova_uniserver.checks.node import (
    RECOVERY,
    Node,
    failure,
    success,
    warning,
)
from nova_uniserver.compat import contract
from nova_uniserver.policy.names import some

_LOAD_TIMEOUT = 120
_FILTER = "UniServerFilter"
_FILTER_PATH = f"nova_uniserver.scheduler.filter.{_FILTER}"
_NOVA_FILTERS = "nova.scheduler.filters.all_filters"


def check_launchers(node: Node) -> Iterator[Result]:
    programs = set(running())
    for role in node.roles:
        ours = f"nova-uniserver-{role}"
        if f"nova-{role}" in programs:
            yield failure(
                f"Nova's own nova-{role} runs on this node",
                f"Start {ours} in its place, with the same arguments",
            )
        elif ours not in programs:
            yield warning(f"{ours} does not run on this node", "Start it")
    if node.controls:
        hosts = node.hosts.values()
        if stock := [each.name for each in hosts if each.usable and not each.summary]:
            yield warning(
                f"Nothing watches the errors of {some(stock)}",
                "Start nova-uniserver-compute there in the place of nova-compute",
            )
        if not (node.marks.user or node.options.uniserver.dry_run):
            yield warning(
                "No recovery service has been active in this cloud, so nothing "
                "restores evicted servers",
                "Start nova-uniserver-recovery on a controller, without dry_run",
            )
    yield success(f"Ours run for {' and '.join(node.roles)}")


def running() -> Iterator[str]:
    """Yield the names of Nova's and our scripts that run here, with links resolved."""
    for process in psutil.process_iter(["cmdline"]):
        # A service with workers shows "NAME: master process [SCRIPT ARGUMENTS]".
        line = " ".join(process.info["cmdline"] or ())
        _, titled, rest = line.partition(": master process [")
        words = (rest if titled else line).replace("]", " ").split()
        if words and Path(words[0]).name.startswith("python"):
            words = [each for each in words[1:] if not each.startswith("-")]
        if words and Path(words[0]).name.startswith("nova-"):
            yield Path(words[0]).resolve().name


def check_hooks(node: Node) -> Iterator[Result]:
    roles = [role for role in node.roles if role != RECOVERY]
    if not (roles and importlib.util.find_spec("nova")):
        return
    remedy = "Install a release of nova-uniserver that knows this Nova"
    done = _run_contract(*roles)
    if done is None or done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] if done else "it takes too long"
        yield failure(f"Nova cannot be loaded: {cause}", "Fix its installation")
    elif breaches := done.stdout.strip():
        yield failure(breaches, remedy)
    if version := contract.untested():
        yield warning(f"Nova {version} has not been tested", remedy)
    yield success("Nova has all that we hook into")


@functools.cache
def _run_contract(*roles: str) -> subprocess.CompletedProcess[str] | None:
    """Check the contract in another process, since Nova may patch the interpreter."""
    return programs.run(
        [sys.executable, "-m", contract.__name__, *roles], _LOAD_TIMEOUT
    )


def check_filter(node: Node) -> Iterator[Result]:
    if not node.schedules:
        return
    group = node.options.filter_scheduler
    named = _FILTER in group.enabled_filters
    if named and _FILTER_PATH not in group.available_filters:
        yield failure(
            f"enabled_filters names {_FILTER}, which available_filters does not offer",
            f"Set available_filters twice, to {_NOVA_FILTERS} and to {_FILTER_PATH}",
        )
    elif group.available_filters == [_FILTER_PATH]:
        yield failure(
            "available_filters offers none of Nova's own filters",
            f"Set it a second time, to {_NOVA_FILTERS}",
        )
    if not named and "nova-scheduler" in running():
        yield failure(
            f"The scheduler places without {_FILTER}, so also on failing hosts",
            "Start nova-uniserver-scheduler, which adds it",
        )
    yield success("Our scheduler adds the filter and the weigher")
