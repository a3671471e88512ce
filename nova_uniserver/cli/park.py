"""nova-uniserver power park and power wake"""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import arguments, fleet, output

if TYPE_CHECKING:
    from nova_uniserver.status.hosts import HostOverview


class PowerPark(fleet.FleetCommand, output.Table):
    """Name hosts as spares, which are parked whenever their servers fit elsewhere."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("hosts", nargs="+", metavar="HOST", help="a host to park")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status import parking

        return _rows(parking.park(self.connect(parsed_args), parsed_args.hosts), "park")


class PowerWake(fleet.FleetCommand, output.Table):
    """Wake parked hosts, and keep them on for a time. They are spares no longer."""

    def get_parser(self, prog_name: str) -> Any:
        parser = arguments.add_duration(super().get_parser(prog_name), "1h")
        parser.add_argument("hosts", nargs="+", metavar="HOST", help="a host to wake")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status import parking

        seconds, api = (
            arguments.seconds(parsed_args.duration),
            self.connect(parsed_args),
        )
        return _rows(parking.wake(api, parsed_args.hosts, seconds), "wake")


def _rows(hosts: Sequence["HostOverview"], order: str) -> output.Rows:
    return ("host", "stage", "order"), [
        (each.name, each.parking.label if each.parking else "on", order)
        for each in hosts
    ]
