"""Takes a server's ports and volumes back from a host that it has failed to move to.

An evacuation binds the ports to its destination, and replaces the volumes' attachments,
before it starts the guest. Nova undoes neither if that start fails. Nor does it undo an
offload that has broken off, which takes both away too.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from nova import context as nova_context
from nova import exception, objects
from nova.compute import power_state
from nova.virt import block_device

from nova_uniserver.cloud import records
from nova_uniserver.compat import abilities, neutron
from nova_uniserver.compat import records as compat
from nova_uniserver.compute.migration import volumes as volume_repairs
from nova_uniserver.policy.repair import boot
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

#: The power states of a guest that uses neither its ports nor its volumes.
DOWN = (power_state.SHUTDOWN, power_state.CRASHED, power_state.NOSTATE)
_UNBOUND = ("unbound", "binding_failed")
_ARRIVED = ("completed", "done", "confirmed", "finished")
# In a volume's connection_info, the last evacuation or shelve that has been undone.
# The next attachment replaces the whole connection_info.
_UNDONE = "uniserver_undone_evacuation"
_STARTS = ("start", "reboot", "unshelve", "evacuate", "rebuild")
_START_STEPS = (
    "compute_start_instance",
    "compute_reboot_instance",
    "compute_unshelve_instance",
    "compute_rebuild_instance",
)


class ServiceAway(Exception):
    """Neutron or Cinder cannot connect the server now, but may later."""


def failed_moves(instance: Any) -> list[Any]:
    """Return the moves to other hosts since the server came here, newest first."""
    here = instance.host
    moves = itertools.takewhile(
        lambda move: not (move.status in _ARRIVED and move.dest_compute == here),
        records.migrations(
            nova_context.get_admin_context(), instance_uuid=instance.uuid
        ),
    )
    return [
        move
        for move in moves
        if move.source_compute == here
        and move.dest_compute not in (None, here)
        and move.status in records.FAILED
    ]


def failed_shelve(instance: Any) -> str | None:
    """Return the request of a failed shelve, unless the guest has started since."""
    context = nova_context.get_admin_context()
    actions = objects.InstanceActionList.get_by_instance_uuid(context, instance.uuid)
    shelve = next((each for each in actions if each.action == "shelve"), None)
    if not (shelve and shelve.message):
        return None
    started = any(
        step.event in _START_STEPS and step.result == "Success"
        for each in actions
        if each.id > shelve.id and each.action in _STARTS
        for step in objects.InstanceActionEventList.get_by_action(context, each.id)
    )
    return None if started else str(shelve.request_id)


def bring_home(manager: Any, context: Any, instance: Any, volumes: bool = True) -> None:
    """Connect the server's ports and volumes to this host. Its guest must be off.

    A server without a failed move needs neither Neutron nor Cinder for this.
    """
    moves = failed_moves(instance)
    shelve = failed_shelve(instance) if abilities.CLAIMS else None
    manager.source_connections.restore(instance.uuid)
    if (moves or shelve) and compat.network_info(instance):
        with _asking("Neutron"):
            # Neutron shows a port's binding to Nova's own user, and not to its owner.
            manager.delete_inactive_bindings(instance)
            bind_ports(manager, nova_context.get_admin_context(), instance)
    causes = [each.id for each in moves if each.migration_type == "evacuation"]
    # An offload gives up the volumes only after it has removed the guest.
    if shelve and not manager.driver.instance_exists(instance):
        causes.insert(0, shelve)
    if causes and volumes:
        with _asking("Cinder"):
            _attach_volumes(manager, context, instance, causes[0])


def reconnect(manager: Any, context: Any, instance: Any, move: int) -> None:
    """Connect the ports and volumes that this move has taken to this host again."""
    if compat.network_info(instance):
        with _asking("Neutron"):
            bind_ports(manager, nova_context.get_admin_context(), instance)
    with _asking("Cinder"):
        _attach_volumes(manager, context, instance, move)


def reset_pci_slots(instance: Any) -> None:
    """Let each SR-IOV port of an arriving server name its device on the source again.

    Nova finds a port's new device by that address, which a failed try has overwritten.
    """
    if not failed_moves(instance):
        return
    context = nova_context.get_admin_context()
    source = _with_local_devices(context, instance, instance.host)
    slots = {each.request_id: each.address for each in source.pci_devices}
    for request in source.pci_requests.requests if slots else ():
        if request.request_id in slots:
            neutron.set_pci_slot(context, request, slots[request.request_id])


@contextlib.contextmanager
def _asking(service: str) -> Iterator[None]:
    """Turn each error into ServiceAway, except a refusal, which waiting cannot fix."""
    try:
        yield
    except Exception as error:
        refused = getattr(error, "code", None) in range(400, 500)
        if refused or isinstance(error, exception.PortUpdateFailed):
            raise
        raise ServiceAway(f"{service}: {error}") from error


def bind_ports(manager: Any, context: Any, instance: Any) -> None:
    """Make this host the active binding of each of the server's ports."""
    network, host = manager.network_api, manager.host
    ports = network.list_ports(context, device_id=instance.uuid)["ports"]
    more = {}
    if mappings := _provider_mappings(manager, context, instance, ports):
        more["provider_mappings"] = mappings
    at_home = _with_local_devices(context, instance, host)
    network.setup_instance_network_on_host(context, at_home, host, **more)
    # The cached form of each port is still that of the other host.
    interfaces = network.get_instance_nw_info(context, instance)
    if any(each["type"] in _UNBOUND for each in interfaces):
        raise ConnectionError(f"a port cannot be bound to {host}")
    if any(port.get("binding:host_id") != host for port in ports):
        _report(instance, "binds the ports")


