"""nova-uniserver pause"""

import argparse
import re
import time
from collections.abc import Sequence
from typing import Any

from cliff import lister

from nova_uniserver.cli import fleet
from nova_uniserver.cloud.board import FLEET, Board, Until
from nova_uniserver.exception import BadInput

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST = 30 * _UNITS["d"]


class Pause(lister.Lister):
    """Stop fencing, evacuations, drains and evictions for a time."""

    def get_parser(self, prog_name: str) -> Any:
        parser = fleet.add_cloud_option(super().get_parser(prog_name))
        parser.add_argument(
            "hosts", nargs="*", metavar="HOST", help="(default: the fleet)"
        )
        parser.add_argument(
            "--for",
            dest="duration",
            default="1h",
            metavar="TIME",
            help="such as 90s, 30m, 2h or 1d, and at most 30d (default: 1h)",
        )
        return parser

    def take_action(
        self, parsed_args: argparse.Namespace
    ) -> tuple[Sequence[str], Sequence[Sequence[Any]]]:
        seconds = _seconds(parsed_args.duration)
        api = fleet.connect(parsed_args)
        hosts = [each.host for each in fleet.services(api, parsed_args.hosts)]
        board, pause = Board(api), Until(round(time.time() + seconds, 1))
        board.write(*((Until, host, pause) for host in hosts or [FLEET]))
        return table(board)


def table(board: Board) -> tuple[Sequence[str], Sequence[Sequence[Any]]]:
    """The pauses in force."""
    return ("paused", "until"), [
        (
            host or "the fleet",
            time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(pause.until)),
        )
        for host, pause in sorted(board.read().pauses.items())
        if pause.until > time.time()
    ]


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd])", text.strip().lower())
    if not found:
        raise BadInput(f"--for: {text!r} is no number with s, m, h or d, such as 30m")
    seconds = float(found[1]) * _UNITS[found[2]]
    if not 1 <= seconds <= _LONGEST:
        raise BadInput(f"--for: {text!r} is not between 1s and 30d")
    return seconds
