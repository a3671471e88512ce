"""The client of the placement API."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any
from urllib import parse

from nova_uniserver.cloud.api import Api
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.compat.ocata import compute_api, placement_api
from nova_uniserver.conf.auth import Access
from nova_uniserver.exception import Refused
from nova_uniserver.policy.scheduling.eviction_plan import Inventory, Resources, total

MICROVERSION = "1.36"
DISABLED, SHARING = "COMPUTE_STATUS_DISABLED", "MISC_SHARES_VIA_AGGREGATE"
_TRIES = 5


@dataclasses.dataclass(frozen=True)
class Claim:
    """All that one consumer has been allocated."""

    #: By provider.
    resources: Mapping[str, Resources]
    project: str
    user: str
    #: Placement refuses a write whose generation is not the consumer's latest.
    generation: int | None = None

    def emptied(self) -> "Claim":
        return dataclasses.replace(self, resources={})


@dataclasses.dataclass(frozen=True)
class Usage:
    used: Resources
    free: Resources


def short_name(name: str) -> str:
    """Return the name without its domain, which a provider often adds to its host's."""
    return name.partition(".")[0]


def parse_inventories(answer: Mapping[str, Any]) -> dict[str, Inventory]:
    return {name: Inventory(**each) for name, each in answer["inventories"].items()}


def exceeded(
    inventories: Mapping[str, Inventory], used: Resources, classes: Iterable[str]
) -> bool:
    """Return whether more of any of these classes is allocated than exists."""
    return any(used.get(name, 0) > inventories[name].capacity for name in classes)


class PlacementApi(Api):
    def __init__(self, access: Access) -> None:
        super().__init__(access, "placement", access.placement_endpoint, MICROVERSION)

    def translator(self) -> compute_api.Send:
        endpoint = self.access.compute_endpoint
        return placement_api.OldPlacement(
            functools.partial(self.send, placement_api.MICROVERSION),
            Api(self.access, "compute", endpoint, compute_api.MICROVERSION).call,
            host_summary.traits,
        )

    def traits(self, prefix: str, *, in_use: bool = False) -> set[str]:
        """Return the traits with this prefix, or only those that a provider has."""
        query = f"name=startswith:{prefix}{'&associated=true' if in_use else ''}"
        return set(self.call("GET", f"/traits?{query}")["traits"])

    def resource_classes(self, prefix: str) -> set[str]:
        classes = self.call("GET", "/resource_classes")["resource_classes"]
        return {each["name"] for each in classes if each["name"].startswith(prefix)}

    def create_resource_class(self, name: str) -> None:
        """Create the resource class, unless it exists."""
        if name not in self.resource_classes(name):
            self.call("POST", "/resource_classes", {"name": name})

    def delete_resource_classes(self, prefix: str) -> list[str]:
        """Delete the resource classes with this prefix, and return their names."""
        names = sorted(self.resource_classes(prefix))
        for name in names:
            self.call("DELETE", f"/resource_classes/{name}")
        return names

    def delete_traits(self, prefix: str) -> list[str]:
        """Take the traits with this prefix off all providers, and delete them."""
        names = sorted(self.traits(prefix))
        for name in names:
            for provider in self.providers(name):
                self._remove_traits(provider, prefix)
            self.call("DELETE", f"/traits/{name}")
        return names

    def _remove_traits(self, provider: str, prefix: str) -> None:
        path = f"/resource_providers/{provider}/traits"
        for tries_left in reversed(range(_TRIES)):
            body = self.call("GET", path)
            kept = [each for each in body["traits"] if not each.startswith(prefix)]
            try:
                self.call("PUT", path, body | {"traits": kept})
                return
            except Refused as error:
                # Each allocation on the provider changes its generation.
                if error.status != HTTPStatus.CONFLICT or not tries_left:
                    raise

    def providers(self, *required: str) -> dict[str, str]:
        """Return the names, by UUID, of the providers that have these traits.

        A trait after "!" is forbidden. Placement refuses a trait that does not exist.
        """
        return self.find([("required", ",".join(required))] if required else [])

    def find(self, query: Iterable[tuple[str, str]]) -> dict[str, str]:
        """Return the names, by UUID, of the providers that match the query."""
        answer = self.call("GET", f"/resource_providers?{parse.urlencode(list(query))}")
        return {each["uuid"]: each["name"] for each in answer["resource_providers"]}

    def tree(self, node: str) -> set[str]:
        """Return the UUIDs of all providers of the compute node with this name."""
        roots = self.find([("name", node)])
        return {each for root in roots for each in self.find([("in_tree", root)])}

    def inventories(self, provider: str) -> dict[str, Inventory]:
        path = f"/resource_providers/{provider}/inventories"
        return parse_inventories(self.call("GET", path))

    def overcommitted(self, provider: str, classes: Iterable[str]) -> bool:
        """Return whether the provider has granted more of these than it has.

        Placement can grant two claims that race for the same room. So whoever has taken
        free room checks this afterwards, and at least the later of the two gives way.
        """
        used = total(self.consumers(provider).values())
        return exceeded(self.inventories(provider), used, classes)

    def usages(self, resource: str) -> dict[str, Usage]:
        """Return the usage of each provider that has any of this class left."""
        answer = self.call("GET", f"/allocation_candidates?resources={resource}:1")
        return {
            provider: Usage(
                {name: each["used"] for name, each in classes},
                {name: each["capacity"] - each["used"] for name, each in classes},
            )
            for provider, summary in answer["provider_summaries"].items()
            for classes in [summary["resources"].items()]
        }

    def consumers(self, provider: str) -> dict[str, Resources]:
        answer = self.call("GET", f"/resource_providers/{provider}/allocations")
        return {uuid: each["resources"] for uuid, each in answer["allocations"].items()}

    def consumers_on(self, node: str) -> set[str]:
        """Return all that have an allocation on the compute node of this name."""
        return {c for root in self.find([("name", node)]) for c in self.consumers(root)}

    def uses_anything(self, project: str) -> bool:
        return bool(self.call("GET", f"/usages?project_id={project}")["usages"])

    def claim(self, consumer: str) -> Claim | None:
        """Return the consumer's allocations, or None if it has none."""
        answer = self.call("GET", f"/allocations/{consumer}")
        if not answer["allocations"]:
            return None
        return Claim(
            {uuid: each["resources"] for uuid, each in answer["allocations"].items()},
            answer["project_id"],
            answer["user_id"],
            answer["consumer_generation"],
        )

    def write(self, claims: Mapping[str, Claim]) -> None:
        """Replace the claims of all these consumers in one transaction."""
        body = {
            consumer: {
                "allocations": {
                    provider: {"resources": dict(resources)}
                    for provider, resources in claim.resources.items()
                },
                "project_id": claim.project,
                "user_id": claim.user,
                "consumer_generation": claim.generation,
            }
            for consumer, claim in claims.items()
        }
        self.call("POST", "/allocations", body)
