"""Could this host retreat to nominal margins? Only read_command is run."""

import shutil
from collections.abc import Iterator

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks.node import COMPUTE, Node, failure, verdict
from nova_uniserver.compute.margins.controller import MarginController
from nova_uniserver.conf.margins import Commands

_REMEDY = "Mend it in [uniserver_margins]"


def check(node: Node) -> Result | None:
    commands = conf.margins.commands(node.options) if COMPUTE in node.roles else None
    if commands is None:
        return None
    return verdict(_findings(node, commands), "They can be read")


def _findings(node: Node, commands: Commands) -> Iterator[Result]:
    for mode, (program, *_) in commands.switch.items():
        if not shutil.which(program):
            yield failure(f"{mode}_command: {program} is not installed", _REMEDY)
    settings = conf.margins.settings(node.options)
    if fault := MarginController(
        node.options.host, settings, commands, dry_run=True
    ).look():
        yield failure(fault, _REMEDY)
