"""nova-uniserver server history"""

import argparse
from typing import Any

from nova_uniserver.cli import fleet, output


class ServerHistory(fleet.FleetCommand, output.Table):
    """Show what has been done to a server, by whom and why."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("server", metavar="SERVER", help="its ID or its name")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status import history

        rows = history.read(self.connect(parsed_args), parsed_args.server)
        return history.HistoryRow._fields, list(rows)
