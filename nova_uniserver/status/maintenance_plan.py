"""What a maintenance would do if it started now. It only reads.

It goes by Nova's lists, and so misses the obstacles that only a server's ports,
volumes, shares or image show.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from nova_uniserver import clock, conf
from nova_uniserver.cloud.marks.aggregate import Maintenance
from nova_uniserver.policy.recovery import drain, maintenance
from nova_uniserver.policy.recovery.drain import DrainAction, DrainServer, DrainStep
from nova_uniserver.policy.recovery.what_if import Destination, MovingServer, Outcome
from nova_uniserver.status import controls
from nova_uniserver.status.drains import DrainReader
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.overview import FleetOverview
from nova_uniserver.status.plans import HostPlanner, PlanRow

STRANDED = "stranded"
_OUTCOMES = {
    DrainAction.LIVE_MIGRATE: "live-migrated",
    DrainAction.COLD_MIGRATE: "cold-migrated",
}


def plan(
    overview: FleetOverview, hosts: Sequence[str], *, evict: bool = False
) -> list[PlanRow]:
    """Return a row for each server of these hosts, and for each victim.

    The hosts that are in maintenance already take their share of the room.
    """
    names = [each.host for each in controls.services(overview.api, hosts)]
    fleet, mark = dict(overview.hosts), Maintenance(clock.now(), evict=evict)
    for name in fleet.keys() & names:
        fleet[name] = dataclasses.replace(fleet[name], maintenance=mark)
    return list(_Plan(overview, fleet).rows(names))


class _Plan:
    def __init__(
        self, overview: FleetOverview, hosts: Mapping[str, HostOverview]
    ) -> None:
        api, options, self._hosts = overview.api, overview.options, hosts
        self._planner = HostPlanner(api, hosts, options)
        self._settings = conf.drain.settings(options)
        known = conf.priority.settings(options), conf.auth.environment(options)
        self._reader = DrainReader(api, *known, overview.marks.user or "", brief=True)
        self._steps: list[tuple[str, DrainStep]] = []
        self._moving: list[MovingServer] = []
        self._outcomes: dict[str, Outcome] = {}

    def rows(self, names: Sequence[str]) -> Iterator[PlanRow]:
        for host in self._hosts.values():
            if host.maintenance and (host.alive or host.name in names):
                self._add(host, host.maintenance)
        if self._moving:
            usable = (each for each in self._hosts.values() if each.usable)
            others = list(map(Destination, self._planner.snapshots(usable)))
            self._outcomes |= self._planner.predict(self._moving, others)
        self._steps.sort(key=lambda e: (-e[1].server.rank.priority, e[1].server.id))
        for name, step in self._steps:
            if name in names:
                yield from _rows(name, step, self._outcomes[step.server.id])

    def _add(self, host: HostOverview, mark: Maintenance) -> None:
        """Plan the host's drain, and note the servers that need room."""
        now = clock.now()
        reading = self._reader.read(host.name, host.state, host.summary, now)
        servers = [_at_rest(each) for each in reading.servers]
        draining = drain.DrainingHost(
            host.name, host.state, servers, {}, in_maintenance=True
        )
        consumers = self._planner.snapshot(host).usage.consumers if servers else {}
        purpose = maintenance.purpose(host.status, evict=mark.evict, homeward=False)
        moves = {each.id for each in reading.servers if each.move}
        for step in drain.plan(draining, now, self._settings):
            self._steps.append((host.name, step))
            server = step.server.id
            last = reading.last_migration(server) if server in moves else None
            if not host.alive:
                self._outcomes[server] = Outcome(None, reason="its host is down")
            elif last and last.destination:
                self._outcomes[server] = Outcome(last.destination)
            elif step.action not in drain.MIGRATIONS:
                self._outcomes[server] = Outcome(None, reason=step.reason.text)
            else:
                # While it is being scheduled, its migration has the allocation.
                held = consumers.get(server) or consumers.get(last.uuid if last else "")
                zone = self._planner.zones.get(server, host.service.zone)
                needs = self._planner.needs(
                    reading.views[server], host, {host.provider: held or {}}, zone
                )
                self._moving.append(dataclasses.replace(needs, purpose=purpose))


def _at_rest(server: DrainServer) -> DrainServer:
    """Return the server as it is once its present task has ended."""
    return dataclasses.replace(server, task=None, move=None, needs_reset=False)


def _rows(host: str, step: DrainStep, outcome: Outcome) -> Iterator[PlanRow]:
    server, destination = step.server, outcome.destination
    who = server.id, server.name, server.rank.priority, host
    if destination is None:
        yield PlanRow(*who, STRANDED, None, outcome.reason)
        return
    cold = step.action is DrainAction.COLD_MIGRATE
    why = server.live_obstacle.text if cold and server.live_obstacle else None
    if why and server.runs:
        why += ", so its guest is restarted"
    yield PlanRow(*who, _OUTCOMES.get(step.action, "migrated"), destination, why)
    for each in outcome.victims:
        victim = each.id, each.name, each.rank.priority, destination
        yield PlanRow(*victim, "evicted", None, f"it makes room for {server.id}")
