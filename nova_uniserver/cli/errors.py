"""nova-uniserver errors: the totals that this machine's sources hold now."""

import argparse
import dataclasses
import logging
import time
from typing import Any

from nova_uniserver.cli import output, source_options
from nova_uniserver.policy.errors import Component
from nova_uniserver.reporting.text import printable
from nova_uniserver.sources import deduplication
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
        if not settings.reads_this_machine:
            # This machine's processes say nothing about a copy of another's files.
            settings = dataclasses.replace(settings, rasdaemon_process="")
        shared, rows, notes = {}, [], list[str]()
        absent, broken = list[str](), list[str]()
        sources = reader.linux_sources(settings)
        for source in sources:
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
            notes += [f"{source.name}: {w}" for w in getattr(source, "warnings", ())]
            if getattr(source, "overlaps", False):
                shared[source.name] = totals
            else:
                rows += [(source.name, each) for each in totals]
        rows = deduplication.fullest(shared) + rows
        if not rows:
            causes = broken or absent or ["no source is enabled"]
            raise SourceError(printable(f"blind: {'; '.join(causes)}"))
        # Zeros mean nothing if the counters cannot move. The service's reader knows.
        for_memory = [
            each
            for each in sources
            if Component.MEMORY in getattr(each, "components", Component)
        ]
        sight = reader.Reader(
            for_memory, {}, rebooted=False, timeout=settings.timeout
        ).read(time.time(), wait_for_all=True)
        if sight.blind:
            # Whoever asks about the disks gets an answer on a machine without ECC.
            causes = notes if parsed_args.smart else broken
            causes.append(f"blind: {sight.unwatched[Component.MEMORY]}")
        said = broken + notes
        notes += [f for f in sight.faults if not any(f in each for each in said)]
        for cause in broken + notes:
            LOG.warning("%s", printable(cause))
        self.status = int(bool(broken))
        return COLUMNS, [
            (name, each.component.value, each.severity.value, each.count, each.part)
            for name, each in rows
        ]
