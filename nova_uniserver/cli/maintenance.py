"""nova-uniserver maintenance start, end and list"""

import argparse
import collections
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nova_uniserver import clock
from nova_uniserver.cli import fleet, output
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.reporting.text import printable

if TYPE_CHECKING:
    from nova_uniserver.cloud.compute import ComputeApi
    from nova_uniserver.cloud.marks.aggregate import Marks
    from nova_uniserver.status.maintenance import HostMaintenance, Progress

COLUMNS = (
    *("host", "stage", "since", "reason", "author", "evict"),
    *("moved", "remaining", "stranded"),
)
#: The least seconds between two polls.
INTERVAL = 2.0
#: The seconds for which --wait outlasts an outage of an API or of the recovery service.
PATIENCE = 120.0
# A poll takes at most this share of the time.
_BUSY_SHARE = 0.25


class _MaintenanceCommand(fleet.OverviewCommand, output.Table):
    def say(self, text: str) -> None:
        print(printable(text), file=self.app.stderr, flush=True)

    def warn_of_reboots(self, api: "ComputeApi", hosts: Sequence[str]) -> None:
        from nova_uniserver.status.maintenance import pending_reboots

        for host in pending_reboots(api, hosts):
            self.say(
                f"{host}: a roll has started its program, which may still reboot the "
                "host; stop the program and cancel its reboot"
            )

    def table(
        self, found: Sequence["HostMaintenance"], parsed_args: argparse.Namespace
    ) -> output.Rows:
        structured = parsed_args.formatter in ("json", "yaml")
        return COLUMNS, [_row(each, structured) for each in found]

    def show(
        self,
        progress: "Progress",
        found: Sequence["HostMaintenance"],
        parsed_args: argparse.Namespace,
    ) -> output.Rows:
        """Return the table, and say so if nobody works on what it shows."""
        if found and (warning := _service_warning(progress.marks)):
            self.say(warning)
        return self.table(found, parsed_args)


