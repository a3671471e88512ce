"""Carries out parking's own decisions on simulated hosts."""

import dataclasses
import random
from collections.abc import Callable

from nova_uniserver.policy.power import parking
from nova_uniserver.policy.power.demand import Demand
from nova_uniserver.policy.power.parking import Shortage, Step
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.policy.recovery import drain
from nova_uniserver.policy.scheduling.placement import HostStatus, Purpose
from nova_uniserver.simulation.experiment.cloud import SimulatedCloud
from nova_uniserver.simulation.experiment.draws import CORES
from nova_uniserver.simulation.experiment.model import (
    Journey,
    SimulatedHost,
    SimulatedServer,
)

CAPACITY = {"VCPU": CORES}
# Seconds after which a migration that has found no host is tried again.
_RETRY = 60


class SimulatedParking:
    def __init__(
        self, cloud: SimulatedCloud, seed: int, on_boot: Callable[[SimulatedHost], None]
    ) -> None:
        self._on_boot = on_boot
        self._cloud, self._assumed = cloud, cloud.settings.assumed
        self._chance = random.Random(f"{seed} wakes")
        size = self._assumed.rack_size
        #: Each host as the last decision saw it, with what the service would mark.
        self.marks = {
            host: parking.Host(
                str(host.number), "", CAPACITY, rack=str(host.number // size)
            )
            for host in cloud.hosts
        }
        self.stale = set(cloud.hosts)
        self.refused: list[Shortage] = []
        self.shelved: list[SimulatedServer] = []
        self.cycles = 0
        self._demand: dict[str, Demand] = {}

    def decide(self) -> None:
        cloud, now = self._cloud, self._cloud.env.now
        while self.stale:
            host = self.stale.pop()
            self.marks[host] = self._observe(host)
        self.shelved = [s for s in self.shelved if not (s.ended or s.host)]
        victims = [
            Shortage({"VCPU": s.size}, s.rank, victim=True) for s in self.shelved
        ]
        fleet = parking.Fleet(
            now,
            list(self.marks.values()),
            self._demand,
            self.refused + victims,
            in_trouble=cloud.scheduler.in_trouble,
            evictions=cloud.recent_evictions(),
        )
        plan = parking.decide(fleet, cloud.settings.parking)
        self._demand, self.refused = dict(plan.demand), []
        for action in plan.actions:
            self._act(action.step, cloud.hosts[int(action.host)])

    def _observe(self, host: SimulatedHost) -> parking.Host:
        staying = [each for each in host.servers.values() if not each.journey]
        mark = self.marks[host]
        drains = any(drain.must_leave(each.rank, host.state) for each in staying)
        # One that is leaving holds a host on until it has left.
        leaving = [
            parking.Server(s.id, {}, s.rank) for s in host.servers.values() if s.journey
        ]
        return dataclasses.replace(
            mark,
            servers=[
                parking.Server(each.id, {"VCPU": each.size}, each.rank)
                for each in (*staying, *host.incoming.values())
            ]
            + (leaving if mark.stage is ParkingStage.EMPTYING else []),
            status=HostStatus(host.state, host.margins),
            usable=mark.stage not in (ParkingStage.ON, ParkingStage.EMPTYING)
            or (host.up and not drains),
        )

    def _act(self, step: Step, host: SimulatedHost) -> None:
        cloud, now = self._cloud, self._cloud.env.now
        mark = self.marks[host]
        if step is Step.EMPTY:
            self._enter(host, ParkingStage.EMPTYING)
            self._migrate_next(host, now)
        elif step is Step.CALL_OFF:
            self.marks[host] = dataclasses.replace(mark, called_off=now)
            self._enter(host, ParkingStage.ON)
        elif step is Step.SHUT_DOWN:
            self.marks[host] = dataclasses.replace(mark, cycles=(*mark.cycles, now))
            self.cycles, host.up = self.cycles + 1, False
            self._enter(host, ParkingStage.SHUTTING_DOWN)
            cloud.later(
                self._assumed.shutdown_time, self._enter, host, ParkingStage.PARKED
            )
        elif step is Step.WAKE:
            self._enter(host, ParkingStage.WAKING)
            if self._chance.random() >= self._assumed.failed_wake_share:
                cloud.later(self._assumed.boot_time, self._come_up, host, now)
        else:
            self.marks[host] = dataclasses.replace(mark, wake_failed=now)
            self._enter(host, ParkingStage.PARKED)

    def _enter(self, host: SimulatedHost, stage: ParkingStage) -> None:
        now = self._cloud.env.now
        self.marks[host] = dataclasses.replace(self.marks[host], stage=stage, since=now)
        host.closed = stage is not ParkingStage.ON
        self._cloud.changed(host)

    def _still(self, host: SimulatedHost, stage: ParkingStage, since: float) -> bool:
        return (self.marks[host].stage, self.marks[host].since) == (stage, since)

    def _come_up(self, host: SimulatedHost, since: float) -> None:
        if self._still(host, ParkingStage.WAKING, since):
            self.marks[host] = dataclasses.replace(self.marks[host], wake_failed=None)
            self._on_boot(host)
            self._enter(host, ParkingStage.ON)

    def _migrate_next(self, host: SimulatedHost, since: float) -> None:
        """Move the host's servers one by one, the highest priority first."""
        cloud = self._cloud
        if not (host.up and self._still(host, ParkingStage.EMPTYING, since)):
            return
        idle = [each for each in host.servers.values() if not each.journey]
        server = max(idle, key=lambda each: each.rank.priority, default=None)
        if server and (
            to := cloud.scheduler.find(server.rank.priority, Purpose.MAINTENANCE)
        ):
            seconds = server.size * self._assumed.migration_time
            cloud.later(seconds, self._arrive, server, cloud.send(server, to))
            cloud.later(seconds, self._migrate_next, host, since)
        else:
            cloud.later(_RETRY, self._migrate_next, host, since)

    def _arrive(self, server: SimulatedServer, journey: Journey) -> None:
        if server.journey is journey:
            self._cloud.migrations += 1
            self._cloud.put(server, journey.destination)
