"""nova-uniserver zone plan and zone recover"""

import argparse
import logging
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import fleet, output
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.names import some

if TYPE_CHECKING:
    from nova_uniserver.status.overview import FleetOverview
    from nova_uniserver.status.zones import Zone

LOG = logging.getLogger(__name__)

COLUMNS = ("server", "name", "priority", "host", "outcome", "code", "reason")
# The orders that Nova stores in one transaction. It refuses a request of over 112 KiB.
_BATCH = 300


class _ZoneCommand(fleet.OverviewCommand, output.Table):
    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("zone", metavar="ZONE", help="an availability zone")
        return parser

    def zone(self, overview: "FleetOverview", name: str) -> "Zone":
        """Return the zone, or raise BadInput if nothing can be recovered from it."""
        from nova_uniserver.status import zones

        members = zones.members(overview.api)
        known = {each.service.zone or "" for each in overview.hosts.values()}
        known.update(members.values())
        if name not in known:
            # No guess is offered, since the wrong zone must never be confirmed.
            names = some([repr(each) for each in sorted(known)]) or "none"
            raise BadInput(f"no host is in the zone {name!r}; the zones are {names}")
        zone = zones.Zone(overview, name)
        unseen = sorted(
            h for h in members.keys() - overview.hosts.keys() if members[h] == name
        )
        if unseen:
            problem = f"Nova does not list {some(unseen)}; their cell may be down"
            if not zone.hosts:
                raise BadInput(problem)
            LOG.warning("%s. Their servers are left out.", problem)
            self.status = 1
        if not zone.others:
            raise BadInput(f"no host is left outside the zone {name!r}")
        return zone


class ZonePlan(_ZoneCommand):
    """Show which servers would leave a zone if it were lost. Changes nothing."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        return _rows(self.zone(self.overview(parsed_args), parsed_args.zone))


class ZoneRecover(_ZoneCommand):
    """Have the recovery service evacuate a zone that is off to the other zones."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--confirm-off",
            action="store_true",
            help="required: you know that all its hosts are off, so no fence is "
            "tried. If you are wrong, their servers run twice and ruin their disks",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.cloud.marks import published_settings
        from nova_uniserver.cloud.marks.aggregate import MarkStore, Order
        from nova_uniserver.status import settings_in_force

        if not parsed_args.confirm_off:
            raise BadInput(
                "make sure that all hosts of the zone are off, and add --confirm-off; "
                "to see what would happen, run: nova-uniserver zone plan ZONE"
            )
        overview = self.overview(parsed_args)
        zone = self.zone(overview, parsed_args.zone)
        if overview.marks.paused():
            raise BadInput("the fleet is paused; first run: nova-uniserver resume")
        if beating := zone.beating():
            raise BadInput(
                f"the zone is not off: {len(beating)} of its {len(zone.hosts)} hosts "
                f"still had a heartbeat a moment ago ({some(beating)})"
            )
        # Read first, or the servers that leave at once would be missing.
        rows = _rows(zone)
        store = MarkStore(overview.api)
        orders = [(Order, *each) for each in zone.orders().items()]
        for start in range(0, len(orders), _BATCH):
            store.write(*orders[start : start + _BATCH])
        if not settings_in_force.running(overview.marks, published_settings.RECOVERY):
            LOG.warning(
                "The orders are stored, but wait for a recovery service to run."
            )
        return rows


def _rows(zone: "Zone") -> output.Rows:
    return COLUMNS, [
        (s.id, s.name, priority, s.host, outcome.value, *(reason or (None, None)))
        for s, priority, outcome, reason in zone.plan()
    ]
