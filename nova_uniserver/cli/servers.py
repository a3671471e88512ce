"""nova-uniserver server list, history, set and unset, and room list"""

import argparse
import collections
from typing import Any

from nova_uniserver.cli import fleet, output
from nova_uniserver.exception import BadInput
from nova_uniserver.policy import priority

LIST_COLUMNS = ("server", "name", "project", "priority", "host", "status", "reason")
_STATUSES = ("stranded", "waiting", "moving", "evicted")
_SIZES = ("vcpus", "memory_mib", "disk_gib")
ROOM_COLUMNS = ("project", "code", "servers", *_SIZES, "reason")
ROOM_SERVER_COLUMNS = ("project", "code", "server", "name", "host", *_SIZES, "reason")


class ServerList(fleet.OverviewCommand, output.Table):
    """List the servers that are stranded, waiting, on their way or evicted."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--status", type=str.lower, choices=_STATUSES, help="only these"
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        return LIST_COLUMNS, [
            (s.id, s.name, s.project, row.priority, s.host, str(row.status), row.reason)
            for row in self.overview(parsed_args).servers(parsed_args.status)
            for s in [row.server]
        ]


class ServerHistory(fleet.FleetCommand, output.Table):
    """Show what has been done to a server, by whom and why."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("server", metavar="SERVER", help="its ID or its name")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status import history

        rows = history.read(self.connect(parsed_args), parsed_args.server)
        return history.HistoryRow._fields, list(rows)


class OverrideCommand(fleet.OverviewCommand, output.Card):
    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("server", metavar="SERVER", help="its ID or its name")
        return parser

    def change(
        self, given: argparse.Namespace, changes: dict[str, str | None]
    ) -> output.Fields:
        """Make the changes, and return the priority and exemption that then hold."""
        from nova_uniserver import conf
        from nova_uniserver.status import controls, history

        overview = self.overview(given)
        api, rules = overview.api, conf.priority.settings(overview.options)
        server = controls.override(api, history.server_id(api, given.server), changes)
        rank, own = server.rank(rules), priority.overrides(server.extra_specs)
        names = {priority.OWN_PRIORITY: "priority", priority.OWN_EXEMPT: "exempt"}
        return output.fields(
            {
                "server": server.id,
                "name": server.name,
                "priority": rank.priority,
                "exempt": rank.exempt,
                "set_by_admin": [names[key] for key in own],
            }
        )


class ServerSet(OverrideCommand):
    """Change one server's priority, or exempt it, without a resize."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--priority",
            type=int,
            choices=range(priority.LOWEST, priority.HIGHEST + 1),
            help="in the place of its flavor's",
        )
        parser.add_argument(
            "--exempt", action="store_true", help="never migrate, evict or evacuate it"
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        changes: dict[str, str | None] = {}
        if parsed_args.priority is not None:
            changes[priority.OWN_PRIORITY] = str(parsed_args.priority)
        if parsed_args.exempt:
            changes[priority.OWN_EXEMPT] = "true"
        if not changes:
            raise BadInput("give --priority, --exempt or both")
        return self.change(parsed_args, changes)


class ServerUnset(OverrideCommand):
    """Undo `server set`, so that the server's flavor and project decide again."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        for flag, key in (
            ("--priority", priority.OWN_PRIORITY),
            ("--exempt", priority.OWN_EXEMPT),
        ):
            parser.add_argument(
                flag,
                dest="keys",
                action="append_const",
                const=key,
                help="only this (default: both)",
            )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        keys = parsed_args.keys or (priority.OWN_PRIORITY, priority.OWN_EXEMPT)
        return self.change(parsed_args, dict.fromkeys(keys))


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
            return ROOM_SERVER_COLUMNS, [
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
        return ROOM_COLUMNS, sorted(rows, key=lambda row: (-row[4], -row[3], row[:2]))
