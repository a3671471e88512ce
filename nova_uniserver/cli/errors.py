"""nova-uniserver errors: the totals that this machine's sources hold now."""

import argparse
import logging
from typing import Any

from nova_uniserver.cli import output, source_options
from nova_uniserver.reporting.text import printable
from nova_uniserver.sources import echoes
from nova_uniserver.sources.base import Incomplete, NothingToRead, SourceError

LOG = logging.getLogger(__name__)

COLUMNS = ("source", "component", "severity", "count", "part")


class Errors(output.Table):
    """Show the hardware errors that this machine has counted."""

    def get_parser(self, prog_name: str) -> Any:
        return source_options.add(super().get_parser(prog_name))

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.sources import reader

        _, settings = source_options.load(parsed_args)
        shared, rows, notes = {}, [], list[str]()
        absent, broken = list[str](), list[str]()
        for source in reader.linux_sources(settings):
            try:
                totals = source.totals()
            except Incomplete as error:
                totals = error.totals
                broken += [f"{source.name}: {cause}" for cause in error.causes]
            except SourceError as error:
                optional = getattr(source, "optional", False)
                lacking = optional and isinstance(error, NothingToRead)
                (absent if lacking else broken).append(f"{source.name}: {error}")
                continue
            conditions = getattr(source, "conditions", ())
            notes += [f"{source.name}: {c.part}: {c.detail}" for c in conditions]
            if getattr(source, "overlaps", False):
                shared[source.name] = totals
            else:
                rows += [(source.name, each) for each in totals]
        rows = echoes.fullest(shared) + rows
        if not rows:
            causes = broken or absent or ["no source is enabled"]
            raise SourceError(printable(f"blind: {'; '.join(causes)}"))
        # PCIe's counters must not hide that nothing watches the memory.
        if "rasdaemon" not in shared:
            notes += [each for each in absent if each.startswith("edac:")]
        for cause in broken + notes:
            LOG.warning("%s", printable(cause))
        self.status = int(bool(broken))
        return COLUMNS, [
            (name, each.component.value, each.severity.value, each.count, each.part)
            for name, each in rows
        ]
