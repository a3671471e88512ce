"""Finds and deletes the snapshots of evicted servers in Glance."""

import dataclasses
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any
from urllib import parse

from nova_uniserver.cloud.api import PlainApi, suppress_refusal
from nova_uniserver.conf.auth import Access

_PAGE = 1000
# The statuses of an image that has no data, or only a part of it.
_INCOMPLETE = ("queued", "saving", "killed")


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """An image that Nova made when we shelved a server."""

    id: str
    server: str
    complete: bool
    #: An operator has protected it in Glance.
    protected: bool


class ImageApi(PlainApi):
    def __init__(self, access: Access) -> None:
        super().__init__(access, "image", access.image_endpoint, "/v2")

    def our_snapshots(self) -> Iterator[Snapshot]:
        """Yield the snapshots of our victims.

        A tenant can give an image any name and properties, but only an admin can
        choose its owner. A project that an image is shared with cannot change it.
        """
        ours = {
            "owner": self.project(),
            "user_id": self.user(),
            "image_type": "snapshot",
        }
        for each in self._images(ours):
            if (
                all(value and each.get(key) == value for key, value in ours.items())
                and (each["name"] or "").endswith("-shelved")
                and each.get("instance_uuid")
            ):
                complete = each["status"] not in _INCOMPLETE
                yield Snapshot(
                    each["id"], each["instance_uuid"], complete, each["protected"]
                )

    def complete(self, image: str) -> bool:
        """Return whether the image has all of its data by now."""
        return self.call("GET", f"/images/{image}")["status"] not in _INCOMPLETE

    def delete(self, image: str) -> None:
        with suppress_refusal(HTTPStatus.NOT_FOUND):
            self.call("DELETE", f"/images/{image}")

    def _images(self, filters: dict[str, str]) -> Iterator[dict[str, Any]]:
        path = "/images?" + parse.urlencode({**filters, "limit": _PAGE})
        while path:
            page = self.call("GET", path)
            yield from page["images"]
            path = page.get("next", "").removeprefix("/v2")
