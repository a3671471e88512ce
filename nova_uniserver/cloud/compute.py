"""The client of the compute API.

If the query of a cell's database fails, Nova leaves that cell out of its lists of
servers, migrations and services, and still answers 200. So `servers_on` and
`migrations_of` compare their lists with evidence that cannot go missing in that way.
Act on no other list as if it were complete.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any
from urllib import parse

from nova_uniserver.cloud import marks, times
from nova_uniserver.cloud.api import Api, suppress_refusal
from nova_uniserver.cloud.placement import PlacementApi, short_name
from nova_uniserver.cloud.server import Server
from nova_uniserver.cloud.service import COMPUTE, Service
from nova_uniserver.compat.ocata import compute_api
from nova_uniserver.conf.auth import Access
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.migrations import ACTIONS, Migration

# The first at which a queued live migration can be aborted. From 2.95 an evacuation
# would leave the server stopped.
MICROVERSION = "2.65"
_EVACUATE_STOPPED = "2.95"
# Here a service is found by its host's cell, and a list of migrations fails if any
# cell does.
_BEFORE_CELLS = "2.42"
_LISTS_OF_ALL_CELLS = ("/servers/detail", "/os-migrations", "/os-services")
# Seconds to wait for one of these lists. Nova gives up on a cell that hangs after 60.
_CELL_TIMEOUT = 75.0
# The actions for which Nova records a migration.
_MOVES = ("evacuate", "live-migration", "migrate", "resize")
# The first microversions that show who requested a migration, and why a step failed.
MIGRATION_USERS, _EVENT_DETAILS = "2.80", "2.84"
#: The number of migrations that `departures` returns at most.
RECENT = 200


class ComputeApi(Api):
    def __init__(self, access: Access, version: str = MICROVERSION) -> None:
        super().__init__(access, "compute", access.compute_endpoint, version)
        self._placement = PlacementApi(access)
        self._requesters: dict[int, str | None] = {}
        #: The name of each host's provider.
        self._nodes: dict[str, str] = {}
        #: By host, its consumers that are no servers, or have come to rest elsewhere.
        self._elsewhere: dict[str, set[str]] = {}

    def timeout(self, method: str, path: str) -> float | None:
        usual = super().timeout(method, path)
        slow = method == "GET" and path.startswith(_LISTS_OF_ALL_CELLS)
        return max(usual, _CELL_TIMEOUT) if usual and slow else usual

    def translator(self) -> compute_api.Send:
        send = functools.partial(self.send, compute_api.MICROVERSION)
        return compute_api.OldCompute(send, self._placement.providers)

    def server(self, server: str) -> Server | None:
        with suppress_refusal(HTTPStatus.NOT_FOUND):
            return Server.from_view(self.call("GET", f"/servers/{server}")["server"])
        return None

    def with_root_disk(self, server: Server) -> Server:
        """Return the server, with boots_from_volume true if its root is a volume.

        One that was booted from the snapshot of such a server has an image too.
        """
        if server.boots_from_volume or not server.root_device:
            return server
        answer = self.call("GET", f"/servers/{server.id}/os-volume_attachments")
        devices = {
            each.get("device", "").removeprefix("/dev/")
            for each in answer["volumeAttachments"]
        }
        on_volume = server.root_device.removeprefix("/dev/") in devices
        return dataclasses.replace(server, boots_from_volume=on_volume)

    def servers(self, filters: Mapping[str, str]) -> Iterator[Server]:
        """Yield the matching servers of all projects."""
        query = {"all_tenants": "1", **filters}
        views = self.pages("/servers/detail", query, "servers", "id")
        return map(Server.from_view, views)

    def servers_on(self, host: str, expected: Collection[str] = ()) -> list[Server]:
        """Return the host's servers, including those that Nova's list leaves out.

        Each that is expected or has an allocation on the host, and is not in the list,
        is requested by its ID. That request cannot fail unnoticed.
        """
        # Nova takes the filter for a pattern.
        found = {s.id: s for s in self.servers({"host": host}) if s.host == host}
        self._nodes.update((host, s.node) for s in found.values() if s.node)
        try:
            consumers = self.consumers_on(host)
        except Unreachable:
            # The servers that are listed show that the host's cell has answered.
            if not found:
                raise
            consumers = set()
        elsewhere = consumers & self._elsewhere.get(host, set()) if found else set()
        for missing in sorted((consumers - elsewhere).union(expected) - found.keys()):
            server = self.server(missing)
            if server and server.host == host:
                found[missing] = server
            elif not (server and server.task):
                elsewhere.add(missing)
        self._elsewhere[host] = elsewhere
        return list(found.values())

    def consumers_on(self, host: str) -> set[str]:
        """Return the servers and migrations that have an allocation on the host."""
        node = self._nodes.get(host) or self._node_of(host)
        if not node:
            return set()
        self._nodes[host] = node
        consumers = self._placement.consumers_on(node)
        return {each for each in consumers if not marks.is_hold_id(each)}

    def actions(self, server: str) -> Iterator[dict[str, Any]]:
        """Yield the server's actions, newest first."""
        path = f"/servers/{server}/os-instance-actions"
        return self.pages(path, {}, "instanceActions", "request_id", link="links")

    def actions_if_any(self, server: str) -> list[dict[str, Any]]:
        """Return the actions, or none if the server has no cell yet, or is archived."""
        with suppress_refusal(HTTPStatus.NOT_FOUND):
            return list(self.actions(server))
        return []

    def steps(self, server: str, request: str) -> set[str]:
        """Return those steps of an action that Nova's services have begun."""
        return {each["event"] for each in self.events(server, request)}

    def finished(self, server: str, request: str) -> bool:
        """Return whether any of Nova's services has finished a step of this action."""
        return any(each["finish_time"] for each in self.events(server, request))

    def succeeded(self, server: str, request: str, steps: Collection[str]) -> bool:
        """Return whether one of these steps of an action has ended well."""
        return any(
            each["event"] in steps and each["result"] == "Success"
            for each in self.events(server, request)
        )

    def built_from(self, image: str) -> set[str]:
        """Return the servers that have this image, soft-deleted ones included.

        The list is read twice, around a call that fails if any cell does.
        """
        query = {"image": image, "changes-since": "1970-01-01T00:00:00Z"}
        listed = {each.id for each in self.servers(query)}
        self.send(_BEFORE_CELLS, "GET", f"/os-migrations?instance_uuid={image}")
        listed |= {each.id for each in self.servers(query)}
        return listed - self.deleted_servers({"image": image})

    def deleted_servers(self, filters: Mapping[str, str]) -> set[str]:
        """Return those that Nova lists as deleted for good.

        A 404 is no such evidence, since a proxy can answer it too. Nor is vm_state,
        which can stay soft-delete. Only the status shows that the row is deleted.
        """
        query = {"all_tenants": "1", **filters, "deleted": "true"}
        views = self.pages("/servers/detail", query, "servers", "id")
        return {each["id"] for each in views if each["status"] == "DELETED"}

    def is_newer_than_ocata(self) -> bool:
        """Return whether the API has our microversion."""
        if not self.has_answered:
            self.call("GET", "/flavors?limit=1")
        return self._translator is None

    def migrations_of(
        self, server: str, actions: Iterable[Mapping[str, Any]] | None = None
    ) -> list[dict[str, Any]]:
        """Return all of a server's migrations, newest first, or raise Refused.

        The list must have a record for each move among the server's actions. Pass
        these if they have just been read.
        """
        actions = self.actions(server) if actions is None else actions
        expected = sum(each["action"] in _MOVES for each in actions)
        found = self.migrations(instance_uuid=server)
        if len(found) >= expected:
            return found
        # A request that got lost leaves no record either. This list tells which it is.
        path = f"/os-migrations?instance_uuid={server}"
        expected = len(self.send(_BEFORE_CELLS, "GET", path)["migrations"])
        if len(found) < expected:
            found = self.migrations(instance_uuid=server)
        if len(found) < expected:
            raise Refused(HTTPStatus.OK, "Nova's list of its migrations is incomplete")
        return found

    def migrations(self, **filters: str) -> list[dict[str, Any]]:
        """Return the matching migrations, newest first."""
        found = self.pages("/os-migrations", filters, "migrations", "uuid")
        return sorted(found, key=lambda each: -each["id"])

    def departures(self, limit: int = RECENT, **filters: str) -> list[Migration]:
        """Return the latest migrations that match the filters, with their requesters.

        They are newest first. The list may be incomplete.
        """
        query = {"limit": limit, **filters}
        path = f"/os-migrations?{parse.urlencode(query)}"
        if self.is_newer_than_ocata():
            views = self.send(MIGRATION_USERS, "GET", path)["migrations"]
        else:
            views = self.call("GET", path)["migrations"]
        found = sorted(map(migration, views), key=lambda each: -each.id)[:limit]
        if self.is_newer_than_ocata():
            return found
        return list(map(self._with_user, found))

    def events_of(self, move: Migration) -> list[dict[str, Any]]:
        """Return the steps of the action that began a migration, and why any failed."""
        if not (action := self._action_of(move)):
            return []
        path = f"/servers/{move.server}/os-instance-actions/{action['request_id']}"
        version = _EVENT_DETAILS if self.is_newer_than_ocata() else _BEFORE_CELLS
        return list(self.send(version, "GET", path)["instanceAction"]["events"])

    def migration_progress(self, move: Migration) -> dict[str, Any]:
        """Return the bytes that a live migration copies, or nothing if it has ended."""
        path = f"/servers/{move.server}/migrations/{move.id}"
        try:
            return dict(self.call("GET", path)["migration"])
        except Refused:
            return {}

    def _with_user(self, move: Migration) -> Migration:
        """Add the requester, which Ocata records only in the server's actions."""
        if move.id not in self._requesters:
            action = self._action_of(move)
            self._requesters[move.id] = action["user_id"] if action else None
        return dataclasses.replace(move, user=self._requesters[move.id])

    def _action_of(self, move: Migration) -> dict[str, Any] | None:
        name = ACTIONS.get(move.kind, move.kind)

        def distance(action: Mapping[str, Any]) -> float:
            return abs(move.created - times.seconds(action["start_time"]))

        # One of the two times may have been rounded to a whole second.
        found = (
            each
            for each in self.actions_if_any(move.server)
            if each["action"] == name
            and times.seconds(each["start_time"]) <= move.created + 1
        )
        return min(found, key=distance, default=None)

    def services(self) -> list[Service]:
        """Return Nova's services. A cell that is down is left out."""
        views = self.call("GET", "/os-services")["services"]
        return list(map(Service.from_view, views))

    def hypervisors(self) -> Iterator[dict[str, Any]]:
        return self.pages("/os-hypervisors/detail", {}, "hypervisors", "id")

    def server_groups(self) -> Iterator[dict[str, Any]]:
        """Yield the server groups of all projects."""
        path, seen = "/os-server-groups?all_projects=true", 0
        while page := self.call("GET", f"{path}&offset={seen}")["server_groups"]:
            yield from page
            seen += len(page)

    def force_down(self, service: str, down: bool) -> None:
        """Set the flag by the service's ID, which fails while another cell is lost.

        Only in this form does Nova refuse to clear the flag of a host that still has
        copies of evacuated servers.
        """
        self.call("PUT", f"/os-services/{service}", {"forced_down": down})

    def force_down_by_host(self, service: Service, down: bool) -> None:
        """Set the flag in the host's own cell, without asking any other."""
        body = {"host": service.host, "binary": service.binary, "forced_down": down}
        with suppress_refusal(HTTPStatus.NOT_FOUND):
            self.send(_BEFORE_CELLS, "PUT", "/os-services/force-down", body)
            return
        # The host has not been mapped to its cell yet.
        self.force_down(service.id, down)

    def host_of(self, provider: str) -> str | None:
        """Return the provider's host, or None if it is no compute node."""
        try:
            found = self.call("GET", f"/os-hypervisors/{provider}")
        except (Refused, Unreachable) as error:
            if isinstance(error, Refused) and error.status == HTTPStatus.NOT_FOUND:
                return None
            # Nova searches the cells in turn, and fails at one that is lost.
            hosts = [each.host for each in self.services() if each.binary == COMPUTE]
            name = self._placement.find([("uuid", provider)]).get(provider, "")
            return _namesake(name, hosts)
        return str(found["hypervisor"]["service"]["host"])

    def provider_of(self, host: str) -> str | None:
        """Return the UUID of the host's provider, or None if it has none."""
        node = self._nodes.get(host) or self._node_of(host)
        return (
            next(iter(self._placement.find([("name", node)])), None) if node else None
        )

    def evacuate(self, server: str) -> None:
        self._act(server, "evacuate", {})

    def evacuate_stopped(self, server: str) -> None:
        """Evacuate a server that is not in ERROR, and have its new host stop it."""
        path = f"/servers/{server}/action"
        self.send(_EVACUATE_STOPPED, "POST", path, {"evacuate": {}})

    def live_migrate(self, server: str, host: str | None = None) -> None:
        """Request a live migration. The scheduler checks a host that is named, too."""
        self._act(server, "os-migrateLive", {"host": host, "block_migration": "auto"})

    def abort_migration(self, server: str, migration: int) -> None:
        self.call("DELETE", f"/servers/{server}/migrations/{migration}")

    def force_migration(self, server: str, migration: int) -> None:
        path = f"/servers/{server}/migrations/{migration}/action"
        self.call("POST", path, {"force_complete": None})

    def cold_migrate(self, server: str, host: str | None = None) -> None:
        self._act(server, "migrate", {"host": host} if host else None)

    def confirm_migration(self, server: str) -> None:
        self._act(server, "confirmResize")

    def reset_state(self, server: str) -> None:
        self._act(server, "os-resetState", {"state": "active"})

    def delete(self, server: str) -> None:
        self.call("DELETE", f"/servers/{server}")

    def force_delete(self, server: str) -> None:
        """Delete it at once. A plain delete may keep it, and its room, for a time."""
        self._act(server, "forceDelete")

    def shelve(self, server: str) -> None:
        self._act(server, "shelve")

    def offload(self, server: str) -> None:
        self._act(server, "shelveOffload")

    def unshelve(self, server: str) -> None:
        self._act(server, "unshelve")

    def restart(self, server: str) -> None:
        self._act(server, "reboot", {"type": "HARD"})

    def stop(self, server: str) -> None:
        self._act(server, "os-stop")

    def _node_of(self, host: str) -> str | None:
        if self._placement.find([("name", host)]):
            return host
        if node := _namesake(host, list(self._placement.providers().values())):
            return node
        own = (each for each in self.hypervisors() if each["service"]["host"] == host)
        return next((each["hypervisor_hostname"] for each in own), None)

    def events(self, server: str, request: str) -> list[dict[str, Any]]:
        path = f"/servers/{server}/os-instance-actions/{request}"
        return list(self.call("GET", path)["instanceAction"]["events"])

    def pages(
        self, path: str, query: Mapping[str, str], items: str, key: str, link: str = ""
    ) -> Iterator[dict[str, Any]]:
        """Yield a list's items, page by page, until a page has no new one.

        Nova drops some items after it has applied the limit, and then omits the link
        to the next page. Name that link only for a list from which it drops none.
        """
        seen: set[str] = set()
        while True:
            page = self.call("GET", f"{path}?{parse.urlencode(query)}")
            new = [each for each in page[items] if each[key] not in seen]
            yield from new
            if not new or (link and not page.get(link)):
                return
            seen.update(each[key] for each in new)
            query = {**query, "marker": new[-1][key]}

    def _act(self, server: str, action: str, arguments: Any = None) -> None:
        self.call("POST", f"/servers/{server}/action", {action: arguments})


def migration(view: Mapping[str, Any]) -> Migration:
    """Return the migration that an item of Nova's list shows."""
    return Migration(
        view["id"],
        view["uuid"],
        view["migration_type"],
        view["status"],
        view["source_compute"],
        view["dest_compute"],
        view["instance_uuid"],
        view.get("user_id"),
        view["source_node"],
        times.seconds(view["created_at"]),
        times.seconds(view["updated_at"] or view["created_at"]),
    )


def _namesake(name: str, names: Sequence[str]) -> str | None:
    """Return the one of these names that is the same, with or without a domain."""
    if name in names:
        return name
    alike = [each for each in names if short_name(each) == short_name(name)]
    return alike[0] if len(alike) == 1 else None
