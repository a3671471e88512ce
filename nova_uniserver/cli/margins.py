"""nova-uniserver margins: finds and validates this host's voltages, without Nova."""

import argparse
import dataclasses
import hashlib
import logging
import os
import re
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import arguments, deadline, output
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.health.margins import EXTENDED_MTTF
from nova_uniserver.policy.power import characterization as policy
from nova_uniserver.policy.power.characterization import Point, Progress

if TYPE_CHECKING:
    from nova_uniserver.compute.margins.procedure import Procedure
    from nova_uniserver.compute.margins.workloads import Workload

LOG = logging.getLogger(__name__)

COLUMNS = ("mhz", "nominal_mv", "extended_mv")
_NOVA_CONF = "/etc/nova/nova.conf"
_MHZ, _MV, _STEP = range(10, 20001), range(100, 2001), range(1, 201)
_MOST_POINTS = 200


class _MarginsCommand(output.Table):
    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--set-command",
            required=True,
            metavar="COMMAND",
            help="sets the frequency and the voltage, which it gets in MHz and mV as "
            "its last two arguments; no shell runs it",
        )
        parser.add_argument(
            "--workload",
            action="append",
            default=[],
            metavar="COMMAND",
            help="a program that checks its own results and exits with 0 if they are "
            "right; may be repeated (default: seven of stress-ng's stressors)",
        )
        parser.add_argument(
            "--progress-file",
            type=Path,
            metavar="PATH",
            help="holds the progress and the results, on a disk that outlasts a crash "
            "(default: [uniserver_margins] progress_file)",
        )
        return arguments.add_config_files(parser)

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver import conf
        from nova_uniserver.compute.margins import guards, procedure, progress_file

        default = [_NOVA_CONF] if os.access(_NOVA_CONF, os.R_OK) else []
        options = conf.load(parsed_args.config_file or default)
        usual = Path(options.uniserver_margins.progress_file)
        path = parsed_args.progress_file or usual
        with guards.guarded() as guard:
            stored = progress_file.load(path)
            try:
                run = procedure.Procedure(
                    self._progress(parsed_args, path, stored),
                    path,
                    _command("--set-command", parsed_args.set_command),
                    _workloads(parsed_args.workload),
                    conf.sources.settings(options),
                    guard,
                )
            except BadInput as error:
                if stored and stored.testing:
                    raise BadInput(
                        f"{error}. The last run died, so the voltage may still be low"
                    ) from None
                raise
            rows = self._run(parsed_args, run)
        if path.resolve() != usual.resolve():
            LOG.info(
                "For the compute service to use the time validated, set "
                "[uniserver_margins] progress_file = %s",
                path.resolve(),
            )
        return rows

    def _progress(
        self, given: argparse.Namespace, path: Path, stored: Progress | None
    ) -> Progress:
        """Return the progress to go on from, or raise BadInput."""
        raise NotImplementedError

    def _run(self, given: argparse.Namespace, run: "Procedure") -> output.Rows:
        raise NotImplementedError


class Characterize(_MarginsCommand):
    """Find the lowest safe voltage at each frequency. This can crash the host."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        _add_point(parser, "may be repeated", required=True)
        parser.add_argument(
            "--step", default="10", metavar="MV", help="between levels (default: 10)"
        )
        parser.add_argument(
            "--duration",
            default="600",
            metavar="SECONDS",
            help="for each workload at each level (default: 600)",
        )
        parser.add_argument(
            "--floor",
            metavar="MV",
            help="no lower voltage is set (default: 3/4 of each nominal one)",
        )
        return parser

    def _progress(
        self, given: argparse.Namespace, path: Path, stored: Progress | None
    ) -> Progress:
        floor = None if given.floor is None else _number("--floor", given.floor, _MV)
        wanted = Progress(
            _points(given.point),
            _number("--step", given.step, _STEP),
            _seconds(given.duration),
            _digest([_command("--set-command", given.set_command)]),
            _digest(each.words for each in _workloads(given.workload)),
        )
        if stored:
            _check_same(path, stored, wanted)
        # Another floor changes nothing that has been measured above it.
        progress = dataclasses.replace(stored or wanted, floor=floor)
        for point in progress.points:
            lowest = point.extended_mv or point.nominal_mv
            if lowest < (limit := policy.floor(progress, point)):
                raise BadInput(
                    f"--floor: {point.mhz} MHz is already at {lowest} mV, which is "
                    f"below the floor of {limit} mV"
                )
        return progress

    def _run(self, given: argparse.Namespace, run: "Procedure") -> output.Rows:
        run.characterize()
        return _rows(run.progress, COLUMNS)


class Validate(_MarginsCommand):
    """Run random workloads at the voltages that characterize has found."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        _add_point(parser, "if given, they must be those of the progress file")
        parser.add_argument(
            "--duration",
            default=str(EXTENDED_MTTF),
            metavar="SECONDS",
            help="the time validated to reach, which the frequencies share (default: "
            f"{EXTENDED_MTTF}, six days)",
        )
        return parser

    def _progress(
        self, given: argparse.Namespace, path: Path, stored: Progress | None
    ) -> Progress:
        if not stored or any(policy.levels_left(stored, p) for p in stored.points):
            raise BadInput(
                f"{path} holds no complete result; run margins characterize to its end"
            )
        wanted = dataclasses.replace(
            stored,
            points=_points(given.point) or stored.points,
            set_command=_digest([_command("--set-command", given.set_command)]),
        )
        _check_same(path, stored, wanted)
        _seconds(given.duration)
        return stored

    def _run(self, given: argparse.Namespace, run: "Procedure") -> output.Rows:
        if run.validate(_seconds(given.duration)):
            seconds = policy.time_validated(run.progress)
            LOG.info("This host's time validated is %.10g s", seconds)
        else:
            self.status = 1
            LOG.warning(
                "The validation has failed. That frequency's extended voltage is now "
                "one step higher, with no time validated; run the command again"
            )
        return _rows(run.progress, (*COLUMNS, "validated_s"))


