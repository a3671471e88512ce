"""Runs one benchmark, and prints its result as one JSON object."""

import argparse
import json

from tools.benchmarks import chaos, preemption_race, recovery
from tools.labcloud import exits

BENCHMARKS = {"preemption-race": preemption_race, "recovery": recovery, "chaos": chaos}


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    add = parser.add_subparsers(dest="benchmark", required=True).add_parser
    options = {n: add(n, help=m.__doc__).add_argument for n, m in BENCHMARKS.items()}
    for option in options.values():
        option("--seed", type=int, default=1, help="of the random choices (default: 1)")
    options["recovery"](
        "--rounds", type=int, choices=range(1, 10), default=3, help="(default: 3)"
    )
    options["chaos"]("--faults", type=int, default=30, help="(default: 30)")
    options["chaos"](
        "--lying-fence",
        action="store_true",
        help="let the BMCs only pretend, to see that the checker notices",
    )
    given = vars(parser.parse_args())
    print(json.dumps(BENCHMARKS[given.pop("benchmark")].run(**given)))
    return 0


if __name__ == "__main__":
    exits.run(main, "bench")
