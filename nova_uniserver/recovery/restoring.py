"""Unshelves our victims by priority when there is room for them."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.placement import DISABLED, PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused
from nova_uniserver.policy import aftercare
from nova_uniserver.policy.aftercare import Case, RecoverySettings
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.recovery.voice import Voice
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

_Query = tuple[tuple[str, str], ...]


@dataclasses.dataclass(frozen=True)
class Evicted:
    server: Server
    priority: int
    case: Case


@dataclasses.dataclass
class Restoring:
    placement: PlacementApi
    compute: ComputeApi
    voice: Voice
    settings: RecoverySettings

    def __post_init__(self) -> None:
        #: By server, the hosts that have shown room ever since its last try.
        self._tried: dict[str, frozenset[str]] = {}
        #: Nova keeps no record of a request that it refuses.
        self._refused: dict[str, float] = {}

    def next(self, waiting: Iterable[Evicted]) -> str | None:
        """Ask for one restore at most, and return that server's id."""
        queue = sorted(
            waiting, key=lambda each: (-each.priority, aftercare.evicted_at(each.case))
        )
        for memory in (self._tried, self._refused):
            for gone in memory.keys() - {each.server.id for each in queue}:
                del memory[gone]
        # Many victims have the same flavor.
        room = functools.cache(self._room)
        ours = functools.cache(lambda: self.placement.traits(marks.PREFIX))
        floor, now = 0, time.time()
        for each in queue:
            due = aftercare.restore_due(each.case, self.settings)
            if each.priority < floor or due - now > self.settings.restore_delay:
                continue
            hosts = room(_query(each.server, ours))
            if due > now:
                # The room is kept for it from those of lower priority.
                floor = each.priority if hosts else floor
            elif self._worth_a_try(each, hosts, now) and self._restore(each, hosts):
                return each.server.id
        return None

    def _worth_a_try(self, each: Evicted, hosts: frozenset[str], now: float) -> bool:
        """Only the scheduler knows whether room will do, so a try may fail."""
        server = each.server.id
        if now < self._refused.get(server, 0):
            return False
        self._tried[server] = self._tried.get(server, hosts) & hosts
        return hosts != self._tried[server] or now >= aftercare.try_due(
            each.case, bool(hosts), self.settings
        )

    def _restore(self, each: Evicted, hosts: frozenset[str]) -> bool:
        server = each.server
        label = events.server_label(server.name, server.id)
        why = "there is room again" if hosts else "it has waited long"
        try:
            self.voice.do(
                lambda: self.compute.unshelve(server.id),
                Kind.RESTORING,
                "unshelve",
                f"{label} of priority {each.priority}, because {why}",
                server.id,
            )
        except Refused as error:
            self._refused[server.id] = time.time() + self.settings.restore_delay
            self.voice.once(
                Kind.STRANDED, f"cannot restore {label}: {error}", server.id
            )
            return False
        self._tried[server.id] = hosts
        return not self.voice.dry_run

    def _room(self, query: _Query) -> frozenset[str]:
        try:
            return frozenset(self.placement.find(query))
        except Refused:
            # The flavor names a trait or a class that placement does not know.
            return frozenset()


def _query(server: Server, known_traits: Callable[[], set[str]]) -> _Query:
    """As much of the scheduler's own question as the flavor tells."""
    flavor, specs = server.flavor, server.extra_specs
    cpu = "PCPU" if specs.get("hw:cpu_policy") == "dedicated" else "VCPU"
    resources = {cpu: flavor["vcpus"], "MEMORY_MB": flavor["ram"]}
    if flavor["disk"] and not server.boots_from_volume:
        resources["DISK_GB"] = flavor["disk"]
    closed = {marks.STATE_TRAITS[State.UNAVAILABLE]} & known_traits()
    traits = [f"!{trait}" for trait in (DISABLED, *closed)] + [
        key.removeprefix("trait:")
        for key, value in specs.items()
        if key.startswith("trait:") and value == "required"
    ]
    amounts = ",".join(f"{name}:{amount}" for name, amount in resources.items())
    return ("resources", amounts), ("required", ",".join(traits))
