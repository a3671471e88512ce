"""Keeps a server's block device mappings and its attachments in step through a move.

A host has no login for Cinder unless [cinder] gives it one. So it calls Cinder only
with the token of a request, and the recovery service deletes what is left later.
"""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any

from nova import exception, objects

from nova_uniserver.cloud import attachments, records
from nova_uniserver.compat import cinder
from nova_uniserver.compute import files
from nova_uniserver.compute.collaborator import (
    Collaborator,
    ServerClaims,
    logging_failure,
)
from nova_uniserver.policy.migrations import LIVE
from nova_uniserver.policy.repair import leftovers
from nova_uniserver.policy.repair.leftovers import VolumeAttachment
from nova_uniserver.reporting.events import Kind


@dataclasses.dataclass(frozen=True)
class Connection:
    """The fields of a block device mapping that a live migration overwrites."""

    volume: str
    attachment: str | None
    info: str | None


#: By the id of the mapping.
Connections = Mapping[str, Connection]


@dataclasses.dataclass(frozen=True)
class _SavedConnections:
    migration: int
    connections: Connections


class SourceConnections(Collaborator):
    """Remembers how the servers that are being live-migrated are connected here.

    The destination writes its own connections into the mappings before the copy begins.
    Nova keeps the old ones only in memory, and restores them only if Cinder answers.
    """

    def __init__(self, manager: Any) -> None:
        super().__init__(manager)
        self.saved = files.ServerFile(self._settings, ".volumes", _SavedConnections)
        self._restoring = ServerClaims()

    def remember(self, server: str, migration: int) -> None:
        """Record the server's connections, before the destination is prepared."""
        self.restore(server)
        if found := connections(self._context, server):
            self.saved.put(server, _SavedConnections(migration, found))

    def restore(self, server: str) -> None:
        """Write the connections back. Call it only if the guest has stayed here."""
        # One that stalls must not overwrite what its successor's caller attaches.
        with self._restoring.claim(server, alone=True):
            if not (saved := self.saved.get(server)):
                return
            replaced = any(
                move.status == "completed" or (move.kind != LIVE and move.destination)
                for move in records.history(self._context, server)
                if move.id >= saved.migration
            )
            if not replaced:
                self.write_back(server, saved.connections)
            self.saved.pop(server, only=saved)

    def forget(self, server: str) -> Connections:
        """Drop the server's record, and return the connections that it held."""
        self._restoring.await_release(server)
        saved = self.saved.pop(server)
        return saved.connections if saved else {}

    def write_back(self, server: str, before: Connections) -> None:
        """Save these connections in each mapping that differs from them."""
        for mapping in reverted_mappings(self._context, server, before):
            mapping.save()
            text = (
                f"restores the mapping of volume {mapping.volume_id} of server "
                f"{server}, because a failed live migration has overwritten it"
            )
            self._executor.report(Kind.REPAIRED, text, server, reason="stale_mapping")


def mappings(context: Any, server: str) -> list[Any]:
    found = objects.BlockDeviceMappingList.get_by_instance_uuid(context, server)
    return [each for each in found if each.is_volume and each.volume_id]


def connections(context: Any, server: str) -> Connections:
    return {str(each.id): _connection(each) for each in mappings(context, server)}


def reverted_mappings(context: Any, server: str, before: Connections) -> list[Any]:
    """Return the mappings that differ from these connections, reset but not saved."""
    changed = []
    for mapping in mappings(context, server):
        old = before.get(str(mapping.id))
        if old and old.volume == mapping.volume_id and old != _connection(mapping):
            mapping.attachment_id, mapping.connection_info = old.attachment, old.info
            changed.append(mapping)
    return changed


def delete_leftovers(manager: Any, context: Any, instance: Any) -> None:
    """Delete the attachments that the server's guest neither names nor uses."""
    with logging_failure(f"check the volumes of server {instance.uuid}"):
        for mapping, found in _attachments(context, instance):
            if len(found) > 1:
                get = cinder.reader(context, attachments.MICROVERSION)
                found = attachments.with_hosts(get, found)
                _delete(manager, context, mapping, found, instance.host)


def prepare_to_attach(
    manager: Any,
    context: Any,
    instance: Any,
    only: Container[str] | None = None,
    *,
    reserve: bool = False,
) -> None:
    """Leave each volume one attachment, which its mapping names. No guest may run.

    Cinder connects no attachment while another is connected, and adds none while one is
    half attached. With reserve, the one that is left is connected to no host. Only
    limits the work to these volumes.
    """
    api = manager.volume_api
    for mapping, found in _attachments(context, instance):
        if only is not None and mapping.volume_id not in only:
            continue
        named = next((each for each in found if each.id == mapping.attachment_id), None)
        if named is None and _exists(api, context, mapping.attachment_id):
            # This token cannot list the volume's attachments.
            if reserve:
                release(manager, context, mapping)
            continue
        renews = named is None or (reserve and named.kind is not None)
        for each in found:
            if each.status == "attaching" and (renews or each is named):
                api.attachment_complete(context, each.id)
        if renews:
            _reserve(api, context, mapping)
            new = VolumeAttachment(mapping.attachment_id, mapping.volume_id, "reserved")
            found = [*found, new]
        _delete(manager, context, mapping, found, None)


def release(manager: Any, context: Any, mapping: Any) -> None:
    """Replace the mapping's attachment by a reservation.

    Unlike in Nova's order of steps, the mapping never names one that has been deleted.
    """
    old = mapping.attachment_id
    _reserve(manager.volume_api, context, mapping)
    manager.volume_api.attachment_delete(context, old)


def _connection(mapping: Any) -> Connection:
    return Connection(mapping.volume_id, mapping.attachment_id, mapping.connection_info)


def _attachments(
    context: Any, instance: Any
) -> list[tuple[Any, list[VolumeAttachment]]]:
    """Return each mapping that names an attachment, with all those of its volume."""
    if not any(each.attachment_id for each in mappings(context, instance.uuid)):
        return []
    found = attachments.of_server(
        cinder.reader(context, attachments.MICROVERSION),
        instance.uuid,
        all_projects=context.project_id != instance.project_id,
    )
    # Read after the list, so that an attachment that is made meanwhile is not in it.
    named = (each for each in mappings(context, instance.uuid) if each.attachment_id)
    return [(each, found.get(each.volume_id, [])) for each in named]


def _exists(api: Any, context: Any, attachment: str) -> bool:
    try:
        api.attachment_get(context, attachment)
    except exception.VolumeAttachmentNotFound:
        return False
    return True


def _reserve(api: Any, context: Any, mapping: Any) -> None:
    new = api.attachment_create(context, mapping.volume_id, mapping.instance_uuid)
    mapping.attachment_id = new["id"]
    mapping.save()


def _delete(
    manager: Any,
    context: Any,
    mapping: Any,
    found: list[VolumeAttachment],
    guest_host: str | None,
) -> None:
    for each in leftovers.removable(found, mapping.attachment_id, guest_host):
        manager.volume_api.attachment_delete(context, each.id)
        server = mapping.instance_uuid
        text = (
            f"deletes attachment {each.id} of volume {each.volume} of server {server}, "
            "because a move has left it behind"
        )
        manager.executor.report(Kind.REPAIRED, text, server, reason="stale_attachment")
