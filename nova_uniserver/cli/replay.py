"""nova-uniserver replay: how well each predictor would have done on a log."""

import argparse
import functools
import logging
from typing import Any

from cliff import lister

from nova_uniserver import conf
from nova_uniserver.conf import health, plugins
from nova_uniserver.policy.health import HealthSettings
from nova_uniserver.simulation import errorlog, judges, scoring

LOG = logging.getLogger(__name__)
COLUMNS = (
    "predictor",
    "failures",
    "caught",
    "alarms",
    "flagged_share",
    "median_lead_s",
)

Row = tuple[str, int, int, int, float, int | None]


class Replay(lister.Lister):
    """Score each installed predictor on a log of errors."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "log",
            metavar="FILE",
            help="a CSV file with the columns host, time (epoch seconds or ISO 8601), "
            "severity (corrected, deferred or uncorrected) and, optionally, count",
        )
        parser.add_argument(
            "--config-file",
            action="append",
            default=[],
            metavar="PATH",
            help="a nova.conf whose settings replace the defaults; may be repeated",
        )
        return parser

    def take_action(
        self, parsed_args: argparse.Namespace
    ) -> tuple[tuple[str, ...], list[Row]]:
        options = conf.load(parsed_args.config_file)
        # A host would refuse to start if the configured predictor were missing.
        names = {options.uniserver.predictor, *plugins.installed(health.PREDICTORS)}
        settings = {name: health.settings(options, name) for name in sorted(names)}
        log = errorlog.read(parsed_args.log)
        return COLUMNS, [_row(name, log, each) for name, each in settings.items()]


def _row(name: str, log: errorlog.Log, settings: HealthSettings) -> Row:
    score = scoring.score(
        log,
        functools.partial(judges.HostJudge, settings),
        functools.partial(_show_progress, name, len(log)),
    )
    return (
        name,
        score.failures,
        score.caught,
        score.alarms,
        # Significant digits, so that a small share never reads as none.
        float(f"{score.flagged_share:.4g}"),
        None if score.median_lead is None else round(score.median_lead),
    )


def _show_progress(name: str, hosts: int, done: int) -> None:
    if done * 10 // hosts > (done - 1) * 10 // hosts:
        LOG.info("%s: scored %d of %d hosts", name, done, hosts)
