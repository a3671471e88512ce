"""nova-uniserver explain"""

import argparse

from nova_uniserver.cli import local, output


class Explain(local.LocalCommand):
    """On a host: show the errors, risk and thresholds behind its state."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        return output.fields(self.request(parsed_args, command="explain"))
