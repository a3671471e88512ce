"""nova-uniserver maintenance roll"""

import argparse
import contextlib
import shlex
import shutil
from typing import TYPE_CHECKING, Any

from nova_uniserver import clock
from nova_uniserver.cli import deadline, fleet, output
from nova_uniserver.exception import BadInput, check_known
from nova_uniserver.reporting.text import printable

if TYPE_CHECKING:
    from nova_uniserver.cloud.compute import ComputeApi
    from nova_uniserver.cloud.marks.rolls import Aggregate

COLUMNS = ("host", "result", "finished", "seconds", "code", "reason")


class MaintenanceRoll(fleet.OverviewCommand, output.Table):
    """Empty each host of an aggregate in turn, run a program, and await its return."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.set_defaults(fit_width=True)
        add = parser.add_argument
        add("--aggregate", required=True, metavar="NAME", help="whose hosts to take")
        add(
            "--exec",
            dest="program",
            required=True,
            metavar="PROGRAM",
            help="runs here with the host's name as its last argument, and reboots "
            "the host; put it in quotes to give it arguments",
        )
        add(
            "--by",
            metavar="TIME",
            help="take as many hosts at once as are needed to end by then, within the "
            "spare room; such as 4h, 06:00 or 'friday 6pm' (default: one at a time)",
        )
        add(
            "--max-hosts",
            type=int,
            metavar="N",
            help="with --by, never take more than N hosts at once",
        )
        add(
            "--no-reboot",
            action="store_true",
            help="do not await a reboot: the program's work is over when it exits",
        )
        add(
            "--timeout",
            default="1h",
            metavar="TIME",
            help="for each stage of a host: emptying, program, reboot and return "
            "(default: %(default)s)",
        )
        add(
            "--skip",
            action="append",
            default=[],
            metavar="HOST",
            help="leave this host as it is; may be repeated",
        )
        add(
            "--restart",
            action="store_true",
            help="do not resume: take the hosts that are done again",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.policy.recovery.roll import Settings
        from nova_uniserver.status.roll.runner import Request, Roll

        given, by = parsed_args, None
        program = _command(given.program)
        timeout = deadline.duration("--timeout", given.timeout)
        if given.by is not None:
            by = deadline.moment("--by", given.by, clock.now())
        if given.max_hosts is not None and (given.max_hosts < 1 or not by):
            raise BadInput("--max-hosts: needs --by, and must be at least 1")
        api = self.connect(given)
        aggregate = _aggregate(api, given.aggregate)
        for host in given.skip:
            check_known(host, aggregate.hosts, "the aggregate has no host")
        request = Request(
            aggregate,
            program,
            Settings(timeout, reboots=not given.no_reboot),
            by,
            given.max_hosts,
            given.skip,
            given.restart,
            given.config_file,
        )
        roll = Roll(api, request, self._say)
        try:
            roll.run()
            self.status = int(any(each.reason for each in roll.results()))
        except KeyboardInterrupt:
            self._say("interrupted; a program that has begun goes on")
            self.status = 130
        if self.status:
            self._say("to resume, run the same command again")
        return COLUMNS, [
            (
                each.host,
                each.result,
                output.moment(each.finished),
                each.seconds,
                *(each.reason or (None, None)),
            )
            for each in roll.results()
        ]

    def _say(self, text: str) -> None:
        # The terminal may be gone.
        with contextlib.suppress(OSError):
            print(printable(text), file=self.app.stderr, flush=True)


def _command(text: str) -> list[str]:
    """Return the words of --exec. A program's path may have spaces without quotes."""
    try:
        words = [text] if shutil.which(text) else shlex.split(text)
    except ValueError as error:
        raise BadInput(f"--exec: {error}") from None
    if not words or not shutil.which(words[0]):
        name = words[0] if words else text
        raise BadInput(
            f"--exec: {name!r} is no executable file, by its path or in PATH"
        )
    return words


def _aggregate(api: "ComputeApi", name: str) -> "Aggregate":
    from nova_uniserver.cloud.marks.rolls import RollStore

    known = {each.name: each for each in RollStore(api).read().aggregates}
    check_known(name, known, "there is no aggregate")
    if not known[name].hosts:
        raise BadInput(f"the aggregate {name!r} has no hosts")
    return known[name]
