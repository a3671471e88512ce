"""Reads from a request spec who asks for a host, and why."""

from collections.abc import Sequence
from typing import Any

from nova.scheduler import utils
from nova.virt import hardware

from nova_uniserver.cloud import records
from nova_uniserver.compat import cells
from nova_uniserver.compat import records as compat
from nova_uniserver.policy import priority
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.scheduler.identity import Identity
from nova_uniserver.scheduler.moves.facts import BEING_SCHEDULED, MoveFacts


def rank(spec: Any, settings: priority.PrioritySettings) -> priority.Rank:
    flavor = spec.flavor
    return priority.rank(
        flavor.name if "name" in flavor else "",
        flavor.extra_specs if "extra_specs" in flavor else {},
        spec.project_id,
        settings,
    )


def correct_flavor(spec: Any) -> None:
    """Give the spec of an existing server that server's flavor, except in a resize."""
    if (mapping := cells.of(spec)) is None:
        return
    with cells.as_admin(mapping) as context:
        instance = records.instance(context, spec.instance_uuid, "flavor")
        if instance and instance.task_state != "resize_prep":
            adopt_flavor(spec, instance)


def adopt_flavor(spec: Any, instance: Any) -> None:
    """Undo what a failed resize has left in a spec: the new flavor and its demands.

    Any tenant can make a resize fail, and would otherwise choose their own priority.
    """
    if spec.flavor.flavorid != instance.flavor.flavorid:
        image = instance.image_meta
        spec.numa_topology = hardware.numa_get_constraints(instance.flavor, image)
        spec.pci_requests = instance.pci_requests
    spec.flavor = instance.flavor


def is_rebuild(spec: Any) -> bool:
    """Nova marks one with a hint, but also forces its host, as no tenant can."""
    return bool(utils.request_is_rebuild(spec) and spec.force_hosts)


def purpose(spec: Any, identity: Identity) -> Purpose:
    mapping = cells.of(spec)
    if mapping is None:
        return Purpose.BOOT
    with cells.as_admin(mapping) as context:
        if compat.moves_unrecorded(context, spec.instance_uuid):
            return Purpose.MOVE
    found = MoveFacts.read(spec, identity)
    return found.purpose if found else Purpose.BOOT


def move(spec: Any, identity: Identity) -> MoveFacts | None:
    """Return the move of a server that leaves its host. A boot costs no query."""
    leaves = "ignore_hosts" in spec and spec.ignore_hosts
    return MoveFacts.read(spec, identity) if leaves else None


def ticket(spec: Any, servers: Sequence[str]) -> object:
    """A value that changes once Nova no longer waits for the answer to this request."""
    mapping = cells.of(spec)
    if mapping is None:
        return any(map(cells.awaits_its_build, servers))
    with cells.as_admin(mapping) as context:
        instance = records.instance(context, spec.instance_uuid)
    if instance is None:
        return None
    last = _newest_migration(spec)
    if last and last.status in BEING_SCHEDULED:
        return instance.task_state, last.id
    return instance.task_state


def _newest_migration(spec: Any) -> Any:
    mapping = cells.of(spec)
    if mapping is None:
        return None
    with cells.as_admin(mapping) as context:
        return records.newest_migration(context, spec.instance_uuid)
