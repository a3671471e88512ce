"""Boots and drains compete for a full cloud, and an audit counts the faults."""

import datetime
import random
import re
import time
from collections.abc import Iterator
from concurrent import futures
from typing import Any

from tools.benchmarks.race_audit import Race, Request, Resident, audit
from tools.labcloud import configs, lab, population
from tools.labcloud.client import HOST, TASK, Client
from tools.labcloud.control import Control
from tools.labcloud.host import FAKE_VCPUS, Host
from tools.labcloud.plan import LabError, Options, Plan
from tools.labcloud.waiting import until

SOUND_HOSTS, FAILING_HOSTS, VCPUS = 6, 2, 12
# The priority and the vCPUs of the servers that fill each kind of host.
ON_SOUND = ((0, 2), (0, 2), (0, 2), (1, 2), (1, 2), (None, 2))
ON_FAILING = ((3, 4), (3, 3), (2, 2), (2, 2), (None, 1))
# Together with the drains, the high-priority boots ask for more than can be freed.
HIGH_BOOTS = [(priority, vcpus) for priority in (2, 3) for vcpus in (1, 2, 3, 4)] * 3
LOW_BOOTS = [(0, 2)] * 24
CLIENTS = 16
_OPTIONS: Options = {
    "DEFAULT": {"reserved_host_cpus": FAKE_VCPUS - VCPUS, "cpu_allocation_ratio": 1},
    # Or the recovery service would repair leaks before the audit could see them.
    "uniserver_recovery": {"interval": 3600, "restore_delay": 3600},
    "quota": {"instances": -1, "cores": -1, "ram": -1},
}
_BLAME = re.compile(r"EVENT evicting: .*\((\S{36})\) of .* of server (\S{36}) has")

Size = tuple[int | None, int]


def run(seed: int) -> dict[str, int]:
    """Boots and drains compete for a full cloud, and an audit counts the faults."""
    plan = Plan.new(SOUND_HOSTS + FAILING_HOSTS, fake=True)
    with lab.running(plan, _OPTIONS):
        race = _Racetrack(plan).run(random.Random(seed))
    return {"seed": seed, "scheduler_workers": configs.SCHEDULER_WORKERS, **audit(race)}


class _Racetrack:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._admin, self._say = plan, Client(plan), lab.progress()
        self._sound, self._failing = plan.hosts[:SOUND_HOSTS], plan.hosts[SOUND_HOSTS:]
        self._image = population.image_ids(self._admin)[0]
        self._samples: list[dict[str, tuple[str, int]]] = []

    def run(self, chance: random.Random) -> Race:
        for size in {*ON_SOUND, *ON_FAILING, *HIGH_BOOTS, *LOW_BOOTS}:
            self._admin.add_flavor(_flavor(size), *size, ram=64)
        boots: list[Size] = [*HIGH_BOOTS, *LOW_BOOTS]
        chance.shuffle(boots)
        with futures.ThreadPoolExecutor(CLIENTS) as pool:
            self._say("filling the hosts")
            residents = self._fill(pool, self._sound, ON_SOUND)
            doomed = self._fill(pool, self._failing, ON_FAILING)
            self._say(
                f"failing {FAILING_HOSTS} hosts, and booting {len(boots)} servers"
            )
            for name in self._failing:
                Host(self._plan, name).inject()
            pending = [pool.submit(self._boot, size) for size in boots]
            until(
                lambda: self._look() and all(each.done() for each in pending),
                "the boots",
                timeout=1200,
            )
        self._say("waiting for the drains")
        ended = time.time()
        drains, allocations = until(
            lambda: self._at_rest(doomed, ended), "the drains", timeout=1200
        )
        requests = [*(each.result() for each in pending), *drains]
        return Race(
            VCPUS,
            self._sound,
            residents,
            requests,
            self._victims(),
            self._samples,
            allocations,
        )

    def _fill(
        self, pool: futures.Executor, hosts: list[str], sizes: tuple[Size, ...]
    ) -> dict[str, Resident]:
        wanted = [(size, host) for size in sizes for host in hosts]
        residents = {}
        booted = pool.map(lambda each: self._boot(each[0], host=each[1]), wanted)
        for ((priority, vcpus), host), request in zip(wanted, booted, strict=True):
            if request.host != host:
                raise LabError(f"{host} did not take a server before the race")
            residents[request.server] = Resident(host, vcpus, priority in (0, 1))
        return residents

    def _boot(self, size: Size, **more: str) -> Request:
        (priority, vcpus), asked = size, time.time()
        found = self._admin.await_idle(
            self._admin.boot(_flavor(size), self._image, **more)
        )
        host = found[HOST] if found["status"] == "ACTIVE" else None
        high = priority not in (0, 1)
        return Request(found["id"], vcpus, high, asked, time.time(), host)

    def _look(self) -> list[dict[str, Any]]:
        servers: list[dict[str, Any]] = self._get("/servers/detail")["servers"]
        self._samples.append(
            {s["id"]: (s[HOST], s["flavor"]["vcpus"]) for s in servers if s[HOST]}
        )
        return servers

    def _at_rest(
        self, doomed: dict[str, Resident], since: float
    ) -> tuple[list[Request], set[tuple[str, str, int]]] | None:
        """Once each has moved or has been refused since, and between two retries."""
        migrations = self._get("/os-migrations")["migrations"]
        tries = list(_tries(migrations, doomed))
        settled = {each.server for each in tries if each.host or each.asked > since}
        if settled != set(doomed) or any(each[TASK] for each in self._look()):
            return None
        allocations = {
            (consumer, host, resources.get("VCPU", 0))
            for host in self._plan.hosts
            for consumer, resources in self._admin.allocations(host).items()
        }
        still = self._get("/os-migrations")["migrations"] == migrations
        return (tries, allocations) if still and len(tries) == len(migrations) else None

    def _victims(self) -> dict[str, str | None]:
        blamed = dict(_BLAME.findall(Control(self._plan).log("scheduler").read_text()))
        servers = (each["id"] for each in self._get("/servers")["servers"])
        return {s: blamed.get(s) for s in servers if "shelve" in self._admin.actions(s)}

    def _get(self, path: str) -> Any:
        return self._admin.call("compute", "GET", path)


def _tries(
    migrations: list[dict[str, Any]], doomed: dict[str, Resident]
) -> Iterator[Request]:
    """Those that are over. The database keeps whole seconds."""
    for each in migrations:
        if each["status"] in ("completed", "error", "failed"):
            server = each["instance_uuid"]
            asked, answered = (
                datetime.datetime.fromisoformat(f"{each[key]}Z").timestamp()
                for key in ("created_at", "updated_at")
            )
            host = each["dest_compute"] if each["status"] == "completed" else None
            yield Request(
                server, doomed[server].vcpus, True, asked - 1, answered + 1, host
            )


def _flavor(size: Size) -> str:
    priority, vcpus = size
    return f"race-{'unmarked' if priority is None else priority}-{vcpus}"