def _with_local_devices(context: Any, instance: Any, host: str) -> Any:
    """Return a copy of the server with only the PCI devices that it has on the host."""
    nodes = {each.id for each in records.nodes(context, host)}
    copy = records.instance(context, instance.uuid, "pci_devices", "pci_requests")
    devices = copy.pci_devices
    devices.objects = [each for each in devices if each.compute_node_id in nodes]
    return copy


def _provider_mappings(
    manager: Any, context: Any, instance: Any, ports: list[Any]
) -> dict[str, list[str]]:
    """Return this host's provider for each of the ports' requests for resources.

    Nova keeps that mapping in the API's database, which a host cannot read.
    """
    requests = {
        group.get("id", port["id"]): group
        for port in ports
        if (request := port.get("resource_request"))
        for group in request.get("request_groups", [request])
    }
    if not requests:
        return {}
    placement = manager.reportclient
    node = objects.ComputeNode.get_by_host_and_nodename(
        context, instance.host, instance.node
    )
    held = placement.get_allocs_for_consumer(context, instance.uuid)["allocations"]
    offers = {
        uuid: {
            *held[uuid]["resources"],
            *placement.get_provider_traits(context, uuid).traits,
        }
        for each in placement.get_providers_in_tree(context, node.uuid)
        if (uuid := each["uuid"]) in held
    }
    mappings = {}
    for name, group in requests.items():
        provider = boot.port_provider(
            group["resources"], group.get("required", ()), offers
        )
        if provider is None:
            reason = "the server has no allocation here that meets its request"
            raise exception.PortUpdateFailed(port_id=name, reason=reason)
        mappings[name] = [provider]
    return mappings


def _attach_volumes(manager: Any, context: Any, instance: Any, cause: object) -> None:
    """Replace each attachment by one on this host, once for each cause."""
    cinder = manager.volume_api

    def pending() -> list[Any]:
        return [
            each
            for each in volume_repairs.mappings(context, instance.uuid)
            if getattr(each, "attachment_id", None) and _undone(each) != cause
        ]

    if due := {each.volume_id for each in pending()}:
        volume_repairs.prepare_to_attach(manager, context, instance, due, reserve=True)
    for mapping in pending():
        volume = block_device.convert_volume(mapping)
        volume.attach(context, instance, cinder, manager.driver)
        volume["connection_info"][_UNDONE] = cause
        volume.save()
        _report(instance, f"attaches volume {mapping.volume_id}")


def _undone(mapping: Any) -> object:
    return (block_device.convert_volume(mapping)["connection_info"] or {}).get(_UNDONE)


def _report(instance: Any, predicate: str) -> None:
    events.emit(
        Kind.REPAIRED,
        f"Host {instance.host} {predicate} of server {instance.uuid} here again, "
        "because a move has failed",
        host=instance.host,
        server=instance.uuid,
    )
