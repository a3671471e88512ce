"""How soon the servers of a failed host run again, beside doing it by hand."""

import datetime
import functools
import json
import random
import re
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tools.benchmarks import first_ping, guest_crash, moments
from tools.benchmarks.moments import NOVA_BEAT
from tools.labcloud import configs, lab, population
from tools.labcloud.client import Client
from tools.labcloud.control import RECOVERY, Control, in_parallel
from tools.labcloud.host import FAKE_VCPUS, SERVICE, Host
from tools.labcloud.plan import LabError, Options, Plan, merged
from tools.labcloud.waiting import until

DESTINATIONS, VCPUS = 2, 8
MIXED, HIGH = (3, 2, 1, 0) * 2, (3, 2) * 4
TUNED_BEAT = 2
# By hand, a power loss, a hang, a full cloud, and tuned.
_CASES = 5
#: Puts back the defaults that bear on the time, where the lab has others.
DEFAULTS: Options = {
    "DEFAULT": {"report_interval": NOVA_BEAT},
    "quota": {"instances": -1, "cores": -1, "ram": -1},
    "uniserver_recovery": {"interval": 10, "restore_delay": 60},
    "uniserver_fencing": {
        "probe_command": "virsh --readonly --connect qemu+tcp://{host}/system "
        "list --uuid"
    },
}
_SMALL: Options = {
    "DEFAULT": {"reserved_host_cpus": FAKE_VCPUS - VCPUS, "cpu_allocation_ratio": 1}
}
_TUNED: Options = {
    "DEFAULT": {"report_interval": TUNED_BEAT},
    "uniserver_fencing": {"silence": 6, "watch_interval": 1, "probe_timeout": 2},
}

Times = dict[str, float]


def run(seed: int, rounds: int, profile: str) -> dict[str, Any]:
    """How soon servers run again after a failure, beside doing it by hand."""
    if profile == "ceph":
        times = _medians(first_ping.rounds(seed, rounds))
        return {"seed": seed, "rounds": rounds, **times}
    # Each round uses up a host, which is quicker than repairing one.
    plan = Plan.new(DESTINATIONS + _CASES * rounds + 2, fake=True)
    plan.real = plan.hosts[-2:]
    small = {name: _SMALL for name in plan.hosts if name not in plan.real}
    with lab.running(plan, DEFAULTS, small):
        shares = moments.draw(random.Random(seed), rounds)
        return {"seed": seed, "rounds": rounds, **_Trial(plan).run(shares)}


def await_trust(admin: Client, hosts: Collection[str], devices: int = 1) -> None:
    """Wait until the recovery service trusts this many fence devices of each host."""

    def trusts_all() -> bool:
        found = admin.call("compute", "GET", "/os-aggregates")["aggregates"]
        marks = {k: v for each in found for k, v in each["metadata"].items()}
        trust = (json.loads(marks.get(f"uniserver:trust:{h}", "{}")) for h in hosts)
        return all(len(each.get("devices", ())) >= devices for each in trust)

    until(trusts_all, "the fence devices to be trusted")


