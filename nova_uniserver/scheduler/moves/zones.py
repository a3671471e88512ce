"""Keeps a server with volumes in their zone, if [cinder] cross_az_attach is false.

Nova then attaches a volume only in the volume's own zone. So that zone is the one of
the server's last host, and Cinder need not be asked.
"""

from typing import Any

from nova import availability_zones
from oslo_config import cfg

from nova_uniserver.compat import abilities, cells
from nova_uniserver.compat.cells import db, models
from nova_uniserver.policy.scheduling.placement import ZONED_VOLUMES

_SHELVE_STEPS = ("compute_shelve_instance", "compute_shelve_offload_instance")


def in_the_volumes_zone(hosts: list[Any], spec: Any, cell: Any = None) -> list[Any]:
    """Return the hosts that can attach the volumes of a server that exists already.

    A pinned zone wins. Nova does not enforce a pin to the default zone.
    """
    pinned = "availability_zone" in spec and spec.availability_zone
    if not (hosts and abilities.CELLS):
        return hosts
    if (cell := cell or cells.of(spec)) is None:
        return hosts
    with cells.as_admin(cell) as context:
        last = _last_host_with_volumes(context, spec.instance_uuid)
        # The option is of no use to Nova's scheduler, so its file often lacks it.
        if not last or (cfg.CONF.cinder.cross_az_attach and not _published(context)):
            return hosts
        zone = pinned or availability_zones.get_host_availability_zone(context, last)
    return [host for host in hosts if _zone(host) == zone]


def _zone(host: Any) -> str:
    zones = (each.metadata.get("availability_zone") for each in host.aggregates)
    return str(next(filter(None, zones), cfg.CONF.default_availability_zone))


@db.pick_context_manager_reader
def _published(context: Any) -> bool:
    """Return whether any host of the cell says that volumes stay in their zone."""
    node = models.ComputeNode
    query = db.model_query(context, node, (node.id,))
    return query.filter(node.stats.contains(f'"{ZONED_VOLUMES}"')).first() is not None


@db.pick_context_manager_reader
def _last_host_with_volumes(context: Any, server: str) -> str | None:
    """Return the server's host, or the one that shelved it. None if it has no volumes.

    Its own zone will not do: an offload clears that, and a failed move overwrites it.
    """
    disk, instance = models.BlockDeviceMapping, models.Instance
    disks = db.model_query(context, disk, (disk.id,))
    if not disks.filter(disk.instance_uuid == server, disk.volume_id != "").first():
        return None
    hosts = db.model_query(context, instance, (instance.host,))
    host: str | None = hosts.filter(instance.uuid == server).scalar()
    return host or _shelved_on(context, server)


def _shelved_on(context: Any, server: str) -> str | None:
    """Return the host that has last shelved the server, unless it has been removed."""
    action, step, node = (
        models.InstanceAction,
        models.InstanceActionEvent,
        models.ComputeNode,
    )
    steps = (
        db.model_query(context, step, (step.host,))
        .join(action, action.id == step.action_id)
        .filter(action.instance_uuid == server, step.event.in_(_SHELVE_STEPS))
    )
    host = steps.order_by(step.id.desc()).limit(1).scalar()
    nodes = db.model_query(context, node, (node.id,))
    return host if host and nodes.filter(node.host == host).first() else None
