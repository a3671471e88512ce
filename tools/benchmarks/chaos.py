"""Random faults hit a cloud of libvirt hosts, and a checker counts the harm."""

import contextlib
import functools
import random
import time
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

from keystoneauth1.exceptions import ClientException

from tools.benchmarks.faults import Faults, mend
from tools.benchmarks.qemu_watch import QemuWatch
from tools.labcloud import lab, population
from tools.labcloud.client import HOST, TASK, Client
from tools.labcloud.control import Control, in_parallel
from tools.labcloud.host import Host
from tools.labcloud.plan import LabError, Options, Plan
from tools.labcloud.waiting import until

HOSTS, PRIORITIES = 4, (3, 3, 2, 2, 1, 1, 0, 0)
# Each deck of faults is shuffled, so that every kind comes up.
DECK = (
    *("kill", "kill", "freeze", "freeze", "partition", "partition", "dead_bmc"),
    *("storm", "storm", "kill_compute", "kill_recovery", "kill_recovery"),
    *("kill_scheduler", "queue_outage", "database_outage"),
)
_OF_THE_CONTROL_PLANE = (
    "kill_recovery",
    "kill_scheduler",
    "queue_outage",
    "database_outage",
)
# Seconds between two faults, the most that one lasts, and the time to heal at the end.
GAP, DURATION, HEALING = (1, 12), (30, 70), 400
_HOSTS_AT_ONCE = 2
_OPTIONS: Options = {
    "DEFAULT": {
        "report_interval": 2,
        "rpc_response_timeout": 20,
        "long_rpc_timeout": 60,
    },
    # Or every host would soon be Unreliable for good.
    "uniserver": {"bin_width": 1, "probation": 15},
    "uniserver_drain": {"retry_interval": 3, "max_retry_interval": 15},
    "uniserver_fencing": {
        "watch_interval": 1,
        "silence": 10,
        "settle_time": 8,
        "probe_timeout": 3,
        "agent_timeout": 6,
        "retry_interval": 3,
        "max_fences_per_hour": 1000,
    },
    "uniserver_evacuation": {
        "retry_interval": 3,
        "max_retry_interval": 20,
        "timeout": 60,
    },
}


def run(seed: int, faults: int, lying_fence: bool) -> dict[str, Any]:
    """Random faults hit real guests, and a checker counts the harm."""
    began = time.monotonic()
    with lab.running(Plan.new(HOSTS, fake=False), _OPTIONS) as plan:
        result = _Storm(plan, random.Random(seed)).run(faults, lying_fence)
    return {
        "seed": seed,
        **result,
        "minutes": round((time.monotonic() - began) / 60, 1),
    }


