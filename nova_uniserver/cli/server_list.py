"""nova-uniserver server list"""

import argparse
from typing import Any

from nova_uniserver.cli import fleet, output

COLUMNS = ("server", "name", "project", "priority", "host", "status", "reason")
_STATUSES = ("stranded", "waiting", "moving", "evicted")


class ServerList(fleet.OverviewCommand, output.Table):
    """List the servers that are stranded, waiting, on their way or evicted."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--status", type=str.lower, choices=_STATUSES, help="only these"
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        return COLUMNS, [
            (s.id, s.name, s.project, row.priority, s.host, str(row.status), row.reason)
            for row in self.overview(parsed_args).servers(parsed_args.status)
            for s in [row.server]
        ]
