"""nova-uniserver replay: how well each predictor would have done on a log."""

import argparse
import functools
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import arguments, output, pictures
from nova_uniserver.exception import BadInput, check_known

if TYPE_CHECKING:
    from nova_uniserver.simulation.replay.scoring import Score

LOG = logging.getLogger(__name__)
COLUMNS = (
    "predictor",
    "failures",
    "caught",
    "alarms",
    "flagged_share",
    "median_lead_s",
    "avoided",
    "on_suspect",
    "default",
)


class Replay(output.Table):
    """Score each installed predictor on your hosts' logs of errors."""

    def get_parser(self, prog_name: str) -> Any:
        parser = arguments.add_config_files(super().get_parser(prog_name), "none")
        parser.add_argument(
            "logs",
            metavar="LOG",
            nargs="+",
            help="a rasdaemon database, a kernel log, journalctl's output, an mcelog "
            "log, the output of 'ipmitool sel elist', Redfish log entries, a CSV file "
            "with the columns host, time and severity, or a folder of such files",
        )
        parser.add_argument(
            "--plot",
            metavar="FILE",
            type=Path,
            help="draw caught against flagged share as each threshold varies, into a "
            f"{', '.join(pictures.FORMATS)} file",
        )
        parser.add_argument(
            "--host",
            metavar="NAME",
            help="with --plot, draw this host's errors, risk and state instead",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        arguments.require("replay", "replay", "dateutil")
        from nova_uniserver import conf
        from nova_uniserver.conf import health, plugins
        from nova_uniserver.simulation.replay import errorlog, scoring

        file, host = parsed_args.plot, parsed_args.host
        if file:
            pictures.check_file(file)
        elif host is not None:
            raise BadInput("--host needs --plot FILE, to draw into")
        options = conf.load(parsed_args.config_file)
        # A host would refuse to start if the configured predictor were missing.
        names = {options.uniserver.predictor, *plugins.installed(health.PREDICTORS)}
        settings = {name: health.settings(options, name) for name in sorted(names)}
        log = errorlog.read(*parsed_args.logs)
        if host is not None:
            host = next((h for h in log if h.casefold() == host.casefold()), host)
            check_known(host, log, "--host: the logs have no host")
        scores = {
            name: scoring.score(
                log,
                functools.partial(scoring.LifecycleRule, each),
                functools.partial(_show_progress, name, len(log)),
            )
            for name, each in settings.items()
        }
        if file:
            from nova_uniserver.simulation.replay import plots

            figure = (
                plots.trade_off(log, settings, scores, LOG.info)
                if host is None
                else plots.timeline(log, host, settings)
            )
            pictures.save(figure, file)
        default = options.uniserver.predictor
        return COLUMNS, [
            (name, *_figures(score), name == default) for name, score in scores.items()
        ]


def _figures(score: "Score") -> tuple[float | None, ...]:
    return (
        score.failures,
        score.caught,
        score.alarms,
        # Significant digits, so that a small share never reads as none.
        float(f"{score.flagged_share:.4g}"),
        None if score.median_lead is None else round(score.median_lead),
        score.avoided,
        score.on_suspect,
    )


def _show_progress(name: str, hosts: int, done: int) -> None:
    if done * 10 // hosts > (done - 1) * 10 // hosts:
        LOG.info("%s: scored %d of %d hosts", name, done, hosts)
