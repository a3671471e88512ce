"""Guards the allocation of a server whose evacuation has overtaken a live migration.

If the old host dies while the conductor still looks for that migration's destination,
the conductor goes on. It adds each host that it tries to the server's allocation, and
removes each that it gives up, even the one where the server now runs.
"""

import dataclasses
import time
from typing import Any

from oslo_config import cfg

from nova_uniserver.cloud import records
from nova_uniserver.compat import libraries
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind


@dataclasses.dataclass(frozen=True)
class _Arrival:
    migration: int
    #: In placement's form.
    allocations: dict[str, Any]
    until: float


class Overtaken:
    def __init__(self, manager: Any, context: Any) -> None:
        self._manager, self._context = manager, context
        self._guarded: dict[str, _Arrival] = {}

    def note(self, evacuation: Any, node: str) -> None:
        """As the evacuation begins here."""
        server, client = evacuation.instance_uuid, self._manager.reportclient
        if not records.newest_migration(
            self._context, server, migration_type="live-migration", status="accepted"
        ):
            return
        held = client.get_allocations_for_consumer(self._context, server) or {}
        if not held:
            return
        provider = self._manager.rt.get_node_by_name(node).uuid
        tree = client.get_provider_tree_and_ensure_root(self._context, provider)
        own = {p: {"resources": held[p]["resources"]} for p in held if tree.exists(p)}
        if own:
            until = time.monotonic() + libraries.rpc_timeout(cfg.CONF)
            self._guarded[server] = _Arrival(evacuation.id, own, until)

    def check(self) -> bool:
        """Returns whether any is still guarded."""
        for server, arrival in list(self._guarded.items()):
            if not self._mend(server, arrival) or time.monotonic() > arrival.until:
                del self._guarded[server]
        return bool(self._guarded)

    def _mend(self, server: str, arrival: _Arrival) -> bool:
        """False once the server has moved on."""
        client, context = self._manager.reportclient, self._context
        # Read first: if Nova acts on the server after our look, the write fails.
        claim = client.get_allocs_for_consumer(context, server)
        instance = records.instance(context, server)
        last = instance and records.newest_migration(context, server)
        if not last or last.id != arrival.migration or last.status in records.FAILED:
            return False
        wrong = claim["allocations"].keys() != arrival.allocations.keys()
        if wrong and (instance.host, instance.task_state) == (self._manager.host, None):
            rightful = {
                "allocations": arrival.allocations,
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
        return True