class MaintenanceStart(_MaintenanceCommand):
    """Empty hosts for maintenance. They get no new servers until it ends."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("hosts", nargs="+", metavar="HOST")
        parser.add_argument(
            "--reason", default="", metavar="TEXT", help="for other operators"
        )
        parser.add_argument(
            "--evict",
            action="store_true",
            help="let high-priority servers that find no room evict others, as in a "
            "drain",
        )
        mode = parser.add_mutually_exclusive_group()
        mode.add_argument(
            "--wait",
            action="store_true",
            help="show the progress until the hosts are empty; exit 1 if a server "
            "cannot leave",
        )
        mode.add_argument(
            "--dry-run",
            action="store_true",
            help="only show where each server would go; exit 1 if one could not leave",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status import maintenance, maintenance_plan
        from nova_uniserver.status.plans import PlanRow

        overview, evict = self.overview(parsed_args), parsed_args.evict
        if parsed_args.dry_run:
            rows = maintenance_plan.plan(overview, parsed_args.hosts, evict=evict)
            self.status = int(any(r.outcome == maintenance_plan.STRANDED for r in rows))
            return PlanRow._fields, rows
        hosts = maintenance.start(
            overview.api, parsed_args.hosts, parsed_args.reason, evict=evict
        )
        self.warn_of_reboots(overview.api, hosts)
        progress = maintenance.Progress(overview)
        if not parsed_args.wait:
            return self.show(progress, progress.read(hosts, examine=False), parsed_args)
        try:
            found = self._wait(progress, hosts)
        except KeyboardInterrupt:
            self.say("the maintenance goes on; `maintenance end` ends it")
            raise
        self._conclude(hosts, found)
        return self.table(found, parsed_args)

    def _wait(self, progress: "Progress", hosts: list[str]) -> list["HostMaintenance"]:
        """Poll until no host is being emptied, or nobody empties them."""
        from nova_uniserver.status.maintenance import Stage

        said: dict[str, str] = {}
        answered = attended = clock.monotonic()
        while True:
            began = clock.monotonic()
            try:
                found = progress.read(hosts)
            except (Refused, Unreachable) as error:
                lasting = isinstance(error, Refused) and 400 <= error.status < 500
                if lasting or clock.monotonic() - answered > PATIENCE:
                    raise
                news = {"": f"trying again: {error}"}
            else:
                answered = clock.monotonic()
                news = {each.host: _summary(each) for each in found}
                if not (warning := _service_warning(progress.marks)):
                    attended = answered
                elif not said.get("recovery service"):
                    self.say(warning)
                said["recovery service"] = warning
                over = all(each.stage is not Stage.EMPTYING for each in found)
                if over or answered - attended > PATIENCE:
                    return found
            for topic, text in news.items():
                if said.get(topic) != text:
                    said[topic] = text
                    self.say(text)
            time.sleep(max(INTERVAL, (clock.monotonic() - began) / _BUSY_SHARE))

    def _conclude(self, hosts: list[str], found: list["HostMaintenance"]) -> None:
        """Say why each host is not empty, and set the exit status."""
        from nova_uniserver.status.maintenance import Stage

        by_host = {e.host: e for e in found if e.stage is not Stage.RETURNING}
        for host in hosts:
            each = by_host.get(host)
            self.status |= not (each and each.stage is Stage.EMPTY)
            if not each:
                self.say(f"{host}: somebody has ended its maintenance")
                continue
            self.say(_summary(each))
            for row in each.servers:
                server = f"{row.server.name} ({row.server.id})"
                self.say(f"{host}: server {server} has not left: {row.reason}")


class MaintenanceEnd(_MaintenanceCommand):
    """End the maintenance of hosts, so that they take servers again."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("hosts", nargs="+", metavar="HOST")
        parser.add_argument(
            "--return",
            dest="bring_back",
            action="store_true",
            help="bring back the servers that the maintenance has moved away",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status import maintenance

        overview, bring_back = self.overview(parsed_args), parsed_args.bring_back
        # Before the end, since a roll that sees the end gives the turn up.
        self.warn_of_reboots(overview.api, parsed_args.hosts)
        hosts = maintenance.end(overview.api, parsed_args.hosts, bring_back=bring_back)
        for name in hosts:
            if name in overview.hosts and not overview.hosts[name].alive:
                self.say(f"{name} is down, and takes servers once it is back")
        away = dict.fromkeys(hosts, 0)
        if bring_back:
            progress = maintenance.Progress(overview)
            away |= {each.host: each.away for each in progress.read(hosts)}
            if warning := _service_warning(progress.marks):
                self.say(warning)
        return ("ended", "returning"), list(away.items())


class MaintenanceList(_MaintenanceCommand):
    """List the hosts that are in maintenance, or whose servers are returning."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status.maintenance import Progress

        progress = Progress(self.overview(parsed_args))
        return self.show(progress, progress.read(refresh=False), parsed_args)


def _row(each: "HostMaintenance", structured: bool) -> tuple[Any, ...]:
    stranded = [
        {"server": row.server.id, "name": row.server.name, "reason": row.reason}
        for row in each.servers
        if row.status == "stranded"
    ]
    lines = ["{name} ({server}): {reason}".format_map(row) for row in stranded]
    mark = each.mark
    return (
        each.host,
        each.stage.value,
        output.moment(mark.since or None),
        mark.reason,
        mark.author,
        mark.evict,
        each.moved,
        len(each.servers) + each.away,
        stranded if structured else lines,
    )


def _summary(each: "HostMaintenance") -> str:
    counts = collections.Counter(row.status.value for row in each.servers)
    parts = [f"{each.moved} moved", *(f"{n} {status}" for status, n in counts.items())]
    text = f"{each.host}: {each.stage.value}: {', '.join(parts)}"
    waiting = [row for row in each.servers if row.status == "waiting"]
    if waiting and not counts["moving"]:
        text += f"; {waiting[0].server.name} waits, as {waiting[0].reason}"
    return text


def _service_warning(marks: "Marks") -> str:
    """Return a sentence if no recovery service is at work, or else ""."""
    from nova_uniserver.status.summary import RecoveryState, recovery_status

    found = recovery_status(marks)
    if found.state is RecoveryState.SILENT:
        return f"no recovery service is at work, so no server moves: {found.text}"
    if found.state is RecoveryState.UNKNOWN:
        return f"the recovery service may be too old for maintenance: {found.text}"
    return ""
