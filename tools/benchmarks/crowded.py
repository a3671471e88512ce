"""The benchmarks that need thousands of hosts, which exist only in the databases."""

import json
from concurrent import futures
from typing import Any

from tools.labcloud import lab, population
from tools.labcloud.client import Client
from tools.labcloud.control import Control
from tools.labcloud.host import FAKE_VCPUS, Host
from tools.labcloud.plan import HOME, LabError, Options, Plan

VCPUS = 32
_SAFE = [(None, 4), (None, 4), (2, 4), (3, 4), (2, 2), (3, 2)]
#: The priority and the vCPUs of the servers on the hosts that are copied. Each keeps
#: one vCPU free. Three more take two victims on the first, a victim of higher
#: priority on the second, three on the third, and cannot be had on the last.
MIXES = [
    [*_SAFE, (0, 2), (0, 2), (1, 2), (None, 5)],
    [*_SAFE, (1, 4), (0, 1), (None, 4), (2, 2)],
    [*_SAFE, (0, 1), (0, 1), (0, 1), (3, 8)],
    [*_SAFE, (0, 1), (1, 1), (None, 5), (2, 4)],
]
FITS, EVICTS = (3, 1), (3, 4)
OPTIONS: Options = {
    "DEFAULT": {
        "reserved_host_cpus": FAKE_VCPUS - VCPUS,
        "cpu_allocation_ratio": 1,
        "service_down_time": 86400,
    },
    "quota": {"instances": -1, "cores": -1, "ram": -1},
    "uniserver_reporting": {"notifications": False, "metrics": False},
}
# Neutron stays, since Nova lists no servers without it.
_IDLE = ("scheduler", "conductor", "cell-conductor", "glance")


def scheduler() -> Any:
    """The time to place a server among 1,000 hosts, beside stock Nova."""
    return _measure("scheduler")


def preempt() -> Any:
    """The time to choose victims among 1,000 and 10,000 full hosts."""
    return _measure("preempt")


def watch() -> Any:
    """A poll of 10,000 heartbeats, and the time from a fence to an evacuation."""
    return _measure("watch")


def flavor(size: tuple[int | None, int]) -> str:
    return f"crowd-{size[0]}-{size[1]}"


def _measure(name: str) -> Any:
    with lab.running(Plan.new(len(MIXES), fake=True), OPTIONS) as plan:
        prepare(plan)
        control = Control(plan)
        lab.progress()(f"measuring; progress is in {control.log('bench')}")
        result = control.home / "bench.json"
        program = ["python", "-m", "tools.benchmarks.inside", name]
        control.run([*program, result], "bench", {"UNISERVER_LAB_DIR": str(HOME)})
        return json.loads(result.read_text())


def prepare(plan: Plan) -> None:
    """Fill the hosts that are copied, and stop all that would only disturb."""
    Control(plan).stop_recovery()
    admin = Client(plan)
    image = population.image_ids(admin)[0]
    for size in {FITS, EVICTS}.union(*MIXES):
        admin.add_flavor(flavor(size), size[0], size[1], 1024 * size[1])

    def fill(host: str, mix: list[tuple[int | None, int]]) -> None:
        for server in (admin.boot(flavor(size), image, host=host) for size in mix):
            if admin.await_idle(server)["status"] != "ACTIVE":
                raise LabError(f"{host} did not take server {server}")
        Host(plan, host).kill()

    with futures.ThreadPoolExecutor() as pool:
        list(pool.map(fill, plan.hosts, MIXES))
    for service in _IDLE:
        Control(plan).stop(service, cleanly=False)
