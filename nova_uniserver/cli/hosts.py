"""nova-uniserver host list, show, plan, confirm and recover"""

import argparse
from typing import Any

from nova_uniserver.cli import arguments, fleet, output
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.lifecycle import State

_LIST = (
    *("host", "service", "state", "since", "reason", "margins", "blind", "dry_run"),
    *("storage", "paused", "maintenance", "quarantined", "servers", "drain"),
    "suspect",
)


class HostList(fleet.OverviewCommand, output.Table):
    """List the hosts with their states, those in trouble first."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        rows = map(fleet.readable, self.overview(parsed_args).describe_all())
        return _LIST, [[row[column] for column in _LIST] for row in rows]


class HostShow(fleet.OverviewCommand, output.Card):
    """Show one host's state, the part behind it, and how its drain stands."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("host", metavar="HOST")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        overview = self.overview(parsed_args)
        host = fleet.host(overview.hosts, parsed_args.host)
        return output.fields(fleet.readable(overview.describe(host)))


class HostPlan(fleet.OverviewCommand, output.Table):
    """Show what would become of each server if a host died now. Changes nothing."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("host", metavar="HOST")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status.plans import HostPlanner, PlanRow

        overview = self.overview(parsed_args)
        host = fleet.host(overview.hosts, parsed_args.host)
        planner = HostPlanner(overview.api, overview.hosts, overview.options)
        return PlanRow._fields, planner.rows(host)


class HostConfirm(fleet.FleetCommand, output.Table):
    """Confirm that a host is Unavailable, so that delete_when_unavailable applies."""

    def get_parser(self, prog_name: str) -> Any:
        parser = arguments.add_duration(super().get_parser(prog_name), "1h")
        parser.add_argument("host", metavar="HOST")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.cloud.marks.aggregate import Confirmation, MarkStore
        from nova_uniserver.status import hosts

        seconds = arguments.seconds(parsed_args.duration)
        api, name = self.connect(parsed_args), parsed_args.host
        store = MarkStore(api)
        marks = store.read()
        summary = fleet.host(hosts.hosts(api, marks), name).summary
        if not summary or summary.status.state is not State.UNAVAILABLE:
            raise BadInput(f"host {name} has not published that it is Unavailable")
        if summary.drill_ends:
            raise BadInput(f"host {name} is in a drill, which deletes nothing")
        now = marks.read_at
        mark = Confirmation(round(now + seconds, 1), summary.since)
        expired = [h for h, each in marks.confirmations.items() if each.until < now]
        changes = dict.fromkeys(expired) | {name: mark}
        store.write(*((Confirmation, host, each) for host, each in changes.items()))
        return ("confirmed", "until"), [(name, output.moment(mark.until))]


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
        from nova_uniserver.status import controls

        api, confirmed_off = self.connect(parsed_args), parsed_args.confirm_off
        hosts = controls.recover(api, parsed_args.hosts, confirmed_off)
        order = "evacuate" if confirmed_off else "fence and evacuate"
        return ("host", "order"), [(host, order) for host in hosts]
