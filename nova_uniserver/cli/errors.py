"""nova-uniserver errors: the totals that this machine's sources hold now."""

import argparse
import dataclasses
import logging
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cli import arguments, output
from nova_uniserver.policy.errors import Component
from nova_uniserver.reporting.text import printable
from nova_uniserver.sources.base import Incomplete, NothingToRead, SourceError

LOG = logging.getLogger(__name__)

COLUMNS = ("source", "component", "severity", "count", "part")


class Errors(output.Table):
    """Show the hardware errors that this machine has counted."""

    def get_parser(self, prog_name: str) -> Any:
        return arguments.add_sources(super().get_parser(prog_name))

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.sources import reader

        _, settings = arguments.load_sources(parsed_args)
        if not settings.reads_this_machine:
            # This machine's processes say nothing about a copy of another's files.
            settings = dataclasses.replace(settings, rasdaemon_process="")
        sources = reader.linux_sources(settings)
        rows, failures = reader.totals(sources)
        absent, broken, notes = list[str](), list[str](), list[str]()
        for source in sources:
            if isinstance(error := failures.get(source.name), Incomplete):
                broken += [f"{source.name}: {cause}" for cause in error.causes]
            elif error:
                optional = getattr(source, "optional", False)
                lacking = optional and isinstance(error, NothingToRead)
                (absent if lacking else broken).append(f"{source.name}: {error}")
                continue
            conditions = getattr(source, "conditions", ())
            notes += [f"{source.name}: {c.part}: {c.detail}" for c in conditions]
            notes += [f"{source.name}: {w}" for w in getattr(source, "warnings", ())]
        if not rows:
            causes = broken or absent or ["no source is enabled"]
            raise SourceError(printable(f"blind: {'; '.join(causes)}"))
        # Zeros mean nothing if the counters cannot move. Only a poll tells that.
        for_memory = [
            each
            for each in sources
            if Component.MEMORY in getattr(each, "components", Component)
        ]
        poll = reader.Reader(
            for_memory, {}, rebooted=False, timeout=settings.timeout
        ).read(clock.now(), wait_for_all=True)
        if poll.blind:
            # Whoever asks about the disks gets an answer on a machine without ECC.
            causes = notes if parsed_args.smart else broken
            causes.append(f"blind: {poll.unwatched[Component.MEMORY]}")
        reported = broken + notes
        notes += [f for f in poll.faults if not any(f in each for each in reported)]
        for cause in broken + notes:
            LOG.warning("%s", printable(cause))
        self.status = int(bool(broken))
        return COLUMNS, [
            (name, each.component.value, each.severity.value, each.count, each.part)
            for name, each in rows
        ]
