"""Claims and holds in the scheduler's memory, for a Nova whose scheduler makes none.

Placement cannot keep them there: it writes one consumer at a time, and each host
erases those that are not its servers. So this stands in front of it, and counts a
host's servers from Nova's database. It is right only while there is one scheduler.
If that is killed its holds end with it, and its victims are restored.
"""

import contextlib
import math
import types
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol
from urllib import parse

from nova import context as nova_context
from nova import exception, objects

from nova_uniserver import clock
from nova_uniserver.compat import cells
from nova_uniserver.compat.ocata.compute_api import Send
from nova_uniserver.compat.turns import Turns
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy import migrations
from nova_uniserver.policy.scheduling import eviction_plan
from nova_uniserver.policy.scheduling.eviction_plan import Inventory, Resources

_LEFT = ("shelved_offloaded", "deleted")
# The statuses in which a move takes room at both of its ends.
_MOVING = (*migrations.UNDER_WAY, *migrations.UNCONFIRMED)
# Seconds after which requests fail rather than wait for one that hangs.
_TURN = 60.0


class HoldMarks(Protocol):
    def is_hold_id(self, consumer: str) -> bool: ...

    def hold_note(self, project: str, user: str) -> Any: ...


class _Part(NamedTuple):
    claim: Any
    #: Of the whole hold.
    victims: set[str]
    expires: float


class _Pending(NamedTuple):
    provider: str
    resources: Resources
    #: The server is on that host already, and is being resized.
    beside: bool


