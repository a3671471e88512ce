"""Where placement shows room. Only the scheduler knows whether it will do."""

import collections
import functools
from collections.abc import Collection, Iterable, Mapping

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.placement import DISABLED, PlacementApi, short_name
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.scheduling import eviction_plan


class Room:
    """Placement's answers in one round. Many servers share a flavor, and a call."""

    def __init__(self, placement: PlacementApi, down: Collection[str] = ()) -> None:
        """Leave out the hosts that are down, since placement does not know them."""
        self._placement, self._down = placement, set(map(short_name, down))
        self._named = functools.cache(self._query)
        self._inventories = functools.cache(placement.inventories)

    def hosts(self, *servers: Server) -> frozenset[str]:
        """Return the providers that could take all of these."""
        resources = collections.Counter[str]()
        for server in servers:
            resources.update(resources_of(server))
        return frozenset(self._find(resources, servers))

    def hosts_without(
        self, server: Server, others: Mapping[str, Iterable[Server]]
    ) -> frozenset[str]:
        """Return the providers that could take a server if the others on them left.

        The others are given by the names of their providers.
        """
        found = set[str]()
        for node, leaving in others.items():
            lack = eviction_plan.excess(
                resources_of(server), *map(resources_of, leaving)
            )
            names = self._find(lack, [server])
            found.update(each for each, name in names.items() if name == node)
        return frozenset(found)

    def openings(self, server: Server) -> frozenset[str]:
        """Return the providers with room for a server, and the hold that it has.

        The scheduler holds room for it when another member of its affinity group moves.
        """
        hold = marks.hold_consumer(server.id)
        held = self._any_holds and self._placement.claim(hold)
        return self.hosts(server) | {hold} if held else self.hosts(server)

    def large_enough(self, server: Server, hosts: frozenset[str]) -> frozenset[str]:
        """Return those of these providers that could take the server if empty."""
        return frozenset(
            provider
            for provider in hosts.intersection(self._find({"MEMORY_MB": 1}, [server]))
            if self._could_hold(provider, resources_of(server))
        )

    def _could_hold(self, provider: str, resources: Mapping[str, int]) -> bool:
        own = self._inventories(provider)
        # Disk space may come from a provider that the hosts share.
        return all(
            amount <= min(own[name].capacity, own[name].max_unit)
            if name in own
            else name == "DISK_GB"
            for name, amount in resources.items()
        )

    @functools.cached_property
    def _any_holds(self) -> bool:
        return self._placement.uses_anything(marks.HOLD_PROJECT)

    @functools.cached_property
    def _forbidden(self) -> list[str]:
        known = self._placement.traits(marks.PREFIX)
        closed = {marks.STATE_TRAITS[State.UNAVAILABLE], marks.STORAGE_LOST} & known
        return [f"!{trait}" for trait in (DISABLED, *closed)]

    def _find(
        self, resources: Mapping[str, int], servers: Iterable[Server]
    ) -> Mapping[str, str]:
        """Return the names of the providers with this room and the servers' traits."""
        amounts = ",".join(f"{name}:{amount}" for name, amount in resources.items())
        return self._named(
            amounts, ",".join([*self._forbidden, *sorted(_traits(servers))])
        )

    def _query(self, resources: str, traits: str) -> Mapping[str, str]:
        room = [("resources", resources)] if resources else []
        try:
            found = self._placement.find([*room, ("required", traits)])
        except Refused:
            # The flavor names a trait or a class that placement does not know.
            return {}
        return {p: n for p, n in found.items() if short_name(n) not in self._down}


def resources_of(server: Server) -> dict[str, int]:
    """Return what the scheduler requests for a server, as far as its flavor tells."""
    flavor = server.flavor
    cpu = "PCPU" if server.extra_specs.get("hw:cpu_policy") == "dedicated" else "VCPU"
    resources = {cpu: flavor["vcpus"], "MEMORY_MB": flavor["ram"]}
    if flavor["disk"] and not server.boots_from_volume:
        resources["DISK_GB"] = flavor["disk"]
    return resources


def _traits(servers: Iterable[Server]) -> set[str]:
    return {
        key.removeprefix("trait:")
        for server in servers
        for key, value in server.extra_specs.items()
        if key.startswith("trait:") and value == "required"
    }
