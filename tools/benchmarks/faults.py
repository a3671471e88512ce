"""The faults of the chaos benchmark. Each does its damage, waits, and mends it."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterator

from keystoneauth1.exceptions import ClientException

from tools.benchmarks.restart_audit import Cause
from tools.labcloud.client import Client
from tools.labcloud.control import RECOVERY, Control
from tools.labcloud.host import SERVICE, Host
from tools.labcloud.plan import LabError

#: Seconds after a host is reachable again in which a fence decided before may land.
GRACE = 8.0
# Seconds that are added to a fault whose recovery takes long.
_SLOW = 90.0


@dataclasses.dataclass
class Outage:
    """A time in which a host was out of service."""

    host: str
    kind: str
    #: All that were on the host during that time.
    servers: set[str]
    began: float = dataclasses.field(default_factory=time.time)
    ended: float = math.inf
    #: It had servers, and all of them left while it was out.
    recovered: bool = False

    def justifies_fence(self, moment: float) -> bool:
        return self.kind != "clean_reboot" and self.began <= moment <= self.ended

    def causes(
        self, cuts: Collection[float], evacuations: Collection[float]
    ) -> list[Cause]:
        """Return the restarts that it explains, given when its host was fenced.

        The arguments are the times of the host's power cuts and evacuations.
        """
        spans = [(cut, cut) for cut in cuts if self.justifies_fence(cut)]
        fenced = any(self.began <= each <= self.ended for each in (*cuts, *evacuations))
        # Guests go on after a freeze, with their disks.
        if self.kind != "freeze" and not (self.kind == "clean_reboot" and fenced):
            spans.append((self.began, self.ended))
        return [Cause(server, *span) for server in self.servers for span in spans]


@dataclasses.dataclass
class Faults:
    admin: Client
    control: Control
    outages: list[Outage] = dataclasses.field(default_factory=list)

    def kill(self, host: Host, seconds: float) -> None:
        self._disable("kill", host, seconds, host.kill)

    def kill_with_bmc(self, host: Host, seconds: float) -> None:
        # The BMC must time out, and then the host's watches in Ceph.
        self._disable("kill_with_bmc", host, seconds + _SLOW, host.kill_with_bmc)

    def hang(self, host: Host, seconds: float) -> None:
        self._disable("hang", host, seconds, host.hang, host.resume)

    def freeze(self, host: Host, seconds: float) -> None:
        self._disable("freeze", host, seconds, host.freeze, host.thaw)

    def partition(self, host: Host, seconds: float) -> None:
        self._disable("partition", host, seconds, host.cut, host.heal)

    def cut_storage(self, host: Host, seconds: float) -> None:
        def cut() -> None:
            # A guest is stuck only once it uses its disk. Linux does so by itself.
            idle = set() if host.plan.ceph else guests_on(host)
            host.cut_storage()
            for server in sorted(idle)[:1]:
                # It may just have left.
                with contextlib.suppress(LabError):
                    host.make_guest_write(server)

        self._disable("cut_storage", host, seconds + _SLOW, cut, host.heal)

    def dead_bmc(self, host: Host, seconds: float) -> None:
        """Cut a host off while its BMC hangs. With Ceph its guests go on writing."""
        host.bmc.dead.touch()
        try:
            cut = host.cut_management if host.plan.ceph else host.cut
            self._disable("dead_bmc", host, seconds / 2, cut, host.heal)
        finally:
            host.bmc.dead.unlink(missing_ok=True)

    def clean_reboot(self, host: Host, seconds: float) -> None:
        """Stay in the firmware for longer than silence."""
        with self._outage("clean_reboot", host):
            host.reboot(cleanly=True, seconds=seconds / 2)

    def unclean_reboot(self, host: Host, seconds: float) -> None:
        """Come back about when the fence is due."""
        with self._outage("unclean_reboot", host):
            if host.reboot(cleanly=False, seconds=seconds / 10):
                time.sleep(GRACE)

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
        kind: str,
        host: Host,
        seconds: float,
        damage: Callable[[], None],
        undo: Callable[[], None] = lambda: None,
    ) -> None:
        had = self.servers_on(host)
        with self._outage(kind, host) as outage:
            damage()
            while time.time() < outage.began + seconds and not outage.recovered:
                time.sleep(1)
                now = self.servers_on(host)
                outage.servers |= now or set()
                outage.recovered = bool(had) and now == set()
                had = had or now
            # A fence may switch it off at any moment.
            with contextlib.suppress(LabError):
                undo()
            if host.on:
                time.sleep(GRACE)
            # The block in Ceph of a host that has kept running ends only with a reboot.
            if host.plan.ceph and host.on and self._is_forced_down(host):
                host.kill()

    @contextlib.contextmanager
    def _outage(self, kind: str, host: Host) -> Iterator[Outage]:
        """Record an outage, which ends when the host runs its service again."""
        outage = Outage(host.name, kind, guests_on(host))
        self.outages.append(outage)
        yield outage
        mend(host)
        outage.ended = time.time()

    def _is_forced_down(self, host: Host) -> bool:
        with contextlib.suppress(ClientException):
            return bool(self.admin.service(host.name)["forced_down"])
        return False

    def servers_on(self, host: Host) -> set[str] | None:
        """None while the API fails."""
        with contextlib.suppress(ClientException):
            return self.admin.servers_on(host.name)
        return None


def guests_on(host: Host) -> set[str]:
    """Return the host's guests, or none if a fence has just switched it off."""
    with contextlib.suppress(LabError):
        return host.guests()
    return set()


def mend(host: Host) -> None:
    """Switch it on and start its service, again if a fence undoes that.

    A host that has shut itself down stays off, because the product must wake it.
    """
    with host.switching():
        if not host.parked:
            _start(host)


def _start(host: Host) -> None:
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
