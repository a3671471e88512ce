"""Answers our calls through a placement API that ends at microversion 1.4.

It has no traits, so a host's are worked out from what it tells the compute API.
"""

from collections.abc import Callable, Mapping
from typing import Any
from urllib import parse

from nova_uniserver.compat.ocata import compute_api
from nova_uniserver.compat.ocata.compute_api import Send

MICROVERSION = "1.4"


class OldPlacement:
    def __init__(
        self, send: Send, compute: Send, ours: Callable[[Any], set[str]]
    ) -> None:
        """Take as ours a function that returns our traits for a host's cpu_info."""
        self._send, self._compute, self._ours = send, compute, ours

    def __call__(self, method: str, path: str, body: Any = None) -> Any:
        url = parse.urlsplit(path)
        query = parse.parse_qsl(url.query)
        match method, url.path.split("/")[1:]:
            case "GET", ["traits"]:
                start = dict(query)["name"].removeprefix("startswith:")
                used = set[str]().union(*self._traits().values())
                return {"traits": [each for each in used if each.startswith(start)]}
            case "GET", ["resource_providers", provider, "traits"]:
                name = self._send("GET", f"/resource_providers/{provider}")["name"]
                return {"traits": sorted(self._traits().get(name, ()))}
            case "GET", ["resource_providers"]:
                return {"resource_providers": self._providers(query)}
            case "GET", ["usages"]:
                return {"usages": {}}
            case "GET", ["allocations", _]:
                owner = {"project_id": "", "user_id": "", "consumer_generation": None}
                return self._send(method, path) | owner
            case "POST", ["allocations"]:
                return self._free(body)
        return self._send(method, path, body)

    def _providers(self, query: list[tuple[str, str]]) -> list[Any]:
        plain = [
            ("uuid" if key == "in_tree" else key, value)
            for key, value in query
            if key != "required"
        ]
        answer = self._send("GET", f"/resource_providers?{parse.urlencode(plain)}")
        required = [t for k, v in query if k == "required" for t in v.split(",")]
        traits = self._traits() if required else {}
        return [
            provider
            for provider in answer["resource_providers"]
            if all(
                (each.lstrip("!") in traits.get(provider["name"], ()))
                != each.startswith("!")
                for each in required
            )
        ]

    def _traits(self) -> dict[str, set[str]]:
        found = {}
        for view in compute_api.hypervisors(self._compute):
            novas = {
                "COMPUTE_NODE": True,
                "COMPUTE_VOLUME_EXTEND": view["hypervisor_type"] != "ironic",
                "COMPUTE_STATUS_DISABLED": view["status"] == "disabled",
            }
            traits = {trait for trait, applies in novas.items() if applies}
            found[view["hypervisor_hostname"]] = traits | self._ours(view["cpu_info"])
        return found

    def _free(self, claims: Mapping[str, Any]) -> None:
        """Delete the emptied claims. On Ocata the hosts write all others themselves."""
        for consumer, claim in claims.items():
            if not claim["allocations"]:
                self._send("DELETE", f"/allocations/{consumer}")
