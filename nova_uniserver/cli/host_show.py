"""nova-uniserver host show"""

import argparse
from typing import Any

from nova_uniserver.cli import fleet, output


class HostShow(fleet.OverviewCommand, output.Card):
    """Show one host's state, the part behind it, and how its drain stands."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("host", metavar="HOST")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        overview = self.overview(parsed_args)
        host = fleet.host(overview.hosts, parsed_args.host)
        return output.fields(fleet.readable(overview.describe(host)))
