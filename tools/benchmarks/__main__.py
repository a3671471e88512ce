"""Runs one benchmark, and prints its result as one JSON object."""

import argparse
import json

from tools.benchmarks import preemption_race
from tools.labcloud import exits

BENCHMARKS = {"preemption-race": preemption_race}


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    add = parser.add_subparsers(dest="benchmark", required=True).add_parser
    for name, module in BENCHMARKS.items():
        add(name, help=module.__doc__).add_argument(
            "--seed", type=int, default=1, help="of the random choices (default: 1)"
        )
    given = parser.parse_args()
    print(json.dumps(BENCHMARKS[given.benchmark].run(given.seed)))
    return 0


if __name__ == "__main__":
    exits.run(main, "bench")
