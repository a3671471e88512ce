"""Reads and changes ports through Nova's own client for Neutron."""

import dataclasses
import importlib
from typing import Any

_MIGRATING = "migrating_to"


@dataclasses.dataclass(frozen=True)
class Port:
    id: str
    #: The host of its active binding. That is "" while it is unbound.
    active: str | None
    #: The hosts of its other bindings.
    inactive: tuple[str, ...]
    #: Its profile names the destination of a migration.
    migrating: bool

    def only_on(self, host: str) -> bool:
        return self.active == host and not (self.inactive or self.migrating)


def set_pci_slot(context: Any, request: Any, slot: str) -> None:
    """Write a device's address into the port that made the PCI request, if one did.

    On Ocata no request names its port.
    """
    if "requester_id" not in request or not request.requester_id or request.alias_name:
        return
    client = _client(context)
    port = client.show_port(request.requester_id)["port"]
    profile = port.get("binding:profile") or {}
    if profile.get("pci_slot", slot) != slot:
        changes = {"binding:profile": profile | {"pci_slot": slot}}
        client.update_port(port["id"], {"port": changes})


def ports(context: Any, server: str) -> list[Port]:
    """Return the server's ports with all their bindings."""
    client = _client(context)
    aliases = {each["alias"] for each in client.list_extensions()["extensions"]}
    found = []
    for port in client.list_ports(device_id=server)["ports"]:
        active, inactive = port.get("binding:host_id"), []
        if "binding-extended" in aliases:
            bindings = client.list_port_bindings(port["id"])["bindings"]
            actives = (each["host"] for each in bindings if each["status"] == "ACTIVE")
            active = next(actives, None)
            inactive = [each["host"] for each in bindings if each["status"] != "ACTIVE"]
        migrating = _MIGRATING in (port.get("binding:profile") or {})
        found.append(Port(port["id"], active, tuple(inactive), migrating))
    return found


def bind(context: Any, interface: Any, host: str) -> None:
    """Give a port that has no active binding one. Neutron cannot update such a port."""
    profile = {k: v for k, v in (interface["profile"] or {}).items() if k != _MIGRATING}
    binding = {"host": host, "vnic_type": interface["vnic_type"], "profile": profile}
    _client(context).create_port_binding(interface["id"], {"binding": binding})


def activate(context: Any, port: str, host: str) -> None:
    """Make the port's inactive binding on this host its active one."""
    _client(context).activate_port_binding(port, host)


def notify_agents(context: Any, port: str) -> None:
    """Make Neutron send the port to its agents again, by an update of nothing."""
    _client(context).update_port(port, {"port": {}})


def _client(context: Any) -> Any:
    """Return a client with the host's own login, from [neutron]."""
    return importlib.import_module("nova.network.neutron").get_client(context, True)
