"""What we ask of the compute API."""

import functools
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any
from urllib import parse

from nova_uniserver.cloud.api import Api
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.cloud.service import Service
from nova_uniserver.compat import old_compute
from nova_uniserver.conf.auth import Access
from nova_uniserver.exception import Refused

# The first at which a queued live migration can be aborted. From 2.95 an evacuation
# would leave the server stopped.
MICROVERSION = "2.65"


class ComputeApi(Api):
    def __init__(self, access: Access, version: str = MICROVERSION) -> None:
        super().__init__(access, "compute", access.compute_endpoint, version)

    def translator(self) -> old_compute.Send:
        send = functools.partial(self.send, old_compute.MICROVERSION)
        return old_compute.OldCompute(send, PlacementApi(self.access).providers)

    def server(self, server: str) -> Server | None:
        try:
            return Server.from_view(self.call("GET", f"/servers/{server}")["server"])
        except Refused as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def servers(self, filters: Mapping[str, str]) -> Iterator[Server]:
        """Of all projects."""
        query = {"all_tenants": "1", **filters}
        views = self._pages("/servers/detail", query, "servers", "servers_links", "id")
        return map(Server.from_view, views)

    def servers_on(self, host: str) -> list[Server]:
        # Nova takes the filter for a pattern.
        return [each for each in self.servers({"host": host}) if each.host == host]

    def actions(self, server: str) -> Iterator[dict[str, Any]]:
        """Newest first."""
        path = f"/servers/{server}/os-instance-actions"
        return self._pages(path, {}, "instanceActions", "links", "request_id")

    def steps(self, server: str, request: str) -> set[str]:
        """Those steps of an action that Nova's services have begun."""
        path = f"/servers/{server}/os-instance-actions/{request}"
        found = self.call("GET", path)["instanceAction"]["events"]
        return {each["event"] for each in found}

    def last_migration(self, server: str) -> dict[str, Any] | None:
        return next(iter(self.migrations(instance_uuid=server)), None)

    def migrations(self, **filters: str) -> list[dict[str, Any]]:
        """Newest first."""
        links = "migrations_links"
        found = self._pages("/os-migrations", filters, "migrations", links, "uuid")
        return sorted(found, key=lambda each: -each["id"])

    def services(self) -> list[Service]:
        """A cell that is down is left out."""
        return list(
            map(Service.from_view, self.call("GET", "/os-services")["services"])
        )

    def hypervisors(self) -> Iterator[dict[str, Any]]:
        path = "/os-hypervisors/detail"
        return self._pages(path, {}, "hypervisors", "hypervisors_links", "id")

    def server_groups(self) -> Iterator[dict[str, Any]]:
        """Of all projects."""
        path, seen = "/os-server-groups?all_projects=true", 0
        while page := self.call("GET", f"{path}&offset={seen}")["server_groups"]:
            yield from page
            seen += len(page)

    def force_down(self, service: str, down: bool) -> None:
        self.call("PUT", f"/os-services/{service}", {"forced_down": down})

    def host_of(self, provider: str) -> str | None:
        """None for a provider that is no compute node."""
        try:
            found = self.call("GET", f"/os-hypervisors/{provider}")
        except Refused as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        return str(found["hypervisor"]["service"]["host"])

    def evacuate(self, server: str) -> None:
        self._act(server, "evacuate", {})

    def live_migrate(self, server: str) -> None:
        self._act(server, "os-migrateLive", {"host": None, "block_migration": "auto"})

    def abort_migration(self, server: str, migration: int) -> None:
        self.call("DELETE", f"/servers/{server}/migrations/{migration}")

    def force_migration(self, server: str, migration: int) -> None:
        path = f"/servers/{server}/migrations/{migration}/action"
        self.call("POST", path, {"force_complete": None})

    def cold_migrate(self, server: str) -> None:
        self._act(server, "migrate")

    def confirm_migration(self, server: str) -> None:
        self._act(server, "confirmResize")

    def reset_state(self, server: str) -> None:
        self._act(server, "os-resetState", {"state": "active"})

    def delete(self, server: str) -> None:
        self.call("DELETE", f"/servers/{server}")

    def force_delete(self, server: str) -> None:
        """A plain delete may keep the server, and its room, for a time."""
        self._act(server, "forceDelete")

    def shelve(self, server: str) -> None:
        self._act(server, "shelve")

    def offload(self, server: str) -> None:
        self._act(server, "shelveOffload")

    def unshelve(self, server: str) -> None:
        self._act(server, "unshelve")

    def restart(self, server: str) -> None:
        self._act(server, "reboot", {"type": "HARD"})

    def _pages(
        self, path: str, query: Mapping[str, str], items: str, links: str, key: str
    ) -> Iterator[dict[str, Any]]:
        while True:
            page = self.call("GET", f"{path}?{parse.urlencode(query)}")
            yield from page[items]
            if not page.get(links):
                return
            query = {**query, "marker": page[items][-1][key]}

    def _act(self, server: str, action: str, arguments: Any = None) -> None:
        self.call("POST", f"/servers/{server}/action", {action: arguments})
