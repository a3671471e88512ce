"""nova-uniserver errors: the totals that this machine's sources hold now."""

import argparse
import logging
from typing import Any

from nova_uniserver.cli import output, source_options
from nova_uniserver.reporting.text import printable
from nova_uniserver.sources import echoes
from nova_uniserver.sources.base import NothingToRead, SourceError

LOG = logging.getLogger(__name__)

COLUMNS = ("source", "component", "severity", "count", "part")


class Errors(output.Table):
    """Show the hardware errors that this machine has counted."""

    def get_parser(self, prog_name: str) -> Any:
        return source_options.add(super().get_parser(prog_name))

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.sources import reader

        _, settings = source_options.load(parsed_args)
        named = set(settings.enabled) & set(settings.names)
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
