"""Reads the servers on a set of hosts from their cells."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from nova import context as nova_context
from nova import exception, objects
from nova.compute import power_state
from nova.virt import hardware

from nova_uniserver.policy import priority
from nova_uniserver.policy.preemption import Resident


def read(
    cells: dict[str, Any], hosts: Iterable[Any], settings: priority.PrioritySettings
) -> Iterator[tuple[str, Resident]]:
    """Each active server, after the name of its host."""
    names = collections.defaultdict(list)
    for host in hosts:
        names[host.cell_uuid].append(host.host)
    admin = nova_context.get_admin_context()
    for cell, wanted in names.items():
        with nova_context.target_cell(admin, cells[cell]) as context:
            found = objects.InstanceList.get_by_filters(
                context,
                {"host": wanted, "vm_state": "active", "deleted": False},
                expected_attrs=["flavor", "system_metadata"],
            )
        for instance in found:
            yield instance.host, _resident(instance, settings)


def _resident(instance: Any, settings: priority.PrioritySettings) -> Resident:
    flavor = instance.flavor
    rank = priority.rank(flavor.name, flavor.extra_specs, instance.project_id, settings)
    return Resident(
        instance.uuid,
        instance.display_name,
        rank,
        running=instance.power_state == power_state.RUNNING,
        busy=instance.task_state is not None,
        locked=instance.locked,
        unshelvable=bool(
            flavor.ephemeral_gb
            or {"accel:device_profile", "hw:pmem"} & flavor.extra_specs.keys()
            or _has_vtpm(instance)
        ),
    )


def _has_vtpm(instance: Any) -> bool:
    try:
        return bool(hardware.get_vtpm_constraint(instance.flavor, instance.image_meta))
    except (exception.NovaException, ValueError):
        return True
