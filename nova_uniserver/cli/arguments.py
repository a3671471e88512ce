"""Arguments that several commands take."""

import difflib
import re
from collections.abc import Collection
from typing import Any

from nova_uniserver.exception import BadInput

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST = 30 * _UNITS["d"]


def add_config_files(
    parser: Any, default: str = "/etc/nova/nova.conf, if readable"
) -> Any:
    parser.add_argument(
        "--config-file",
        "--config-dir",
        action="append",
        default=[],
        metavar="PATH",
        help=f"a nova.conf, or a directory of such files; may be repeated "
        f"(default: {default})",
    )
    return parser


def add_duration(parser: Any, default: str) -> Any:
    parser.add_argument(
        "--for",
        dest="duration",
        default=default,
        metavar="TIME",
        help=f"such as 90s, 30m, 2h or 1d, and at most 30d (default: {default})",
    )
    return parser


def seconds(text: str) -> float:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd])", text.strip().lower())
    if not found:
        raise BadInput(f"--for: {text!r} is no number with s, m, h or d, such as 30m")
    duration = float(found[1]) * _UNITS[found[2]]
    if not 1 <= duration <= _LONGEST:
        raise BadInput(f"--for: {text!r} is not between 1s and 30d")
    return duration


def check_known(name: str, known: Collection[str], complaint: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise BadInput(f"{complaint} {name!r}{hint}")
