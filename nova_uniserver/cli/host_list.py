"""nova-uniserver host list"""

import argparse
import collections

from nova_uniserver.cli import fleet, output

COLUMNS = (
    *("host", "service", "state", "since", "reason", "margins", "blind", "dry_run"),
    *("paused", "quarantined", "servers", "drain"),
)


class HostList(fleet.OverviewCommand, output.Table):
    """List the hosts with their states, those in trouble first."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        overview = self.overview(parsed_args)
        servers = collections.defaultdict(list)
        for server in overview.api.servers({}):
            servers[server.host].append(server)
        hosts = sorted(
            overview.hosts.values(),
            key=lambda host: (host.alive, not host.draining, not host.status.blind),
        )
        rows = (fleet.readable(overview.describe(h, servers[h.name])) for h in hosts)
        return COLUMNS, [[row[column] for column in COLUMNS] for row in rows]
