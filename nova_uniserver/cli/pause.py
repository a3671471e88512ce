"""nova-uniserver pause"""

import argparse
from typing import TYPE_CHECKING, Any

from nova_uniserver import clock
from nova_uniserver.cli import arguments, fleet, output

if TYPE_CHECKING:
    from nova_uniserver.cloud.marks.aggregate import MarkStore


class Pause(fleet.FleetCommand, output.Table):
    """Stop fencing, evacuations, drains and evictions for a time."""

    def get_parser(self, prog_name: str) -> Any:
        parser = arguments.add_duration(super().get_parser(prog_name), "1h")
        parser.add_argument(
            "hosts", nargs="*", metavar="HOST", help="(default: the fleet)"
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.cloud.marks.aggregate import FLEET, MarkStore, Until

        seconds = arguments.seconds(parsed_args.duration)
        api = self.connect(parsed_args)
        hosts = [each.host for each in fleet.services(api, parsed_args.hosts)]
        store, pause = MarkStore(api), Until(round(clock.now() + seconds, 1))
        store.write(*((Until, host, pause) for host in hosts or [FLEET]))
        return table(store)


def table(store: "MarkStore") -> output.Rows:
    """Return the rows of the pauses that are in force."""
    marks = store.read()
    return ("paused", "until"), [
        (host or "the fleet", output.moment(pause.until))
        for host, pause in sorted(marks.pauses.items())
        if pause.until > marks.read_at
    ]
