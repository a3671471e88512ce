"""The options with which a command chooses this machine's sources of errors."""

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import arguments
from nova_uniserver.sources.base import SourceError

if TYPE_CHECKING:
    from oslo_config import cfg

    from nova_uniserver.conf.sources import SourceSettings


def add(parser: Any) -> Any:
    """Add the options to a command's parser, and return the parser."""
    arguments.add_config_files(
        parser, "none, and every source that this machine offers is read"
    )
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


def load(given: argparse.Namespace) -> tuple["cfg.ConfigOpts", "SourceSettings"]:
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
