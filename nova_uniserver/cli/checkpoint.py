"""nova-uniserver checkpoint advise"""

import argparse
import logging
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cli import deadline, fleet, output
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.checkpoints import interval, shiraz

LOG = logging.getLogger(__name__)

_SHORTEST, _LONGEST = "0.001s", "365000d"
_LONGEST_STRETCH = 100
# Below this efficiency, a minute of work takes two years.
_NO_PROGRESS = 1e-6


class CheckpointAdvise(fleet.FleetCommand, output.Card):
    """Show how often a job should write a checkpoint.

    Only --flavor needs a cloud. Give each TIME as 90s, 30m or 1.5h.
    """

    auth_required = False

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--cost", required=True, metavar="TIME", help="how long a checkpoint takes"
        )
        source = parser.add_mutually_exclusive_group(required=True)
        source.add_argument(
            "--mtbf", metavar="TIME", help="the mean time between interrupts"
        )
        source.add_argument(
            "--flavor",
            help="measure the mean time between interrupts on the servers of this "
            "flavor (name or ID) that you may see",
        )
        parser.add_argument(
            "--restart",
            default="0s",
            metavar="TIME",
            help="from an interrupt until the job works again (default: 0s)",
        )
        parser.add_argument(
            "--light-cost",
            metavar="TIME",
            help="how long a checkpoint takes for a second job, whose checkpoints are "
            "cheaper; needs --shape",
        )
        parser.add_argument(
            "--shape",
            type=float,
            help="the Weibull shape of the times between interrupts, from 0.1 to 1",
        )
        parser.add_argument(
            "--stretch",
            type=float,
            metavar="FACTOR",
            help="show what it saves and costs to multiply the heavy job's interval by "
            f"this, from 1 to {_LONGEST_STRETCH}; needs --light-cost",
        )
        return parser

    def take_action(self, given: argparse.Namespace) -> output.Fields:
        cost = deadline.duration("--cost", given.cost, _SHORTEST, _LONGEST)
        restart = deadline.duration("--restart", given.restart, "0s", _LONGEST)
        light_cost = _light_cost(given, cost)
        if given.flavor is None:
            mtbf = deadline.duration("--mtbf", given.mtbf, _SHORTEST, _LONGEST)
            evidence: dict[str, Any] = {}
        else:
            mtbf, evidence = self._measure(given)
        advice = _one_job(cost, mtbf, restart)
        if light_cost:
            gaps = shiraz.Gaps(mtbf, given.shape)
            pair = shiraz.JobPair(light_cost, cost, gaps, restart)
            advice |= _two_jobs(pair, given.stretch)
        return output.fields(advice | evidence)

    def _measure(self, given: argparse.Namespace) -> tuple[float, dict[str, Any]]:
        """Return the flavor's MTBF, and the fields that say what it rests on."""
        from nova_uniserver.policy.checkpoints.interrupts import FEWEST
        from nova_uniserver.status import interrupts

        # The openstack client decides whether to log in before it reads the options.
        self.auth_required = True
        self.app.prepare_to_run_command(self)
        found = interrupts.read(self.connect(given), given.flavor.strip(), clock.now())
        tally = found.tally
        scope = "all projects" if found.all_projects else "your project"
        if tally.interrupts < FEWEST or not tally.running:
            remedy = "give --mtbf instead"
            if hours := round(tally.lowest_mtbf / 3600, 1):
                remedy = f"for cautious advice, give --mtbf {hours}h"
            raise BadInput(
                f"too few interrupts: found {tally.interrupts} and need {FEWEST}; "
                f"{found.servers_read} server(s) of this flavor in {scope} ran for "
                f"{tally.running / 3600:.1f} hours in the last {interrupts.DAYS} days; "
                f"{remedy}"
            )
        return tally.mtbf, {
            "mtbf_s": _seconds(tally.mtbf),
            "interrupts": tally.interrupts,
            "causes": {str(cause): n for cause, n in tally.causes.most_common()},
            "running_s": _seconds(tally.running),
            "servers_read": found.servers_read,
            "servers_found": found.servers_found,
            "scope": scope,
        }


def _light_cost(given: argparse.Namespace, cost: float) -> float | None:
    """Check the options for two jobs. Return the light job's cost, if there is one."""
    if given.light_cost is None and given.shape is None and given.stretch is None:
        return None
    if given.light_cost is None or given.shape is None:
        raise BadInput(
            "advice for two jobs needs both --light-cost and --shape, "
            "such as --light-cost 1m --shape 0.6"
        )
    light = deadline.duration("--light-cost", given.light_cost, _SHORTEST, _LONGEST)
    if light >= cost:
        raise BadInput("--light-cost: must be less than --cost, the heavy job's")
    if not shiraz.LOWEST_SHAPE <= given.shape <= shiraz.HIGHEST_SHAPE:
        raise BadInput(
            f"--shape: {given.shape:g} is not between 0.1 and 1; Shiraz helps only "
            "where interrupts cluster, as at 0.6"
        )
    if given.stretch is not None and not 1 <= given.stretch <= _LONGEST_STRETCH:
        raise BadInput(
            f"--stretch: {given.stretch:g} is not between 1 and {_LONGEST_STRETCH}"
        )
    return light


def _one_job(cost: float, mtbf: float, restart: float) -> dict[str, Any]:
    best = interval.best(cost, mtbf)
    efficiency = interval.efficiency(best, cost, mtbf, restart)
    if efficiency < _NO_PROGRESS:
        raise BadInput(
            f"the job would make no progress at any interval: --cost and --restart "
            f"take {cost + restart:g}s, and an interrupt comes every {mtbf:g}s"
        )
    if cost >= mtbf / 2:
        LOG.warning(
            "A checkpoint takes half the time between interrupts or more, so most work "
            "is lost even at the best interval."
        )
    return {"interval_s": _seconds(best), "efficiency": float(f"{efficiency:.4g}")}


def _two_jobs(pair: shiraz.JobPair, stretch: float | None) -> dict[str, Any]:
    after, base = pair.switch_after(), pair.baseline
    gain = pair.switching(after).work / base.work - 1
    if _share(gain) <= 0:
        LOG.warning("Switching gains nothing here. Let the jobs take turns instead.")
    advice = {
        "light_interval_s": _seconds(pair.light_interval),
        "switch_after": after,
        "switch_gain": _share(gain),
    }
    if stretch is None:
        return advice
    stretched = pair.switching(after, stretch)
    return advice | {
        "stretch_interval_s": _seconds(pair.heavy_interval * stretch),
        "stretch_saving": _share(1 - stretched.checkpointing / base.checkpointing),
        "stretch_cost": _share(1 - stretched.work / base.work),
    }


def _seconds(value: float) -> float:
    return round(value, 1 if value >= 100 else 4)


def _share(value: float) -> float:
    # Adding zero turns -0.0 into 0.0.
    return round(value, 4) + 0.0
