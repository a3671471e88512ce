"""What a healthy host adds to stock nova-compute."""

import functools
import os
import re
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

from tools.benchmarks import figures, healthy_machine
from tools.labcloud import lab, population
from tools.labcloud.client import Client
from tools.labcloud.control import Control, in_parallel
from tools.labcloud.host import SERVICE, Host
from tools.labcloud.plan import HOME, LabError, Options, Plan

PAIRS, SERVERS = 3, 4
# Most of Nova's periodic tasks come once in a window.
WINDOW, WINDOWS = 60, 5
_MACHINE = HOME / "healthy-machine"
#: Where the lab differs from the defaults.
_OPTIONS: Options = {
    "DEFAULT": {
        "report_interval": 10,
        "default_log_levels": "nova.service=DEBUG,amqp=WARN,"
        "oslo_messaging._drivers.amqpdriver=DEBUG",
    },
    "quota": {"instances": -1, "cores": -1},
    "uniserver": {"poll_interval": 10},
    "uniserver_injector": {"enabled": False},
    **healthy_machine.options(_MACHINE),
    "uniserver_reporting": {"notifications": False, "metrics": False},
}


class _Reading(NamedTuple):
    cpu_seconds: float
    rss_mib: float
    api_calls: int
    rpc_calls: int


def run() -> dict[str, Any]:
    """What a healthy host adds to stock nova-compute."""
    with lab.running(Plan.new(2 * PAIRS, fake=True), _OPTIONS) as plan:
        hosts = _prepare(plan)
        say, readings = lab.progress(), []
        # The first window holds the work of starting.
        began = time.monotonic()
        for window in range(WINDOWS + 1):
            time.sleep(began + (window + 1) * WINDOW - time.monotonic())
            readings.append([_read(host, Control(plan)) for host in hosts])
            say(f"{window} of {WINDOWS} minutes are measured")
    by_host = list(zip(*readings, strict=True))
    stock, ours = _sum_up(by_host[0::2]), _sum_up(by_host[1::2])
    if not (stock["api_calls"]["median"] and stock["rpc_calls"]["median"]):
        raise LabError("not even Nova's own calls were counted")

    def extra(name: str) -> float:
        return round(ours[name]["median"] - stock[name]["median"], 3)

    # A periodic task may fall inside the time on one host, and outside on another.
    beyond = {
        name: max(ours[name]["median"] - stock[name]["max"], 0)
        for name in ("api_calls", "rpc_calls")
    }
    return {
        "stock": stock,
        "ours": ours,
        "cpu_pct": extra("cpu_pct"),
        "extra_rss_mib": extra("rss_mib"),
        "extra_calls": sum(beyond.values()),
    }


def _prepare(plan: Plan) -> list[Host]:
    """Every other host runs stock Nova, and all are equally old."""
    Control(plan).stop_recovery()
    healthy_machine.write(_MACHINE)
    admin, hosts = Client(plan), [Host(plan, name) for name in plan.hosts]
    image = population.image_ids(admin)[0]
    for host in hosts:
        for _ in range(SERVERS):
            admin.await_idle(admin.boot("small", image, host=host.name))
        host.stop(SERVICE, cleanly=False)
    before = len(hosts[1].log(SERVICE).read_text())
    in_parallel(
        *(
            functools.partial(host.start_service, stock=not number % 2)
            for number, host in enumerate(hosts)
        )
    )
    if "CUSTOM_UNISERVER_BLIND" in admin.traits(hosts[1].name):
        raise LabError("the hosts do not read their EDAC tree")
    if "ALERT source_fault" in hosts[1].log(SERVICE).read_text()[before:]:
        raise LabError("a source does not work, so its cost would not be measured")
    return hosts


def _read(host: Host, control: Control) -> _Reading:
    stat = Path(f"/proc/{host.pid}/root/proc/{host.service_pid(SERVICE)}/stat")
    fields = stat.read_text().rpartition(") ")[2].split()
    served = "".join(control.log(api).read_text() for api in control.plan.ports)
    return _Reading(
        sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK"),
        int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20,
        served.count(f"\n{host.address} - "),
        len(re.findall(r"\] Calling RPC method ", host.log(SERVICE).read_text())),
    )


def _sum_up(hosts: list[tuple[_Reading, ...]]) -> dict[str, dict[str, float]]:
    seconds = WINDOW * WINDOWS
    return {
        "cpu_pct": figures.spread(
            [100 * (h[-1].cpu_seconds - h[0].cpu_seconds) / seconds for h in hosts]
        ),
        "rss_mib": figures.spread(
            [statistics.median(each.rss_mib for each in host) for host in hosts], 1
        ),
        "api_calls": figures.spread([h[-1].api_calls - h[0].api_calls for h in hosts]),
        "rpc_calls": figures.spread([h[-1].rpc_calls - h[0].rpc_calls for h in hosts]),
    }
