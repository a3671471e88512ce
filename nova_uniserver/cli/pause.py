"""nova-uniserver pause and resume"""

import argparse
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import arguments, fleet, output

if TYPE_CHECKING:
    from nova_uniserver.cloud.compute import ComputeApi


class Pause(fleet.FleetCommand, output.Table):
    """Stop fencing, evacuations, drains and evictions for a time."""

    def get_parser(self, prog_name: str) -> Any:
        parser = arguments.add_duration(super().get_parser(prog_name), "1h")
        parser.add_argument(
            "hosts", nargs="*", metavar="HOST", help="(default: the fleet)"
        )
        parser.add_argument(
            "--reason", default="", metavar="TEXT", help="why, for other operators"
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status import controls

        seconds = arguments.seconds(parsed_args.duration)
        api = self.connect(parsed_args)
        controls.pause(api, parsed_args.hosts, seconds, parsed_args.reason)
        return _pauses(api)


class Resume(fleet.FleetCommand, output.Table):
    """End a pause early, and show those that remain."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "hosts",
            nargs="*",
            metavar="HOST",
            help="(default: the fleet's pause, but not those of single hosts)",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status import controls

        api = self.connect(parsed_args)
        controls.resume(api, parsed_args.hosts)
        return _pauses(api)


def _pauses(api: "ComputeApi") -> output.Rows:
    """Return the rows of the pauses that are in force."""
    from nova_uniserver.status import controls

    return ("paused", "until", "author", "reason"), [
        (host or "the fleet", output.moment(p.until), p.author, p.reason)
        for host, p in controls.pauses(api).items()
    ]
