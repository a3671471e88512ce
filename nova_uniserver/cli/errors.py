"""nova-uniserver errors: the totals that this machine's sources hold now."""

import argparse
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cliff import lister

from nova_uniserver import conf
from nova_uniserver.conf import sources
from nova_uniserver.sources import reader
from nova_uniserver.sources.base import NothingToRead, SourceError

LOG = logging.getLogger(__name__)

COLUMNS = ("source", "component", "severity", "count")


class Errors(lister.Lister):
    """Show the hardware errors that this machine has counted."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--sysfs-root",
            metavar="DIR",
            type=Path,
            default=Path("/sys"),
            help="where sysfs is mounted (default: /sys)",
        )
        return parser

    def take_action(
        self, parsed_args: argparse.Namespace
    ) -> tuple[Sequence[str], list[tuple[str, str, str, int]]]:
        root = parsed_args.sysfs_root
        if not root.is_dir():
            raise SourceError(f"blind: {root} is not a directory")
        settings = dataclasses.replace(sources.settings(conf.load()), sysfs_root=root)
        enabled = reader.linux_sources(settings)
        rows, absent = [], []
        for source in enabled:
            try:
                rows += [
                    (source.name, each.component.value, each.severity.value, each.count)
                    for each in source.totals()
                ]
            except NothingToRead as error:
                absent.append(f"{source.name}: {error}")
        if len(absent) == len(enabled):
            raise SourceError(f"blind: {'; '.join(absent)}")
        for cause in absent:
            LOG.warning("%s", cause)
        return COLUMNS, rows
