"""Base classes for commands' results. They escape names that others have chosen."""

import argparse
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cliff import lister, show

from nova_uniserver.reporting.text import printable

Rows = tuple[Sequence[str], Sequence[Sequence[Any]]]
Fields = tuple[Sequence[str], Sequence[Any]]


class Table(lister.Lister):
    #: What the program exits with, once the rows are printed.
    status = 0

    def run(self, parsed_args: argparse.Namespace) -> int:
        return super().run(parsed_args) or self.status

    def produce_output(
        self,
        parsed_args: argparse.Namespace,
        column_names: Sequence[str],
        data: Iterable[Sequence[Any]],
    ) -> int:
        rows = [[_cell(each, parsed_args.formatter) for each in row] for row in data]
        return super().produce_output(parsed_args, column_names, rows)


class Card(show.ShowOne):
    #: What the program exits with, once the fields are printed.
    status = 0

    def run(self, parsed_args: argparse.Namespace) -> int:
        return super().run(parsed_args) or self.status

    def produce_output(
        self,
        parsed_args: argparse.Namespace,
        column_names: Sequence[str],
        data: Sequence[Any],
    ) -> int:
        cells = [_cell(each, parsed_args.formatter) for each in data]
        return super().produce_output(parsed_args, column_names, cells)


def fields(values: Mapping[str, Any]) -> Fields:
    return list(values), list(values.values())


def moment(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _cell(value: Any, form: str) -> Any:
    if form in ("json", "yaml") or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        value = [f"{key}: {item}" for key, item in value.items()]
    if isinstance(value, list):
        lines = form == "table" and any(isinstance(each, str) for each in value)
        text = ("\n" if lines else ", ").join(printable(str(each)) for each in value)
    else:
        text = printable("" if value is None else str(value))
    if form == "csv" and text.lstrip().startswith(("=", "+", "-", "@")):
        # A spreadsheet would run it as a formula.
        return f"'{text}"
    # cliff puts a value for the shell in double quotes, and escapes only those.
    return re.sub(r"([\\$`])", r"\\\1", text) if form == "shell" else text
