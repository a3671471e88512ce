"""nova-uniserver status"""

import argparse
import collections
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import fleet, output
from nova_uniserver.policy.names import some
from nova_uniserver.reporting.text import printable

if TYPE_CHECKING:
    from nova_uniserver.status.summary import FleetSummary, Pause

# With its frame, the table then has at most 100 columns and 30 lines.
_WIDTH, _LINES, _NAMED = 80, 4, 3


class Status(fleet.OverviewCommand, output.Card):
    """Show on one screen whether recovery works, and what needs attention."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--quick",
            action="store_true",
            help="do not check which hosts could be recovered, which reads all servers",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        from nova_uniserver.status import summary

        found = summary.read(self.overview(parsed_args), plans=not parsed_args.quick)
        table = parsed_args.formatter == "table"
        return output.fields(screen(found) if table else _in_full(found))


def screen(found: "FleetSummary") -> dict[str, Any]:
    """Return the fields as a few short lines each, for a fleet of any size."""
    trouble = [_count(kind, names) for kind, names in found.trouble.items()]
    evicted = "unknown" if found.servers_evicted is None else found.servers_evicted
    recovery = printable(f"{found.recovery.state}: {found.recovery.text}")
    hopeless = collections.defaultdict(list)
    for host, why in (found.unrecoverable or {}).items():
        hopeless[why.text].append(host)
    causes = sorted(hopeless.items(), key=lambda each: -len(each[1]))
    lines = [
        line
        for why, names in causes
        for line in (_count("hosts" if names[1:] else "host", names), f"  {why}")
    ]
    reasons = {each for each in found.maintenance.values() if each}
    fields = {
        "recovery": textwrap.wrap(recovery, _WIDTH, max_lines=3),
        "hosts": found.hosts,
        "in_trouble": _few(trouble),
        "servers": f"{found.servers_down} down, {found.servers_to_drain} to drain, "
        f"{evicted} evicted",
        "paused": _few(list(map(_pause, found.pauses))),
        "maintenance": _few(
            [_count("hosts", list(found.maintenance)), *sorted(reasons)[:1]]
            if len(found.maintenance) > _LINES
            else [f"{h}: {why}" if why else h for h, why in found.maintenance.items()]
        ),
        "unrecoverable": "not checked",
    }
    if found.unrecoverable is not None:
        rest = sum(len(names) for _, names in causes[2:])
        more = [f"and {rest} more, for other reasons"] if rest else []
        fields["unrecoverable"] = _cut([*lines[:4], *more]) or "none"
    if found.unchecked:
        fields["unchecked"] = _few(found.unchecked)
    return fields


def _in_full(found: "FleetSummary") -> dict[str, Any]:
    recovery, hopeless = found.recovery, found.unrecoverable
    return {
        "recovery": {
            "state": recovery.state.value,
            "text": recovery.text,
            "host": recovery.host,
            "reported": output.moment(recovery.reported),
        },
        "hosts": found.hosts,
        "in_trouble": {kind.value: names for kind, names in found.trouble.items()},
        "servers": {
            "down": found.servers_down,
            "to_drain": found.servers_to_drain,
            "evicted": found.servers_evicted,
        },
        "paused": [
            each._asdict()
            | {"host": each.host or None, "until": output.moment(each.until)}
            for each in found.pauses
        ],
        "maintenance": dict(found.maintenance),
        "unrecoverable": hopeless
        and {h: {"code": why.code, "reason": why.text} for h, why in hopeless.items()},
        "unchecked": list(found.unchecked),
    }


def _count(what: str, names: Sequence[str]) -> str:
    return f"{len(names)} {what}: {some(names, _NAMED)}"


def _pause(pause: "Pause") -> str:
    line = f"{pause.host or 'the fleet'} until {output.moment(pause.until)}"
    line += f" by {pause.author}" if pause.author else ""
    return f"{line}: {pause.reason}" if pause.reason else line


def _few(lines: Sequence[str]) -> list[str] | str:
    if len(lines) > _LINES:
        lines = [*lines[: _LINES - 1], f"and {len(lines) - _LINES + 1} more lines"]
    return _cut(lines) or "none"


def _cut(lines: Iterable[str]) -> list[str]:
    escaped = map(printable, lines)
    return [e if len(e) <= _WIDTH else f"{e[: _WIDTH - 3]}..." for e in escaped]