class InMemoryClaims:
    def __init__(self, client: Any) -> None:
        """Read inventories with Nova's client, so boots need no login of ours."""
        self._client, self._admin = client, nova_context.get_admin_context()
        self._turns = Turns(_TURN)
        self._pending: dict[str, _Pending] = {}
        self._parts: dict[str, _Part] = {}

    def take(self, server: str, provider: str, resources: Resources) -> bool:
        """Claim room for a server, in the place of any that it has claimed before."""
        with self._turn():
            self._pending.pop(server, None)
            if eviction_plan.excess(resources, self._free(provider)):
                return False
            self._send_to(server, provider, resources)
            return True

    def in_front_of(self, placement: Send, marks: HoldMarks) -> Send:
        def answer(method: str, path: str, body: Any = None) -> Any:
            with self._turn():
                match method, parse.urlsplit(path).path.split("/")[1:]:
                    case "GET", ["resource_providers", provider, "allocations"]:
                        return {"allocations": _wrapped(self._consumers(provider))}
                    case "GET", ["allocations", consumer]:
                        return self._claim(consumer, marks.is_hold_id(consumer))
                    case "POST", ["allocations"]:
                        return self._write(body, marks)
            return placement(method, path, body)

        return answer

    def get_allocations_for_resource_provider(self, _: Any, provider: str) -> Any:
        with self._turn():
            return types.SimpleNamespace(allocations=self._consumers(provider))

    def remove_provider_tree_from_instance_allocation(
        self, _: Any, server: str, provider: str
    ) -> bool:
        with self._turn():
            self._pending.pop(server, None)
        return True

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Keep other requests out, since reading and claiming must be one step."""
        with self._turns.take() as free:
            if not free:
                raise Unreachable("the database or placement hangs in another claim")
            yield

    def _send_to(self, server: str, provider: str, resources: Resources) -> None:
        beside = provider in self._held_by(server)
        self._pending[server] = _Pending(provider, resources, beside)

    def _free(self, provider: str) -> Resources:
        path = f"/resource_providers/{provider}/inventories"
        response = self._client.get(path)
        response.raise_for_status()
        used = eviction_plan.total(self._consumers(provider).values())
        return {
            name: Inventory(**each).capacity - used.get(name, 0)
            for name, each in response.json()["inventories"].items()
        }

    def _consumers(self, provider: str) -> dict[str, Resources]:
        # Read first: a server that arrives in between is then counted, not missed.
        coming = {
            server: claim
            for server, claim in list(self._pending.items())
            if claim.provider == provider and self._still_coming(server)
        }
        found = self._recorded(provider)
        for server, claim in coming.items():
            if claim.beside or server not in found:
                both = found.get(server, {}), claim.resources
                found[server] = eviction_plan.total(both)
        lent: set[str] = set()
        for consumer, part in self._in_force().items():
            lent |= part.victims
            if provider in part.claim["allocations"]:
                found[consumer] = part.claim["allocations"][provider]["resources"]
        return {key: value for key, value in found.items() if key not in lent}

    def _in_force(self) -> dict[str, _Part]:
        """Return the holds, less the expired: the recovery service cannot end them."""
        now = clock.now()
        self._parts = {key: p for key, p in self._parts.items() if p.expires > now}
        return self._parts

    def _recorded(self, provider: str) -> dict[str, Resources]:
        """Return the servers on the host, and those that move to or from it."""
        found: dict[str, Resources] = {}
        for node in objects.ComputeNodeList.get_all_by_uuids(self._admin, [provider]):
            where = self._admin, node.host, node.hypervisor_hostname
            moves = objects.MigrationList.get_by_filters(
                self._admin, {"host": node.host, "status": list(_MOVING)}
            )
            for move in moves:
                server = self._server(move.instance_uuid)
                if server and (server.task_state or server.vm_state == "resized"):
                    old = move.source_compute == node.host and server.old_flavor
                    found[server.uuid] = _size(server, old or server.flavor)
            for server in objects.InstanceList.get_by_host_and_node(*where, ["flavor"]):
                if server.vm_state not in _LEFT:
                    found[server.uuid] = _size(server, server.flavor)
        return found

    def _still_coming(self, uuid: str) -> bool:
        if cells.awaits_its_build(uuid):
            return True
        server = self._server(uuid)
        if server and (server.task_state or server.vm_state == "building"):
            return True
        # An evacuation clears its task just before it changes the server's host.
        unfinished = {"instance_uuid": uuid, "status": "pre-migrating"}
        if server and objects.MigrationList.get_by_filters(self._admin, unfinished):
            return True
        del self._pending[uuid]
        return False

    def _server(self, uuid: str) -> Any:
        try:
            return objects.Instance.get_by_uuid(self._admin, uuid, ["flavor"])
        except exception.InstanceNotFound:
            return None

    def _held_by(self, uuid: str) -> dict[str, Resources]:
        server = self._server(uuid)
        if not (server and server.node) or server.vm_state in _LEFT:
            return {}
        where = self._admin, server.host, server.node
        node = objects.ComputeNode.get_by_host_and_nodename(*where)
        return {node.uuid: _size(server, server.flavor)}

    def _claim(self, consumer: str, is_hold: bool) -> Any:
        parts = self._in_force()
        if consumer in parts:
            claim = parts[consumer].claim
        else:
            lent = any(consumer in each.victims for each in parts.values())
            held = {} if is_hold or lent else self._held_by(consumer)
            claim = {"allocations": _wrapped(held), "project_id": "", "user_id": ""}
        return claim | {"consumer_generation": None}

    def _write(self, claims: Mapping[str, Any], marks: HoldMarks) -> None:
        """Apply all of these claims or none, as placement does."""
        before = dict(self._pending), dict(self._parts)
        try:
            if not self._apply(claims, marks):
                raise Refused(HTTPStatus.CONFLICT, "a host has too little room")
        except Exception:
            self._pending, self._parts = before
            raise

    def _apply(self, claims: Mapping[str, Any], marks: HoldMarks) -> bool:
        emptied = {key for key, claim in claims.items() if not claim["allocations"]}
        taken = set()
        for consumer, claim in claims.items():
            if marks.is_hold_id(consumer) and consumer in emptied:
                self._parts.pop(consumer, None)
            elif marks.is_hold_id(consumer):
                note = marks.hold_note(claim["project_id"], claim["user_id"])
                self._parts[consumer] = _Part(claim, emptied, note.expires)
                taken |= claim["allocations"].keys()
            else:
                for provider in claim["allocations"].keys() - self._held_by(consumer):
                    resources = claim["allocations"][provider]["resources"]
                    self._send_to(consumer, provider, resources)
                    taken.add(provider)
        return all(min(self._free(each).values()) >= 0 for each in taken)


def _size(server: Any, flavor: Any) -> Resources:
    """Return the allocation that the server's host writes to placement."""
    root = flavor.root_gb if server.image_ref else 0
    disk = root + flavor.ephemeral_gb + math.ceil((flavor.swap or 0) / 1024)
    sizes = {"VCPU": flavor.vcpus, "MEMORY_MB": flavor.memory_mb, "DISK_GB": disk}
    return {name: amount for name, amount in sizes.items() if amount}


def _wrapped(by_key: Mapping[str, Resources]) -> dict[str, Any]:
    return {key: {"resources": resources} for key, resources in by_key.items()}
