"""Arguments that several commands take, and checks of what they need."""

import argparse
import dataclasses
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import deadline
from nova_uniserver.exception import BadInput
from nova_uniserver.sources.base import SourceError

if TYPE_CHECKING:
    from oslo_config import cfg

    from nova_uniserver.conf.sources import SourceSettings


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
    return deadline.duration("--for", text, most="30d")


def add_sources(parser: Any) -> Any:
    """Add the options that choose this machine's sources, and return the parser."""
    add_config_files(parser, "none, and every source that this machine offers is read")
    parser.add_argument(
        "--sysfs-root",
        metavar="DIR",
        type=Path,
        help="where sysfs is mounted (default: /sys)",
    )
    parser.add_argument(
        "--rasdaemon-db",
        metavar="PATH",
        type=Path,
        help="read this database of rasdaemon, and report it if that fails",
    )
    parser.add_argument(
        "--smart",
        action="store_true",
        help="read the disks, and report it if that fails",
    )
    return parser


def load_sources(
    given: argparse.Namespace,
) -> tuple["cfg.ConfigOpts", "SourceSettings"]:
    """Return the configuration, and the sources' settings with the options applied."""
    from nova_uniserver import conf

    options = conf.load(given.config_file)
    settings = conf.sources.settings(options)
    if given.sysfs_root and not given.sysfs_root.is_dir():
        raise SourceError(f"blind: {given.sysfs_root} is not a directory")
    named = ["rasdaemon"] * bool(given.rasdaemon_db) + ["smart"] * given.smart
    return options, dataclasses.replace(
        settings,
        enabled=tuple(dict.fromkeys([*settings.enabled, *named])),
        sysfs_root=given.sysfs_root or settings.sysfs_root,
        rasdaemon_db=given.rasdaemon_db or settings.rasdaemon_db,
    )


def require(user: str, extra: str, *modules: str) -> None:
    """Raise BadInput, naming the extra to install, if a module is missing."""
    if missing := [each for each in modules if not importlib.util.find_spec(each)]:
        remedy = f"pip install 'nova-uniserver[{extra}]'"
        raise BadInput(f"{user} needs the package {', '.join(missing)}: {remedy}")
