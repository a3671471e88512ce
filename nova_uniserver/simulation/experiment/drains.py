"""Carries out the drain's own plan on simulated hosts."""

import random

from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import drain, moves
from nova_uniserver.policy.recovery.drain import DrainAction, OnDeadline
from nova_uniserver.policy.recovery.moves import Move
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.policy.scheduling.preemption import EvictionAction
from nova_uniserver.simulation.experiment.cloud import SimulatedCloud
from nova_uniserver.simulation.experiment.model import (
    Journey,
    SimulatedHost,
    SimulatedServer,
)


class SimulatedDrains:
    def __init__(self, cloud: SimulatedCloud) -> None:
        self._cloud, self._settings = cloud, cloud.settings.drain
        self._jitter = random.Random(0)
        self._woken: set[SimulatedHost] = set()
        self._under_way: dict[Journey, Move] = {}
        #: The hosts that wait for the fleet's limit, each with its next migration.
        self._queued: dict[SimulatedHost, Move] = {}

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
        while host.up and (found := self._next_step(host)):
            step, move = found
            server = host.servers[step.server.id]
            if step.action is DrainAction.DELETE:
                self._cloud.evict(server, EvictionAction.DELETE)
            elif destination := self._cloud.room_for(server, Purpose.DRAIN):
                self._under_way[self._migrate(host, server, destination)] = move
            else:
                self._back_off(host, server, Reason("no_valid_host", ""))
        self._woken.discard(host)
        self._wake_queued()

    def _next_step(self, host: SimulatedHost) -> tuple[drain.DrainStep, Move] | None:
        """Return the host's next departure, or queue the host for the fleet's limit."""
        cloud, limits = self._cloud, self._cloud.settings.limits
        self._queued.pop(host, None)
        seen = drain.DrainingHost(
            str(host.number),
            host.state,
            list(map(_as_seen, host.servers.values())),
            host.tries,
            fleet_in_trouble=cloud.scheduler.in_trouble,
            # The simulated operator confirms each Unavailable host at once.
            state_confirmed=True,
        )
        ready = {}
        for step in drain.plan(seen, cloud.env.now, self._settings):
            move = drain.as_move(step.server, seen)
            if step.action is DrainAction.DELETE:
                return step, move
            if step.action in drain.MIGRATIONS:
                ready[move] = step
        under_way = self._under_way.values()
        if chosen := moves.plan(ready, under_way, limits, tight=False):
            return ready[chosen[0]], chosen[0]
        if at_turn := moves.within_source_limits(ready, under_way, limits):
            self._queued[host] = at_turn[0]
        return None

    def _wake_queued(self) -> None:
        hosts = {move: host for host, move in self._queued.items()}
        limits, under_way = self._cloud.settings.limits, self._under_way.values()
        for move in moves.plan(hosts, under_way, limits, tight=False):
            del self._queued[hosts[move]]
            self._woken.add(hosts[move])
            self._cloud.later(0, self._round, hosts[move])

    def _migrate(
        self, host: SimulatedHost, server: SimulatedServer, destination: SimulatedHost
    ) -> Journey:
        cloud = self._cloud
        needed = server.size * cloud.settings.assumed.migration_time
        limit = drain.deadline(_as_seen(server), self._settings)
        forced = self._settings.on_deadline is OnDeadline.FORCE_COMPLETE
        seconds = needed if forced else min(needed, limit)
        journey = cloud.send(server, destination)
        cloud.later(seconds, self._finish, host, server, journey, seconds == needed)
        return journey

    def _finish(
        self, host: SimulatedHost, server: SimulatedServer, journey: Journey, done: bool
    ) -> None:
        del self._under_way[journey]
        self._cloud.later(0, self._wake_queued)
        if server.journey is not journey:
            self.wake(host)
        elif done:
            self._cloud.migrations += 1
            self._cloud.put(server, journey.destination)
        else:
            self._cloud.call_off(server)
            self._back_off(host, server, Reason("deadline_missed", ""))
            self.wake(host)

    def _back_off(
        self, host: SimulatedHost, server: SimulatedServer, why: Reason
    ) -> None:
        now, tries = self._cloud.env.now, host.tries.get(server.id, drain.Tries())
        tries = drain.failed(tries, why, now, self._jitter.random(), self._settings)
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
