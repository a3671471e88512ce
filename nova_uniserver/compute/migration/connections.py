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
from nova import exception
from nova.compute import power_state
from nova.virt import block_device

from nova_uniserver.cloud import records
from nova_uniserver.compat import abilities, neutron
from nova_uniserver.compat import records as compat
from nova_uniserver.compute.migration import volumes as volume_repairs
from nova_uniserver.policy.migrations import ARRIVED, EVACUATION, UNDONE, Migration
from nova_uniserver.policy.repair import boot
from nova_uniserver.reporting.events import Kind

#: The power states of a guest that uses neither its ports nor its volumes.
DOWN = (power_state.SHUTDOWN, power_state.CRASHED, power_state.NOSTATE)
_UNBOUND = ("unbound", "binding_failed")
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


class ServiceOutage(Exception):
    """Neutron or Cinder cannot connect the server now, but may later."""


def failed_moves(instance: Any) -> list[Migration]:
    """Return the moves to other hosts since the server came here, newest first."""
    here = instance.host
    moves = itertools.takewhile(
        lambda move: not (move.status in ARRIVED and move.destination == here),
        records.history(nova_context.get_admin_context(), instance.uuid),
    )
    away = (m for m in moves if m.source == here and m.destination not in (None, here))
    return [move for move in away if move.status in UNDONE]


def failed_shelve(instance: Any) -> str | None:
    """Return the request of a failed shelve, unless the guest has started since."""
    context = nova_context.get_admin_context()
    actions = records.actions(context, instance.uuid) if abilities.CLAIMS else []
    shelve = next((each for each in actions if each.action == "shelve"), None)
    if not (shelve and shelve.message):
        return None
    started = any(
        step.event in _START_STEPS and step.result == "Success"
        for each in actions
        if each.id > shelve.id and each.action in _STARTS
        for step in records.steps(context, each)
    )
    return None if started else str(shelve.request_id)


def connect_here(
    manager: Any, context: Any, instance: Any, volumes: bool = True
) -> None:
    """Connect the server's ports and volumes to this host. Its guest must be off.

    A server without a failed move needs neither Neutron nor Cinder for this.
    """
    moves, shelve = failed_moves(instance), failed_shelve(instance)
    manager.source_connections.restore(instance.uuid)
    if (moves or shelve) and compat.network_info(instance):
        with _calling("Neutron"):
            manager.reconciler.delete_inactive_bindings(instance)
            bind_ports(manager, instance)
    causes: list[object] = [each.id for each in moves if each.kind == EVACUATION]
    # An offload gives up the volumes only after it has removed the guest.
    if shelve and not manager.driver.instance_exists(instance):
        causes.insert(0, shelve)
    if causes and volumes:
        with _calling("Cinder"):
            _attach_volumes(manager, context, instance, causes[0])


def reconnect(manager: Any, context: Any, instance: Any, move: int) -> None:
    """Connect the ports and volumes that this move has taken to this host again."""
    if compat.network_info(instance):
        with _calling("Neutron"):
            bind_ports(manager, instance)
    with _calling("Cinder"):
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
def _calling(service: str) -> Iterator[None]:
    """Raise ServiceOutage for each error but a refusal, which waiting cannot fix."""
    try:
        yield
    except Exception as error:
        refused = getattr(error, "code", None) in range(400, 500)
        if refused or isinstance(error, exception.PortUpdateFailed):
            raise
        raise ServiceOutage(f"{service}: {error}") from error


def bind_ports(manager: Any, instance: Any) -> None:
    """Make this host the active binding of each of the server's ports."""
    # Neutron shows a port's binding to Nova's own user, and not to its owner.
    network, host, context = manager.network_api, manager.host, manager.admin_context
    ports = network.list_ports(context, device_id=instance.uuid)["ports"]
    more = {}
    if mappings := _provider_mappings(manager, context, instance, ports):
        more["provider_mappings"] = mappings
    local = _with_local_devices(context, instance, host)
    network.setup_instance_network_on_host(context, local, host, **more)
    # The cached form of each port is still that of the other host.
    interfaces = network.get_instance_nw_info(context, instance)
    if any(each["type"] in _UNBOUND for each in interfaces):
        raise ConnectionError(f"a port cannot be bound to {host}")
    if any(port.get("binding:host_id") != host for port in ports):
        _report(manager, instance, "binds the ports")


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
    node = records.node_of(context, instance)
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
        _report(manager, instance, f"attaches volume {mapping.volume_id}")


def _undone(mapping: Any) -> object:
    return (block_device.convert_volume(mapping)["connection_info"] or {}).get(_UNDONE)


def _report(manager: Any, instance: Any, predicate: str) -> None:
    text = (
        f"{predicate} of server {instance.uuid} here again, because a move has failed"
    )
    manager.executor.report(Kind.REPAIRED, text, instance.uuid, reason="move_failed")