class _Storm:
    def __init__(self, plan: Plan, chance: random.Random) -> None:
        self._chance, self._say = chance, lab.progress()
        self._admin, self._control = Client(plan), Control(plan)
        self._hosts = [Host(plan, name) for name in plan.hosts]
        self._faults = Faults(self._admin, self._control)
        #: By host, or None for the control plane.
        self._running: dict[str | None, futures.Future[None]] = {}

    def run(self, count: int, lying: bool) -> dict[str, Any]:
        image = population.image_ids(self._admin)[0]
        servers = [
            self._admin.boot(
                f"priority-{priority}", image, host=self._hosts[n % HOSTS].name
            )
            for n, priority in enumerate(PRIORITIES)
        ]
        with QemuWatch(servers) as watch, futures.ThreadPoolExecutor() as pool:
            until(lambda: not self._lost(servers, watch), "the guests to run")
            disks = {server: self._disk(server) for server in servers}
            if None in disks.values():
                raise LabError("the guests' disks are not where the checker looks")
            for host in self._hosts if lying else ():
                host.bmc.lying.touch()
            kinds = self._draw(count)
            for number, kind in enumerate(kinds, 1):
                self._say(f"fault {number}: {self._begin(kind, pool)}")
                time.sleep(self._chance.uniform(*GAP))
            lost, leaked = self._heal(servers, watch, 0 if lying else HEALING)
        lost |= {server for server in servers if self._disk(server) != disks[server]}
        return {
            "faults": len(kinds),
            "host_outages": len(self._faults.outages),
            "hosts_recovered": sum(each.recovered for each in self._faults.outages),
            "double_runs": len(watch.twice),
            "lost_servers": len(lost),
            "healthy_hosts_fenced": self._healthy_hosts_fenced(),
            "leaked_allocations": len(leaked),
        }

    def _draw(self, count: int) -> list[str]:
        kinds: list[str] = []
        while len(kinds) < count:
            kinds += self._chance.sample(DECK, len(DECK))
        return kinds[:count]

    def _begin(self, kind: str, pool: futures.Executor) -> str:
        fault: Callable[..., None] = getattr(self._faults, kind)
        seconds, pick = self._chance.uniform(*DURATION), self._chance.random()
        if kind in _OF_THE_CONTROL_PLANE:
            until(lambda: None not in self._busy(), "the last outage", timeout=900)
            self._running[None] = pool.submit(fault, seconds)
            return kind
        until(
            lambda: len(self._busy() - {None}) < _HOSTS_AT_ONCE, "a host", timeout=900
        )
        free = [host for host in self._hosts if host.name not in self._busy()]
        # An empty host has nothing to lose.
        choices = [host for host in free if host.on and host.guests()] or free
        host = choices[int(pick * len(choices))]
        mend(host)
        self._running[host.name] = pool.submit(fault, host, seconds)
        return f"{kind} on {host.name}"

    def _busy(self) -> set[str | None]:
        for key, job in list(self._running.items()):
            if job.done():
                self._running.pop(key).result()
        return set(self._running)

    def _heal(
        self, servers: list[str], watch: QemuWatch, patience: float
    ) -> tuple[set[str], set[tuple[str, str]]]:
        self._say("healing")
        until(lambda: not self._busy(), "the last faults", timeout=900)
        in_parallel(*(functools.partial(mend, host) for host in self._hosts))
        deadline = time.monotonic() + patience
        while True:
            with contextlib.suppress(ClientException):
                lost, leaked = self._lost(servers, watch), self._leaked(servers)
                if not (lost or leaked) or time.monotonic() > deadline:
                    for each in (*lost, *leaked):
                        self._say(f"amiss: {each}")
                    return lost, leaked
            if time.monotonic() > deadline + HEALING:
                raise LabError("the APIs have not come back")
            time.sleep(2)

    def _lost(self, servers: list[str], watch: QemuWatch) -> set[str]:
        """Those that are not ACTIVE, or do not run on the host that Nova names."""
        guests = {host.name: host.guests() for host in self._hosts}
        return {
            each["id"]
            for each in map(self._admin.server, servers)
            if (each["status"], each[TASK]) != ("ACTIVE", None)
            or each["id"] not in guests.get(each[HOST], ())
            or not watch.copies[each["id"]]
        }

    def _leaked(self, servers: list[str]) -> set[tuple[str, str]]:
        """Allocations without their server, and the reverse."""
        allocations = self._admin.allocations
        held = {(each, h.name) for h in self._hosts for each in allocations(h.name)}
        return held ^ {(each, self._admin.server(each)[HOST]) for each in servers}

    def _disk(self, server: str) -> int | None:
        """The identity of its file on the storage server."""
        disk = Path(f"/proc/{self._control.pid}/root/run/brick", server, "disk")
        return disk.stat().st_ino if disk.exists() else None

    def _healthy_hosts_fenced(self) -> int:
        return sum(
            not any(
                each.host == host.name and each.began <= float(moment) <= each.ended
                for each in self._faults.outages
            )
            for host in self._hosts
            if host.bmc.log.exists()
            for moment in host.bmc.log.read_text().split()
        )