def _add_point(parser: Any, remark: str, required: bool = False) -> None:
    parser.add_argument(
        "--point",
        action="append",
        default=[],
        required=required,
        metavar="MHZ:MV",
        help=f"a frequency and its nominal voltage; {remark}",
    )


def _rows(progress: Progress, columns: tuple[str, ...]) -> output.Rows:
    return columns, [[getattr(p, name) for name in columns] for p in progress.points]


def _check_same(path: Path, stored: Progress, wanted: Progress) -> None:
    def options(progress: Progress) -> dict[str, object]:
        return {
            "--point": {each.nominal for each in progress.points},
            "--step": progress.step,
            "--duration": progress.duration,
            "--set-command": progress.set_command,
            "--workload": progress.workloads,
        }

    before, now = options(stored), options(wanted)
    if changed := [name for name in now if now[name] != before[name]]:
        raise BadInput(
            f"{path} was written with another {' and '.join(changed)}, and is left as "
            "it is. Give the same arguments, or name another --progress-file"
        )


def _points(texts: list[str]) -> tuple[Point, ...]:
    if len(texts) > _MOST_POINTS:
        raise BadInput(f"--point: at most {_MOST_POINTS} can be given")
    points: dict[int, Point] = {}
    for text in texts:
        name = f"--point {text!r}, which must be MHZ:MV such as 3300:1147"
        mhz, _, mv = text.partition(":")
        point = Point(_number(name, mhz, _MHZ, "MHz"), _number(name, mv, _MV))
        if points.setdefault(point.mhz, point) != point:
            raise BadInput(f"--point: {point.mhz} MHz has two nominal voltages")
    return tuple(points.values())


def _number(option: str, text: str, allowed: range, unit: str = "mV") -> int:
    found = re.fullmatch(rf"(\d{{1,9}})(?:\.0+)? ?(?:{unit})?", text.strip(), re.I)
    if not found or int(found[1]) not in allowed:
        raise BadInput(
            f"{option}: {text!r} is no whole number of {unit} from {allowed[0]} to "
            f"{allowed[-1]}"
        )
    return int(found[1])


def _seconds(text: str) -> float:
    plain = re.fullmatch(r"(\d{0,7}\.?\d{1,6}) ?s?", text.strip())
    if plain and 0.001 <= float(plain[1]) <= 90 * 86400:
        return float(plain[1])
    return deadline.duration("--duration", text)


def _command(option: str, text: str) -> tuple[str, ...]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise BadInput(f"{option}: {text!r} cannot be split: {error}") from None
    if not words or not shutil.which(words[0]):
        raise BadInput(f"{option}: {text!r} names no program that can be run")
    if operators := {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1"} & set(words):
        raise BadInput(
            f"{option}: no shell runs it, so {min(operators)} needs a script"
        )
    return tuple(words)


def _workloads(texts: list[str]) -> tuple["Workload", ...]:
    from nova_uniserver.compute.margins import workloads

    if not texts and not shutil.which("stress-ng"):
        raise BadInput(
            "install stress-ng for the default workloads, or give --workload"
        )
    given = tuple(workloads.Workload(_command("--workload", each)) for each in texts)
    return given or workloads.DEFAULTS


def _digest(commands: Iterable[tuple[str, ...]]) -> str:
    return hashlib.sha256(ascii(sorted(commands)).encode()).hexdigest()
