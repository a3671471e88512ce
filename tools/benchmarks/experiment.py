"""The report's experiment under sm+r on a real cloud, beside the simulator."""

import collections
import contextlib
import sched
import time
from concurrent import futures
from typing import Any

from keystoneauth1.exceptions import BadRequest, NotFound

from nova_uniserver import conf
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.simulation.experiment import draws, policies, report, scenarios
from nova_uniserver.simulation.experiment.report import Report
from nova_uniserver.simulation.experiment.settings import Settings
from tools.benchmarks import figures
from tools.labcloud import lab, population
from tools.labcloud.client import TASK, Client
from tools.labcloud.host import FAKE_VCPUS, Host
from tools.labcloud.plan import Options, Plan

# Seconds between two looks for Unavailable hosts.
_LOOK = 1.0
_DAY = 86400


def run(seed: int, speed: float) -> dict[str, Any]:
    """The report's experiment on 20 fake hosts, beside the simulator."""
    settings = scenarios.REPORT.settings(conf.load())
    (simulated,) = scenarios.REPORT.play([policies.SM_R], report.HOSTS, settings, seed)
    drawn, plan = (
        Report(report.HOSTS, seed, settings),
        Plan.new(report.HOSTS, fake=True),
    )
    margins = {
        host: {"uniserver_margins": {"mode": mode.value}}
        for host, mode in zip(plan.hosts, drawn.margins, strict=True)
    }
    with lab.running(plan, _options(policies.SM_R.adapt(settings), speed), margins):
        played = _Run(plan, drawn, speed)
        measured = played.figures()
    names = [f"unserved_{each}" for each in draws.PRIORITIES]
    gap = max(abs(measured[name] - simulated.figures[name]) for name in names)
    return {
        "seed": seed,
        "speed": speed,
        "boot_lag_s": figures.spread(played.lags, 1),
        "lab": {name: round(value, 4) for name, value in measured.items()},
        "simulator": {name: round(simulated.figures[name], 4) for name in measured},
        "largest_gap_points": round(100 * gap, 1),
    }


def _options(settings: Settings, speed: float) -> Options:
    health, preemption = settings.health, settings.preemption
    return {
        "DEFAULT": {
            "reserved_host_cpus": FAKE_VCPUS - draws.CORES,
            "cpu_allocation_ratio": 1,
            # Twenty hosts' housekeeping would take the processors from the requests.
            "periodic_enable": False,
            "report_interval": 60,
            "service_down_time": 600,
        },
        "keystone_authtoken": {"token_cache_time": 300},
        "quota": {"instances": -1, "cores": -1, "ram": -1},
        "uniserver": {
            **report.DEFAULTS["uniserver"],
            "low_priority_hosts": settings.placement.low_priority_hosts.value,
            "poll_interval": settings.poll_interval / speed,
            "bin_width": health.bin_width / speed,
            "probation": health.probation / speed,
        },
        "uniserver_fencing": {"silence": 600, "watch_interval": 1},
        # The report restores no victim, and a drain's victims are always shelved.
        "uniserver_recovery": {"restore_delay": _DAY, "max_restore_delay": _DAY},
        "uniserver_injector": {
            **report.DEFAULTS["uniserver_injector"],
            "interval": settings.injection_interval / speed,
        },
        "uniserver_drain": {
            "retry_interval": settings.drain.retry_interval / speed,
            "max_retry_interval": settings.drain.max_retry_interval / speed,
        },
        "uniserver_preemption": {
            "max_evictable_priority": preemption.max_evictable_priority,
            "eviction_action": preemption.action.value,
            "max_evictions_per_hour": report.REQUESTS,
            "retry_interval": preemption.retry_interval / speed,
        },
        "uniserver_reporting": {"notifications": False, "metrics": False},
    }


class _Run:
    def __init__(self, plan: Plan, drawn: Report, speed: float) -> None:
        self._plan, self._drawn, self._speed = plan, drawn, speed
        self._admin, self._say = Client(plan), lab.progress()
        self._image = population.image_ids(self._admin)[0]
        #: By the number of the request.
        self._servers: dict[int, futures.Future[str]] = {}
        self._served: set[int] = set()
        self._killed: set[str] = set()
        self._dead: set[str] = set()
        #: By how many seconds each request was accepted after its time.
        self.lags: list[float] = []

    def figures(self) -> dict[str, float]:
        self._play()
        requests = self._drawn.requests
        unserved = collections.Counter(
            each.priority for n, each in enumerate(requests) if n not in self._served
        )
        moves = self._admin.call("compute", "GET", "/os-migrations")["migrations"]
        return {
            **{f"unserved_{n}": unserved[n] / len(requests) for n in draws.PRIORITIES},
            "high_killed": sum(
                server.result() in self._killed and requests[number].priority >= 2
                for number, server in self._servers.items()
            ),
            "migrations": sum(each["status"] == "completed" for each in moves),
        }

    def _play(self) -> None:
        drawn, speed, agenda = self._drawn, self._speed, sched.scheduler()
        for priority, size in enumerate(draws.SIZES):
            self._admin.add_flavor(f"report-{priority}", priority, size, 1024 * size)
        for number, name in enumerate(self._plan.hosts):
            if drawn.margins[number] is Margins.EXTENDED:
                text = "".join(f"{value!r}\n" for value in drawn.values(number))
                Host(self._plan, name).values.write_text(text)
        ends: list[futures.Future[None]] = []
        self._began = time.monotonic()
        with futures.ThreadPoolExecutor(8) as pool:

            def boot(number: int) -> None:
                self._servers[number] = pool.submit(self._boot, number)

            def end(number: int) -> None:
                ends.append(pool.submit(self._end, number))

            for number, request in enumerate(drawn.requests):
                agenda.enter(request.time / speed, 0, boot, (number,))
                last = min(request.time + request.lifetime, drawn.duration)
                agenda.enter(last / speed, 1, end, (number,))
            for look in range(int(drawn.duration / speed / _LOOK)):
                agenda.enter(look * _LOOK, 2, self._kill)
            agenda.run()
        for each in ends:
            each.result()

    def _boot(self, number: int) -> str:
        if not number % 32:
            self._say(f"request {number + 1} of {len(self._drawn.requests)}")
        request = self._drawn.requests[number]
        server = self._admin.boot(f"report-{request.priority}", self._image)
        self.lags.append(time.monotonic() - self._began - request.time / self._speed)
        return server

    def _end(self, number: int) -> None:
        """It is served if it has been started, and nobody has deleted it since."""
        request, server = self._drawn.requests[number], self._servers[number].result()
        with contextlib.suppress(NotFound):
            found = self._admin.server(server)
            if found["status"] == "BUILD":
                found = self._admin.await_idle(server)
            runs = (
                found["OS-EXT-STS:vm_state"] == "active" and found[TASK] != "deleting"
            )
            if runs and server not in self._killed:
                self._served.add(number)
            if request.time + request.lifetime < self._drawn.duration:
                self._admin.call("compute", "DELETE", f"/servers/{server}")

    def _kill(self) -> None:
        """In the report, a host that turns Unavailable loses all that is on it."""
        path = "/resource_providers?required=CUSTOM_UNISERVER_UNAVAILABLE"
        try:
            found = self._admin.call("placement", "GET", path)["resource_providers"]
        except BadRequest:
            # No host has created the trait yet.
            return
        before, self._dead = self._dead, {each["name"] for each in found}
        for host in self._dead - before:
            for server in self._admin.servers_on(host):
                self._killed.add(server)
                with contextlib.suppress(NotFound):
                    self._admin.call("compute", "DELETE", f"/servers/{server}")
