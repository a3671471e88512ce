"""Runs one benchmark, and prints its result as one JSON object."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from tools.benchmarks import (
    agent,
    chaos,
    crowded,
    dashboard,
    drain,
    experiment,
    maintenance,
    network_outage,
    preemption_race,
    recovery,
    simulate,
    storm,
)
from tools.labcloud import exits
from tools.labcloud.plan import PROFILES

BENCHMARKS: dict[str, Callable[..., Any]] = {
    "scheduler": crowded.scheduler,
    "preempt": crowded.preempt,
    "dashboard": dashboard.run,
    "agent": agent.run,
    "storm": storm.run,
    "drain": drain.run,
    "watch": crowded.watch,
    "recovery": recovery.run,
    "network-outage": network_outage.run,
    "preemption-race": preemption_race.run,
    "chaos": chaos.run,
    "maintenance": maintenance.run,
    "experiment": experiment.run,
    "simulate": simulate.run,
}
_RANDOM = ("recovery", "network-outage", "preemption-race", "chaos", "experiment")


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    add = parser.add_subparsers(dest="benchmark", required=True).add_parser
    options = {n: add(n, help=f.__doc__).add_argument for n, f in BENCHMARKS.items()}
    for name in _RANDOM:
        options[name](
            "--seed", type=int, default=1, help="of the random choices (default: 1)"
        )
    for name in ("drain", "recovery"):
        options[name](
            "--rounds", type=int, choices=range(1, 10), default=3, help="(default: 3)"
        )
    for name in ("chaos", "recovery"):
        options[name](
            "--profile",
            choices=PROFILES,
            default="gluster",
            help="ceph has volumes, ports and Linux guests (default: gluster)",
        )
    options["chaos"](
        "--sabotage",
        action="store_true",
        help="with ceph, do harm on purpose, to see that the checker notices",
    )
    options["maintenance"](
        "--sabotage",
        action="store_true",
        help="do harm on purpose, to see that the checker notices",
    )
    options["network-outage"]("--outages", type=int, default=20, help="(default: 20)")
    options["chaos"](
        "--faults", type=int, default=chaos.FAULTS, help=f"(default: {chaos.FAULTS})"
    )
    options["chaos"](
        "--only",
        nargs="+",
        choices=sorted(set(chaos.CEPH_DECK)),
        metavar="KIND",
        help="draw only these kinds of fault: %(choices)s",
    )
    options["chaos"](
        "--lying-fence",
        action="store_true",
        help="let the BMCs only pretend, to see that the checker notices",
    )
    options["chaos"](
        "--parking",
        action="store_true",
        help="let idle hosts be parked and woken during the faults",
    )
    options["experiment"](
        "--speed",
        type=int,
        choices=range(1, 31),
        metavar="N",
        default=5,
        help="run N times faster than the report, from 1 to 30 (default: 5)",
    )
    given = vars(parser.parse_args())
    print(json.dumps(BENCHMARKS[given.pop("benchmark")](**given)))
    return 0


if __name__ == "__main__":
    exits.run(main, "bench")
