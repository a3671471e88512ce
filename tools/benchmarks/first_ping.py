"""How soon the Linux guests answer again after a power loss, with default options."""

import random
import time
from concurrent import futures

from tools.benchmarks import moments
from tools.benchmarks.moments import NOVA_BEAT
from tools.labcloud import lab
from tools.labcloud.ceph_profile import network
from tools.labcloud.ceph_profile.servers import Kind, Server, Servers
from tools.labcloud.client import HOST, Client
from tools.labcloud.host import Host
from tools.labcloud.linux_guest.consoles import ConsoleWatch
from tools.labcloud.plan import LabError, Options, Plan
from tools.labcloud.waiting import until

HOSTS = 3
_OPTIONS: Options = {
    "DEFAULT": {"report_interval": NOVA_BEAT},
    "uniserver_recovery": {"interval": 10, "restore_delay": 60},
}


def rounds(seed: int, count: int) -> list[dict[str, float]]:
    """Kill a host with one server of each kind, and return each round's seconds."""
    shares = moments.draw(random.Random(seed), count)
    plan = Plan.new(HOSTS, ceph=True)
    with lab.running(plan, _OPTIONS), ConsoleWatch() as consoles:
        trial = _Trial(plan, consoles)
        return [trial.round(number, share) for number, share in enumerate(shares)]


class _Trial:
    def __init__(self, plan: Plan, consoles: ConsoleWatch) -> None:
        self._admin, self._consoles, self._say = Client(plan), consoles, lab.progress()
        self._hosts, checks = [Host(plan, name) for name in plan.hosts], Servers(plan)
        self._servers = [
            checks.boot(kind, "priority-3", host=plan.hosts[0]) for kind in Kind
        ]
        for server in self._servers:
            self._times_until_well(server, "", time.time())

    def round(self, number: int, share: float) -> dict[str, float]:
        source, destination, spare = (
            self._hosts[(number + each) % HOSTS] for each in range(3)
        )
        # The servers stay together, for the next round.
        self._admin.set_service(destination.name, status="enabled")
        self._admin.set_service(spare.name, status="disabled")
        moments.await_moment(self._admin, source.name, share * NOVA_BEAT)
        killed = time.time()
        source.kill()
        with futures.ThreadPoolExecutor() as pool:
            jobs = [
                pool.submit(self._times_until_well, each, source.name, killed)
                for each in self._servers
            ]
        active, ping, write = zip(*(job.result() for job in jobs), strict=True)
        times = {
            "first_ping_s": min(ping),
            "last_ping_s": max(ping),
            "first_active_s": min(active),
            "first_write_s": min(write),
        }
        self._say(", ".join(f"{name} {value:.1f}" for name, value in times.items()))
        source.boot()
        source.start_service()
        until(lambda: not self._admin.service(source.name)["forced_down"], "a release")
        source.repair()
        return times

    def _times_until_well(
        self, server: Server, dead: str, since: float
    ) -> tuple[float, float, float]:
        """Return the seconds until it has another host, answers, and has written."""
        before = self._consoles.acknowledged(server.id)
        until(lambda: self._admin.server(server.id)[HOST] != dead, "a new host", 600)
        active = time.time() - since
        until(lambda: network.answers(server.address, 0.25), "a ping", pause=0)
        ping = time.time() - since
        until(lambda: self._consoles.acknowledged(server.id) - before, "a record")
        if (status := self._admin.server(server.id)["status"]) != "ACTIVE":
            raise LabError(f"server {server.id} is {status}")
        return active, ping, time.time() - since
