"""nova-uniserver drill"""

import argparse
from typing import Any

from nova_uniserver.cli import arguments, local, output

_END = "end"


class Drill(local.LocalCommand):
    """On a host: rehearse a state for a time. Unless in a dry run, it really drains."""

    def get_parser(self, prog_name: str) -> Any:
        parser = arguments.add_duration(super().get_parser(prog_name), "10m")
        parser.add_argument(
            "state",
            type=str.lower,
            choices=("unreliable", "unavailable", _END),
            help=f"the state, or {_END} to end a drill early",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        state, seconds = parsed_args.state, arguments.seconds(parsed_args.duration)
        command = "end drill" if state == _END else "drill"
        drill = {"command": command, "state": state, "seconds": seconds}
        return local.brief(self.request(parsed_args, **drill))
