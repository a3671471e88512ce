"""Checks a server's ports and mappings once a move has ended, until they are right.

Nova tries each step of a move once, and only logs some failures. So the end of each
move makes a server due for one check, by the host that then runs it.
"""

import threading
from collections.abc import Callable
from typing import Any

from nova import objects, utils
from nova.compute import power_state

from nova_uniserver.cloud import records
from nova_uniserver.compat import neutron
from nova_uniserver.compat import records as compat
from nova_uniserver.compute.migration import connections
from nova_uniserver.compute.migration.volumes import SourceConnections
from nova_uniserver.policy.repair import leftovers
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

# How many of the host's migrations a starting service looks through.
_RECENT_MOVES = 1000


class Reconciler:
    def __init__(self, manager: Any, context: Any, sources: SourceConnections) -> None:
        self._manager, self._context, self._sources = manager, context, sources
        self._lock = threading.Lock()
        #: By server, a token that changes each time that it becomes due.
        self._due: dict[str, object] = {}
        self._started = False

    def check_later(self, server: str) -> None:
        with self._lock:
            self._due[server] = object()

    def run(self) -> bool:
        """Check the servers that are due, and return whether any still is."""
        if not self._started:
            for server in self._moved_lately():
                self.check_later(server)
            self._started = True
        failures = []
        for server, token in list(self._due.items()):
            try:
                done = _locked(server, self._check)(server)
            except Exception as error:
                failures.append(error)
                continue
            with self._lock:
                if done and self._due.get(server) is token:
                    del self._due[server]
        if failures:
            raise failures[0]
        return bool(self._due)

    def before_move(self, instance: Any) -> None:
        """Delete the inactive bindings of a server whose move has made none yet.

        Neutron binds no port to a host on which it has one already.
        """

        def delete() -> None:
            for port in self._ports(instance):
                self._delete_inactive(instance, port)
                if port.active is not None:
                    self._notify_agents(port)

        _locked(instance.uuid, delete)()

    def is_due(self, server: str) -> bool:
        return not self._started or server in self._due

    def _moved_lately(self) -> set[str]:
        """Return the servers whose check a predecessor may have left undone."""
        host = self._manager.host
        here = objects.InstanceList.get_by_host(self._context, host, [])
        moves = records.migrations(self._context, _RECENT_MOVES, host=host)
        moved = {each.instance_uuid for each in moves} & {each.uuid for each in here}
        return moved | set(self._sources.servers())

    def _check(self, server: str) -> bool:
        """Repair what is wrong. Return False if the server is not settled yet."""
        instance, mark = self._read(server)
        if mark is None:
            return instance is None
        if instance.host != self._manager.host:
            self._sources.forget(server)
            return True
        if not self._guest_is_here(instance):
            # Its start connects it, once it is known to run nowhere else.
            return True
        self._sources.restore(server)
        ports = self._ports(instance)
        if not all(port.only_on(instance.host) for port in ports):
            # A move that began meanwhile may have made what has just been read.
            if self._read(server)[1] != mark:
                return False
            self._repair(instance, ports)
        for port in ports:
            self._notify_agents(port)
        return True

    def _read(self, server: str) -> tuple[Any, tuple[str, int] | None]:
        """Return the server, and its host and last move if it is settled."""
        instance = records.instance(self._context, server, "info_cache")
        if instance is None:
            self._sources.forget(server)
            return None, None
        move = records.newest_migration(self._context, server)
        last = leftovers.LastMove(move.status, move.dest_compute) if move else None
        settled = leftovers.settled(
            instance.vm_state, instance.task_state, instance.host, last
        )
        return instance, (instance.host, move.id if move else 0) if settled else None

    def _guest_is_here(self, instance: Any) -> bool:
        state = self._manager._get_power_state(instance)
        off = instance.vm_state in ("stopped", "suspended")
        return state not in connections.DOWN or (off and state != power_state.NOSTATE)

    def _ports(self, instance: Any) -> list[neutron.Port]:
        if not compat.network_info(instance):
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
            connections.bind_ports(self._manager, context, instance)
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
        host = self._manager.host
        events.emit(
            Kind.REPAIRED,
            f"Host {host} {predicate} of server {instance.uuid}, because a move did "
            "not end cleanly",
            host=host,
            server=instance.uuid,
        )


def _locked(server: str, function: Callable[..., Any]) -> Any:
    """Return the function, made to wait for any other work on the server's bindings."""
    return utils.synchronized(f"uniserver-bindings-{server}")(function)
