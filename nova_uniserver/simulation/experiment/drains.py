"""Carries out the drain's own plan on simulated hosts."""

import random

from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.recovery import drain
from nova_uniserver.policy.recovery.drain import DrainAction, OnDeadline
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.policy.scheduling.preemption import EvictionAction
from nova_uniserver.simulation.experiment.cloud import SimulatedCloud
from nova_uniserver.simulation.experiment.model import (
    Journey,
    SimulatedHost,
    SimulatedServer,
)


class Drains:
    def __init__(self, cloud: SimulatedCloud) -> None:
        self._cloud, self._settings = cloud, cloud.settings.drain
        self._jitter = random.Random(0)
        self._woken: set[SimulatedHost] = set()

    def wake(self, host: SimulatedHost) -> None:
        if host not in self._woken and self._has_work(host):
            self._woken.add(host)
            self._cloud.later(0, self._round, host)

    def _has_work(self, host: SimulatedHost) -> bool:
        return (
            host.up
            and host.state is not State.RELIABLE
            and any(drain.must_leave(s.rank, host.state) for s in host.servers.values())
        )

    def _round(self, host: SimulatedHost) -> None:
        while host.up and (step := self._next_step(host)):
            server = host.servers[step.server.id]
            if step.action is DrainAction.DELETE:
                self._cloud.evict(server, EvictionAction.DELETE)
            elif destination := self._cloud.room_for(server, Purpose.DRAIN):
                self._migrate(host, server, destination)
            else:
                self._back_off(host, server)
        self._woken.remove(host)

    def _next_step(self, host: SimulatedHost) -> drain.DrainStep | None:
        cloud = self._cloud
        steps = drain.plan(
            host.state,
            map(_as_seen, host.servers.values()),
            host.tries,
            cloud.env.now,
            self._settings,
            fleet_in_trouble=cloud.scheduler.in_trouble,
        )
        return next((each for each in steps if each.action in drain.DEPARTURES), None)

    def _migrate(
        self, host: SimulatedHost, server: SimulatedServer, destination: SimulatedHost
    ) -> None:
        cloud = self._cloud
        needed = server.size * cloud.settings.assumed.migration_time
        limit = drain.deadline(_as_seen(server), self._settings)
        forced = self._settings.on_deadline is OnDeadline.FORCE_COMPLETE
        seconds = needed if forced else min(needed, limit)
        journey = cloud.send(server, destination)
        cloud.later(seconds, self._finish, host, server, journey, seconds == needed)

    def _finish(
        self, host: SimulatedHost, server: SimulatedServer, journey: Journey, done: bool
    ) -> None:
        if server.journey is not journey:
            self.wake(host)
        elif done:
            self._cloud.migrations += 1
            self._cloud.put(server, journey.destination)
        else:
            self._cloud.call_off(server)
            self._back_off(host, server)
            self.wake(host)

    def _back_off(self, host: SimulatedHost, server: SimulatedServer) -> None:
        now, tries = self._cloud.env.now, host.tries.get(server.id, drain.Tries())
        tries = drain.failed(tries, "", now, self._jitter.random(), self._settings)
        host.tries[server.id] = tries
        # A moment more, or rounding could wake it too early.
        self._cloud.later(tries.not_before - now + 1e-3, self.wake, host)


def _as_seen(server: SimulatedServer) -> drain.DrainServer:
    move = None
    if server.journey:
        move = drain.OpenMigration(
            0, server.journey.started, drain.MigrationStage.RUNNING, ours=True
        )
    return drain.DrainServer(server.id, "", server.rank, server.size, move=move)
