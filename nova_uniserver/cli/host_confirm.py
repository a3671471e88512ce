"""nova-uniserver host confirm"""

import argparse
from typing import Any

from nova_uniserver.cli import arguments, fleet, output
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.lifecycle import State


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
