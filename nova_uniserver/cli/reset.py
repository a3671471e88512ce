"""nova-uniserver reset"""

import argparse

from nova_uniserver.cli import local, output


class Reset(local.LocalCommand):
    """On a host, after its repair: forget its errors and make it Reliable."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        return local.brief(self.request(parsed_args, command="reset"))
