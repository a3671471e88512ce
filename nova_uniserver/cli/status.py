"""nova-uniserver status"""

import argparse
import collections
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import fleet, output
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.names import some
from nova_uniserver.reporting.text import printable

if TYPE_CHECKING:
    from nova_uniserver.status.pauses import Pause
    from nova_uniserver.status.summary import FleetSummary

# With its frame, the table then has at most 100 columns and 24 lines.
_WIDTH, _KINDS, _NAMED = 80, 4, 3
_OF_HOSTS = ("hosts", "in_trouble", "servers")


class Status(fleet.OverviewCommand, output.Card):
    """Show on one screen whether recovery works, and what needs attention.

    Exits 1 unless the recovery service reports that it works, and Nova lists the hosts.
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--quick",
            action="store_true",
            help="do not check which hosts could be recovered, which reads all servers",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        from nova_uniserver.cloud.marks.aggregate import MarkStore
        from nova_uniserver.status import summary

        show = _screen if parsed_args.formatter == "table" else _in_full
        try:
            overview = self.overview(parsed_args)
            found = summary.read(overview, plans=not parsed_args.quick)
        except (Refused, Unreachable) as error:
            # While a cell is lost, Nova lists the marks but no hosts.
            marks = MarkStore(self.connect(parsed_args)).read()
            fields, self.status = show(summary.of_marks(marks, error)), 1
            unknown = "unknown" if show is _screen else None
            return output.fields(fields | dict.fromkeys(_OF_HOSTS, unknown))
        self.status = int(not found.recovery.works)
        return output.fields(show(found))


def _screen(found: "FleetSummary") -> dict[str, Any]:
    """Return the fields as a few short lines each, for a fleet of any size."""
    evicted = "unknown" if found.servers_evicted is None else found.servers_evicted
    recovery = printable(f"{found.recovery.state}: {found.recovery.text}")
    maintenance = [f"{h}: {why}" if why else h for h, why in found.maintenance.items()]
    if maintenance[2:]:
        maintenance = [_count("hosts", list(found.maintenance))]
    fields = {
        "recovery": textwrap.wrap(recovery, _WIDTH, max_lines=2),
        "hosts": found.hosts,
        "in_trouble": _cut(_trouble(found)),
        "servers": f"{found.servers_down} down, {found.servers_to_drain} to drain, "
        f"{evicted} evicted",
        "paused": _cut(_few(list(map(_pause, found.pauses)), 3)),
        "maintenance": _cut(maintenance),
        "unrecoverable": _cut(_unrecoverable(found)),
    }
    if found.parked:
        stages = collections.Counter(found.parked.values())
        counts = ", ".join(f"{n} {stage}" for stage, n in sorted(stages.items()))
        fields["parked"] = _cut([f"{counts}: {some(list(found.parked), _NAMED)}"])
    if found.unchecked:
        fields["unchecked"] = _cut(_few(found.unchecked, 2))
    return fields


def _trouble(found: "FleetSummary") -> list[str]:
    """Return the hosts with the worst kinds of trouble, and count the others."""
    kinds = list(found.trouble.items())
    named = kinds if len(kinds) <= _KINDS else kinds[:2]
    rest = [f"{len(names)} {kind}" for kind, names in kinds[len(named) :]]
    counted = (", ".join(rest[n : n + _KINDS]) for n in range(0, len(rest), _KINDS))
    return [*(_count(kind, names) for kind, names in named), *counted]


def _unrecoverable(found: "FleetSummary") -> list[str]:
    """Return the hosts under their two most frequent causes."""
    if found.unrecoverable is None:
        return ["not checked"]
    by_cause = collections.defaultdict(list)
    for host, why in found.unrecoverable.items():
        by_cause[why.text].append(host)
    causes, lines = sorted(by_cause.items(), key=lambda each: -len(each[1])), []
    for text, names in causes[:2]:
        lines += [_count("hosts" if names[1:] else "host", names), f"  {text}"]
    if rest := sum(len(names) for _, names in causes[2:]):
        lines.append(f"and {rest} more, for other reasons")
    return lines


def _in_full(found: "FleetSummary") -> dict[str, Any]:
    recovery, hosts = found.recovery, found.unrecoverable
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
        "parked": dict(found.parked),
        "unrecoverable": hosts
        and {h: {"code": why.code, "reason": why.text} for h, why in hosts.items()},
        "unchecked": list(found.unchecked),
    }


def _count(what: str, names: Sequence[str]) -> str:
    return f"{len(names)} {what}: {some(names, _NAMED)}"


def _pause(pause: "Pause") -> str:
    line = f"{pause.host or 'the fleet'} until {output.moment(pause.until)}"
    line += f" by {pause.author}" if pause.author else ""
    return f"{line}: {pause.reason}" if pause.reason else line


def _few(lines: Sequence[str], most: int) -> Sequence[str]:
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], f"and {len(lines) - most + 1} more"]


def _cut(lines: Iterable[str]) -> list[str]:
    escaped = list(map(printable, lines)) or ["none"]
    return [e if len(e) <= _WIDTH else f"{e[: _WIDTH - 3]}..." for e in escaped]
