"""nova-uniserver host list"""

import argparse

from nova_uniserver.cli import fleet, output

COLUMNS = (
    *("host", "service", "state", "since", "reason", "margins", "blind", "dry_run"),
    *("paused", "quarantined", "servers", "drain"),
)


class HostList(fleet.OverviewCommand, output.Table):
    """List the hosts with their states, those in trouble first."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        rows = map(fleet.readable, self.overview(parsed_args).describe_all())
        return COLUMNS, [[row[column] for column in COLUMNS] for row in rows]
