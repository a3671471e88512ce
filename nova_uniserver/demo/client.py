"""A user of the embedded cloud."""

import uuid
from collections.abc import Mapping
from typing import Any

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.compat import embedded
from nova_uniserver.conf.auth import Access
from nova_uniserver.demo import endpoints
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.priority import EXTRA_SPEC

# One of the images in Nova's Glance fixture.
IMAGE = "155d900f-4e14-4e4c-a73d-069cbf4541e6"
HOST, TASK = "OS-EXT-SRV-ATTR:host", "OS-EXT-STS:task_state"


class Client:
    def __init__(self, user: str, project: str | None = None) -> None:
        access = Access(endpoints.login(user, project))
        # From 2.95 an evacuation leaves the server stopped.
        self.access, self.call = access, ComputeApi(access, "2.94").call
        self.placement = PlacementApi(access)

    def flavor(
        self,
        priority: int | None,
        vcpus: int = 1,
        name: str | None = None,
        extra_specs: Mapping[str, str] | None = None,
        **more: Any,
    ) -> str:
        """Create a flavor with this priority, and return its ID."""
        sizes = {"vcpus": vcpus, "ram": 512, "disk": 1}
        body = {"name": name or str(uuid.uuid4()), **sizes, **more}
        flavor: str = self.call("POST", "/flavors", {"flavor": body})["flavor"]["id"]
        specs = dict(extra_specs or {})
        if priority is not None:
            specs[EXTRA_SPEC] = str(priority)
        if specs:
            path = f"/flavors/{flavor}/os-extra_specs"
            self.call("POST", path, {"extra_specs": specs})
        return flavor

    def request(
        self,
        name: str,
        flavor: str,
        hints: Mapping[str, str] | None = None,
        **more: Any,
    ) -> str:
        """Request a server, and return its ID without waiting for it."""
        image = {"imageRef": IMAGE, "networks": "none"}
        server = {"name": name, "flavorRef": flavor, **image, **more}
        body = {"server": server, "os:scheduler_hints": hints or {}}
        answer = self.call("POST", "/servers", embedded.creation(body))
        return str(answer["server"]["id"])

    def group(self, policy: str) -> str:
        body = embedded.creation({"server_group": {"name": "group", "policy": policy}})
        return str(self.call("POST", "/os-server-groups", body)["server_group"]["id"])

    def server(self, server: str) -> dict[str, Any]:
        return dict(self.call("GET", f"/servers/{server}")["server"])

    def servers(self) -> list[dict[str, Any]]:
        return list(self.call("GET", "/servers/detail?all_tenants=1")["servers"])

    def await_idle(self, server: str) -> dict[str, Any]:
        """Wait until the server is built and has no task, and return it."""

        def poll() -> dict[str, Any] | None:
            found = self.server(server)
            return None if found[TASK] or found["status"] == "BUILD" else found

        return wait_until(poll, f"server {server} to finish its task")

    def idle(self) -> bool:
        return not any(server[TASK] for server in self.servers())

    def act(self, server: str, action: str, arguments: Any = None) -> None:
        self.call("POST", f"/servers/{server}/action", {action: arguments})

    def marks(self, host: str) -> set[str]:
        """Return our traits on the host, without their prefix."""
        (provider,) = self.placement.find([("name", host)])
        answer = self.placement.call("GET", f"/resource_providers/{provider}/traits")
        ours = (each for each in answer["traits"] if each.startswith(marks.PREFIX))
        return {each.removeprefix(marks.PREFIX) for each in ours}
