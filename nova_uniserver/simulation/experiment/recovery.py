"""Evacuates simulated hosts, quarantines their racks and restores the evicted."""

import collections

from nova_uniserver.policy.recovery import evacuation, restore
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.simulation.experiment.cloud import SimulatedCloud
from nova_uniserver.simulation.experiment.draws import PRIORITIES
from nova_uniserver.simulation.experiment.model import (
    Journey,
    SimulatedHost,
    SimulatedServer,
)

# By priority, oldest first. All in one have one size, so the first speaks for them.
_Queues = list[collections.OrderedDict[str, SimulatedServer]]


class SimulatedRecovery:
    def __init__(self, cloud: SimulatedCloud) -> None:
        self._cloud, self._settings = cloud, cloud.settings
        self._dead: _Queues = [collections.OrderedDict() for _ in PRIORITIES]
        self._shelved: _Queues = [collections.OrderedDict() for _ in PRIORITIES]
        self._slots = cloud.settings.concurrent_evacuations
        self._deaths = collections.Counter[SimulatedHost]()
        self._fences = collections.Counter[int]()
        self._fenced: set[SimulatedHost] = set()
        self._woken = False

    def died(self, host: SimulatedHost) -> None:
        self._deaths[host] += 1
        delay = self._settings.assumed.detection_time
        self._cloud.later(delay, self._fence, host, self._deaths[host])

    def returned(self, host: SimulatedHost) -> None:
        """It starts the servers that it still has."""
        self._fenced.discard(host)
        for server in list(host.servers.values()):
            self.forget(server)
            if not server.journey:
                self._cloud.end_downtime(server)

    def shelved(self, server: SimulatedServer) -> None:
        case = restore.VictimCase("shelved_offloaded", None, server.evictions)
        due = restore.restore_due(case, self._settings.recovery)
        self._cloud.later(due - self._cloud.env.now, self._may_restore, server)

    def forget(self, server: SimulatedServer) -> None:
        for queues in (self._dead, self._shelved):
            queues[server.rank.priority].pop(server.id, None)

    def wake(self) -> None:
        """Room may have appeared."""
        if not self._woken and (any(self._dead) or any(self._shelved)):
            self._woken = True
            self._cloud.later(self._settings.recovery.interval, self._round)

    def _round(self) -> None:
        self._woken = False
        self._evacuate()
        self._restore()

    def _fence(self, host: SimulatedHost, death: int) -> None:
        if host.up or death != self._deaths[host]:
            return
        self._fenced.add(host)
        if self._settings.quarantine_time:
            self._quarantine(host.number // self._settings.assumed.rack_size, 1)
        for server in host.servers.values():
            if not server.journey:
                self._dead[server.rank.priority][server.id] = server
        self._evacuate()

    def _quarantine(self, rack: int, change: int) -> None:
        self._fences[rack] += change
        size, wanted = self._settings.assumed.rack_size, self._fences[rack] > 0
        for host in self._cloud.hosts[rack * size : (rack + 1) * size]:
            if host.quarantined != wanted:
                host.quarantined = wanted
                self._cloud.scheduler.note(host)
        if change > 0:
            time = self._settings.quarantine_time
            self._cloud.later(time, self._quarantine, rack, -1)

    def _evacuate(self) -> None:
        cloud, queues = self._cloud, dict(enumerate(self._dead))
        while True:
            heads = {next(iter(queue)): n for n, queue in queues.items() if queue}
            ready = [(priority, server) for server, priority in heads.items()]
            chosen = evacuation.next_up(ready, (), self._slots, tight=True)
            if not chosen:
                return
            server = queues[heads[chosen[0]]][chosen[0]]
            if destination := cloud.room_for(server, Purpose.EVACUATION):
                self.forget(server)
                self._slots -= 1
                journey = cloud.send(server, destination)
                seconds = self._settings.assumed.evacuation_time
                cloud.later(seconds, self._arrive, server, journey)
            else:
                del queues[server.rank.priority]

    def _arrive(self, server: SimulatedServer, journey: Journey) -> None:
        self._slots += 1
        if server.journey is journey:
            self._cloud.put(server, journey.destination)
        elif server.host and not server.journey:
            if server.host.up:
                self._cloud.end_downtime(server)
            elif server.host in self._fenced:
                self._dead[server.rank.priority][server.id] = server
        self._evacuate()

    def _may_restore(self, server: SimulatedServer) -> None:
        if not server.ended:
            self._shelved[server.rank.priority][server.id] = server
            self.wake()

    def _restore(self) -> None:
        cloud = self._cloud
        for priority, queue in reversed(list(enumerate(self._shelved))):
            while queue and (host := cloud.scheduler.find(priority, Purpose.BOOT)):
                cloud.put(queue.popitem(last=False)[1], host)
