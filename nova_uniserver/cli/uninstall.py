"""nova-uniserver uninstall"""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import arguments, fleet, output
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.names import some

if TYPE_CHECKING:
    from nova_uniserver.cli.survey import Survey
    from nova_uniserver.cloud.placement import PlacementApi

_NAMED = 5


class Uninstall(fleet.FleetCommand, output.Table):
    """Remove our marks from Nova and placement. Stop our services first."""

    def get_parser(self, prog_name: str) -> Any:
        return arguments.add_config_files(super().get_parser(prog_name))

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.cli.survey import Survey
        from nova_uniserver.cloud.marks import erasure
        from nova_uniserver.cloud.marks.aggregate import MarkStore
        from nova_uniserver.cloud.placement import PlacementApi

        survey = Survey(self.connect(parsed_args), parsed_args.config_file)
        placement = PlacementApi(survey.api.access)
        if obstacles := list(_obstacles(survey, placement)):
            raise BadInput(f"nothing was removed, because {'; and '.join(obstacles)}")
        return ("removed", "name"), [
            *(("trait", name) for name in erasure.traits(placement)),
            *(("resource class", each) for each in erasure.resource_classes(placement)),
            *MarkStore(survey.api).erase(),
        ]


def _obstacles(survey: "Survey", placement: "PlacementApi") -> Iterator[str]:
    from nova_uniserver.cloud import marks

    if victims := [each.server.id for each in survey.roll.evicted()]:
        yield (
            f"evicted servers wait to be restored ({some(victims, _NAMED)}): make "
            "room for them, or unshelve or delete them yourself"
        )
    if placement.uses_anything(marks.HOLD_PROJECT):
        yield "an eviction holds room: let it end, or the recovery service repair it"
    if dead := [host for host in survey.marks.records if host in survey.hosts]:
        yield (
            f"hosts are being recovered ({some(dead, _NAMED)}): power them on, or "
            "delete their services"
        )
    if ours := [h.name for h in survey.hosts.values() if h.summary and h.alive]:
        yield (
            f"hosts still run nova-uniserver-compute and would mark themselves again "
            f"({some(ours, _NAMED)}): start nova-compute in its place"
        )
