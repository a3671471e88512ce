"""Reads the features of a server from the APIs, with a few calls for each server."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud.api import PlainApi, suppress_refusal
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
# Seconds for which an API that has failed is not called again.
_RETRY_AFTER = 60.0

LOG = logging.getLogger(__name__)


class FeatureReader:
    """Reads features. An outage of Neutron, Cinder or Glance hides only its own."""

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
        ports = self._get(self._network, path).get("ports", ())
        return dataclasses.replace(
            server.features(self._image_properties(server)),
            share=self._has_share(server),
            ports=frozenset(each.get("binding:vnic_type", "normal") for each in ports),
            encrypted_volume=self.has_encrypted_volume(server),
        )

    def has_encrypted_volume(self, server: Server) -> bool:
        if not server.has_volumes:
            return False
        attached = self._from_nova(_ANY, f"/servers/{server.id}/os-volume_attachments")
        volumes = (
            self._get(self._volumes, f"/volumes/{each['volumeId']}").get("volume", {})
            for each in attached.get("volumeAttachments", ())
        )
        return any(each.get("encrypted") for each in volumes)

    def _has_share(self, server: Server) -> bool:
        """Return whether the server is known to have a share.

        Nova 31 shows shares only to the server's project. It still refuses to move a
        server that has one.
        """
        with suppress_refusal(HTTPStatus.FORBIDDEN):
            path = f"/servers/{server.id}/shares"
            return bool(self._from_nova(_SHARES, path).get("shares"))
        return False

    def _image_properties(self, server: Server) -> Mapping[str, str]:
        """Return the image's properties as Nova has kept them, or else Glance's."""
        if not server.image:
            return {}
        if view := self._from_nova(_IMAGE_PROPERTIES, f"/servers/{server.id}"):
            return dict(view["server"]["image"]["properties"])
        if not self._image_cache.get(server.image):
            path = f"/images/{server.image}"
            self._image_cache[server.image] = self._get(self._images, path)
        return self._image_cache[server.image]

    def _from_nova(self, version: str, path: str) -> dict[str, Any]:
        with suppress_refusal(*_ABSENT):
            return dict(self._compute.send(version, "GET", path))
        return {}

    def _get(self, api: PlainApi, path: str) -> dict[str, Any]:
        if clock.monotonic() - self._failed.get(api, -math.inf) < _RETRY_AFTER:
            return {}
        try:
            return dict(api.call("GET", path)) if api.url() else {}
        except (Refused, Unreachable) as error:
            if isinstance(error, Unreachable):
                self._failed[api] = clock.monotonic()
            if not (isinstance(error, Refused) and error.status in _ABSENT):
                LOG.warning(
                    "Obstacles may be missing, since GET %s fails: %s", path, error
                )
            return {}
