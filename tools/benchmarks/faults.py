"""The faults of the chaos benchmark. Each does its damage, waits, and mends it."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable

from keystoneauth1.exceptions import ClientException

from tools.labcloud.client import Client
from tools.labcloud.control import RECOVERY, Control
from tools.labcloud.host import SERVICE, Host
from tools.labcloud.plan import LabError

#: Seconds after a host is reachable again in which a fence decided before may land.
GRACE = 8.0


@dataclasses.dataclass
class Outage:
    """A time in which a host was not healthy."""

    host: str
    began: float = dataclasses.field(default_factory=time.time)
    ended: float = math.inf
    #: It had servers, and all of them left while it was out.
    recovered: bool = False


@dataclasses.dataclass
class Faults:
    admin: Client
    control: Control
    outages: list[Outage] = dataclasses.field(default_factory=list)

    def kill(self, host: Host, seconds: float) -> None:
        self._disable(host, seconds, host.kill, lambda: None)

    def freeze(self, host: Host, seconds: float) -> None:
        self._disable(host, seconds, host.freeze, host.thaw)

    def partition(self, host: Host, seconds: float) -> None:
        self._disable(host, seconds, host.cut, host.heal)

    def dead_bmc(self, host: Host, seconds: float) -> None:
        """Just when it is needed."""
        host.bmc.dead.touch()
        try:
            self.partition(host, seconds / 2)
        finally:
            host.bmc.dead.unlink()

    def storm(self, host: Host, seconds: float) -> None:
        for _ in range(4):
            host.inject()
            time.sleep(1)

    def kill_compute(self, host: Host, seconds: float) -> None:
        host.stop(SERVICE, cleanly=False)
        time.sleep(seconds / 3)
        mend(host)

    def queue_outage(self, seconds: float) -> None:
        self._interrupt(seconds / 4, "rabbitmq")

    def database_outage(self, seconds: float) -> None:
        # For speed the lab's database would lose its last commits in a crash.
        self._interrupt(seconds / 4, "mariadb", cleanly=True)

    def cinder_outage(self, seconds: float) -> None:
        self._interrupt(seconds / 2, "cinder", "cinder-volume")

    def neutron_outage(self, seconds: float) -> None:
        self._interrupt(seconds / 2, "neutron", "neutron-rpc-server")

    def ceph_outage(self, seconds: float) -> None:
        self._interrupt(seconds / 2, "ceph-mon", "ceph-osd")

    def kill_scheduler(self, seconds: float) -> None:
        self._interrupt(0, "scheduler")

    def kill_recovery(self, seconds: float) -> None:
        active = self.control.active_recovery() or RECOVERY[0]
        self._interrupt(seconds / 4, active)

    def _interrupt(self, seconds: float, *services: str, cleanly: bool = False) -> None:
        for service in services:
            self.control.stop(service, cleanly=cleanly)
        time.sleep(seconds)
        for service in services:
            self.control.start(service)

    def _disable(
        self,
        host: Host,
        seconds: float,
        damage: Callable[[], None],
        undo: Callable[[], None],
    ) -> None:
        outage, had = Outage(host.name), self.servers_on(host)
        self.outages.append(outage)
        damage()
        while time.time() < outage.began + seconds and not outage.recovered:
            time.sleep(1)
            now = self.servers_on(host)
            outage.recovered = bool(had) and now == set()
            had = had or now
        # A fence may switch it off at any moment.
        with contextlib.suppress(LabError):
            undo()
        if host.on:
            time.sleep(GRACE)
        mend(host)
        outage.ended = time.time()

    def servers_on(self, host: Host) -> set[str] | None:
        """None while the API fails."""
        with contextlib.suppress(ClientException):
            return self.admin.servers_on(host.name)
        return None


def mend(host: Host) -> None:
    """Switch it on and start its service, again if a fence undoes that."""
    for tries_left in reversed(range(8)):
        try:
            if not host.on:
                host.boot()
            if not host.service_pid(SERVICE):
                host.start_service()
            host.ensure_network_agent()
        except LabError:
            if not tries_left:
                raise
        else:
            return
