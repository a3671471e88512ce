"""nova-uniserver assess: a host's verdict, without Nova or a running service."""

import argparse
import socket
import textwrap
from pathlib import Path
from typing import Any

from nova_uniserver.cli import arguments, local, output
from nova_uniserver.exception import BadInput

# With the table's frame, a line then fits 100 columns.
_WIDTH = 82


class Assess(output.Card):
    """Show what the service would conclude if it started on this host now."""

    def get_parser(self, prog_name: str) -> Any:
        return arguments.add_sources(super().get_parser(prog_name))

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        from nova_uniserver.checks import assessment
        from nova_uniserver.compute.health import explanation

        if (root := parsed_args.sysfs_root) and not root.is_dir():
            raise BadInput(f"--sysfs-root: {root} is not a directory")
        options, settings = arguments.load_sources(parsed_args)
        found = assessment.assess(options, settings, _state_file(options))
        form = parsed_args.formatter
        conditions = local.conditions(explanation.conditions(found.conditions), form)
        table = form == "table"
        return output.fields(
            {
                "state": found.state.value,
                "blind": [each.value for each in found.blind],
                "conditions": _bullets(conditions) if table else conditions,
                "advice": _bullets(found.advice) if table else found.advice,
            }
        )


def _state_file(options: Any) -> Path | None:
    """Return the service's state file, if the configuration says where that is."""
    from oslo_config import cfg

    from nova_uniserver.compute.health import state_file

    options.register_opts(
        [
            cfg.StrOpt("host", default=socket.gethostname()),
            cfg.StrOpt("pybasedir", default=""),
            cfg.StrOpt("state_path", default="$pybasedir"),
        ]
    )
    # Either can name another option of Nova's, such as $my_ip, which is unknown here.
    try:
        if not (folder := options.state_path):
            return None
    except cfg.Error:
        return None
    try:
        return state_file.location(folder, options.host)
    except cfg.Error:
        pattern = state_file.location(folder, "*")
        found = list(pattern.parent.glob(pattern.name))
        return found[0] if len(found) == 1 else None


def _bullets(sentences: Any) -> list[str]:
    wrapper = textwrap.TextWrapper(
        _WIDTH, initial_indent="* ", subsequent_indent="  ", break_on_hyphens=False
    )
    return [line for each in sentences for line in wrapper.wrap(each)]
