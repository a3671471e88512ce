"""Tries whether servers fit on the hosts that stay on, the largest server first.

Like Nova's default weighers, it takes the emptiest host. It may miss a packing that
exists, which keeps a host on that could have been parked.
"""

import collections
import copy
from collections.abc import Collection, Iterable, Sequence
from typing import Self

from nova_uniserver.policy.power.hosts import Host, Server
from nova_uniserver.policy.scheduling import placement, preemption
from nova_uniserver.policy.scheduling.eviction_plan import Resources, total
from nova_uniserver.policy.scheduling.placement import PlacementSettings, Purpose
from nova_uniserver.policy.scheduling.preemption import PreemptionSettings


def units(servers: Iterable[Server]) -> list[Server]:
    """Return the servers, the largest first. An affinity group becomes one server."""
    found, groups = [], collections.defaultdict(list)
    for each in servers:
        if each.group and each.group.most is None:
            groups[each.group].append(each)
        else:
            found.append(each)
    for members in groups.values():
        limits = [set(each.hosts) for each in members if each.hosts is not None]
        found.append(
            members[0]._replace(
                resources=total(each.resources for each in members),
                rank=max((each.rank for each in members), key=lambda r: r.priority),
                hosts=set.intersection(*limits) if limits else None,
            )
        )
    return sorted(found, key=lambda each: _size(each.resources), reverse=True)


def could_take(
    host: Host, server: Server, purpose: Purpose, rule: PlacementSettings
) -> bool:
    """Return whether the host could take the server if it were on and empty."""
    return _fits(server.resources, host.capacity) and _admits(
        host, server, purpose, rule
    )


class Room:
    """The hosts that stay on, with the servers that they have or are to get."""

    def __init__(self, rule: PlacementSettings, evictions: PreemptionSettings) -> None:
        self._rule, self._evictions = rule, evictions
        self.hosts: dict[str, Host] = {}
        self.servers: dict[str, Sequence[Server]] = {}
        self._free: dict[str, Resources] = {}
        #: What each host would have free after all evictions, the most first.
        self._evictable: dict[str, Resources] | None = None

    def add(self, host: Host) -> None:
        self.hosts[host.name], self.servers[host.name] = host, host.servers
        self._free[host.name] = _minus(host.capacity, host.used)
        self._evictable = None

    def high_load(self, name: str) -> tuple[int, int]:
        return _size(total(s.resources for s in self.servers[name] if s.rank.high))

    def place(self, server: Server, purpose: Purpose) -> bool:
        """Give the server free room. Return whether there was any."""
        able = (
            name
            for name, free in _emptiest_first(self._free).items()
            if _fits(server.resources, free) and self._takes(name, server, purpose)
        )
        name = next(able, None)
        if name is not None:
            self._free[name] = _minus(self._free[name], server.resources)
            self.servers[name], self._evictable = [*self.servers[name], server], None
        return name is not None

    def after_emptying(self, host: Host) -> Self | None:
        """Return the room without this host, or None if its servers do not fit."""
        room = copy.copy(self)
        room.hosts, room.servers = dict(self.hosts), dict(self.servers)
        room._free, room._evictable = dict(self._free), None
        room.hosts.pop(host.name, None)
        room._free.pop(host.name, None)
        servers = units(room.servers.pop(host.name, host.servers))
        fit = all(room.place(each, Purpose.MAINTENANCE) for each in servers)
        return room if fit else None

    def first_stranded(
        self, servers: Iterable[Server], purpose: Purpose, lost: Collection[str] = ()
    ) -> Server | None:
        """Return the first server without a host, even after the evictions allowed."""
        arrived = collections.defaultdict[str, list[Server]](list)
        for server in servers:
            evicts = preemption.may_preempt(server.rank, purpose, self._evictions)
            for name, free in (
                self._after_evictions() if evicts else self._free
            ).items():
                others = arrived.get(name, ())
                for each in others:
                    free = _minus(free, each.resources)
                if (
                    name not in lost
                    and _fits(server.resources, free)
                    and self._takes(name, server, purpose, others)
                ):
                    arrived[name].append(server)
                    break
            else:
                return server
        return None

    def _after_evictions(self) -> dict[str, Resources]:
        if self._evictable is None:
            rule, rooms = self._evictions, {}
            most = rule.max_evictable_priority if rule.max_per_hour else -1
            for name, free in self._free.items():
                victims = [
                    each.resources
                    for each in self.servers[name]
                    if each.rank.priority <= most
                    and each.rank.marked
                    and not (each.rank.high or each.rank.exempt)
                    and each.movable
                ]
                rooms[name] = total([free, *victims]) if victims else free
            self._evictable = _emptiest_first(rooms)
        return self._evictable

    def _takes(
        self, name: str, server: Server, purpose: Purpose, more: Sequence[Server] = ()
    ) -> bool:
        if (group := server.group) and group.most is not None:
            there = (*self.servers[name], *more)
            if sum(each.id in group.members for each in there) >= group.most:
                return False
        return _admits(self.hosts[name], server, purpose, self._rule)


def _admits(
    host: Host, server: Server, purpose: Purpose, rule: PlacementSettings
) -> bool:
    return (
        not host.hot
        and (server.hosts is None or host.name in server.hosts)
        and placement.admits(host.status, server.rank, purpose, False, rule)
    )


def _emptiest_first(free: dict[str, Resources]) -> dict[str, Resources]:
    return dict(sorted(free.items(), key=lambda each: _size(each[1]), reverse=True))


def _fits(wanted: Resources, free: Resources) -> bool:
    return all(free.get(name, 0) >= size for name, size in wanted.items() if size)


def _minus(free: Resources, taken: Resources) -> Resources:
    return {name: size - taken.get(name, 0) for name, size in free.items()}


def _size(resources: Resources) -> tuple[int, int]:
    return resources.get("MEMORY_MB", 0), resources.get("VCPU", 0)
