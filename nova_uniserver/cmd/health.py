"""Launches nova-uniserver-health."""

import argparse

from nova_uniserver.recovery import health_socket


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="nova-uniserver-health",
        description="Exit with 0 if a recovery service runs in this container or on "
        "this machine and none hangs, and with 1 otherwise.",
    )
    parser.add_argument(
        "--pid", type=int, help="check only the service with this process id"
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=10.0,
        metavar="SECONDS",
        help="how long to wait for a service's answer (default: 10)",
    )
    arguments = parser.parse_args()
    faults = {
        pid: _fault(address, arguments.timeout)
        for pid, address in sorted(health_socket.services().items())
        if arguments.pid in (None, pid)
    }
    if not faults:
        where = "here" if arguments.pid is None else f"as process {arguments.pid}"
        print(f"No recovery service runs {where}.")
    for pid, fault in faults.items():
        print(f"The recovery service with process id {pid} {fault or 'is healthy'}.")
    return 0 if faults and not any(faults.values()) else 1


def _fault(address: str, timeout: float) -> str | None:
    try:
        hanging = health_socket.query(address, timeout)
    except (OSError, ValueError) as error:
        return f"does not answer: {error}"
    return f"hangs in {', '.join(hanging)}" if hanging else None


def _seconds(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and 0 < float(text) <= 3600):
        raise argparse.ArgumentTypeError("must be above 0 and at most 3600")
    return float(text)
