"""Guards the allocation of a server whose evacuation has overtaken a live migration.

If the old host dies while the conductor still looks for that migration's destination,
the conductor goes on. It adds each host that it tries to the server's allocation, and
removes each that it gives up, even the one where the server now runs.

Placement may then no longer know the rightful allocation, so the guards are kept in a
file. Only time ends a guard, and nothing that becomes of one try.
"""

import dataclasses
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oslo_config import cfg

from nova_uniserver.cloud import records
from nova_uniserver.compat import libraries
from nova_uniserver.compute import files
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind


@dataclasses.dataclass(frozen=True)
class _Guard:
    #: The id of the server's newest migration when its evacuation began here.
    migration: int
    #: In placement's form.
    allocations: Mapping[str, Any]
    until: float


@dataclasses.dataclass(frozen=True)
class _Guards:
    by_server: Mapping[str, _Guard]


class Overtaken:
    def __init__(self, manager: Any, context: Any, path: Path) -> None:
        self._manager, self._context, self._path = manager, context, path
        self._lock = threading.Lock()
        stored = files.load(path, _Guards)
        self._guards = dict(stored.by_server) if stored else {}

    def note(self, server: str, node: str) -> None:
        """Guard the server, if it needs that. Call it as its evacuation begins here."""
        client, patience = self._manager.reportclient, libraries.rpc_timeout(cfg.CONF)
        moves = records.migrations(self._context, instance_uuid=server)
        if not any(_may_be_scheduled(move, patience) for move in moves):
            return
        held = client.get_allocations_for_consumer(self._context, server) or {}
        if not held:
            return
        provider = self._manager.rt.get_node_by_name(node).uuid
        tree = client.get_provider_tree_and_ensure_root(self._context, provider)
        own = {p: {"resources": held[p]["resources"]} for p in held if tree.exists(p)}
        if own:
            with self._lock:
                self._guards[server] = _Guard(moves[0].id, own, time.time() + patience)
                self._save()

    def check(self) -> bool:
        """Repair the guarded allocations, and return whether any is still guarded."""
        for server, guard in list(self._guards.items()):
            self._repair(server, guard)
            with self._lock:
                # A retry may have set a new guard meanwhile.
                if time.time() > self._guards[server].until:
                    del self._guards[server]
                    self._save()
        return bool(self._guards)

    def _save(self) -> None:
        try:
            files.save(self._path, _Guards(self._guards) if self._guards else None)
        except OSError as error:
            host = self._manager.host
            sentence = f"Host {host} cannot write {self._path}: {error}"
            events.emit(Kind.STATE_UNSAVED, sentence, host=host)

    def _repair(self, server: str, guard: _Guard) -> None:
        client, context = self._manager.reportclient, self._context
        # Read first: if Nova acts on the server after our look, the write fails.
        claim = client.get_allocs_for_consumer(context, server)
        if claim["allocations"].keys() == guard.allocations.keys():
            return
        instance = records.instance(context, server)
        if not instance or (instance.host, instance.task_state) != (
            self._manager.host,
            None,
        ):
            return
        if any(
            move.id > guard.migration and move.status not in records.FAILED
            for move in records.migrations(context, instance_uuid=server)
        ):
            return
        rightful = {
            "allocations": guard.allocations,
            "project_id": instance.project_id,
            "user_id": instance.user_id,
            "consumer_generation": claim.get("consumer_generation"),
        }
        if client.put_allocations(context, server, rightful):
            events.emit(
                Kind.REPAIRED,
                f"Host {instance.host} leaves server {server} its allocation here "
                "and no other, because its evacuation overtook a live migration",
                host=instance.host,
                server=server,
            )


def _may_be_scheduled(move: Any, patience: float) -> bool:
    """Return whether a conductor may still look for this migration's destination.

    An earlier try of the evacuation may have set its record to error.
    """
    if move.migration_type != "live-migration":
        return False
    age = time.time() - (move.updated_at or move.created_at).timestamp()
    return bool(
        move.status == "accepted" or (move.status == "error" and age < patience)
    )
