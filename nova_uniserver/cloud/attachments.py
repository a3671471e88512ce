"""Reads a server's volume attachments from Cinder."""

import dataclasses
from collections.abc import Callable
from typing import Any

from nova_uniserver.policy.repair.leftovers import VolumeAttachment

#: The first microversion at which an attachment can be completed.
MICROVERSION = "3.44"
_NOT_MIGRATING = (None, "success", "error")


def of_server(
    get: Callable[[str], Any], server: str, *, all_projects: bool = True
) -> dict[str, list[VolumeAttachment]]:
    """Return the server's attachments by volume.

    The argument get returns the JSON at a path of Cinder's API. An admin sees another
    project's attachments only with all_projects, which nobody else may set.
    """
    scope = "&all_tenants=1" if all_projects else ""
    found: dict[str, list[VolumeAttachment]] = {}
    for view in get(f"/attachments/detail?instance_id={server}{scope}")["attachments"]:
        # Cinder drops a filter that its operator has not allowed.
        if view["instance"] != server:
            continue
        connection = view.get("connection_info")
        attachment = VolumeAttachment(
            view["id"],
            view["volume_id"],
            view["status"],
            connection.get("driver_volume_type", "") if connection else None,
            since=view.get("attached_at") or "",
        )
        found.setdefault(attachment.volume, []).append(attachment)
    return found


def with_hosts(
    get: Callable[[str], Any], attachments: list[VolumeAttachment]
) -> list[VolumeAttachment]:
    """Return one volume's attachments with their hosts, or none while it migrates.

    Cinder then exchanges attachments itself.
    """
    volume = get(f"/volumes/{attachments[0].volume}")["volume"]
    if volume.get("migration_status") not in _NOT_MIGRATING:
        return []
    hosts = {each["attachment_id"]: each["host_name"] for each in volume["attachments"]}
    return [dataclasses.replace(each, host=hosts.get(each.id)) for each in attachments]
