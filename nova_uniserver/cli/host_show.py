"""nova-uniserver host show"""

import argparse
from typing import Any

from nova_uniserver.cli import arguments, fleet, output


class HostShow(fleet.FleetCommand, output.Card):
    """Show one host's state, the part behind it, and how its drain stands."""

    def get_parser(self, prog_name: str) -> Any:
        parser = arguments.add_config_files(super().get_parser(prog_name))
        parser.add_argument("host", metavar="HOST")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        from nova_uniserver.cli.survey import Survey

        survey = Survey(self.connect(parsed_args), parsed_args.config_file)
        host = survey.host(parsed_args.host)
        return output.fields(survey.describe(host, survey.api.servers_on(host.name)))
