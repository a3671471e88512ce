"""nova-uniserver server list"""

import argparse
from typing import Any

from nova_uniserver.cli import arguments, fleet, output

COLUMNS = ("server", "name", "project", "priority", "host", "status", "reason")
_STATUSES = ("stranded", "waiting", "moving", "evicted")


class ServerList(fleet.FleetCommand, output.Table):
    """List the servers that are stranded, waiting, on their way or evicted."""

    def get_parser(self, prog_name: str) -> Any:
        parser = arguments.add_config_files(super().get_parser(prog_name))
        parser.add_argument(
            "--status", type=str.lower, choices=_STATUSES, help="only these"
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.cli.survey import Survey

        survey = Survey(self.connect(parsed_args), parsed_args.config_file)
        roll, wanted = survey.roll, parsed_args.status
        entries = list(roll.evicted()) if wanted in (None, "evicted") else []
        hosts = [] if wanted == "evicted" else list(survey.hosts.values())
        for host in hosts:
            if host.draining:
                entries += roll.on_draining(host)[0]
            elif not host.alive:
                entries += roll.on_dead(host)
        entries.sort(key=lambda each: (_STATUSES.index(each.status), -each.priority))
        return COLUMNS, [
            (
                s.id,
                s.name,
                s.project,
                each.priority,
                s.host,
                each.status.value,
                each.reason,
            )
            for each in entries
            if (s := each.server) and wanted in (None, each.status)
        ]
