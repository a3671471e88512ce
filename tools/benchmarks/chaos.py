"""Random faults hit a cloud of libvirt hosts, and a checker counts the harm."""

import contextlib
import functools
import random
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

from keystoneauth1.exceptions import ClientException

from tools.benchmarks.chaos_guests import CountingGuests, Guests, Harm, LinuxGuests
from tools.benchmarks.faults import Faults, mend
from tools.benchmarks.qemu_watch import QemuWatch
from tools.labcloud import lab
from tools.labcloud.client import HOST, TASK, Client
from tools.labcloud.control import Control, in_parallel
from tools.labcloud.host import Host
from tools.labcloud.linux_guest.consoles import ConsoleWatch
from tools.labcloud.plan import LabError, Options, Plan
from tools.labcloud.waiting import until

HOSTS = 4
# Each deck of faults is shuffled, so that every kind comes up.
DECK = (
    *("kill", "kill", "freeze", "freeze", "partition", "partition", "dead_bmc"),
    *("storm", "storm", "kill_compute", "kill_recovery", "kill_recovery"),
    *("kill_scheduler", "queue_outage", "database_outage"),
)
CEPH_FAULTS = ("cinder_outage", "neutron_outage", "ceph_outage")
_OF_THE_CONTROL_PLANE = (
    *CEPH_FAULTS,
    "kill_recovery",
    "kill_scheduler",
    "queue_outage",
    "database_outage",
)
# Seconds between two faults, the most that one lasts, and the time to heal at the end.
GAP, DURATION, HEALING = (1, 12), (30, 70), 400
_HOSTS_AT_ONCE, _LOOK = 2, 4
_OPTIONS: Options = {
    "DEFAULT": {
        "report_interval": 2,
        "rpc_response_timeout": 20,
        "long_rpc_timeout": 60,
        "vif_plugging_timeout": 90,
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
    },
    "uniserver_evacuation": {
        "retry_interval": 3,
        "max_retry_interval": 20,
        "timeout": 60,
    },
}


def run(
    seed: int, faults: int, lying_fence: bool, sabotage: bool, profile: str
) -> dict[str, Any]:
    """Random faults hit real guests, and a checker counts the harm."""
    began, plan = time.monotonic(), Plan.new(HOSTS, ceph=profile == "ceph")
    if sabotage and not plan.ceph:
        raise LabError("--sabotage needs --profile ceph")
    with lab.running(plan, _OPTIONS), ConsoleWatch() as consoles:
        guests = LinuxGuests(plan, consoles) if plan.ceph else CountingGuests(plan)
        storm = _Storm(plan, guests, random.Random(seed))
        result = storm.run(faults, lying_fence, sabotage)
        if isinstance(guests, LinuxGuests):
            result["acknowledged_writes"] = guests.acknowledged_writes()
    return {
        "seed": seed,
        **result,
        "minutes": round((time.monotonic() - began) / 60, 1),
    }


class _Storm:
    def __init__(self, plan: Plan, guests: Guests, chance: random.Random) -> None:
        self._guests, self._chance, self._say = guests, chance, lab.progress()
        self._admin, self._control = Client(plan), Control(plan)
        self._hosts = [Host(plan, name) for name in plan.hosts]
        self._faults = Faults(self._admin, self._control)
        self._deck = (*DECK, *CEPH_FAULTS) if plan.ceph else DECK
        #: By host, or None for the control plane.
        self._running: dict[str | None, futures.Future[None]] = {}

    def run(self, count: int, lying: bool, sabotage: bool) -> dict[str, Any]:
        with QemuWatch(self._guests.ids) as watch, futures.ThreadPoolExecutor() as pool:
            if any(self._await_health(watch, HEALING).values()):
                raise LabError("the guests are not well before the first fault")
            for host in self._hosts if lying else ():
                host.bmc.lying.touch()
            kinds = self._draw(count)
            for number, kind in enumerate(kinds, 1):
                self._say(f"fault {number}: {self._begin(kind, pool)}")
                time.sleep(self._chance.uniform(*GAP))
            self._say("healing")
            until(lambda: not self._busy(), "the last faults", timeout=900)
            harm = self._await_health(watch, 0 if lying else HEALING)
            if not lying:
                until(self._all_released, "each host to rejoin")
            if sabotage and isinstance(self._guests, LinuxGuests):
                if any(_joined(harm, self._guests.lasting_harm()).values()):
                    raise LabError("the guests are not well before the sabotage")
                self._guests.sabotage()
                harm = self._await_health(watch, 0)
        harm = _joined(harm, self._guests.lasting_harm())
        for name, found in harm.items():
            for each in list(found)[:10]:
                self._say(f"{name}: {each}")
        return {
            "faults": len(kinds),
            "host_outages": len(self._faults.outages),
            "hosts_recovered": sum(each.recovered for each in self._faults.outages),
            "double_runs": len(watch.twice),
            "healthy_hosts_fenced": self._healthy_hosts_fenced(),
            **{name: len(found) for name, found in harm.items()},
        }

    def _draw(self, count: int) -> list[str]:
        kinds: list[str] = []
        while len(kinds) < count:
            kinds += self._chance.sample(self._deck, len(self._deck))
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
        choices = [host for host in free if _guests_on(host)] or free
        host = choices[int(pick * len(choices))]
        mend(host)
        self._running[host.name] = pool.submit(fault, host, seconds)
        return f"{kind} on {host.name}"

    def _busy(self) -> set[str | None]:
        for key, job in list(self._running.items()):
            if job.done():
                self._running.pop(key).result()
        return set(self._running)

    def _await_health(self, watch: QemuWatch, patience: float) -> Harm:
        """Return the harm once there is none, or once the time is up."""
        servers, deadline = self._guests.ids, time.monotonic() + patience
        while time.monotonic() < deadline + HEALING:
            self._mend_hosts()
            self._guests.note_progress()
            time.sleep(_LOOK)
            with contextlib.suppress(ClientException):
                own: Harm = {
                    "lost_servers": self._lost(servers, watch),
                    "leaked_allocations": self._leaked(servers),
                }
                harm = _joined(own, self._guests.passing_harm())
                if not any(harm.values()) or time.monotonic() > deadline:
                    return harm
        raise LabError("the APIs have not come back")

    def _mend_hosts(self) -> None:
        """Start each host that is off. A fence may land after the last fault."""
        in_parallel(*(functools.partial(mend, host) for host in self._hosts))

    def _all_released(self) -> bool:
        self._mend_hosts()
        services = (self._admin.service(host.name) for host in self._hosts)
        return all(each["state"] == "up" for each in services)

    def _lost(self, servers: list[str], watch: QemuWatch) -> set[str]:
        """Those that are not ACTIVE, or do not run on the host that Nova names."""
        guests = {host.name: _guests_on(host) for host in self._hosts}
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

    def _healthy_hosts_fenced(self) -> int:
        return sum(
            not any(
                each.host == host.name and each.began <= moment <= each.ended
                for each in self._faults.outages
            )
            for host in self._hosts
            for moment in host.bmc.cuts()
        )


def _guests_on(host: Host) -> set[str]:
    """Return the host's guests, or none if a fence has just switched it off."""
    with contextlib.suppress(LabError):
        return host.guests()
    return set()


def _joined(first: Harm, second: Harm) -> Harm:
    return {
        name: {*first.get(name, ()), *second.get(name, ())} for name in first | second
    }
