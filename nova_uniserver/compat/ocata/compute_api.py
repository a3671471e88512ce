"""Answers our calls through a compute API that ends at microversion 2.42."""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any

from nova_uniserver import clock
from nova_uniserver.exception import Refused

#: Takes the method, the path and the body, and returns the answer's JSON.
Send = Callable[..., Any]

MICROVERSION = "2.42"
# These are answered in one page.
_WHOLE_LISTS = {"os-hypervisors": "hypervisors", "os-migrations": "migrations"}
_FLAVOR_CACHE_TIME = 30.0
# It is given an ephemeral disk, so that no action on its servers can lose one.
_DELETED_FLAVOR = {"original_name": "", "vcpus": 1, "ram": 1, "disk": 0, "ephemeral": 1}


def hypervisors(send: Send) -> Iterator[dict[str, Any]]:
    path = "/os-hypervisors/detail"
    page = send("GET", path)
    while page["hypervisors"]:
        yield from page["hypervisors"]
        page = send("GET", f"{path}?marker={page['hypervisors'][-1]['id']}")


class OldCompute:
    def __init__(self, send: Send, providers: Callable[[], Mapping[str, str]]) -> None:
        """Take a function that returns the names of placement's providers by UUID."""
        self._send, self._providers = send, providers
        self._flavors: dict[str, tuple[float, dict[str, Any]]] = {}

    def __call__(self, method: str, path: str, body: Any = None) -> Any:
        kind, _, item = path.partition("?")[0].lstrip("/").partition("/")
        if kind in _WHOLE_LISTS and "marker=" in path:
            return {_WHOLE_LISTS[kind]: []}
        if kind == "os-hypervisors":
            return self._hypervisors(item)
        if (method, kind) == ("PUT", "os-services"):
            return self._edit_service(item, body)
        answer = self._send(method, path, body)
        if method == "GET" and re.fullmatch("servers/[^/]+", f"{kind}/{item}"):
            for server in answer["servers"] if item == "detail" else [answer["server"]]:
                server["flavor"] = self._flavor(server["flavor"]["id"])
        elif kind == "os-services":
            for service in answer["services"]:
                service["id"] = str(service["id"])
        elif kind == "os-migrations":
            for migration in answer["migrations"]:
                migration["uuid"] = str(uuid.UUID(int=migration["id"]))
        elif (method, kind, item) == ("GET", "os-server-groups", ""):
            for group in answer["server_groups"]:
                group |= {"policy": group["policies"][0], "rules": {}}
        return answer

    def _flavor(self, flavor: str) -> dict[str, Any]:
        """Return the flavor as it is now. The API does not show a server's own copy."""
        read, view = self._flavors.get(flavor, (0.0, {}))
        if view and clock.monotonic() - read < _FLAVOR_CACHE_TIME:
            return view
        try:
            found = self._send("GET", f"/flavors/{flavor}")["flavor"]
            view = {
                **{key: found[key] for key in ("vcpus", "ram", "disk")},
                "original_name": found["name"],
                "ephemeral": found["OS-FLV-EXT-DATA:ephemeral"],
                **self._send("GET", f"/flavors/{flavor}/os-extra_specs"),
            }
        except Refused as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            view = _DELETED_FLAVOR
        self._flavors[flavor] = clock.monotonic(), view
        return view

    def _hypervisors(self, item: str) -> Any:
        providers = {name: provider for provider, name in self._providers().items()}
        views = [
            view | {"id": providers[view["hypervisor_hostname"]]}
            for view in hypervisors(self._send)
            if view["hypervisor_hostname"] in providers
        ]
        if item == "detail":
            return {"hypervisors": views}
        return {"hypervisor": _with_id(views, item)}

    def _edit_service(self, item: str, changes: Mapping[str, Any]) -> None:
        service = _with_id(self._send("GET", "/os-services")["services"], item)
        named = {key: service[key] for key in ("host", "binary")}
        if "forced_down" in changes:
            down = {"forced_down": changes["forced_down"]}
            self._send("PUT", "/os-services/force-down", named | down)
        if "status" in changes:
            verb = changes["status"].removesuffix("d")
            self._send("PUT", f"/os-services/{verb}", named)


def _with_id(views: list[dict[str, Any]], wanted: str) -> dict[str, Any]:
    for view in views:
        if str(view["id"]) == wanted:
            return view
    raise Refused(HTTPStatus.NOT_FOUND, f"{wanted} could not be found")
