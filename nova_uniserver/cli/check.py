"""nova-uniserver check"""

import argparse
from typing import Any

from nova_uniserver.cli import arguments, output

ROLES = ("compute", "scheduler", "recovery")


class Check(output.Table):
    """Check this node's set-up. Exits 1 for a warning, and 2 for a failure."""

    def get_parser(self, prog_name: str) -> Any:
        parser = arguments.add_config_files(
            super().get_parser(prog_name), "those that Nova finds"
        )
        parser.add_argument(
            "--role",
            action="append",
            choices=ROLES,
            help="a service of this node; may be repeated (default: compute with a "
            "compute_driver, scheduler with an [api_database], and recovery with a "
            "devices_file or neither)",
        )
        # Released, so a script may still give it.
        parser.add_argument("--placement-config", help=argparse.SUPPRESS)
        parser.set_defaults(fit_width=True)
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.checks import suite

        found = suite.run(parsed_args.config_file, parsed_args.role)
        self.status = max(int(result.code) for _, result in found)
        return ("check", "result", "details"), [
            (name, result.code.name.lower(), result.details) for name, result in found
        ]
