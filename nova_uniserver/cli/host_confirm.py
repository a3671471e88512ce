"""nova-uniserver host confirm"""

import argparse
from typing import Any

from nova_uniserver import clock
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
        marks, now = store.read(), clock.now()
        known = hosts.hosts(api, marks)
        arguments.check_known(name, known, fleet.NO_SUCH_HOST)
        summary = known[name].summary
        if not summary or summary.status.state is not State.UNAVAILABLE:
            raise BadInput(f"host {name} has not published that it is Unavailable")
        if summary.drill_ends:
            raise BadInput(f"host {name} is in a drill, which deletes nothing")
        mark = Confirmation(round(now + seconds, 1))
        expired = (
            host for host, each in marks.confirmations.items() if each.until < now
        )
        store.write(
            *((Confirmation, h, None) for h in expired), (Confirmation, name, mark)
        )
        return ("confirmed", "until"), [(name, output.moment(mark.until))]
