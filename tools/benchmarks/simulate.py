"""How long the simulator takes."""

import os
import subprocess
import time
from typing import Any

from tools.benchmarks import figures
from tools.labcloud.plan import BIN

HOSTS = 1000


def run() -> dict[str, Any]:
    """One policy and seed of fleet at 1,000 hosts, and at ten times as many."""
    before, small = _processor_time(), _time(HOSTS)
    used = _processor_time() - before
    large, again = _time(10 * HOSTS), _time(HOSTS)
    return {
        "seconds": figures.spread([small, again], 1),
        "processor_seconds": round(used, 1),
        "seconds_at_10000": round(large, 1),
        "growth": figures.ratio([large], [small, again]),
    }


def _processor_time() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _time(hosts: int) -> float:
    arguments = f"simulate --scenario=fleet --policy=full --seeds=1 --hosts={hosts}"
    began = time.perf_counter()
    command = [str(BIN / "nova-uniserver"), *arguments.split()]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began
