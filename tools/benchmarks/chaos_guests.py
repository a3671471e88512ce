"""The guests of the chaos benchmark, and the harm to their disks and networks."""

import abc
import collections
import contextlib
import itertools
import re
from collections.abc import Collection, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

from tools.benchmarks.boot_watch import Output
from tools.benchmarks.guest_faults import WATCH_TIMEOUT
from tools.labcloud import guest, population
from tools.labcloud.ceph_profile import ceph
from tools.labcloud.ceph_profile.servers import Kind, Server, Servers
from tools.labcloud.client import HOST, Client
from tools.labcloud.control import Control
from tools.labcloud.linux_guest import records
from tools.labcloud.linux_guest.consoles import ConsoleWatch
from tools.labcloud.plan import LabError, Plan

#: What is wrong, by the name of its count.
Harm = dict[str, Collection[object]]


class Guests(abc.ABC):
    """Boots the servers, spread evenly over the hosts."""

    ids: list[str]

    @abc.abstractmethod
    def output(self, server: str) -> Output:
        """Return how far the guest's boots have got on its console."""

    @abc.abstractmethod
    def note_progress(self) -> None:
        """Note what the guests have done so far. `passing_harm` expects more."""

    @abc.abstractmethod
    def passing_harm(self) -> Harm:
        """Return the harm that the cloud may still repair."""

    @abc.abstractmethod
    def lasting_harm(self) -> Harm:
        """Return the harm to the disks."""


class CountingGuests(Guests):
    PRIORITIES = (3, 3, 2, 2, 1, 1, 0, 0)

    def __init__(self, plan: Plan) -> None:
        admin = Client(plan)
        #: The shared file system, as its server has it.
        self._brick = Path(f"/proc/{Control(plan).pid}/root/run/brick")
        image = population.image_ids(admin)[0]
        self.ids = [
            admin.boot(f"priority-{priority}", image, host=host, **_watched("output"))
            for priority, host in zip(self.PRIORITIES, itertools.cycle(plan.hosts))
        ]
        for server in self.ids:
            admin.await_idle(server)
        self._disks = {server: self._disk(server) for server in self.ids}
        if None in self._disks.values():
            raise LabError("the guests' disks are not where the checker looks")

    def output(self, server: str) -> Output:
        with contextlib.suppress(FileNotFoundError):
            log = (self._brick / server / "console.log").read_text("latin-1")
            return {str(each.boots): each.counter for each in guest.lines(log[-100:])}
        return {}

    def note_progress(self) -> None:
        """The watch on QEMU sees these guests run."""

    def passing_harm(self) -> Harm:
        return {}

    def lasting_harm(self) -> Harm:
        replaced = {each for each in self.ids if self._disk(each) != self._disks[each]}
        return {"lost_servers": replaced}

    def _disk(self, server: str) -> int | None:
        """Return the identity of the server's file on the storage server."""
        disk = self._brick / server / "disk"
        return disk.stat().st_ino if disk.exists() else None


class LinuxGuests(Guests):
    PRIORITIES = (3, 3, 2, 2, 1, 0)

    def __init__(self, plan: Plan, consoles: ConsoleWatch) -> None:
        self._plan, self._consoles, self._checks = plan, consoles, Servers(plan)

        def boot(priority: int, kind: Kind, host: str) -> Server:
            flavor = f"priority-{priority}"
            return self._checks.boot(kind, flavor, host=host, **_watched("agent"))

        kinds, hosts = itertools.cycle(Kind), itertools.cycle(plan.hosts)
        with futures.ThreadPoolExecutor() as pool:
            self._servers = list(pool.map(boot, self.PRIORITIES, kinds, hosts))
        self.ids = [each.id for each in self._servers]

    def output(self, server: str) -> Output:
        line = r"(?m)^(?:booted|record \S+ \d+) ([0-9a-f]{8})\r?$"
        return collections.Counter(re.findall(line, self._consoles.text(server)))

    def note_progress(self) -> None:
        self._noted = {each: self._consoles.acknowledged(each) for each in self.ids}

    def passing_harm(self) -> Harm:
        """A guest that has stopped writing to one of its disks counts as lost."""
        return {
            "lost_servers": {e.id for e in self._servers if not self._has_written(e)},
            "unreachable_servers": [
                each.id for each in self._servers if not self._checks.answers(each)
            ],
            "leaked_attachments": [
                leak for each in self._servers for leak in self._checks.leaks(each)
            ],
        }

    def lasting_harm(self) -> Harm:
        return {
            "lost_writes": [
                (each.id, record)
                for each in self._servers
                for record in self._checks.lost_records(
                    each, self._consoles.acknowledged(each.id)
                )
            ]
        }

    def acknowledged_writes(self) -> int:
        return sum(len(self._consoles.acknowledged(each)) for each in self.ids)

    def sabotage(self) -> None:
        """Do each kind of harm once, so that the checker has something to find."""
        first, second, third, *_ = self._servers
        admin, service = Client(self._plan), Client.of(self._plan, "nova")
        down = {"port": {"admin_state_up": False}}
        admin.call("network", "PUT", f"/v2.0/ports/{first.port}", down)
        elsewhere = _other(self._plan.hosts, admin.server(second.id)[HOST])
        path = f"/v2.0/ports/{second.port}/bindings"
        service.create("network", path, "binding", host=elsewhere)
        (volume,) = third.volumes.values()
        stray = {"volume_uuid": volume, "instance_uuid": third.id}
        admin.create("volumev3", "/attachments", "attachment", **stray)
        # The guest rewrites the block that holds its last records, so it must stop.
        admin.call("compute", "POST", f"/servers/{first.id}/action", {"pause": None})
        admin.await_idle(first.id)
        offset = records.area_offset(first.id)
        ceph.Cluster().erase(*first.rbd_image("vda"), offset, records.RECORD)

    def _has_written(self, server: Server) -> bool:
        new = self._consoles.acknowledged(server.id) - self._noted[server.id]
        return {record.disk for record in new} == server.disks


def _watched(mode: str) -> dict[str, Any]:
    """Return the fields of a new server whose owner wants it reset when it hangs."""
    timeout = str(WATCH_TIMEOUT)
    return {"metadata": {"uniserver:watch": mode, "uniserver:watch_timeout": timeout}}


def _other(hosts: Sequence[str], host: str) -> str:
    return next(each for each in hosts if each != host)
