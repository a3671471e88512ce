"""A request that found no room, and what placement would have to give it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self
from urllib import parse

from oslo_config import cfg

from nova_uniserver.compat import scheduler
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import budget, eviction_plan
from nova_uniserver.policy.scheduling.budget import Account, EvictionCause
from nova_uniserver.policy.scheduling.eviction_plan import Resources
from nova_uniserver.policy.scheduling.peers import Peers
from nova_uniserver.policy.scheduling.placement import Purpose

# The parameters of Nova's query that the list of providers understands too.
_CONSTRAINTS = ("member_of", "in_tree")
_TRAITS = ("required", "root_required")
_UNGROUPED = (*_CONSTRAINTS, *_TRAITS, "resources", "limit", "group_policy")


class Declined(Exception):
    """Nobody is evicted for this request. The message says why."""


@dataclasses.dataclass(frozen=True)
class Company:
    """The members of an affinity group that will follow a server to its new host."""

    #: By which the server may evict for all of them.
    rank: Rank
    sizes: Mapping[str, Resources]


@dataclasses.dataclass(frozen=True)
class Newcomer:
    #: As Nova's request filters leave it.
    spec: Any
    servers: Sequence[str]
    rank: Rank
    purpose: Purpose
    #: With the room for its company.
    request: eviction_plan.Request
    #: Finds the providers with its traits, aggregates and zone, full or not.
    query: Sequence[tuple[str, str]]
    #: What one of the servers needs for itself.
    size: Resources
    #: Only for a member of an affinity group that we move as a whole.
    company: Company | None
    #: Only for our restore of a victim: the servers that have started since it left.
    later_arrivals: frozenset[str] | None = None

    @classmethod
    def read(
        cls,
        context: Any,
        nova: Any,
        spec: Any,
        servers: Sequence[str],
        rank: Rank,
        purpose: Purpose,
        company: Company | None,
    ) -> Self:
        spec = spec.obj_clone()
        if spec.numa_topology or (spec.pci_requests and spec.pci_requests.requests):
            raise Declined("NUMA cells and PCI devices cannot be held for it")
        question, resources = nova.needs(context, spec)
        if any(name not in _UNGROUPED for name, _ in parse.parse_qsl(question)):
            raise Declined("it asks for resources in groups")
        together = scheduler.policy(spec.instance_group) == "affinity"
        room = eviction_plan.total(
            [resources, *(company.sizes.values() if company else ())]
        )
        request = eviction_plan.Request(room, len(servers), together)
        query = constraints(question)
        return cls(spec, servers, rank, purpose, request, query, resources, company)

    @property
    def label(self) -> str:
        others = len(self.servers) - 1
        more = f" and {others} more" if others else ""
        what = self.purpose if self.later_arrivals is None else EvictionCause.RESTORE
        return f"the {what} of server {self.servers[0]}{more}"

    @property
    def account(self) -> Account:
        if self.later_arrivals is not None:
            return Account(EvictionCause.RESTORE)
        return budget.account(self.purpose, self.spec.project_id)

    @property
    def peers(self) -> Peers:
        """The servers whose whereabouts decide where it may go."""
        group = self.spec.instance_group
        apart = scheduler.policy(group) == "anti-affinity"
        return Peers(
            frozenset(group.members if group else ()).difference(self.servers),
            scheduler.most_per_host(group) if apart else math.inf,
            self._named("same_host", "SameHostFilter"),
            self._named("different_host", "DifferentHostFilter"),
        )

    def _named(self, hint: str, heeded_by: str) -> frozenset[str]:
        """Return the servers in a hint. Nova's default filters heed neither hint."""
        hints = self.spec.scheduler_hints if "scheduler_hints" in self.spec else None
        heeded = heeded_by in cfg.CONF.filter_scheduler.enabled_filters
        return frozenset((hints or {}).get(hint, ()) if heeded else ())

    def allocation_request(self, provider: str) -> dict[str, Any]:
        return {
            "allocations": {provider: {"resources": dict(self.size)}},
            "mappings": {"": [provider]},
        }


def constraints(question: str) -> list[tuple[str, str]]:
    """Return the part of Nova's query to placement that does not depend on room."""
    pairs = parse.parse_qsl(question)
    query = [(name, value) for name, value in pairs if name in _CONSTRAINTS]
    traits = [value for name, value in pairs if name in _TRAITS]
    return [*query, ("required", ",".join(traits))] if traits else query
