"""Fences and evacuates simulated hosts, and restores the evicted.

The recovery service's own functions decide. Where its guards hold a fence back, a
simulated operator orders it after a time.
"""

import collections
import itertools
import math

from nova_uniserver.policy.recovery import fencing, guards, heartbeats, moves, restore
from nova_uniserver.policy.recovery.fencing import FenceCase, FenceSnapshot, FenceStep
from nova_uniserver.policy.recovery.guards import FleetCondition, WatchedHost
from nova_uniserver.policy.recovery.moves import Move, Urgency
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.simulation.experiment.cloud import SimulatedCloud
from nova_uniserver.simulation.experiment.draws import PRIORITIES
from nova_uniserver.simulation.experiment.model import (
    Journey,
    SimulatedHost,
    SimulatedServer,
)

# By priority, oldest first. Those of one priority have one size, so if the first finds
# no room, none does.
_Queues = list[collections.OrderedDict[str, SimulatedServer]]
_CONTROLLERS = dict.fromkeys(guards.CONTROLLERS, 0.0)
# If this many silent hosts prove that trouble lasts, reading the others wastes time.
_SAMPLE = 12


class SimulatedRecovery:
    def __init__(self, cloud: SimulatedCloud) -> None:
        self._cloud, self._settings = cloud, cloud.settings
        self._dead: _Queues = [collections.OrderedDict() for _ in PRIORITIES]
        self._shelved: _Queues = [collections.OrderedDict() for _ in PRIORITIES]
        self._under_way: dict[Journey, Move] = {}
        #: When each dead host that is not fenced counts as silent.
        self._silent_from: dict[SimulatedHost, float] = {}
        self._fleet, self._next_poll = FleetCondition(), -math.inf
        #: The time and the failure domain of each fence within the guards' window.
        self._recent = collections.deque[tuple[float, str]]()
        self._fences = collections.Counter[int]()
        self._fenced: set[SimulatedHost] = set()
        self._woken = False

    def died(self, host: SimulatedHost) -> None:
        delay = self._settings.assumed.detection_time
        self._silent_from[host] = self._cloud.env.now + delay
        self._cloud.later(delay, self._poll)
        delay += self._settings.assumed.operator_time
        self._cloud.later(delay, self._order, host, self._silent_from[host])

    def returned(self, host: SimulatedHost) -> None:
        """Let a repaired host start the servers that it still has."""
        if self._silent_from.pop(host, None) is not None:
            self._cloud.later(0, self._poll)
        self._fenced.discard(host)
        for server in list(host.servers.values()):
            self.forget(server)
            if not server.journey:
                self._cloud.end_downtime(server)

    def shelved(self, server: SimulatedServer) -> None:
        due = restore.restore_due(_as_victim(server).case, self._settings.recovery)
        # A moment more, or rounding could make it too early.
        self._cloud.later(due - self._cloud.env.now + 1e-3, self._may_restore, server)

    def forget(self, server: SimulatedServer) -> None:
        """Take a server out of the queues for evacuation and restore."""
        for queues in (self._dead, self._shelved):
            queues[server.rank.priority].pop(server.id, None)

    def wake(self) -> None:
        """Schedule a round, since room may have appeared."""
        if not self._woken and (any(self._dead) or any(self._shelved)):
            self._woken = True
            self._cloud.later(self._settings.recovery.interval, self._round)

    def _round(self) -> None:
        self._woken = False
        self._evacuate()
        self._restore()

    def _poll(self) -> None:
        """Fence the silent hosts that the guards allow. A fence takes no time."""
        cloud, settings, now = self._cloud, self._settings.guards, self._cloud.env.now
        if self._fleet.trouble and self._observe(_SAMPLE)[1]:
            return
        while self._recent and self._recent[0][0] <= now - guards.WINDOW:
            self._recent.popleft()
        late, trouble = self._observe()
        # No poll is simulated while nothing changes, so trouble has lasted until now.
        gap = self._fleet.trouble is not None
        self._fleet = guards.assess_fleet(
            self._fleet, late, trouble, now, settings, gap=gap
        )
        recent = [domain for _, domain in self._recent]
        snapshot = FenceSnapshot(list(map(FenceCase, late)), self._fleet, recent)
        plan = fencing.plan_fences(snapshot, settings, retry_interval=0)
        for each in late:
            if any(action.step is FenceStep.BEGIN for action in plan[each.name]):
                self._recent.append((now, each.failure_domain))
                self._fence(cloud.hosts[int(each.name)])
        if self._silent_from and not trouble:
            ends = [self._fleet.disturbed_at + settings.settle_time]
            ends += [time + guards.WINDOW for time, _ in self._recent]
            due = min((end for end in ends if end > now), default=math.inf)
            if due != self._next_poll:
                self._next_poll = due
                cloud.later(due - now + 1e-3, self._poll)

    def _order(self, host: SimulatedHost, since: float) -> None:
        """Order the recovery of a host, if it is still silent from the same failure."""
        if self._silent_from.get(host) == since:
            self._fence(host)
            self._poll()

    def _observe(
        self, most: int | None = None
    ) -> tuple[list[WatchedHost], guards.Trouble | None]:
        """Return the late hosts, up to a number, and the trouble that they make."""
        settings, now = self._settings.guards, self._cloud.env.now
        size, late = self._settings.assumed.rack_size, []
        for host, since in itertools.islice(self._silent_from.items(), most):
            quiet = settings.silence + (now - since)
            if heartbeats.late(quiet, settings.silence):
                rack = str(host.number // size)
                late.append(WatchedHost(str(host.number), quiet, rack))
        total = len(self._cloud.hosts) - len(self._fenced)
        return late, guards.find_trouble(late, total, _CONTROLLERS, settings)

    def _fence(self, host: SimulatedHost) -> None:
        del self._silent_from[host]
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
        cloud, limits = self._cloud, self._settings.limits
        queues = dict(enumerate(self._dead))
        while heads := [
            Move(next(iter(queue)), priority, Urgency.EVACUATION)
            for priority, queue in queues.items()
            if queue
        ]:
            chosen = moves.plan(heads, self._under_way.values(), limits, tight=True)
            if not chosen:
                return
            server = queues[chosen[0].priority][chosen[0].server]
            if destination := cloud.room_for(server, Purpose.EVACUATION):
                self.forget(server)
                journey = cloud.send(server, destination)
                self._under_way[journey] = chosen[0]
                seconds = self._settings.assumed.evacuation_time
                cloud.later(seconds, self._arrive, server, journey)
            else:
                del queues[server.rank.priority]

    def _arrive(self, server: SimulatedServer, journey: Journey) -> None:
        del self._under_way[journey]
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
        """Restore the victims for which there is room. A restore takes no time."""
        cloud, settings = self._cloud, self._settings
        victims = [
            _as_victim(server)
            for priority, queue in enumerate(self._shelved)
            if queue and cloud.scheduler.find(priority, Purpose.BOOT)
            for server in queue.values()
        ]
        for each, _ in restore.in_order(victims, cloud.env.now, settings.recovery):
            move = Move(each.id, each.priority, Urgency.RESTORE)
            if moves.plan(
                [move], self._under_way.values(), settings.limits, tight=False
            ) and (host := cloud.scheduler.find(each.priority, Purpose.BOOT)):
                cloud.put(self._shelved[each.priority].pop(each.id), host)


def _as_victim(server: SimulatedServer) -> restore.Victim:
    case = restore.VictimCase("shelved_offloaded", None, server.evictions)
    return restore.Victim(
        server.id, server.rank.priority, case, frozenset(), True, has_new_room=True
    )
