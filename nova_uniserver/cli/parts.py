"""nova-uniserver part list"""

import argparse

from nova_uniserver.cli import fleet, output

_COLUMNS = (
    *("host", "rack", "service", "component", "part"),
    *("status", "evidence", "since", "serial"),
)


class PartList(fleet.OverviewCommand, output.Table):
    """List the parts that should be checked or replaced, the most urgent first."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status import parts

        return _COLUMNS, [
            (
                *(row.host, row.rack, "up" if row.host_up else "down"),
                *(row.component, row.part, row.status.value, list(row.evidence)),
                output.moment(row.since),
                row.serial,
            )
            for row in parts.of_hosts(self.overview(parsed_args).hosts.values())
        ]
