"""Launches nova-uniserver."""

import sys

from nova_uniserver.cli.app import App


def main() -> int:
    return App().run(sys.argv[1:])
