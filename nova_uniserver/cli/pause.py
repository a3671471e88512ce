"""nova-uniserver pause and resume"""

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
        return _pauses(store)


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
        from nova_uniserver.cloud.marks.aggregate import FLEET, MarkStore, Until

        api = self.connect(parsed_args)
        store = MarkStore(api)
        pauses, hosts = store.read().pauses, parsed_args.hosts
        # A host that has been removed since may still have a pause.
        fleet.services(api, [host for host in hosts if host not in pauses])
        if paused := [host for host in hosts or [FLEET] if host in pauses]:
            store.write(*((Until, host, None) for host in paused))
        return _pauses(store)


def _pauses(store: "MarkStore") -> output.Rows:
    """Return the rows of the pauses that are in force."""
    marks = store.read()
    return ("paused", "until"), [
        (host or "the fleet", output.moment(pause.until))
        for host, pause in sorted(marks.pauses.items())
        if pause.until > marks.read_at
    ]
