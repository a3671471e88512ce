"""Reads what a roll needs to know of its hosts."""

import collections
import math
import re
from collections.abc import Collection, Sequence
from http import HTTPStatus

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import MarkStore
from nova_uniserver.exception import Refused
from nova_uniserver.policy.names import some
from nova_uniserver.policy.recovery.roll import Health
from nova_uniserver.status import drains, hosts, maintenance, maintenance_plan
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.overview import FleetOverview
from nova_uniserver.status.summary import RecoveryState, recovery_status

_UPTIME = re.compile(r" up +(?:(\d+) days?, +)?(?:(\d+):(\d+)|(\d+) min)")
# How many servers a sentence names.
_NAMED = 5


class Observer:
    def __init__(self, api: ComputeApi, config_files: Sequence[str]) -> None:
        self._api, self._config_files = api, config_files
        overview = FleetOverview(api, config_files)
        self._progress = maintenance.Progress(overview)
        self.marks, self.hosts = overview.marks, overview.hosts
        #: By host, the heartbeats since it last had trouble, booted or was reset here.
        self.heartbeats = collections.Counter[str]()

    def refresh(self) -> None:
        before, self.marks = self.hosts, MarkStore(self._api).read()
        self.hosts = hosts.hosts(self._api, self.marks)
        for name, old in before.items():
            new = self.hosts.get(name)
            if not new or self.trouble(name) or _boot_id(new) != _boot_id(old):
                self.heartbeats[name] = 0
            elif new.service.stamp != old.service.stamp:
                self.heartbeats[name] += 1

    def health(self, name: str) -> Health:
        if not (host := self.hosts.get(name)):
            return Health()
        return Health(_boot_id(host), host.status.state, host.status.blind)

    def diagnosis(self, name: str) -> str:
        host = self.hosts.get(name)
        return host.summary.reason if host and host.summary else ""

    def is_down(self, name: str) -> bool:
        return name in self.hosts and not self.hosts[name].service.up

    def trouble(self, name: str) -> str:
        """Return why the host cannot run servers, or "" if it can."""
        if not (host := self.hosts.get(name)):
            return "Nova lists no hypervisor for it"
        if host.recovery:
            return "it is being recovered"
        if not host.alive or (host.summary and host.summary.stopped):
            return "it is down"
        if host.service.disabled and not host.service.disabled_by_operator:
            return f"Nova has disabled it ({host.service.disabled_reason})"
        return "it has lost its storage" if host.storage_lost else ""

    def occupants(self, names: Collection[str]) -> dict[str, tuple[str, bool]]:
        """Return why each of these hosts is not empty, and whether that will last."""
        found = dict.fromkeys(names, ("it is not in maintenance", False))
        for each in self._progress.read(names) if names else ():
            if each.stage is maintenance.Stage.BLOCKED:
                rows = [f"{row.server.id} ({row.reason})" for row in each.servers]
                found[each.host] = f"servers cannot leave: {some(rows, _NAMED)}", True
            elif each.stage is maintenance.Stage.EMPTY:
                found[each.host] = "", False
            elif each.servers:
                text = f"servers still to leave: {len(each.servers)}"
                if recovery_status(self.marks).state is RecoveryState.SILENT:
                    text += "; no recovery service is at work, so none moves"
                found[each.host] = text, False
            else:
                found[each.host] = "it checks that no server is on its way", False
        return found

    def arrivals(self, name: str) -> str:
        """Return a sentence if servers are on a host that was empty, or else ""."""
        servers = drains.allocated_servers(self._api, name)
        here = [each.id for each in servers if each.host == name]
        return f"servers have appeared on it: {some(here, _NAMED)}" if here else ""

    def room(self, out: Sequence[str], waiting: Sequence[str]) -> int:
        """Return how many of the waiting hosts, in order, can be emptied as well."""
        if not waiting:
            return 0
        overview = FleetOverview(self._api, self._config_files)
        leaving = {*out, *(name for name, h in overview.hosts.items() if h.maintenance)}

        def stranded(count: int) -> int:
            rows = maintenance_plan.plan(overview, [*leaving, *waiting[:count]])
            return sum(not each.destination for each in rows)

        # Somebody else's maintenance may be blocked.
        anyway = stranded(0)
        # A plan is slow to make, and usually all fit.
        fitting, most, count = 0, len(waiting), len(waiting)
        while fitting < most:
            fits = stranded(count) <= anyway
            fitting, most = (count, most) if fits else (fitting, count - 1)
            count = (fitting + most + 1) // 2
        return fitting

    def uptime(self, name: str) -> float | None:
        """Return the seconds since the host booted, or None if Nova can never tell."""
        if not self._api.is_newer_than_ocata():
            return None
        path = f"/os-hypervisors/{self.hosts[name].provider}/uptime"
        try:
            return parse_uptime(self._api.call("GET", path)["hypervisor"]["uptime"])
        except Refused as error:
            # Any other refusal may mean that the host is just going down.
            return None if error.status == HTTPStatus.NOT_IMPLEMENTED else math.inf


def parse_uptime(text: str | None) -> float | None:
    """Return the seconds in the output of the program "uptime"."""
    if not (found := _UPTIME.search(text or "")):
        return None
    days, hours, minutes, only_minutes = (int(each or 0) for each in found.groups())
    return ((days * 24 + hours) * 60 + minutes + only_minutes) * 60


def _boot_id(host: HostOverview) -> str:
    return host.summary.boot_id if host.summary else ""
