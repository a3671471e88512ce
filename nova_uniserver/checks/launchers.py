"""Do our services run, and in the place of Nova's?"""

from collections.abc import Iterator
from pathlib import Path

import psutil
from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver.checks.node import Node, failure, verdict, warning
from nova_uniserver.policy.names import some


def check(node: Node) -> Result:
    return verdict(_findings(node), f"Ours run for {' and '.join(node.roles)}")


def _findings(node: Node) -> Iterator[Result]:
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


def running() -> Iterator[str]:
    """The names of the scripts that run here. kolla's are links to ours."""
    for process in psutil.process_iter(["cmdline"]):
        # A service with workers shows "NAME: master process [SCRIPT ARGUMENTS]".
        line = " ".join(process.info["cmdline"] or ())
        _, titled, rest = line.partition(": master process [")
        words = (rest if titled else line).replace("]", " ").split()
        if words and Path(words[0]).name.startswith("python"):
            words = [each for each in words[1:] if not each.startswith("-")]
        if words and Path(words[0]).name.startswith("nova-"):
            yield Path(words[0]).resolve().name
