"""nova-uniserver room list"""

import argparse
import collections
from typing import Any

from nova_uniserver.cli import fleet, output

_SIZES = ("vcpus", "memory_mib", "disk_gib")
COLUMNS = ("project", "code", "servers", *_SIZES, "reason")
SERVER_COLUMNS = ("project", "code", "server", "name", "host", *_SIZES, "reason")


class RoomList(fleet.OverviewCommand, output.Table):
    """Show the room that each project's low-priority servers keep from evictions."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--servers", action="store_true", help="one row for each server"
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status import kept_room

        overview = self.overview(parsed_args)
        found = kept_room.find(overview.api, overview.hosts, overview.options)
        if parsed_args.servers:
            return SERVER_COLUMNS, [
                (s.project, why.value, s.id, s.name, s.host, *size, why.text)
                for s, why, size in sorted(
                    found, key=lambda each: (each.server.project, each.obstacle)
                )
            ]
        sizes = collections.defaultdict(list)
        for server, why, size in found:
            sizes[server.project, why].append(size)
        rows: list[tuple[Any, ...]] = []
        for (project, why), each in sizes.items():
            totals = map(sum, zip(*each, strict=True))
            rows.append((project, why.value, len(each), *totals, why.text))
        # The most memory comes first, and then the most vCPUs.
        return COLUMNS, sorted(rows, key=lambda row: (-row[4], -row[3], row[:2]))