class _Trial:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._say = plan, lab.progress()
        self._admin, self._control = Client(plan), Control(plan)
        self._image = population.image_ids(self._admin)[0]
        self._hosts = [Host(plan, name) for name in plan.hosts if name not in plan.real]
        self._doomed = self._hosts[DESTINATIONS:]

    def run(self, shares: Sequence[float]) -> dict[str, Any]:
        """Run each case once at each of these moments between two heartbeats."""
        # So that the probe costs what it does in a real cloud.
        in_parallel(*(host.start_libvirt for host in self._hosts))
        for host in self._doomed:
            self._admin.set_service(host.name, status="disabled")
        crash = self._guest_crash()
        await_trust(self._admin, [host.name for host in self._hosts])
        floor, lost, hung = [], [], []
        for delay in (share * NOVA_BEAT for share in shares):
            floor.append(self._by_hand())
            lost.append(self._round(Host.kill, MIXED, delay))
            hung.append(self._round(Host.hang, MIXED, delay))
        full = [self._round(Host.kill, HIGH, s * NOVA_BEAT, full=True) for s in shares]
        self._tune()
        tuned = [self._round(Host.kill, MIXED, s * TUNED_BEAT) for s in shares]
        usual = _medians(lost) | _medians(floor)
        return {
            **usual,
            "ratio": round(usual["evacuation_s"] / usual["floor_s"], 2),
            "power_loss": _medians(lost),
            "hang": _medians(hung),
            "guest_crash": crash,
            "full_cloud": _medians(full),
            "tuned": _medians(tuned),
        }

    def _guest_crash(self) -> Times:
        ours, stock = (Host(self._plan, name) for name in self._plan.real)
        times = guest_crash.measure(ours, stock)
        for host in (ours, stock):
            host.kill()
            service = self._admin.service(host.name)["id"]
            down = {"forced_down": True}
            self._admin.call("compute", "PUT", f"/os-services/{service}", down)
        return times

    def _tune(self) -> None:
        """Restart all that sends or judges heartbeats, with the tuned options."""

        def restart_host(host: Host) -> None:
            host.stop(SERVICE, cleanly=False)
            host.configure(DEFAULTS, _SMALL, _TUNED)
            host.start_service()

        def restart(service: str) -> None:
            self._control.stop(service, cleanly=False)
            self._control.start(service)

        self._control.stop_recovery()
        configs.write_all(self._plan, merged(DEFAULTS, _TUNED))
        services = ("conductor", "cell-conductor", "scheduler")
        in_parallel(*(functools.partial(restart, each) for each in services))
        hosts = (*self._hosts[:DESTINATIONS], *self._doomed)
        in_parallel(*(functools.partial(restart_host, each) for each in hosts))
        self._control.start_recovery()
        settled = time.monotonic() + configs.SETTLE_TIME
        until(lambda: time.monotonic() > settled, "the new services to settle")

    def _by_hand(self) -> Times:
        host, servers = self._prepare(MIXED)
        service = self._admin.service(host.name)["id"]
        # Or the recovery service could find the heartbeat overdue, and help.
        moments.await_heartbeat(self._admin, host.name)
        host.kill()
        began = time.time()
        self._admin.call(
            "compute", "PUT", f"/os-services/{service}", {"forced_down": True}
        )
        for server in servers:
            self._admin.call(
                "compute", "POST", f"/servers/{server}/action", {"evacuate": {}}
            )
        times = {"floor_s": self._arrivals(host, servers)[-1] - began}
        return self._finish("by hand", times)

    def _round(
        self,
        fail: Callable[[Host], None],
        priorities: Sequence[int],
        delay: float,
        *,
        full: bool = False,
    ) -> Times:
        host, servers = self._prepare(priorities)
        for each in self._hosts[:DESTINATIONS] if full else ():
            self._boot([0] * VCPUS, each)
        moments.await_moment(self._admin, host.name, delay)
        failed = time.time()
        fail(host)
        fenced = until(lambda: self._fenced(host), f"the fence of {host.name}", pause=0)
        arrivals = self._arrivals(host, servers)
        times = {
            "first_active_s": arrivals[0] - failed,
            "last_active_s": arrivals[-1] - failed,
            "evacuation_s": arrivals[-1] - fenced,
            "fence_s": fenced - failed,
        }
        return self._finish(f"{fail.__name__} {delay:.1f} s after a heartbeat", times)

    def _prepare(self, priorities: Sequence[int]) -> tuple[Host, list[str]]:
        host = self._doomed.pop()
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
        """Return when the recovery service confirmed the host off, if it has."""
        time.sleep(0.2)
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

    def _finish(self, case: str, times: Times) -> Times:
        self._say(f"{case}: " + ", ".join(f"{k} {v:.1f}" for k, v in times.items()))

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
