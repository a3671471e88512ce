"""nova-uniserver simulate: what each policy makes of the same requests and failures."""

import argparse
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import arguments, output, pictures
from nova_uniserver.exception import BadInput, check_known

if TYPE_CHECKING:
    from nova_uniserver.simulation.experiment.results import Estimate, Result

LOG = logging.getLogger(__name__)
MAX_HOSTS, MAX_SEEDS = 20_000, 1000
SCENARIOS = ("report", "fleet", "power")
SWEEPS = ("announced", "extended", "quarantine", "detection", "unstated")


class Simulate(output.Table):
    """Compare the policies in a simulated cloud."""

    def get_parser(self, prog_name: str) -> Any:
        parser = arguments.add_config_files(super().get_parser(prog_name), "none")
        parser.add_argument(
            "--scenario",
            required=True,
            type=str.lower,
            choices=SCENARIOS,
            help="UniServer's own experiment, a month in a fleet whose failures are "
            "drawn first, or a week of daily load in which power is saved",
        )
        parser.add_argument(
            "--hosts",
            type=int,
            metavar="N",
            help=f"at most {MAX_HOSTS} (default: 20 in report, otherwise 200)",
        )
        parser.add_argument(
            "--seeds",
            type=int,
            metavar="N",
            help=f"run the seeds 1 to N, at most {MAX_SEEDS} (default: 20 in report, "
            "10 in fleet, 1 in power)",
        )
        parser.add_argument(
            "--policy",
            action="append",
            type=str.lower,
            metavar="NAME",
            help="run only this one; may be repeated",
        )
        parser.add_argument(
            "--sweep",
            type=str.lower,
            choices=SWEEPS,
            help="vary one assumption of fleet, or with unstated, each that the report "
            "leaves out",
        )
        parser.add_argument(
            "--plot",
            metavar="DIR",
            type=Path,
            help="draw the report's three figures, or the sweep, into PNG files there",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        arguments.require("simulate", "simulate", "numpy", "scipy", "simpy")
        from nova_uniserver import conf
        from nova_uniserver.simulation.experiment import results, scenarios, sweeps
        from nova_uniserver.simulation.power.scenario import POWER

        name, folder = parsed_args.scenario, parsed_args.plot
        scenario = (scenarios.BY_NAME | {"power": POWER})[name]
        sweep = sweeps.BY_NAME.get(parsed_args.sweep)
        if folder and scenario is POWER:
            raise BadInput("--plot: power has no figures")
        if sweep and sweep.scenario is not scenario:
            raise BadInput(f"--sweep: {parsed_args.sweep} is not for {name}")
        hosts = _count("--hosts", parsed_args.hosts, scenario.hosts, MAX_HOSTS)
        seeds = _count("--seeds", parsed_args.seeds, scenario.seeds, MAX_SEEDS)
        known = {each.name: each for each in scenario.policies}
        for each in parsed_args.policy or ():
            check_known(each, known, f"--policy: {name} has no")
        wanted = [known[each] for each in known if each in (parsed_args.policy or ())]
        policies = wanted or (sweep or scenario).policies
        settings = scenario.settings(conf.load(parsed_args.config_file))
        if folder:
            pictures.prepare_folder(folder)

        def gather(label: str, settings: Any) -> list["Result"]:
            def progress(done: int) -> None:
                LOG.info("%s: %d of %d seeds are done", label, done, seeds)

            progress(0)
            return results.gather(scenario, policies, hosts, seeds, settings, progress)

        form = parsed_args.formatter
        if not sweep:
            found = gather(name, settings)
            if folder:
                from nova_uniserver.simulation.experiment import plots

                for picture, figure in plots.of_the_report(found):
                    pictures.save(figure, folder / f"{name}-{picture}.png")
            return _table(_cells(each, form) for each in found)
        swept = [
            (point, gather(f"{point.setting} = {point.value:g}", point.settings))
            for point in sweep.points(settings)
        ]
        if folder:
            from nova_uniserver.simulation.experiment import plots

            file = folder / f"sweep-{parsed_args.sweep}.png"
            pictures.save(plots.sweep(swept, sweep.figures), file)
        return _table(
            {"setting": point.setting, "value": point.value} | _cells(each, form)
            for point, found in swept
            for each in found
        )


def _count(option: str, given: int | None, default: int, most: int) -> int:
    if given is not None and not 1 <= given <= most:
        raise BadInput(f"{option}: {given} is not between 1 and {most}")
    return given or default


def _table(cells: Iterable[dict[str, Any]]) -> output.Rows:
    rows = list(cells)
    return list(rows[0]), [list(each.values()) for each in rows]


def _cells(result: "Result", form: str) -> dict[str, Any]:
    """Return one row. A table has an interval, and all priorities, in one cell."""
    cells: dict[str, Any] = {"policy": result.policy}
    for figure in result.outcomes[0].figures:
        mean, margin = estimate = result[figure]
        name, _, priority = figure.rpartition("_")
        if form != "table":
            cells[figure] = _round(mean)
            cells[f"{figure}_ci"] = None if margin is None else _round(margin)
        elif priority.isdigit():
            cells.setdefault(name, {})[priority] = _text(estimate, ".1%")
        else:
            share = figure in ("nominal_share", "energy")
            cells[figure] = _text(estimate, ".1%" if share else ".1f")
    return cells


def _text(estimate: "Estimate", style: str) -> str:
    return " +-".join(format(each, style) for each in estimate if each is not None)


def _round(value: float) -> float:
    return float(f"{value:.6g}")
