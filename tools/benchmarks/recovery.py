"""How soon the servers of a killed host run again, beside doing it by hand."""

import datetime
import random
import re
import statistics
import time
from collections.abc import Sequence
from typing import Any

from tools.benchmarks import first_ping
from tools.labcloud import configs, lab, population
from tools.labcloud.client import Client
from tools.labcloud.control import RECOVERY, Control, in_parallel
from tools.labcloud.host import FAKE_VCPUS, SERVICE, Host
from tools.labcloud.plan import LabError, Options, Plan
from tools.labcloud.waiting import until

DESTINATIONS, VCPUS = 2, 8
MIXED, HIGH = (3, 2, 1, 0) * 2, (3, 2) * 4
NOVA_BEAT, TUNED_BEAT = 10, 2
_CASES = 4
_HOSTS: dict[str, Any] = {
    "reserved_host_cpus": FAKE_VCPUS - VCPUS,
    "cpu_allocation_ratio": 1,
}
_FENCING = {
    "probe_command": "virsh --readonly --connect qemu+tcp://{host}/system list --uuid",
}
_TUNED = {"silence": 6, "watch_interval": 1, "probe_timeout": 2}

Times = dict[str, float]


def run(seed: int, rounds: int, profile: str) -> dict[str, Any]:
    """How soon the servers of a killed host run again, beside doing it by hand."""
    if profile == "ceph":
        times = _medians(first_ping.rounds(seed, rounds))
        return {"seed": seed, "rounds": rounds, **times}
    # Each round uses up a host, which is quicker than mending one.
    plan = Plan.new(DESTINATIONS + _CASES * rounds, fake=True)
    with lab.running(plan, _options({})):
        return {"seed": seed, "rounds": rounds, **_Ward(plan, seed, rounds).run()}


def _options(tuning: dict[str, Any]) -> Options:
    return {
        "DEFAULT": {"report_interval": TUNED_BEAT, **_HOSTS},
        "quota": {"instances": -1, "cores": -1, "ram": -1},
        "uniserver_recovery": {"interval": 10, "restore_delay": 60},
        "uniserver_fencing": _FENCING | tuning,
    }


class _Ward:
    def __init__(self, plan: Plan, seed: int, rounds: int) -> None:
        self._plan, self._rounds, self._chance = plan, rounds, random.Random(seed)
        self._admin, self._control, self._say = (
            Client(plan),
            Control(plan),
            lab.progress(),
        )
        self._image = population.image_ids(self._admin)[0]
        self._hosts = [Host(plan, name) for name in plan.hosts]
        self._doomed = self._hosts[DESTINATIONS:]

    def run(self) -> dict[str, Any]:
        # So that the second opinion costs what it does in a real cloud.
        in_parallel(*(host.start_libvirt for host in self._hosts))
        for host in self._doomed:
            self._admin.set_service(host.name, status="disabled")
        usual = [
            self._by_hand() | self._round(MIXED, NOVA_BEAT) for _ in range(self._rounds)
        ]
        full = [self._round(HIGH, NOVA_BEAT, full=True) for _ in range(self._rounds)]
        configs.write_all(self._plan, _options(_TUNED))
        for service in RECOVERY:
            self._control.stop(service)
            self._control.start(service)
        settled = time.monotonic() + configs.SETTLE_TIME
        until(lambda: time.monotonic() > settled, "the new services to settle")
        tuned = [self._round(MIXED, TUNED_BEAT) for _ in range(self._rounds)]
        medians = _medians(usual)
        ratio = round(medians["evacuation_s"] / medians["floor_s"], 2)
        return {
            **medians,
            "ratio": ratio,
            "full_cloud": _medians(full),
            "tuned": _medians(tuned),
        }

    def _by_hand(self) -> Times:
        host, servers = self._prepare(MIXED, TUNED_BEAT)
        service = self._admin.service(host.name)["id"]
        host.kill()
        began = time.time()
        self._admin.call(
            "compute", "PUT", f"/os-services/{service}", {"forced_down": True}
        )
        for server in servers:
            self._admin.call(
                "compute", "POST", f"/servers/{server}/action", {"evacuate": {}}
            )
        return self._finish({"floor_s": self._arrivals(host, servers)[-1] - began})

    def _round(self, priorities: Sequence[int], beat: int, full: bool = False) -> Times:
        host, servers = self._prepare(priorities, beat)
        for each in self._hosts[:DESTINATIONS] if full else ():
            self._boot([0] * VCPUS, each)
        # A host dies at any point between two heartbeats.
        time.sleep(self._chance.uniform(0, beat))
        killed = time.time()
        host.kill()
        fenced = until(lambda: self._fenced(host), f"the fence of {host.name}")
        arrivals = self._arrivals(host, servers)
        return self._finish(
            {
                "first_active_s": arrivals[0] - killed,
                "last_active_s": arrivals[-1] - killed,
                "evacuation_s": arrivals[-1] - fenced,
            }
        )

    def _prepare(self, priorities: Sequence[int], beat: int) -> tuple[Host, list[str]]:
        host = self._doomed.pop()
        if beat != TUNED_BEAT:
            host.stop(SERVICE, cleanly=False)
            host.configure({"DEFAULT": {"report_interval": beat, **_HOSTS}})
            host.start_service()
        self._admin.set_service(host.name, status="enabled")
        return host, self._boot(priorities, host)

    def _boot(self, priorities: Sequence[int], host: Host) -> list[str]:
        boot = self._admin.boot
        servers = [
            boot(f"priority-{n}", self._image, host=host.name) for n in priorities
        ]
        self._check(servers)
        return servers

    def _check(self, servers: list[str]) -> None:
        for server in servers:
            if (status := self._admin.await_idle(server)["status"]) != "ACTIVE":
                raise LabError(f"server {server} is {status}")

    def _fenced(self, host: Host) -> float | None:
        """When the service had read the power back."""
        log = "".join(self._control.log(each).read_text() for each in RECOVERY)
        found = re.search(rf"(?m)^(\S+ \S+) .* ALERT fenced: .* host {host.name} ", log)
        return datetime.datetime.fromisoformat(found[1]).timestamp() if found else None

    def _arrivals(self, host: Host, servers: list[str]) -> list[float]:
        """Nova gives a server its new host just after it has turned ACTIVE."""
        times: list[float] = []

        def all_gone() -> bool:
            gone = len(servers) - len(self._admin.servers_on(host.name))
            times.extend([time.time()] * (gone - len(times)))
            time.sleep(0.2)
            return gone == len(servers)

        until(all_gone, f"the servers to leave {host.name}", timeout=600, pause=0)
        self._check(servers)
        return times

    def _finish(self, times: Times) -> Times:
        self._say(", ".join(f"{name} {value:.1f}" for name, value in times.items()))

        def listed() -> Any:
            return self._admin.call("compute", "GET", "/servers")["servers"]

        for server in listed():
            self._admin.call("compute", "DELETE", f"/servers/{server['id']}")
        until(lambda: not listed(), "the servers to go")
        return times


def _medians(rounds: list[Times]) -> Times:
    return {
        name: round(statistics.median(r[name] for r in rounds), 1) for name in rounds[0]
    }
