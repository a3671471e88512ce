"""Keeps a server's ports and volume mappings right through a move.

Nova tries each step of a move once, and only logs some failures. So the end of each
move makes a server due for a check, by the host that then runs it. Before each move,
the host removes what an earlier one has left, which would make it fail.
"""

import threading
from typing import Any

from nova import objects
from nova.compute import power_state

from nova_uniserver.cloud import records
from nova_uniserver.compat import abilities, neutron
from nova_uniserver.compat import records as compat
from nova_uniserver.compute.collaborator import (
    Collaborator,
    ServerClaims,
    logging_failure,
)
from nova_uniserver.compute.evacuation import outages
from nova_uniserver.compute.migration import connections, volumes
from nova_uniserver.policy.migrations import COPYING, QUEUED
from nova_uniserver.policy.repair import leftovers
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

# How many of the host's migrations a starting service reads.
_RECENT_MOVES = 1000


class Reconciler(Collaborator):
    """Does nothing on Ocata, which has no attachments and one binding for a port."""

    def __init__(self, manager: Any) -> None:
        super().__init__(manager)
        self._sources, self._lock = manager.source_connections, threading.Lock()
        #: By server, a token that changes each time that it becomes due.
        self._due: dict[str, object] = {}
        #: The servers whose bindings are being changed. A move waits for that.
        self._bindings = ServerClaims()
        self._started = not abilities.CLAIMS

    def check_later(self, server: str) -> None:
        if abilities.CLAIMS:
            with self._lock:
                self._due[server] = object()
            self._manager.wake("reconcile")

    def is_due(self, server: str) -> bool:
        return not self._started or server in self._due

    def run(self) -> float | None:
        """Check the servers that are due. Return the seconds until the next try."""
        if not self._started:
            for server in self._moved_lately():
                self.check_later(server)
            self._started = True
        failures = []
        for server, token in list(self._due.items()):
            try:
                with self._bindings.claim(server):
                    done = self._check(server)
            except Exception as error:
                failures.append(error)
                continue
            with self._lock:
                if done and self._due.get(server) is token:
                    del self._due[server]
        if failures:
            raise failures[0]
        return self._settings.retry_interval if self._due else None

    def before_live_migration(self, instance: Any) -> None:
        """Clear the way for the bindings that the conductor makes after its check."""
        if not abilities.CLAIMS:
            return
        last = records.newest_migration(self._context, instance.uuid)
        # A check that comes late must leave a later migration's bindings.
        if last.status not in (*QUEUED, *COPYING):
            self.before_departure(instance)
        # A destination that dies during a move leaves its claim. While that exists,
        # Nova's audit of resources marks each later move as failed.
        claim = instance.migration_context
        if claim and claim.migration_id != last.id:
            instance.drop_migration_context()
        # If the conductor fails, this host hears no more of the migration.
        self.check_later(instance.uuid)

    def before_departure(self, instance: Any) -> None:
        """Delete the inactive bindings of a server that is due for a check."""
        if self.is_due(instance.uuid):
            with logging_failure(f"check the ports of server {instance.uuid}"):
                self.delete_inactive_bindings(instance)

    def before_spawn(self, context: Any, instance: Any, *, reserve: bool) -> None:
        """Remove the leftovers of a server that is about to be started on this host."""
        self._manager.removals.await_release(instance.uuid)
        if not abilities.CLAIMS or self._manager.driver.instance_exists(instance):
            return
        with logging_failure(f"check the ports of server {instance.uuid}"):
            self.delete_inactive_bindings(instance)
        try:
            volumes.prepare_to_attach(self._manager, context, instance, reserve=reserve)
        except Exception as error:
            # If Cinder came back just now, Nova would connect the attachment to this
            # host while the volume is still exported to the last one.
            if reserve and outages.explains(error, probes=()):
                raise
            events.LOG.exception("Cannot check the volumes of %s:", instance.uuid)
        self.check_later(instance.uuid)

    def delete_inactive_bindings(self, instance: Any) -> None:
        """Delete the inactive bindings of a server whose move has made none yet.

        Neutron binds no port to a host on which it has one already.
        """
        self._bindings.await_release(instance.uuid)
        with self._bindings.claim(instance.uuid):
            for port in self.ports(instance):
                self._delete_inactive(instance, port)
                if port.active is not None:
                    self._notify_agents(port)

    def _moved_lately(self) -> set[str]:
        """Return the servers whose check a predecessor may have left undone."""
        here = objects.InstanceList.get_by_host(self._context, self._host, [])
        moves = records.migrations(self._context, _RECENT_MOVES, host=self._host)
        moved = {each.instance_uuid for each in moves} & {each.uuid for each in here}
        return moved | {server for server, _ in self._sources.saved.items()}

    def _check(self, server: str) -> bool:
        """Repair what is wrong. Return False if the server is still moving."""
        instance, mark = self._read(server)
        if mark is None:
            return instance is None
        if instance.host != self._host:
            self._sources.forget(server)
            return True
        if not self._guest_is_here(instance):
            # Its start connects it, once it is known to run nowhere else.
            return True
        self._sources.restore(server)
        ports = self.ports(instance)
        if not all(port.only_on(instance.host) for port in ports):
            # A move that began meanwhile may have made what has just been read.
            if self._read(server)[1] != mark:
                return False
            self._repair(instance, ports)
        for port in ports:
            self._notify_agents(port)
        return True

    def _read(self, server: str) -> tuple[Any, tuple[str, int] | None]:
        """Return the server, and its host and last move unless it is moving."""
        instance = records.instance(self._context, server, "info_cache")
        if instance is None:
            self._sources.forget(server)
            return None, None
        move = records.last_move(self._context, server)
        last = leftovers.LastMove(move.status, move.destination) if move else None
        idle = leftovers.is_idle(
            instance.vm_state, instance.task_state, instance.host, last
        )
        return instance, (instance.host, move.id if move else 0) if idle else None

    def _guest_is_here(self, instance: Any) -> bool:
        state = self._manager._get_power_state(instance)
        off = instance.vm_state in ("stopped", "suspended")
        return state not in connections.DOWN or (off and state != power_state.NOSTATE)

    def ports(self, instance: Any) -> list[neutron.Port]:
        """Return the server's ports with their bindings."""
        if not (abilities.CLAIMS and compat.network_info(instance)):
            return []
        return neutron.ports(self._context, instance.uuid)

    def _repair(self, instance: Any, ports: list[neutron.Port]) -> None:
        host, context = instance.host, self._context
        for port in ports:
            self._delete_inactive(instance, port)
            if port.active is None:
                interfaces = compat.network_info(instance)
                for interface in (each for each in interfaces if each["id"] == port.id):
                    neutron.bind(context, interface, host)
                    self._report(instance, f"binds port {port.id}")
        if any(port.active != host for port in ports):
            connections.bind_ports(self._manager, instance)
        if any(port.migrating for port in ports):
            self._manager.network_api.setup_networks_on_host(
                context, instance, host, teardown=True
            )

    def _delete_inactive(self, instance: Any, port: neutron.Port) -> None:
        for host in port.inactive:
            self._manager.network_api.delete_port_binding(self._context, port.id, host)
            self._report(instance, f"deletes the binding to {host} of port {port.id}")

    def _notify_agents(self, port: neutron.Port) -> None:
        """Tell the agents that a binding has been deleted, which Neutron does not.

        While Open vSwitch's agent knows of an inactive binding on another host, it does
        not connect the port. The guest would be unreachable from its next start.
        """
        neutron.notify_agents(self._context, port.id)

    def _report(self, instance: Any, predicate: str) -> None:
        server = instance.uuid
        text = f"{predicate} of server {server}, because a move did not end cleanly"
        self._executor.report(Kind.REPAIRED, text, server, reason="stale_binding")
