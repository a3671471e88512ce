"""Tracks which simulated server is where, and which have been harmed."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import simpy

from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.recovery import restore
from nova_uniserver.policy.scheduling import budget, preemption
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.policy.scheduling.preemption import EvictionAction
from nova_uniserver.simulation.experiment.model import (
    Journey,
    SimulatedHost,
    SimulatedServer,
)
from nova_uniserver.simulation.experiment.scheduler import Scheduler
from nova_uniserver.simulation.experiment.settings import Settings


class SimulatedCloud:
    #: Called with each server that has been shelved, and each host that has changed.
    on_shelve: Callable[[SimulatedServer], None]
    on_change: Callable[[SimulatedHost], None]

    def __init__(self, margins: Sequence[Margins], settings: Settings) -> None:
        self.env, self.settings = simpy.Environment(), settings
        self.hosts = [
            SimulatedHost(number, each) for number, each in enumerate(margins)
        ]
        self.scheduler = Scheduler(self.hosts, settings)
        # All simulated servers belong to one project.
        self._budget = settings.preemption.per_hour.unshared()
        self.migrations = 0
        self.high_downtime = 0.0
        self._evictions = collections.deque[tuple[float, budget.Account]]()
        self._used = collections.Counter[budget.Account]()

    def later(self, delay: float, job: Callable[..., None], *arguments: Any) -> None:
        if delay < math.inf:
            self.env.timeout(delay).callbacks.append(lambda _: job(*arguments))

    def changed(self, host: SimulatedHost) -> None:
        self.scheduler.note(host)
        self.on_change(host)

    def room_for(
        self, server: SimulatedServer, purpose: Purpose
    ) -> SimulatedHost | None:
        """Return a host for the server, after any evictions, which take no time."""
        priority, now = server.rank.priority, self.env.now
        if host := self.scheduler.find(priority, purpose):
            return host
        recent, account = self._evictions, budget.account(purpose, "")
        self.recent_evictions()
        allowed = self._budget.left(account, self._used)
        plan = self.scheduler.plan(priority, purpose) if allowed > 0 else None
        if not plan or len(plan[1]) > allowed:
            return None
        host, victims = plan
        for victim in victims:
            recent.append((now, account))
            self._used[account] += 1
            self.evict(victim, preemption.action(purpose, self.settings.preemption))
        return host

    def recent_evictions(self) -> int:
        """Forget the evictions that no longer count for the cap, and count the rest."""
        recent = self._evictions
        while recent and recent[0][0] <= self.env.now - preemption.CAP_WINDOW:
            self._used[recent.popleft()[1]] -= 1
        return len(recent)

    def evict(self, server: SimulatedServer, action: EvictionAction) -> None:
        entry = restore.ServerAction("shelve", restore.Requester.US, self.env.now)
        server.evictions = (entry, *server.evictions)
        self.stop(server)
        self.remove(server)
        if action is EvictionAction.SHELVE:
            self.on_shelve(server)

    def put(self, server: SimulatedServer, host: SimulatedHost) -> None:
        """Run the server on this host, and free any other room that it holds."""
        self.remove(server)
        self.end_downtime(server)
        server.host, host.servers[server.id] = host, server
        host.free -= server.size
        self.changed(host)

    def remove(self, server: SimulatedServer) -> None:
        self.call_off(server)
        if host := server.host:
            server.host = None
            del host.servers[server.id]
            host.tries.pop(server.id, None)
            host.free += server.size
            self.changed(host)

    def send(self, server: SimulatedServer, destination: SimulatedHost) -> Journey:
        """Begin to move the server, which claims room on the destination."""
        server.journey = Journey(destination, self.env.now)
        destination.incoming[server.id] = server
        destination.free -= server.size
        self._note_ends(server, destination)
        return server.journey

    def call_off(self, server: SimulatedServer) -> None:
        if journey := server.journey:
            server.journey = None
            del journey.destination.incoming[server.id]
            journey.destination.free += server.size
            self._note_ends(server, journey.destination)

    def stop(self, server: SimulatedServer) -> None:
        server.down_since = self.env.now

    def end_downtime(self, server: SimulatedServer) -> None:
        if server.down_since is not None and server.rank.high:
            self.high_downtime += self.env.now - server.down_since
        server.down_since = None

    def _note_ends(self, server: SimulatedServer, destination: SimulatedHost) -> None:
        self.changed(destination)
        if server.host:
            self.scheduler.note(server.host)
