"""Runs one seed's requests and host failures against one policy, and sums it up."""

import dataclasses
import math
import statistics
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple, Self

import simpy

from nova_uniserver.policy.health import margins
from nova_uniserver.policy.health.margins import Margins, MarginSettings
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.simulation.experiment.cloud import SimulatedCloud
from nova_uniserver.simulation.experiment.drains import SimulatedDrains
from nova_uniserver.simulation.experiment.draws import (
    PRIORITIES,
    SIZES,
    BootRequest,
    Course,
    Draws,
)
from nova_uniserver.simulation.experiment.model import SimulatedHost, SimulatedServer
from nova_uniserver.simulation.experiment.policies import Policy
from nova_uniserver.simulation.experiment.recovery import SimulatedRecovery
from nova_uniserver.simulation.experiment.settings import Settings

SNAPSHOTS = 128
_Process = Generator[simpy.Event, None, None]
#: The figures that exist for each priority, as NAME_PRIORITY.
BY_PRIORITY = ("killed", "rejected", "unserved")


class FleetSample(NamedTuple):
    time: float
    #: Servers, by priority.
    running: Sequence[int]
    nominal_share: float
    busy_cores: int
    #: The cores at nominal margins that would draw as much.
    power: float

    @classmethod
    def of(cls, cloud: SimulatedCloud) -> Self:
        assumed, running = cloud.settings.assumed, [0] * len(SIZES)
        extended = (assumed.extended_voltage / assumed.nominal_voltage) ** 2
        nominal, busy, power = 0, 0, 0.0
        for host in cloud.hosts:
            nominal += host.margins is Margins.NOMINAL
            for server in host.servers.values():
                if server.down_since is None:
                    running[server.rank.priority] += 1
                    busy += server.size
                    saves = host.margins is Margins.EXTENDED
                    power += server.size * (extended if saves else 1)
        return cls(cloud.env.now, running, nominal / len(cloud.hosts), busy, power)


@dataclasses.dataclass(frozen=True)
class TrialOutcome:
    figures: Mapping[str, float]
    snapshots: Sequence[FleetSample]
    requests: int

    @classmethod
    def of(
        cls,
        cloud: SimulatedCloud,
        servers: Sequence[SimulatedServer],
        snapshots: Sequence[FleetSample],
    ) -> Self:
        figures: dict[str, float] = {
            "high_killed": sum(each.kills for each in servers if each.rank.high),
            "high_downtime_h": cloud.high_downtime / 3600,
        }
        harmed = (
            [each for each in servers if each.kills],
            [each for each in servers if each.rejected],
            [each for each in servers if each.kills or each.rejected or each.evictions],
        )
        for name, found in zip(BY_PRIORITY, harmed, strict=True):
            for priority in PRIORITIES:
                count = sum(each.rank.priority == priority for each in found)
                figures[f"{name}_{priority}"] = count / len(servers)
        busy = sum(each.busy_cores for each in snapshots)
        figures |= {
            "migrations": cloud.migrations,
            "evictions": sum(len(each.evictions) for each in servers),
            "nominal_share": statistics.fmean(s.nominal_share for s in snapshots),
            "energy": sum(each.power for each in snapshots) / busy if busy else 1,
        }
        return cls(figures, snapshots, len(servers))


class Trial:
    def __init__(
        self, draws: Draws, policy: Policy, settings: Settings, *, switch_cures: bool
    ) -> None:
        """Set the cloud up. With switch_cures, a host at nominal fails no more."""
        self._draws, self._policy, self._switch_cures = draws, policy, switch_cures
        self.cloud = cloud = SimulatedCloud(draws.margins, policy.adapt(settings))
        self._drains, self._recovery = SimulatedDrains(cloud), SimulatedRecovery(cloud)
        cloud.on_change = self._changed
        cloud.on_shelve = self._recovery.shelved if policy.recovers else lambda _: None
        self.servers: list[SimulatedServer] = []
        self._snapshots: list[FleetSample] = []
        self._next_switch = -math.inf

    def run(self, courses: Sequence[Course]) -> TrialOutcome:
        cloud = self.cloud
        cloud.env.process(self._request_servers())
        cloud.env.process(self._take_samples())
        for host, course in zip(cloud.hosts, courses, strict=True):
            cloud.env.process(self._follow_course(host, course))
        cloud.env.run(self._draws.duration)
        for server in self.servers:
            cloud.end_downtime(server)
        return TrialOutcome.of(cloud, self.servers, self._snapshots)

    def _until(self, time: float) -> simpy.Event:
        return self.cloud.env.timeout(max(time - self.cloud.env.now, 0))

    def _take_samples(self) -> _Process:
        for number in range(SNAPSHOTS):
            yield self._until((number + 0.5) * self._draws.duration / SNAPSHOTS)
            self._snapshots.append(FleetSample.of(self.cloud))

    def _request_servers(self) -> _Process:
        for request in self._draws.requests:
            yield self._until(request.time)
            self._boot(request)

    def _boot(self, request: BootRequest) -> None:
        cloud = self.cloud
        server = SimulatedServer(
            str(len(self.servers)), cloud.scheduler.ranks[request.priority]
        )
        self.servers.append(server)
        if self._policy.switches and server.rank.high:
            self._switch_for(server)
        if host := cloud.room_for(server, Purpose.BOOT):
            cloud.put(server, host)
            cloud.later(request.lifetime, self._delete, server)
        else:
            server.rejected = True

    def _switch_for(self, server: SimulatedServer) -> None:
        cloud, now = self.cloud, self.cloud.env.now
        priority = server.rank.priority
        if now < self._next_switch or cloud.scheduler.find(priority, Purpose.BOOT):
            return
        extended = [h for h in cloud.hosts if h.up and h.margins is Margins.EXTENDED]
        if host := max(extended, key=lambda each: each.free, default=None):
            self._next_switch = now + cloud.settings.assumed.switch_interval
            host.margins = Margins.NOMINAL
            cloud.changed(host)

    def _delete(self, server: SimulatedServer) -> None:
        server.ended = True
        self._recovery.forget(server)
        self.cloud.remove(server)
        self.cloud.end_downtime(server)

    def _follow_course(self, host: SimulatedHost, course: Course) -> _Process:
        for time, state in course:
            yield self._until(time)
            if self._switch_cures and host.margins is Margins.NOMINAL:
                return
            if state is not None:
                self._enter(host, state)
            elif host.up:
                self._die(host)

    def _enter(self, host: SimulatedHost, state: State) -> None:
        settings = self.cloud.settings
        if not host.up:
            self._recovery.returned(host)
        host.up, host.state = True, state
        if state is State.RELIABLE:
            host.tries.clear()
        if settings.retreat:
            mode = self._draws.margins[host.number]
            wanted = MarginSettings(mode, settings.return_to_extended)
            host.margins = margins.target_margins(
                host.margins, state, host.retreated, wanted
            )
            host.retreated = host.margins is not mode
        self.cloud.changed(host)

    def _die(self, host: SimulatedHost) -> None:
        cloud = self.cloud
        host.up = False
        host.tries.clear()
        cloud.changed(host)
        for server in list(host.incoming.values()):
            cloud.call_off(server)
        for server in list(host.servers.values()):
            if server.down_since is None:
                server.kills += 1
                cloud.stop(server)
                cloud.call_off(server)
            if not self._policy.recovers:
                cloud.remove(server)
        if self._policy.recovers:
            self._recovery.died(host)

    def _changed(self, host: SimulatedHost) -> None:
        if self._policy.drains:
            self._drains.wake(host)
        self._recovery.wake()
