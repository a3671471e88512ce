"""Reads the servers on a set of hosts from their cells.

It asks for a few columns, since Nova's objects take ten times as long to load.
"""

import collections
import functools
import json
import math
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from nova import objects
from nova.compute import power_state

from nova_uniserver.compat import cells
from nova_uniserver.compat.cells import db, models
from nova_uniserver.policy import priority
from nova_uniserver.policy.planner import Resources, Victim
from nova_uniserver.policy.victims import Resident, unshelvable

#: The resource classes of which a flavor tells the most that a server can hold.
SIZED = ("MEMORY_MB", "VCPU", "DISK_GB")


class Entry(NamedTuple):
    host: str
    resident: Resident
    most: Resources
    leaving: bool

    def as_victim(self) -> Victim:
        return Victim(self.resident.id, self.resident.rank.priority, self.most)


class _Flavor(NamedTuple):
    name: str
    extra_specs: Mapping[str, str]
    most: Resources
    unshelvable: bool


def read(
    mappings: dict[str, Any], hosts: Iterable[Any], settings: priority.PrioritySettings
) -> Iterator[Entry]:
    names = collections.defaultdict(list)
    for host in hosts:
        names[host.cell_uuid].append(host.host)
    flavor_of = functools.cache(_flavor)

    @functools.cache
    def rank_of(text: str, project: str) -> priority.Rank:
        flavor = flavor_of(text)
        return priority.rank(flavor.name, flavor.extra_specs, project, settings)

    for cell, wanted in names.items():
        with cells.as_admin(mappings[cell]) as context:
            rows = _rows(context, wanted)
        for _, host, uuid, name, project, state, task, power, lock, text, vtpm in rows:
            flavor = flavor_of(text)
            resident = Resident(
                uuid,
                name,
                rank_of(text, project),
                running=(state, power) == ("active", power_state.RUNNING),
                busy=task is not None,
                locked=bool(lock),
                unshelvable=bool(flavor.unshelvable or vtpm),
                project=project,
            )
            leaving = state == "shelved" or (task or "").startswith(("shelv", "delet"))
            yield Entry(host, resident, flavor.most, leaving)


def _flavor(text: str) -> _Flavor:
    flavor = objects.Flavor.obj_from_primitive(json.loads(text)["cur"])
    specs = flavor.extra_specs
    disk = flavor.root_gb + flavor.ephemeral_gb + math.ceil((flavor.swap or 0) / 1024)
    most = dict(zip(SIZED, (flavor.memory_mb, flavor.vcpus, disk), strict=True))
    if any(key.startswith("resources") for key in specs):
        most = dict.fromkeys(SIZED, sys.maxsize)
    return _Flavor(flavor.name, specs, most, unshelvable(flavor.ephemeral_gb, specs))


@db.pick_context_manager_reader
def _rows(context: Any, hosts: list[str]) -> list[Any]:
    server, extra = models.Instance, models.InstanceExtra
    fact = models.InstanceSystemMetadata
    vtpm = (
        (fact.instance_uuid == server.uuid)
        & (fact.key == "image_hw_tpm_version")
        & (fact.deleted == 0)
    )
    query = (
        context.session.query(
            server.id,
            server.host,
            server.uuid,
            server.display_name,
            server.project_id,
            server.vm_state,
            server.task_state,
            server.power_state,
            server.locked,
            extra.flavor,
            fact.value,
        )
        .select_from(server)
        .join(extra, extra.instance_uuid == server.uuid)
        .outerjoin(fact, vtpm)
        .filter(
            server.host.in_(hosts),
            server.deleted == 0,
        )
    )
    # Newest first. The database would sort the flavors too, on its disk.
    return sorted(query, key=operator.itemgetter(0), reverse=True)
