"""A request that found no room, and what placement would have to give it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self
from urllib import parse

from nova_uniserver.compat import scheduler
from nova_uniserver.policy import planner
from nova_uniserver.policy.placement import Purpose
from nova_uniserver.policy.priority import Rank

# The parameters of Nova's query that the list of providers understands too.
_CONSTRAINTS = ("member_of", "in_tree")
_TRAITS = ("required", "root_required")
_IRRELEVANT = ("limit", "group_policy")


class Declined(Exception):
    """Nobody is evicted for this request. The message says why."""


@dataclasses.dataclass(frozen=True)
class Newcomer:
    #: As Nova's request filters leave it.
    spec: Any
    servers: Sequence[str]
    rank: Rank
    purpose: Purpose
    request: planner.Request
    #: Finds the providers with its traits, aggregates and zone, full or not.
    query: Sequence[tuple[str, str]]

    @classmethod
    def read(
        cls,
        context: Any,
        nova: Any,
        spec: Any,
        servers: Sequence[str],
        rank: Rank,
        purpose: Purpose,
    ) -> Self:
        spec = spec.obj_clone()
        if spec.numa_topology or (spec.pci_requests and spec.pci_requests.requests):
            raise Declined("NUMA cells and PCI devices cannot be held for it")
        question, resources = nova.needs(context, spec)
        query, traits = [], []
        for name, value in parse.parse_qsl(question):
            if name in _CONSTRAINTS:
                query.append((name, value))
            elif name in _TRAITS:
                traits.append(value)
            elif name not in ("resources", *_IRRELEVANT):
                raise Declined("it asks for resources in groups")
        if traits:
            query.append(("required", ",".join(traits)))
        together = scheduler.policy(spec.instance_group) == "affinity"
        request = planner.Request(resources, len(servers), together)
        return cls(spec, servers, rank, purpose, request, query)

    @property
    def label(self) -> str:
        others = len(self.servers) - 1
        more = f" and {others} more" if others else ""
        return f"the {self.purpose} of server {self.servers[0]}{more}"

    @property
    def peers(self) -> set[str]:
        """The servers whose whereabouts decide where it may go."""
        group = self.spec.instance_group
        hints = self.spec.scheduler_hints if "scheduler_hints" in self.spec else None
        named = [(hints or {}).get(key, ()) for key in ("same_host", "different_host")]
        return set(group.members if group else ()).union(*named)

    def allocation_request(self, provider: str) -> dict[str, Any]:
        return {
            "allocations": {provider: {"resources": dict(self.request.resources)}},
            "mappings": {"": [provider]},
        }
