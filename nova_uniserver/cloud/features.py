"""Reads what a server has from the APIs, with a few calls for each server."""

import dataclasses
import logging
import math
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from nova_uniserver.cloud.api import PlainApi
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.images import ImageApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.capabilities import Features

# The first microversions that show a server's shares, and its image's properties.
_SHARES, _IMAGE_PROPERTIES = "2.97", "2.98"
_ANY = "2.1"
# The server or the volume has gone, or this Nova does not have the feature.
_ABSENT = (HTTPStatus.NOT_FOUND, HTTPStatus.NOT_ACCEPTABLE)
# Seconds for which an API that has failed is not asked again.
_PAUSE = 60.0

LOG = logging.getLogger(__name__)


class FeatureReader:
    """An outage of Neutron, Cinder or Glance only hides what that service knows."""

    def __init__(self, compute: ComputeApi) -> None:
        self._compute, access = compute, compute.access
        self._network = PlainApi(access, "network", None, "/v2.0")
        self._volumes = PlainApi(access, "block-storage", None, "")
        self._images = ImageApi(access)
        self._image_cache: dict[str, Mapping[str, str]] = {}
        self._failed: dict[PlainApi, float] = {}

    def read(self, server: Server) -> Features:
        """Return all that the APIs show of the server."""
        if server.has_volumes:
            server = self._compute.with_root_disk(server)
        path = f"/ports?device_id={server.id}&fields=binding:vnic_type"
        ports = self._ask(self._network, path).get("ports", ())
        return dataclasses.replace(
            server.features(self._image_properties(server)),
            share=bool(self._ask_nova(_SHARES, server, "/shares").get("shares")),
            ports=frozenset(each.get("binding:vnic_type", "normal") for each in ports),
            encrypted_volume=self.has_encrypted_volume(server),
        )

    def has_encrypted_volume(self, server: Server) -> bool:
        if not server.has_volumes:
            return False
        attached = self._ask_nova(_ANY, server, "/os-volume_attachments")
        volumes = (
            self._ask(self._volumes, f"/volumes/{each['volumeId']}").get("volume", {})
            for each in attached.get("volumeAttachments", ())
        )
        return any(each.get("encrypted") for each in volumes)

    def _image_properties(self, server: Server) -> Mapping[str, str]:
        """Return those that Nova has kept, or else the image's present ones."""
        if not server.image:
            return {}
        if view := self._ask_nova(_IMAGE_PROPERTIES, server):
            return dict(view["server"]["image"]["properties"])
        if not self._image_cache.get(server.image):
            path = f"/images/{server.image}"
            self._image_cache[server.image] = self._ask(self._images, path)
        return self._image_cache[server.image]

    def _ask_nova(self, version: str, server: Server, part: str = "") -> dict[str, Any]:
        try:
            return dict(
                self._compute.send(version, "GET", f"/servers/{server.id}{part}")
            )
        except Refused as error:
            if error.status not in _ABSENT:
                raise
            return {}

    def _ask(self, api: PlainApi, path: str) -> dict[str, Any]:
        if time.monotonic() - self._failed.get(api, -math.inf) < _PAUSE:
            return {}
        try:
            return dict(api.call("GET", path)) if api.url() else {}
        except (Refused, Unreachable) as error:
            if isinstance(error, Unreachable):
                self._failed[api] = time.monotonic()
            if not (isinstance(error, Refused) and error.status in _ABSENT):
                LOG.warning(
                    "Obstacles may be missing, since GET %s fails: %s", path, error
                )
            return {}
