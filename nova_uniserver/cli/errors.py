"""nova-uniserver errors: the totals that this machine's sources hold now."""

import argparse
import dataclasses
import logging
from pathlib import Path
from typing import Any

from nova_uniserver.cli import arguments, output
from nova_uniserver.reporting.text import printable
from nova_uniserver.sources import echoes
from nova_uniserver.sources.base import NothingToRead, SourceError

LOG = logging.getLogger(__name__)

COLUMNS = ("source", "component", "severity", "count", "part")


class Errors(output.Table):
    """Show the hardware errors that this machine has counted."""

    def get_parser(self, prog_name: str) -> Any:
        parser = arguments.add_config_files(
            super().get_parser(prog_name), "none, and edac and aer are read"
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
            help="read this database of rasdaemon too",
        )
        parser.add_argument(
            "--smart", action="store_true", help="ask the disks too, which takes longer"
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.sources import reader

        settings, named = _settings(parsed_args)
        shared, rows, absent, broken = {}, [], list[str](), list[str]()
        for source in reader.linux_sources(settings):
            try:
                totals = source.totals()
            except SourceError as error:
                optional = isinstance(error, NothingToRead) and source.name not in named
                (absent if optional else broken).append(f"{source.name}: {error}")
                continue
            if getattr(source, "overlaps", False):
                shared[source.name] = totals
            else:
                rows += [(source.name, each) for each in totals]
        rows = echoes.fullest(shared) + rows
        if not rows:
            raise SourceError(printable(f"blind: {'; '.join(broken or absent)}"))
        # PCIe's counters must not hide that nothing watches the memory.
        unwatched = not (named or "edac" in shared)
        for cause in broken + (absent if unwatched else []):
            LOG.warning("%s", printable(cause))
        self.status = int(bool(broken))
        return COLUMNS, [
            (name, each.component.value, each.severity.value, each.count, each.part)
            for name, each in rows
        ]


def _settings(given: argparse.Namespace) -> tuple[Any, list[str]]:
    """And the sources that have been asked for by name."""
    from nova_uniserver import conf

    settings = conf.sources.settings(conf.load(given.config_file))
    if given.sysfs_root and not given.sysfs_root.is_dir():
        raise SourceError(f"blind: {given.sysfs_root} is not a directory")
    named = list(settings.enabled) if given.config_file else []
    named += ["rasdaemon"] * bool(given.rasdaemon_db) + ["smart"] * given.smart
    usual = [] if given.config_file else ["edac", "aer"]
    return dataclasses.replace(
        settings,
        enabled=tuple(dict.fromkeys(usual + named)),
        sysfs_root=given.sysfs_root or settings.sysfs_root,
        rasdaemon_db=given.rasdaemon_db or settings.rasdaemon_db,
    ), named
