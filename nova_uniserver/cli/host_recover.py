"""nova-uniserver host recover"""

import argparse
from typing import Any

from nova_uniserver.cli import fleet, output
from nova_uniserver.exception import BadInput


class HostRecover(fleet.FleetCommand, output.Table):
    """Have the recovery service fence and evacuate silent hosts, past its limits."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("hosts", nargs="+", metavar="HOST")
        parser.add_argument(
            "--confirm-off",
            action="store_true",
            help="you know that they are off, so no fence is tried. If you are wrong, "
            "their servers run twice and ruin their disks",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.cloud.marks.aggregate import MarkStore, Order

        api, confirmed_off = self.connect(parsed_args), parsed_args.confirm_off
        store, services = MarkStore(api), fleet.services(api, parsed_args.hosts)
        marks = store.read()
        for each in services:
            if each.up:
                raise BadInput(f"{each.host} is still up in Nova's list of services")
            if marks.paused(each.host):
                raise BadInput(
                    f"{each.host} is paused; first run: nova-uniserver resume"
                )
        store.write(*((Order, s.host, Order(s.stamp, confirmed_off)) for s in services))
        order = "evacuate" if confirmed_off else "fence and evacuate"
        return ("host", "order"), [(each.host, order) for each in services]
