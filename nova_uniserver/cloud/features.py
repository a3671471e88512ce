"""Reads what a server has from the APIs, with a few calls for each server."""

import dataclasses
import functools
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from nova_uniserver.cloud.api import Api, PlainApi
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.images import ImageApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused
from nova_uniserver.policy.capabilities import Features

# The first microversions that show a server's shares, and its image's properties.
_SHARES, _IMAGE_PROPERTIES = "2.97", "2.98"
# The server or the volume has gone, or this Nova does not have the feature.
_ABSENT = (HTTPStatus.NOT_FOUND, HTTPStatus.NOT_ACCEPTABLE)


class FeatureReader:
    def __init__(self, compute: ComputeApi) -> None:
        self._compute, access = compute, compute.access
        self._network = PlainApi(access, "network", None, "/v2.0")
        self._volumes = PlainApi(access, "block-storage", None, "")
        self._images = ImageApi(access)
        self._image = functools.cache(self._images.image)

    def read(self, server: Server) -> Features:
        """Return all that the APIs show of the server."""
        if server.has_volumes:
            server = self._compute.with_root_disk(server)
        shares = _get(self._compute, _SHARES, f"/servers/{server.id}/shares")
        return dataclasses.replace(
            server.features(self._image_properties(server)),
            share=bool(shares.get("shares")),
            ports=self._ports(server),
            encrypted_volume=self.has_encrypted_volume(server),
        )

    def has_encrypted_volume(self, server: Server) -> bool:
        if not (server.has_volumes and self._volumes.url()):
            return False
        attached = _get(
            self._compute, "", f"/servers/{server.id}/os-volume_attachments"
        )
        volumes = (
            _get(self._volumes, "", f"/volumes/{each['volumeId']}").get("volume", {})
            for each in attached.get("volumeAttachments", ())
        )
        return any(each.get("encrypted") for each in volumes)

    def _image_properties(self, server: Server) -> Mapping[str, str]:
        """Return those that Nova has kept, or else the image's present ones."""
        if not server.image:
            return {}
        if view := _get(self._compute, _IMAGE_PROPERTIES, f"/servers/{server.id}"):
            return dict(view["server"]["image"]["properties"])
        return self._image(server.image) if self._images.url() else {}

    def _ports(self, server: Server) -> frozenset[str]:
        if not self._network.url():
            return frozenset()
        path = f"/ports?device_id={server.id}&fields=binding:vnic_type"
        ports = _get(self._network, "", path).get("ports", ())
        return frozenset(each.get("binding:vnic_type", "normal") for each in ports)


def _get(api: Api, version: str, path: str) -> dict[str, Any]:
    try:
        return dict(
            api.send(version, "GET", path) if version else api.call("GET", path)
        )
    except Refused as error:
        if error.status not in _ABSENT:
            raise
        return {}
