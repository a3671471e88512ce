"""Checks that Masakari would not evacuate the same hosts as the recovery service."""

import re
from collections.abc import Iterator
from typing import Any
from urllib import parse

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver.checks.node import (
    Node,
    failure,
    success,
    warning,
)
from nova_uniserver.cloud.api import Api, PlainApi
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.names import some

_TYPE = "instance-ha"


def check(node: Node) -> Iterator[Result]:
    if not node.controls:
        return
    access = node.compute.access
    if not (url := PlainApi(access, _TYPE, None, "").url()):
        yield success("The catalog has no Masakari")
        return
    # The endpoint may end in the version, in a project after it, or in neither.
    if not re.search(r"/v1(/|$)", parse.urlsplit(url).path):
        url = f"{url.rstrip('/')}/v1"
    api = Api(access, _TYPE, url, "")
    try:
        # Segments can be disabled since Wallaby.
        segments = {
            segment["name"]: list(_list(api, f"/segments/{segment['uuid']}/hosts"))
            for segment in _list(api, "/segments")
            if segment.get("enabled", True)
        }
    except (Refused, Unreachable, ValueError, LookupError, TypeError) as error:
        yield warning(
            f"Masakari is in the catalog, but its segments cannot be read: {error}",
            f"Check them yourself, or delete the {_TYPE} service if Masakari is gone",
        )
        return
    for name, members in segments.items():
        shared = [each for each in members if each["name"] in node.hosts]
        names = some(sorted(each["name"] for each in shared))
        remedy = f"Disable the segment {name}"
        if not shared:
            continue
        if all(each["on_maintenance"] for each in shared):
            cause = f"Masakari would evacuate {names} once their maintenance ends"
            yield warning(cause, remedy)
        elif node.options.uniserver.dry_run:
            cause = f"Masakari would evacuate {names}"
            yield warning(cause, f"{remedy} before the recovery service's dry run ends")
        else:
            cause = f"Both Masakari and the recovery service would evacuate {names}"
            yield failure(cause, remedy)
    yield success("No enabled segment has a host of this cloud")


def _list(api: Api, path: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of all pages. Masakari gives no link, and its marker is the id."""
    key, query = path.rpartition("/")[2], ""
    while page := api.call("GET", path + query)[key]:
        last, query = query, f"?marker={page[-1]['id']}"
        if query == last:
            raise ValueError("it repeats a page")
        yield from page
