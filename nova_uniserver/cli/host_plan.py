"""nova-uniserver host plan"""

import argparse
from typing import Any

from nova_uniserver.cli import fleet, output

COLUMNS = ("server", "name", "priority", "host", "outcome", "destination", "reason")


class HostPlan(fleet.OverviewCommand, output.Table):
    """Show what would become of each server if a host died now. Changes nothing."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("host", metavar="HOST")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status.plans import HostPlanner

        overview = self.overview(parsed_args)
        host = fleet.host(overview.hosts, parsed_args.host)
        planner = HostPlanner(overview.api, overview.hosts, overview.options)
        rows: list[tuple[Any, ...]] = []
        for each in planner.of(host):
            server, outcome = each.server, each.outcome
            who = (server.id, server.name, each.priority, host.name)
            if outcome is None:
                rows.append((*who, "left", None, "it is not meant to run"))
            elif outcome.destination is None:
                rows.append((*who, "stranded", None, outcome.reason))
            else:
                rows.append((*who, "evacuated", outcome.destination, None))
                evicted = ("evicted", None, f"it makes room for {server.id}")
                rows += [
                    (v.id, v.name, v.rank.priority, outcome.destination, *evicted)
                    for v in outcome.victims
                ]
        return COLUMNS, rows
