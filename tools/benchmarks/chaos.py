"""Random faults hit a cloud of libvirt hosts, and a checker counts the harm."""

import collections
import contextlib
import datetime
import functools
import random
import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from keystoneauth1.exceptions import ClientException, Conflict

from tools.benchmarks import moments, recovery, restart_audit
from tools.benchmarks.boot_watch import BootWatch
from tools.benchmarks.chaos_guests import CountingGuests, Guests, Harm, LinuxGuests
from tools.benchmarks.chaos_parking import Parking
from tools.benchmarks.faults import Faults, guests_on, mend
from tools.benchmarks.guest_faults import PATIENCE, GuestFaults
from tools.benchmarks.qemu_watch import QemuWatch
from tools.labcloud import lab
from tools.labcloud.client import HOST, TASK, Client
from tools.labcloud.control import Control, in_parallel
from tools.labcloud.host import SERVICE, Host
from tools.labcloud.linux_guest.consoles import ConsoleWatch
from tools.labcloud.plan import LabError, Options, Plan
from tools.labcloud.waiting import until

HOSTS, FAULTS = 4, 30
GUEST_FAULTS = (
    *("kill_guest", "panic_guest", "hang_guest"),
    *("power_off_guest", "stop_server"),
)
# Each deck of faults is shuffled, so that every kind comes up.
DECK = (
    *("kill", "kill", "hang", "freeze", "partition", "partition", "dead_bmc"),
    *("cut_storage", "clean_reboot", "unclean_reboot", *GUEST_FAULTS),
    *("storm", "storm", "kill_compute", "kill_recovery", "kill_recovery"),
    *("kill_scheduler", "queue_outage", "database_outage"),
)
_CEPH_OUTAGES = ("cinder_outage", "neutron_outage", "ceph_outage")
CEPH_DECK = (*DECK, *_CEPH_OUTAGES, "kill_with_bmc")
_OF_THE_CONTROL_PLANE = (
    *_CEPH_OUTAGES,
    "kill_recovery",
    "kill_scheduler",
    "queue_outage",
    "database_outage",
)
# Seconds between two faults, the most that one lasts, and the time to heal at the end.
GAP, DURATION, HEALING = (1, 12), (30, 70), 400
_HOSTS_AT_ONCE, _LOOK = 2, 4
# With parking, the faults wait this many seconds for a parked host after so many.
_LULL, _FAULTS_PER_LULL = 120, 6
_OPTIONS: Options = {
    "DEFAULT": {
        "report_interval": 2,
        "rpc_response_timeout": 20,
        "long_rpc_timeout": 60,
        "vif_plugging_timeout": 90,
        # With this report a host shows that it still reaches its storage.
        "update_resources_interval": 15,
        # Nova misses a guest's shutdown in an outage, and by default finds it only
        # after ten minutes. Until then the owner cannot start the server.
        "sync_power_state_interval": 60,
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
    "uniserver_guests": {"boot_time": 45, "watch_interval": 2, "max_restarts": 100},
    "uniserver_storage": {"probe_interval": 3, "storage_timeout": 20},
    "uniserver_evacuation": {
        "retry_interval": 3,
        "max_retry_interval": 20,
        "timeout": 60,
    },
}


def run(
    seed: int,
    faults: int,
    only: Sequence[str] | None,
    lying_fence: bool,
    sabotage: bool,
    profile: str,
    parking: bool,
) -> dict[str, Any]:
    """Random faults hit real guests, and a checker counts the harm."""
    began, plan = time.monotonic(), Plan.new(HOSTS, ceph=profile == "ceph")
    deck, chance = CEPH_DECK if plan.ceph else DECK, random.Random(seed)
    if sabotage and not plan.ceph:
        raise LabError("--sabotage needs --profile ceph")
    if unknown := sorted(set(only or ()) - set(deck)):
        raise LabError(f"--only: {unknown[0]} needs --profile ceph")
    kinds = draw(only or deck, faults, chance)
    with lab.running(plan, _OPTIONS), ConsoleWatch() as consoles:
        guests = LinuxGuests(plan, consoles) if plan.ceph else CountingGuests(plan)
        with BootWatch(guests.ids, guests.output) as boots:
            result = _Storm(plan, guests, boots, chance, parking).run(
                kinds, lying_fence, sabotage
            )
        if isinstance(guests, LinuxGuests):
            result["acknowledged_writes"] = guests.acknowledged_writes()
    return {
        "seed": seed,
        **result,
        "minutes": round((time.monotonic() - began) / 60, 1),
    }


def draw(deck: Sequence[str], count: int, chance: random.Random) -> list[str]:
    kinds: list[str] = []
    while len(kinds) < count:
        kinds += chance.sample(deck, len(deck))
    return kinds[:count]


class _Storm:
    def __init__(
        self,
        plan: Plan,
        guests: Guests,
        boots: BootWatch,
        chance: random.Random,
        parking: bool,
    ) -> None:
        self._guests, self._boots = guests, boots
        self._chance, self._say = chance, lab.progress()
        self._admin, self._control = Client(plan), Control(plan)
        self._hosts = [Host(plan, name) for name in plan.hosts]
        self._faults = Faults(self._admin, self._control)
        self._guest_faults = GuestFaults(self._admin, boots)
        self._parking = Parking(self._control, self._hosts) if parking else None
        #: By host, or None for the control plane.
        self._running: dict[str | None, futures.Future[None]] = {}

    def run(self, kinds: list[str], lying: bool, sabotage: bool) -> dict[str, Any]:
        parking, cycles = self._parking, dict[str, int]()
        with (
            QemuWatch(self._guests.ids) as watch,
            parking.watching() if parking else contextlib.nullcontext(),
            futures.ThreadPoolExecutor() as pool,
        ):
            if any(self._await_health(watch, HEALING).values()):
                raise LabError("the guests are not well before the first fault")
            plan = self._control.plan
            recovery.await_trust(self._admin, plan.hosts, 2 if plan.ceph else 1)
            for host in self._hosts if lying else ():
                host.bmc.lying.touch()
            if parking:
                parking.turn(on=True)
                until(self._one_is_parked, "a host to be parked", HEALING)
            for number, kind in enumerate(kinds, 1):
                if parking and not number % _FAULTS_PER_LULL:
                    self._lull()
                self._say(f"fault {number}: {self._begin(kind, pool)}")
                time.sleep(self._chance.uniform(*GAP))
            self._say("healing")
            until(lambda: not self._busy(), "the last faults", timeout=900)
            cycles = parking.counts() if parking else cycles
            harm = self._await_health(watch, 0 if lying else HEALING)
            if parking:
                # The product must then wake each host that it has parked.
                parking.turn(on=False)
            if not lying:
                until(self._all_released, "each host to rejoin")
                if parking and not any(harm.values()):
                    harm = self._await_health(watch, HEALING)
            if sabotage and isinstance(self._guests, LinuxGuests):
                if any(_joined(harm, self._guests.lasting_harm()).values()):
                    raise LabError("the guests are not well before the sabotage")
                self._guests.sabotage()
                harm = self._await_health(watch, 0)
        harm = _joined(harm, self._guests.lasting_harm()) | self._wrong_restarts()
        if parking:
            harm["parked_hosts_fenced"] = parking.fenced()
        for name, found in harm.items():
            for each in list(found)[:10]:
                self._say(f"{name}: {each}")
        recovered = [each.kind for each in self._faults.outages if each.recovered]
        return {
            "faults": len(kinds),
            "kinds": collections.Counter(sorted(kinds)),
            "host_outages": len(self._faults.outages),
            "hosts_recovered": len(recovered),
            "recovered_after": collections.Counter(sorted(recovered)),
            "restarts": sum(len(self._boots.boots(e)[1:]) for e in self._guests.ids),
            **cycles,
            "double_runs": len(watch.twice),
            "healthy_hosts_fenced": self._healthy_hosts_fenced(),
            **{name: len(found) for name, found in harm.items()},
        }

    def _begin(self, kind: str, pool: futures.Executor) -> str:
        seconds, pick = self._chance.uniform(*DURATION), self._chance.random()
        if kind in _OF_THE_CONTROL_PLANE:
            self._await_control_plane()
            self._running[None] = pool.submit(getattr(self._faults, kind), seconds)
            return kind
        until(
            lambda: len(self._busy() - {None}) < _HOSTS_AT_ONCE, "a host", timeout=900
        )
        if kind in GUEST_FAULTS:
            what = f"a running guest for {kind}"
            return until(lambda: self._hit_guest(kind, pick, pool), what, HEALING, 1)
        if self._parking and kind == "clean_reboot":
            self._await_control_plane()
        choices = until(self._targets, f"a host for {kind}", timeout=900)
        host = choices[int(pick * len(choices))]
        mend(host)
        if kind == "clean_reboot":
            self._announce_stop(host)
        if host.parked:
            return self._begin(kind, pool)
        self._running[host.name] = pool.submit(
            getattr(self._faults, kind), host, seconds
        )
        return f"{kind} on {host.name}"

    def _targets(self) -> list[Host]:
        """An empty host has nothing to lose, and with parking may be shutting down."""
        free = self._free()
        found = [host for host in free if guests_on(host)]
        if found or not self._parking:
            return found or free
        self._mend_hosts(free)
        return []

    def _one_is_parked(self) -> bool:
        self._mend_hosts(self._free())
        return any(host.parked and not host.on for host in self._hosts)

    def _lull(self) -> None:
        """Let a host be parked, which an unbroken run of faults would prevent."""
        deadline = time.monotonic() + _LULL
        until(
            lambda: self._one_is_parked() or time.monotonic() > deadline, "a lull", 900
        )

    def _hit_guest(self, kind: str, pick: float, pool: futures.Executor) -> str | None:
        """Hit a guest if one runs. Its host has no other fault until it is back."""
        found = [
            (h, s) for h in self._free() for s in self._guest_faults.targets(h)[:1]
        ]
        if not found:
            self._mend_hosts(self._free())
            return None
        host, server = found[int(pick * len(found))]
        if kind == "stop_server":
            # Nova would lose the request.
            self._await_control_plane()
        # The guest may just have left.
        with contextlib.suppress(LabError, Conflict):
            outcome = getattr(self._guest_faults, kind)(host, server)
            self._running[host.name] = pool.submit(outcome)
            return f"{kind} {server} on {host.name}"
        return None

    def _announce_stop(self, host: Host) -> None:
        """Stop the host's service while it can say so, or the stop is not clean."""

        def is_up() -> bool:
            mend(host)
            return bool(self._admin.service(host.name)["state"] == "up")

        self._await_control_plane()
        until(is_up, f"{host.name} to rejoin", HEALING)
        moments.await_heartbeat(self._admin, host.name)
        host.stop(SERVICE)

    def _await_control_plane(self) -> None:
        until(lambda: None not in self._busy(), "the last outage", timeout=900)

    def _free(self) -> list[Host]:
        busy = self._busy()
        return [host for host in self._hosts if host.name not in busy]

    def _busy(self) -> set[str | None]:
        for key, job in list(self._running.items()):
            if job.done():
                self._running.pop(key).result()
        return set(self._running)

    def _await_health(self, watch: QemuWatch, patience: float) -> Harm:
        """Return the harm once there is none, or once the time is up."""
        servers, deadline = self._guests.ids, time.monotonic() + patience
        while time.monotonic() < deadline + HEALING:
            self._mend_hosts(self._hosts)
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

    def _mend_hosts(self, hosts: Sequence[Host]) -> None:
        """Start each host that is off. A fence may land after the last fault."""
        in_parallel(*(functools.partial(mend, host) for host in hosts))

    def _all_released(self) -> bool:
        self._mend_hosts(self._hosts)
        services = (self._admin.service(host.name) for host in self._hosts)
        # Nova counts a host as up for a minute after its shutdown.
        parked = any(host.parked for host in self._hosts)
        return not parked and all(each["state"] == "up" for each in services)

    def _lost(self, servers: list[str], watch: QemuWatch) -> set[str]:
        """Those that are not ACTIVE, or do not run on the host that Nova names."""
        guests = {host.name: guests_on(host) for host in self._hosts}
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
                each.host == host.name and each.justifies_fence(moment)
                for each in self._faults.outages
            )
            for host in self._hosts
            for moment in host.bmc.cuts()
        )

    def _wrong_restarts(self) -> Harm:
        causes = list(self._guest_faults.causes)
        for host in self._hosts:
            cuts, evacuations = host.bmc.cuts(), self._evacuations(host)
            for outage in self._faults.outages:
                if outage.host == host.name:
                    causes += outage.causes(cuts, evacuations)
        boots = {each: self._boots.boots(each) for each in self._guests.ids}
        return {
            "needless_restarts": restart_audit.needless_restarts(boots, causes),
            "missed_restarts": restart_audit.missed_restarts(boots, causes, PATIENCE),
        }

    def _evacuations(self, host: Host) -> list[float]:
        """Return when each evacuation from the host was requested."""
        path = f"/os-migrations?migration_type=evacuation&source_compute={host.name}"
        return [
            datetime.datetime.fromisoformat(f"{each['created_at']}Z").timestamp()
            for each in self._admin.call("compute", "GET", path)["migrations"]
        ]


def _joined(first: Harm, second: Harm) -> Harm:
    return {
        name: {*first.get(name, ()), *second.get(name, ())} for name in first | second
    }
