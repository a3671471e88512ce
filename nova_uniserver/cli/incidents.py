"""nova-uniserver incident list and show"""

import argparse
import ast
import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import fleet, output
from nova_uniserver.reporting.text import printable

if TYPE_CHECKING:
    from nova_uniserver.status.incidents import IncidentReport

_LIST = (
    *("id", "host", "failure", "drill", "status", "began", "recovered"),
    *("affected", "still_down", "longest_downtime"),
)
_TIMES = ("began", "recovered", "ended", "time", "down", "back")
_DURATIONS = ("longest_downtime", "downtime", "longest", "total")
# The columns of each table in the report for people.
_TABLES = {
    "timeline": ("time", "precision", "text"),
    "servers": ("id", "name", "project", "role", "outcome", "downtime"),
    "projects": ("project", "servers", "evicted", "still_down", "longest", "total"),
}
# A sentence of the timeline that begins with a server's name, as repr() quotes it.
_NAMED = re.compile(r"""Server ((['"])(?:\\.|(?!\2)[^\\])*\2)(.*)""")
_NOTE = (
    'Times are in UTC. "or earlier" and "or later" mark bounds. Downtime ends when\n'
    "the guest is started, so it does not include the guest's own boot."
)


class IncidentList(fleet.FleetCommand, output.Table):
    """List the recent failures of hosts, newest first."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("--host", metavar="HOST", help="list only this host's")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status import incidents

        api, host = self.connect(parsed_args), parsed_args.host
        found = incidents.incidents(api, host)
        if host is not None and not found:
            fleet.services(api, [host])
        return _LIST, [[row[name] for name in _LIST] for row in map(_summary, found)]


class IncidentShow(fleet.FleetCommand, output.Card):
    """Show an incident's timeline, each server's downtime and the projects affected."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "incident", metavar="ID", help="an ID, or a host's name for its latest"
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        from nova_uniserver.status import incidents

        found = incidents.incident(self.connect(parsed_args), parsed_args.incident)
        tables = {
            name: [_readable(row._asdict()) for row in getattr(found, name)]
            for name in _TABLES
        }
        return output.fields(_summary(found) | tables)

    def produce_output(
        self,
        parsed_args: argparse.Namespace,
        column_names: Sequence[str],
        data: Sequence[Any],
    ) -> int:
        if parsed_args.formatter != "table":
            return super().produce_output(parsed_args, column_names, data)
        # Tables within a table's cells could not be pasted into a document.
        fields = dict(zip(column_names, data, strict=True))
        chosen = {k: v for k, v in fields.items() if k in (parsed_args.columns or [k])}
        if not chosen:
            return super().produce_output(parsed_args, column_names, data)
        self.app.stdout.write(_markdown(chosen))
        return 0


def _summary(found: "IncidentReport") -> dict[str, Any]:
    fields = {
        "id": found.id,
        "host": found.host,
        "failure": ", ".join(found.failures),
        "drill": found.drill,
        "status": found.status,
        "part": found.part,
        "began": found.began,
        "recovered": found.recovered,
        "ended": found.ended,
        "affected": found.affected,
        "still_down": found.still_down,
        "longest_downtime": found.longest_downtime,
        "truncated": found.truncated,
    }
    return _readable(fields)


def _readable(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields with times as text, and durations rounded up to seconds."""

    def readable(name: str, value: Any) -> Any:
        if name in _TIMES:
            return output.moment(value)
        if name in _DURATIONS and value is not None:
            return math.ceil(value)
        # YAML would tag an enum with its class.
        return str(value) if isinstance(value, str) else value

    return {name: readable(name, value) for name, value in fields.items()}


def _markdown(fields: Mapping[str, Any]) -> str:
    """Return the report as Markdown that is also readable in a terminal."""
    facts = [
        [name, _escaped(_duration(value) if name in _DURATIONS else value)]
        for name, value in fields.items()
        if name not in _TABLES and (value or name != "truncated")
    ]
    sections = [_table(("field", "value"), facts)] if facts else []
    if "id" in fields:
        title = "Drill" if fields.get("drill") else "Incident"
        sections.insert(0, f"# {title} {_escaped(fields['id'])}")
    for name, columns in _TABLES.items():
        rows = [[_cell(row, c) for c in columns] for row in fields.get(name, ())]
        sections += [f"## {name.title()}", _table(columns, rows)] if rows else []
    return "\n\n".join([*sections, _NOTE]) + "\n"


def _cell(row: Mapping[str, Any], column: str) -> str:
    value = row[column]
    if column in _DURATIONS:
        return _escaped(_duration(value, row["precision"]))
    if column == "text" and (named := _NAMED.fullmatch(value)):
        return f"Server {_code(ast.literal_eval(named[1]))}{_escaped(named[3])}"
    return _code(value) if column == "name" else _escaped(value)


def _duration(seconds: int | None, precision: str = "") -> str | None:
    if not seconds:
        return None
    minutes, rest = divmod(seconds, 60)
    units = zip((*divmod(minutes, 60), rest), ("h", "min", "s"), strict=True)
    return " ".join([precision, *(f"{n} {unit}" for n, unit in units if n)]).strip()


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [columns, *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join(f"| {line} |" for line in lines)


def _code(name: str) -> str:
    """Return a tenant's text as a code span, in which nothing is a link or mention."""
    text = printable(name).replace("|", "\\|")
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    # Markdown drops one space at each end, if both ends have one.
    space = " " if text.strip() and text != text.strip("` ") else ""
    return text and f"{ticks}{space}{text}{space}{ticks}"


def _escaped(value: Any) -> str:
    """Return the value as text that makes no cell or tag."""
    text = "" if value is None else printable(str(value))
    return "".join(f"\\{each}" if each in "\\|<[`*" else each for each in text)
