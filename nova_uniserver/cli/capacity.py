"""nova-uniserver capacity"""

import argparse
import textwrap
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import fleet, output
from nova_uniserver.exception import BadInput

if TYPE_CHECKING:
    from nova_uniserver.status.capacity import Coverage

_COLUMNS = (
    *("loss", "required", "survives", "cases", "checked", "failing", "worst"),
    *("servers_down", "evicted", "missing", "notes"),
)
_LONGEST_PLANNING, _NOTE_WIDTH = 3600, 36


class Capacity(fleet.OverviewCommand, output.Table):
    """Show whether the high-priority servers survive the loss of hosts or of a rack.

    Changes nothing. Exits 1 unless each loss that the options require is survived.
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--hosts",
            type=int,
            metavar="N",
            help="also check the loss of any N hosts at once",
        )
        parser.add_argument(
            "--time-limit",
            type=float,
            metavar="SECONDS",
            help="for planning each kind of loss; what is left is reported as "
            "unchecked (default: 10)",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.conf.capacity import MOST_HOSTS
        from nova_uniserver.policy.recovery.capacity import Verdict
        from nova_uniserver.status.capacity import TIME_LIMIT, CapacityReader

        hosts, limit = parsed_args.hosts, parsed_args.time_limit
        if hosts is not None and not 1 <= hosts <= MOST_HOSTS:
            raise BadInput(f"--hosts: {hosts} is not between 1 and {MOST_HOSTS}")
        if limit is not None and not 0 < limit <= _LONGEST_PLANNING:
            raise BadInput(
                f"--time-limit: must be above 0, and at most {_LONGEST_PLANNING}"
            )
        reader = CapacityReader(self.overview(parsed_args), limit or TIME_LIMIT)
        found = reader.coverage(hosts)
        self.status = int(any(c.required and c.verdict != Verdict.YES for c in found))
        return _COLUMNS, [_row(each, parsed_args.formatter) for each in found]


def _row(coverage: "Coverage", form: str) -> tuple[Any, ...]:
    survey = coverage.survey
    causes = dict.fromkeys(f"down: {each}" for each in survey.down.values())
    notes = [*causes, *coverage.notes]
    if form == "table":
        wrap = textwrap.TextWrapper(_NOTE_WIDTH, subsequent_indent="  ").wrap
        notes = [line for each in notes for line in wrap(each)]
    return (
        coverage.loss,
        coverage.required,
        coverage.verdict.value,
        survey.cases,
        survey.checked,
        len(survey.failing),
        survey.worst,
        len(survey.down),
        {f"priority {each}": count for each, count in survey.evicted.items()},
        survey.missing,
        notes,
    )
