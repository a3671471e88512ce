"""nova-uniserver room list"""

import argparse
import collections
from typing import Any

from nova_uniserver.cli import arguments, fleet, output

_SIZES = ("vcpus", "memory_mib", "disk_gib")
COLUMNS = ("project", "code", "servers", *_SIZES, "reason")
SERVER_COLUMNS = ("project", "code", "server", "name", "host", *_SIZES, "reason")


class RoomList(fleet.FleetCommand, output.Table):
    """Show the room that each project's low-priority servers keep from evictions."""

    def get_parser(self, prog_name: str) -> Any:
        parser = arguments.add_config_files(super().get_parser(prog_name))
        parser.add_argument(
            "--servers", action="store_true", help="one row for each server"
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.cli.survey import Survey
        from nova_uniserver.status import kept_room

        survey = Survey(self.connect(parsed_args), parsed_args.config_file)
        found = kept_room.find(survey.api, survey.hosts, survey.options)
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
        rows: list[tuple[Any, ...]] = [
            (
                project,
                why.value,
                len(each),
                *map(sum, zip(*each, strict=True)),
                why.text,
            )
            for (project, why), each in sizes.items()
        ]
        return COLUMNS, sorted(rows, key=lambda row: (-row[4], -row[3], row[:2]))
