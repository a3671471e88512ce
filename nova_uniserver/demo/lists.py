"""The lists of attachments and of bindings, which Nova's fixtures do not answer."""

import types
import urllib.parse
from typing import Any


def add(test: Any, neutron: Any, cinder: Any) -> None:
    """Let the fixtures answer these lists until the test case is cleaned up."""

    def list_port_bindings(port: str) -> dict[str, Any]:
        bindings = neutron._port_bindings[port].items()
        return {"bindings": [{**each, "host": host} for host, each in bindings]}

    def get(path: str) -> tuple[None, dict[str, Any]]:
        return None, _answer(cinder, urllib.parse.urlsplit(path).path)

    neutron.list_port_bindings = list_port_bindings
    client = types.SimpleNamespace(client=types.SimpleNamespace(get=get))
    test.stub_out("nova.volume.cinder.cinderclient", lambda *args, **more: client)


def _answer(cinder: Any, path: str) -> dict[str, Any]:
    """Return all attachments, as the list or as a volume shows them."""
    views = [
        {
            "id": each["id"],
            "attachment_id": each["id"],
            "instance": each["instance_uuid"],
            "volume_id": volume,
            "status": "attached" if connector else "reserved",
            "connection_info": connector and {"driver_volume_type": "fake"},
            "host_name": connector and connector.get("host"),
        }
        for volume, attachments in list(cinder.volume_to_attachment.items())
        for each in list(attachments.values())
        for connector in [each.get("connector")]
    ]
    listed = {"attachments": views}
    return {"volume": listed} if path.startswith("/volumes/") else listed
