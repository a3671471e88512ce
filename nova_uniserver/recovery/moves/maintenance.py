"""Follows the marks of maintenance for the drains, and removes those that are done."""

import dataclasses
import functools
import math
from collections.abc import Mapping

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import (
    Maintenance,
    MaintenanceEnd,
    Marks,
    MarkStore,
)
from nova_uniserver.cloud.marks.parking import OWNER
from nova_uniserver.policy.recovery import maintenance
from nova_uniserver.policy.recovery.drain import DrainAction
from nova_uniserver.policy.recovery.maintenance import AwayServer, MovedServers
from nova_uniserver.recovery.moves.host_drain import HostDrain
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status import drains


@dataclasses.dataclass
class _Ending:
    mark: MaintenanceEnd
    #: The servers of its return. None until they have been read.
    moved: MovedServers | None = None
    read: float = -math.inf

    @property
    def away(self) -> Mapping[str, AwayServer]:
        return self.moved.away if self.moved else {}

    @property
    def has_return(self) -> bool:
        return self.mark.bring_back or self.mark.cancelled

    def followers(self, home: str, source: HostDrain) -> list[str]:
        """Return the source's servers whose affinity group has begun to return."""
        moved = self.moved
        return [
            server
            for server, move in source.reading.followed.items()
            if self.has_return and move.destination == home
            if not moved or move.server in moved.away or move.server in moved.back
        ]


@dataclasses.dataclass
class Maintenances:
    """What is remembered here only saves calls. A successor needs none of it."""

    compute: ComputeApi
    mark_store: MarkStore
    executor: Executor
    #: The seconds between two readings of the migrations for a return.
    interval: float

    def __post_init__(self) -> None:
        self.in_force: Mapping[str, Maintenance] = {}
        self._endings: dict[str, _Ending] = {}
        self._providers: dict[str, str] = {}
        self._looked_up: dict[str, float] = {}

    def observe(self, marks: Marks, alive: Mapping[str, HostDrain], now: float) -> None:
        """Take over the marks, and read who has to return. Alive is by host."""
        for host in self.in_force.keys() - marks.maintenance.keys():
            self.executor.clear_alerts(_topic(host))
            if self.in_force[host].roll != OWNER:
                text = f"ends the maintenance of host {host}"
                self._report(host, text, reason="maintenance_ended")
        self.in_force = marks.maintenance
        for host, mark in self.in_force.items():
            self._report_progress(host, mark, alive.get(host))
        last, self._endings = self._endings, {}
        for host, end in marks.maintenance_ends.items():
            if host not in self.in_force:
                same = host in last and last[host].mark == end
                ending = self._endings[host] = last[host] if same else _Ending(end)
                if not 0 <= now - ending.read < self.interval:
                    ending.read = now
                    with self.executor.isolating(host):
                        self._follow(host, ending, alive, now)

    def providers(self, now: float) -> dict[str, str]:
        """Return by host the providers that a maintenance or a return concerns."""
        hosts = {*self.in_force, *self._endings}
        for ending in self._endings.values():
            hosts.update(each.host for each in ending.away.values())
        self._providers = {h: p for h, p in self._providers.items() if h in hosts}
        self._looked_up = {h: t for h, t in self._looked_up.items() if h in hosts}
        for host in hosts - self._providers.keys():
            # The search for a host that has been removed is slow.
            if now - self._looked_up.get(host, -math.inf) >= 6 * self.interval:
                with self.executor.isolating(host):
                    if provider := self.compute.provider_of(host):
                        self._providers[host] = provider
                    self._looked_up[host] = now
        return self._providers

    def homes(
        self, source: HostDrain, alive: Mapping[str, HostDrain], marks: Marks
    ) -> dict[str, str]:
        """Return by server the host to which it returns from this one now.

        Nothing stops the return of an affinity group that has begun. Its other members
        would follow anyway, but as in a drain, which evicts and restarts guests.
        """
        followers = {
            server: home
            for home, ending in self._endings.items()
            for server in ending.followers(home, source)
        }
        others = {
            server: home
            for home, ending in self._endings.items()
            if ending.mark.bring_back and home in alive and not marks.paused(home)
            if marks.read_at - ending.mark.ended < maintenance.RETURN_TIME
            # A group that was leaving at the end first comes together again.
            if not any(each.follows for each in alive[home].reading.servers)
            for server, place in ending.away.items()
            if place.host == source.published.host and not place.given_up
        }
        return others | followers

    def _follow(
        self, host: str, ending: _Ending, alive: Mapping[str, HostDrain], now: float
    ) -> None:
        """Read the servers that are away, and remove the mark once all is done."""
        mark, before, moved = ending.mark, ending.moved, MovedServers({}, set())
        if ending.has_return:
            user = self.compute.user()
            moved = drains.moved_servers(self.compute, host, mark.since, user)
        ending.moved, away = moved, moved.away
        sources = {host, *(each.host for each in away.values())}
        moving = any(alive[each].unfinished for each in sources & alive.keys())
        returning = mark.bring_back and any(
            not place.given_up and _may_return(server, alive.get(place.host))
            for server, place in away.items()
        )
        # While the mark stands, a host that is still down is not fenced if it is empty.
        down = host in self._providers and host not in alive
        # The drains have yet to see the hosts that this reading names first.
        done = maintenance.is_finished(
            now - mark.ended, waiting=moving or returning or down or before != moved
        )
        done &= not any(ending.followers(host, each) for each in alive.values())
        if done and self.mark_store.read().maintenance_ends.get(host) == mark:
            change = MaintenanceEnd, host, None
            removed = self.executor.write(
                functools.partial(self.mark_store.write, change)
            )
            if removed and mark.bring_back:
                text = f"has finished the return to host {host}"
                text += f", without {len(away)} of its servers" if away else ""
                self._report(host, text, reason="return_finished")

    def _report_progress(
        self, host: str, mark: Maintenance, each: HostDrain | None
    ) -> None:
        if not mark.since or mark.roll == OWNER or self.executor.dry_run:
            return
        text = f"keeps host {host} empty for maintenance"
        text += f", as {mark.author!r} has requested" if mark.author else ""
        text += f": {mark.reason!r}" if mark.reason else ""
        report = functools.partial(
            self.executor.report_once, Kind.MAINTENANCE, host=host, topic=_topic(host)
        )
        report(text, reason="maintenance")
        if each and each.current and not (each.reading.servers or each.reading.busy):
            report(f"has emptied host {host}", reason="host_empty")

    def _report(self, host: str, predicate: str, *, reason: str) -> None:
        self.executor.report(Kind.MAINTENANCE, predicate, host=host, reason=reason)


def _may_return(server: str, source: HostDrain | None) -> bool:
    """Return False once its host is known not to have it, or not to let it go."""
    if not (source and source.current):
        return True
    steps = (each for each in source.steps if each.server.id == server)
    stuck = any(each.action is DrainAction.STRAND for each in steps)
    return server in source.reading.views and not stuck


def _topic(host: str) -> str:
    return f"maintenance of {host}"
