"""nova-uniserver host list"""

import argparse
import collections
from typing import Any

from nova_uniserver.cli import arguments, fleet, output

COLUMNS = (
    *("host", "service", "state", "since", "reason", "margins", "blind", "dry_run"),
    *("paused", "quarantined", "servers", "drain"),
)


class HostList(fleet.FleetCommand, output.Table):
    """List the hosts with their states, those in trouble first."""

    def get_parser(self, prog_name: str) -> Any:
        return arguments.add_config_files(super().get_parser(prog_name))

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.cli.survey import Survey

        survey = Survey(self.connect(parsed_args), parsed_args.config_file)
        servers = collections.defaultdict(list)
        for server in survey.api.servers({}):
            servers[server.host].append(server)
        hosts = sorted(
            survey.hosts.values(),
            key=lambda host: (host.alive, not host.draining, not host.status.blind),
        )
        rows = (survey.describe(h, servers[h.name]) for h in hosts)
        return COLUMNS, [[row[column] for column in COLUMNS] for row in rows]
