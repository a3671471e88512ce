"""Changes a port through Nova's own client for Neutron."""

import importlib
from typing import Any


def set_pci_slot(context: Any, request: Any, slot: str) -> None:
    """Write a device's address into the port that made the PCI request, if one did.

    On Ocata no request names its port.
    """
    if "requester_id" not in request or not request.requester_id or request.alias_name:
        return
    client = importlib.import_module("nova.network.neutron").get_client(context, True)
    port = client.show_port(request.requester_id)["port"]
    profile = port.get("binding:profile") or {}
    if profile.get("pci_slot", slot) != slot:
        changes = {"binding:profile": profile | {"pci_slot": slot}}
        client.update_port(port["id"], {"port": changes})
