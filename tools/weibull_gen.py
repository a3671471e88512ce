#!/usr/bin/env python3
"""Write values for the injector: a Weibull distribution, truncated to [0, 1]."""

import argparse
import signal
import sys
from pathlib import Path

# This needs only the standard library, so let it run with nothing installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nova_uniserver.exception import BadInput
from nova_uniserver.sources import weibull


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind, default, meaning in (
        ("shape", float, 1.5, "the distribution's shape"),
        ("scale", float, 0.4, "the distribution's scale"),
        ("count", int, 10_000, "how many values to write"),
        ("seed", int, 0, "the same seed gives the same values"),
    ):
        parser.add_argument(
            f"--{name}", type=kind, default=default, help=f"{meaning} ({default})"
        )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="(standard output)"
    )
    return parser.parse_args()


def main() -> None:
    # End quietly when a reader such as head has had enough.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    args = parse_arguments()
    try:
        values = weibull.draw(args.shape, args.scale, args.count, args.seed)
    except BadInput as error:
        sys.exit(f"--{error}")
    text = "".join(f"{value!r}\n" for value in values)
    if args.output is None:
        sys.stdout.write(text)
        return
    try:
        args.output.write_text(text, encoding="utf-8")
    except OSError as error:
        sys.exit(f"{args.output}: cannot be written: {error.strerror}")


if __name__ == "__main__":
    main()
