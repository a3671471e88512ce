"""Whether the high-priority servers would survive the loss of hosts. It only reads.

It goes by lists, and makes no call for a single server. So it sees less of a server
than plans.py does: no shares, ports, image properties or encrypted volumes.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from typing import NamedTuple

from nova_uniserver import clock, conf
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks.aggregate import Trust
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.conf.types import from_group
from nova_uniserver.policy.names import some
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import evacuation, guards
from nova_uniserver.policy.recovery.capacity import (
    Damage,
    HostLoad,
    LossPlanner,
    Survey,
    Verdict,
)
from nova_uniserver.policy.recovery.evacuation import EvacuationNeed, EvacuationVerdict
from nova_uniserver.policy.recovery.guards import GuardSettings, WatchedHost
from nova_uniserver.policy.recovery.what_if import Destination, MovingServer
from nova_uniserver.policy.scheduling import eviction_plan
from nova_uniserver.policy.scheduling.eviction_decision import HostSnapshot
from nova_uniserver.policy.scheduling.eviction_plan import Resources
from nova_uniserver.status.evacuees import Evacuee, EvacueeReader
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.overview import FleetOverview
from nova_uniserver.status.plans import READERS, HostPlanner, why_not_fenced

#: Seconds of planning for each kind of loss. What is left is reported as unchecked.
TIME_LIMIT = 10.0
_NAMED = 3


@dataclasses.dataclass(frozen=True)
class Coverage:
    """Whether the cloud survives each loss of one kind."""

    #: "1 host", "2 hosts" and so on, or "1 rack".
    loss: str
    #: Whether the options ask for it.
    required: bool
    verdict: Verdict
    survey: Survey
    #: What has not been checked, and what the verdict assumes.
    notes: Sequence[str]


class Unrecoverable(NamedTuple):
    #: By host, why servers would stay down if it died now.
    hosts: Mapping[str, Reason]
    #: What has not been checked.
    notes: Sequence[str]


class CapacityReader:
    def __init__(
        self,
        overview: FleetOverview,
        time_limit: float = TIME_LIMIT,
        readers: int = READERS,
    ) -> None:
        self._api, self._hosts, self._marks = (
            overview.api,
            overview.hosts,
            overview.marks,
        )
        self._options = options = overview.options
        self._time_limit, self._readers = time_limit, readers
        self.planner = HostPlanner(self._api, self._hosts, options)
        self._any_hosts = functools.cache(lambda count: self._losses().any_hosts(count))
        self._evacuation = conf.evacuation.settings(options)
        self._guards = from_group(GuardSettings, options.uniserver_fencing)
        self._evacuees = EvacueeReader(
            self._api, conf.priority.settings(options), conf.auth.environment(options)
        )

    def coverage(self, hosts: int | None = None) -> list[Coverage]:
        """Return the coverage of one host, of those asked for, and of a rack."""
        wanted = self._options.uniserver_capacity
        found = []
        for count in sorted({1, hosts or 1, wanted.host_failures or 1}):
            survey = self._any_hosts(count)
            loss = f"{count} host{'s' * (count > 1)}"
            required = count <= wanted.host_failures
            found.append(self._coverage(loss, required, survey, count))
        rackless = [name for name, h in self._hosts.items() if h.alive and not h.rack]
        if wanted.rack_failure or any(each.rack for each in self._hosts.values()):
            doubts = [f"in no rack: {some(rackless, _NAMED)}"] if rackless else []
            survey = self._losses().any_rack()
            found.append(
                self._coverage("1 rack", wanted.rack_failure, survey, 1, doubts)
            )
        return found

    def unrecoverable(self, obstacle: Reason | None = None) -> Unrecoverable:
        """Return the hosts whose death would leave servers down.

        Lack of room counts only for servers of high priority, since the others are
        meant to give way. An obstacle applies to each host without a cause of its own.
        """
        survey, found = self._any_hosts(1), {}
        for name in self._occupied:
            host, damage = self._hosts[name], survey.damages.get(name, Damage())
            verdicts = (verdict for _, verdict in self._evacuees_of(host))
            stuck = (each.obstacle for each in verdicts if each.obstacle)
            if why := next(itertools.chain(damage.down.values(), stuck), None):
                why = why._replace(text=f"a server stays down: {why}")
            if why := why or obstacle or self._fence_obstacle(host):
                found[name] = why
        return Unrecoverable(found, [*self._doubts, *_about(survey)])

    def must_run(self, server: Server) -> bool:
        """Return whether the death of its host calls for the server's evacuation."""
        return self._judge(server)[1].need is not EvacuationNeed.NOTHING

    def _coverage(
        self,
        loss: str,
        required: bool,
        survey: Survey,
        failures: int,
        doubts: Sequence[str] = (),
    ) -> Coverage:
        doubts = [*doubts, *self._doubts]
        notes = [*doubts, *_about(survey)]
        if survey.missing:
            notes.append("missing is an upper bound")
        if survey.shortlisted:
            notes.append("planned on the best hosts only; host plan may choose others")
        if trouble := self._trouble(failures):
            notes.append(f"not fenced without an order, because {trouble.reason}")
        hosts = (self._hosts[name] for name in self._occupied)
        if unfenced := [each.name for each in hosts if self._fence_obstacle(each)]:
            notes.append(f"would not be fenced now: {some(unfenced, _NAMED)}")
        if parked := [name for name, h in self._hosts.items() if h.held_by_parking]:
            notes.append(
                f"not counted: the room of parked hosts ({some(parked, _NAMED)}), "
                "which are woken when needed"
            )
        verdict = survey.verdict(doubted=bool(doubts))
        return Coverage(loss, required, verdict, survey, notes)

    def _losses(self) -> LossPlanner:
        """Return the planner, with its whole time limit ahead."""
        planner = self._loss_planner
        end = clock.monotonic() + self._time_limit
        planner.in_time = lambda: clock.monotonic() < end
        return planner

    @functools.cached_property
    def _loss_planner(self) -> LossPlanner:
        hosts = self._hosts
        loads = {name: self._load(host) for name, host in hosts.items()}
        return LossPlanner(
            {name: each for name, each in loads.items() if hosts[name].alive},
            {n: Destination(s) for n, s in self._snapshots.items() if hosts[n].usable},
            self.planner.situation,
            self._options.uniserver.weight_multiplier,
            {name: host.rack for name, host in hosts.items() if host.rack},
            [s for n, each in loads.items() if not hosts[n].alive for s in each.moving],
        )

    def _load(self, host: HostOverview) -> HostLoad:
        moving: list[MovingServer] = []
        stuck = {}
        for each, verdict in self._evacuees_of(host):
            server, high = each.server.id, each.case.rank.high
            group = self.planner.groups.get(server)
            if verdict.obstacle:
                if high:
                    stuck[server] = verdict.obstacle
            elif high or (group and group.most is None):
                held = self._allocations.get(server, {})
                zone = self.planner.zones.get(server, host.service.zone)
                moving.append(self.planner.moving_server(each, host, held, zone))
        needed = {each.group for each in moving if each.rank.high}
        return HostLoad([s for s in moving if s.rank.high or s.group in needed], stuck)

    def _evacuees_of(
        self, host: HostOverview
    ) -> Iterator[tuple[Evacuee, EvacuationVerdict]]:
        """Yield the servers that are meant to run, unless they are exempt."""
        for listed in self.planner.servers.get(host.name, ()):
            held = self._allocations.get(listed.id, {})
            each, verdict = self._judge(_with_root_disk(listed, held))
            if verdict.need is not EvacuationNeed.NOTHING and not each.case.rank.exempt:
                yield each, verdict

    def _judge(self, server: Server) -> tuple[Evacuee, EvacuationVerdict]:
        host = self._hosts[server.host or ""]
        shared = bool(host.status.store)
        each = self._evacuees.as_listed(server, shared=shared, dead=not host.alive)
        case = each.case
        return each, evacuation.judge(case, [case.host], case.since, self._evacuation)

    @functools.cached_property
    def _occupied(self) -> list[str]:
        """The hosts that are alive, and have a server that is meant to run."""
        return [
            name
            for name, host in self._hosts.items()
            if host.alive
            and any(map(self.must_run, self.planner.servers.get(name, ())))
        ]

    @functools.cached_property
    def _snapshots(self) -> Mapping[str, HostSnapshot]:
        found = self.planner.snapshots(self._hosts.values(), self._readers)
        return {each.name: each for each in found}

    @functools.cached_property
    def _allocations(self) -> Mapping[str, Mapping[str, Resources]]:
        """By consumer, its allocation by provider, with shared disks and devices."""
        api = PlacementApi(self._api.access)
        consumers = {
            self._hosts[name].provider: each.usage.consumers
            for name, each in self._snapshots.items()
        }
        # A bare-metal node holds no server of our hosts.
        nodes = {*consumers, *api.providers("COMPUTE_NODE")}
        others = list(api.providers().keys() - nodes)
        with futures.ThreadPoolExecutor(self._readers) as pool:
            consumers.update(zip(others, pool.map(api.consumers, others), strict=True))
        found = collections.defaultdict[str, dict[str, Resources]](dict)
        for provider, on_it in consumers.items():
            for consumer, resources in on_it.items():
                found[consumer][provider] = resources
        return found

    @functools.cached_property
    def _doubts(self) -> list[str]:
        """What the plans cannot tell. With any of these, no verdict is yes."""
        loads, servers = self._loss_planner.loads, self.planner.servers
        moving = [s for each in loads.values() for s in each.moving if s.rank.high]
        listed = {each.id for on_host in servers.values() for each in on_host}
        # Nova leaves out a cell whose query fails, and still answers 200.
        unlisted = [
            name
            for name, each in self._snapshots.items()
            if not servers.get(name)
            and not all(
                c in listed or marks.is_hold_id(c) for c in each.usage.consumers
            )
        ]
        special = sum(
            bool(each.needs.obstacle) or len(self._allocations.get(each.id, ())) > 1
            for each in moving
        )
        sizeless = sum(not each.resources for each in moving)
        doubts = {
            "no host is up": not loads,
            f"Nova lists none of the servers of {some(unlisted, _NAMED)}": unlisted,
            f"servers that also need NUMA cells, devices or a disk pool: {special}": (
                special
            ),
            f"servers that have no allocation: {sizeless}": sizeless,
        }
        return [text for text, applies in doubts.items() if applies]

    def _fence_obstacle(self, host: HostOverview) -> Reason | None:
        """Return why the host would not be fenced without an operator's order."""
        if why := why_not_fenced(host, self._options.uniserver.dry_run):
            return why._replace(text=why.text.replace("its host", "it"))
        if not self._marks.trust.get(host.name.lower(), Trust()).level:
            text = "it has no fence level whose devices have all been seen to work"
            return Reason("device_not_trusted", text)
        rack, limit = self._marks.racks.get(host.name), self._guards.max_fences_per_hour
        watched = WatchedHost(host.name, 0, str(rack.id) if rack else None)
        since = self._marks.read_at - guards.WINDOW
        recent = [e.event for e in self._marks.fence_counts.values() if e.time > since]
        if guards.over_limit(watched, recent, limit):
            return Reason("fence_limit", f"max_fences_per_hour ({limit}) is reached")
        return None

    def _trouble(self, failures: int) -> guards.Trouble | None:
        """Return what would stop all fencing after this many separate failures."""
        alive = sum(each.alive for each in self._hosts.values())
        late = [WatchedHost(str(each), 0) for each in range(min(failures, alive))]
        controllers = dict.fromkeys(guards.CONTROLLERS, 0.0)
        return guards.find_trouble(late, alive, controllers, self._guards)


def _about(survey: Survey) -> Iterator[str]:
    if survey.checked < survey.cases:
        yield f"only {survey.checked} of {survey.cases} losses were checked"
    if survey.evicted:
        yield "assumes that none of max_evictions_per_hour is used"


def _with_root_disk(server: Server, held: Mapping[str, Resources]) -> Server:
    """Return the server with its root on a volume, if Nova has allocated none.

    One that was booted from the snapshot of such a server has an image too.
    """
    disk = eviction_plan.total(held.values()).get("DISK_GB", 0)
    if held and server.has_volumes and disk < server.flavor["disk"]:
        return dataclasses.replace(server, boots_from_volume=True)
    return server
