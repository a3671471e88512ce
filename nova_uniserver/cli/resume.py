"""nova-uniserver resume"""

import argparse
from typing import Any

from nova_uniserver.cli import fleet, output, pause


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
        return pause.table(store)
