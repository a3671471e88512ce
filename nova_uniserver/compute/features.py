"""Reads what a server has from Nova's own objects."""

import dataclasses
import json
from typing import Any

from nova import objects

from nova_uniserver.compat import records as compat
from nova_uniserver.policy import capabilities
from nova_uniserver.policy.capabilities import Features


def attachments(context: Any, instance: Any) -> Features:
    """Return the features that take calls to the conductor: shares and volumes."""
    disks = objects.BlockDeviceMappingList.get_by_instance_uuid(context, instance.uuid)
    return Features(
        share=compat.has_share(context, instance.uuid),
        encrypted_volume=any(map(_encrypted, disks)),
    )


def read(instance: Any, attached: Features) -> Features:
    """Return all that decides whether the server can be migrated."""
    flavor, stored = instance.flavor, instance.system_metadata
    image = {key: stored.get(f"image_{key}") for key in capabilities.IMAGE_PROPERTIES}
    requests = instance.pci_requests.requests if instance.pci_requests else ()
    return dataclasses.replace(
        capabilities.features(flavor.ephemeral_gb, flavor.extra_specs, image),
        passthrough=any(
            request.alias_name and spec.get("live_migratable") != "true"
            for request in requests
            for spec in request.spec or [{}]
        ),
        ports=frozenset(vif.get("vnic_type") for vif in compat.network_info(instance)),
        share=attached.share,
        encrypted_volume=attached.encrypted_volume,
    )


def _encrypted(disk: Any) -> bool:
    connection = json.loads(disk.connection_info or "null") or {}
    local = "encrypted" in disk and disk.encrypted
    return bool(local or (connection.get("data") or {}).get("encrypted"))
