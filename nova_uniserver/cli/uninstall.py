"""nova-uniserver uninstall"""

import argparse

from nova_uniserver.cli import fleet, output
from nova_uniserver.exception import BadInput


class Uninstall(fleet.OverviewCommand, output.Table):
    """Remove our marks from Nova and placement. Stop our services first."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.cloud.marks import PREFIX, USER_PREFIX
        from nova_uniserver.cloud.marks.aggregate import MarkStore
        from nova_uniserver.cloud.marks.incidents import IncidentStore
        from nova_uniserver.cloud.marks.power import PowerStore
        from nova_uniserver.cloud.marks.rolls import RollStore
        from nova_uniserver.cloud.placement import PlacementApi

        overview = self.overview(parsed_args)
        if obstacles := list(overview.obstacles_to_uninstall()):
            raise BadInput(f"nothing was removed, because {'; and '.join(obstacles)}")
        placement = PlacementApi(overview.api.access)
        traits = placement.delete_traits(PREFIX)
        classes = placement.delete_resource_classes(USER_PREFIX)
        return ("removed", "name"), [
            *(("trait", name) for name in traits),
            *(("resource class", name) for name in classes),
            *MarkStore(overview.api).erase(),
            *IncidentStore(overview.api).erase(),
            *PowerStore(overview.api).erase(),
            *RollStore(overview.api).erase(),
        ]
