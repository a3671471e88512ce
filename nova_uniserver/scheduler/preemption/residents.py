"""Reads the servers on a set of hosts from their cells.

It asks for a few columns, since Nova's objects take ten times as long to load. Shares,
volumes, ports and images are read only for the flavors that can be evicted, and
the database returns only the servers that have something to report.
"""

import collections
import dataclasses
import functools
import json
import math
import operator
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy
from nova import objects
from nova.compute import power_state
from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud import marks
from nova_uniserver.compat import cells
from nova_uniserver.compat.cells import db, models
from nova_uniserver.policy import capabilities, priority
from nova_uniserver.policy.capabilities import Features, Obstacle
from nova_uniserver.policy.scheduling import victims
from nova_uniserver.policy.scheduling.eviction_plan import Evictable, Resources
from nova_uniserver.policy.scheduling.victims import Resident

#: The resource classes of which a flavor tells the most that a server can hold.
SIZED = ("MEMORY_MB", "VCPU", "DISK_GB")


class ResidentRecord(NamedTuple):
    host: str
    resident: Resident
    most: Resources
    leaving: bool

    def as_victim(self) -> Evictable:
        return Evictable(self.resident.id, self.resident.rank.priority, self.most)


class _Flavor(NamedTuple):
    name: str
    extra_specs: Mapping[str, str]
    most: Resources
    features: Features


def read(
    mappings: dict[str, Any], hosts: Iterable[Any], settings: priority.PrioritySettings
) -> Iterator[ResidentRecord]:
    names = collections.defaultdict(list)
    # A stock host does not say, but may well share this option with the scheduler.
    everywhere = conf.auth.verifies_images(cfg.CONF)
    verifies = {}
    for host in hosts:
        names[host.cell_uuid].append(host.host)
        verifies[host.host] = everywhere or marks.status(host.stats).verifies_images
    flavor_of = functools.cache(_flavor)

    @functools.cache
    def rank_of(text: str, project: str) -> priority.Rank:
        flavor = flavor_of(text)
        return priority.rank(flavor.name, flavor.extra_specs, project, settings)

    @functools.cache
    def obstacle_of(
        text: str, state: str, found: tuple[str, ...], verified: bool | None
    ) -> Obstacle | None:
        has = _with(flavor_of(text).features, found)
        return capabilities.shelve(
            state, has, conf.auth.environment(cfg.CONF, verified)
        )

    for cell, wanted in names.items():
        with cells.as_admin(mappings[cell]) as context:
            rows = _rows(context, wanted)
            flavors = {
                flavor_id
                for *_, project, flavor_id, text in rows
                if (rank := rank_of(text, project)).marked
                and rank.priority < priority.HIGHEST
            }
            found = _features(context, wanted, flavors, any(verifies.values()))
        for _, host, uuid, name, state, task, power, lock, project, _, text in rows:
            resident = Resident(
                uuid,
                name,
                rank_of(text, project),
                busy=victims.busy(state, task, guest_on=power == power_state.RUNNING),
                locked=bool(lock),
                obstacle=obstacle_of(text, state, found.get(uuid, ()), verifies[host]),
                project=project,
            )
            leaving = state == "shelved" or (task or "").startswith(("shelv", "delet"))
            yield ResidentRecord(host, resident, flavor_of(text).most, leaving)


def _flavor(text: str) -> _Flavor:
    flavor = objects.Flavor.obj_from_primitive(json.loads(text)["cur"])
    specs = flavor.extra_specs
    disk = flavor.root_gb + flavor.ephemeral_gb + math.ceil((flavor.swap or 0) / 1024)
    most = dict(zip(SIZED, (flavor.memory_mb, flavor.vcpus, disk), strict=True))
    if any(key.startswith("resources") for key in specs):
        most = dict.fromkeys(SIZED, sys.maxsize)
    has = capabilities.features(flavor.ephemeral_gb, specs, {})
    return _Flavor(flavor.name, specs, most, has)


def _with(has: Features, found: Iterable[str]) -> Features:
    """Return the flavor's features with those that _features has found."""
    changes: dict[str, Any] = dict.fromkeys(found, True)
    if "ports" in changes:
        changes["ports"] = capabilities.ACCELERATOR_PORTS
    return dataclasses.replace(has, **changes)


@db.pick_context_manager_reader
def _rows(context: Any, hosts: list[str]) -> list[Any]:
    server, extra = models.Instance, models.InstanceExtra
    query = (
        context.session.query(
            server.id,
            server.host,
            server.uuid,
            server.display_name,
            server.vm_state,
            server.task_state,
            server.power_state,
            server.locked,
            server.project_id,
            server.instance_type_id,
            extra.flavor,
        )
        .select_from(server)
        .join(extra, extra.instance_uuid == server.uuid)
        .filter(server.host.in_(hosts), server.deleted == 0)
    )
    # Newest first. The database would sort the flavors too, on its disk.
    return sorted(query, key=operator.itemgetter(0), reverse=True)


@db.pick_context_manager_reader
def _features(
    context: Any, hosts: list[str], flavors: Collection[int], verified: bool
) -> dict[str, tuple[str, ...]]:
    """Return the names of the features of each server of these flavors that has any."""
    if not flavors:
        return {}
    server, tests = models.Instance, _tests()
    # It matters only to a server whose snapshot would be verified.
    notable = [t for name, t in tests.items() if verified or name != "root_on_volume"]
    query = context.session.query(
        server.uuid, *(test.label(name) for name, test in tests.items())
    ).filter(
        server.host.in_(hosts),
        server.deleted == 0,
        server.instance_type_id.in_(sorted(flavors)),
        sqlalchemy.or_(*notable),
    )
    return {
        uuid: tuple(name for name, has in zip(tests, answers, strict=True) if has)
        for uuid, *answers in query
    }


def _tests() -> dict[str, Any]:
    """Return a condition on a server for each feature that this release can have."""

    def has_row(model: Any, *conditions: Any) -> Any:
        live = [model.deleted == 0] if hasattr(model, "deleted") else []
        own = model.instance_uuid == models.Instance.uuid
        return sqlalchemy.exists().where(sqlalchemy.and_(own, *live, *conditions))

    fact, disk = models.InstanceSystemMetadata, models.BlockDeviceMapping
    cache, extra = models.InstanceInfoCache, models.InstanceExtra
    encrypted = disk.connection_info.like('%"encrypted": true%')
    if hasattr(disk, "encrypted"):
        encrypted |= disk.encrypted == sqlalchemy.true()
    tests = {
        "vtpm": has_row(fact, fact.key == "image_hw_tpm_version"),
        "signed_image": has_row(fact, fact.key == "image_img_signature"),
        "long_name": sqlalchemy.func.char_length(models.Instance.display_name)
        > capabilities.LONGEST_NAME,
        "encrypted_volume": has_row(disk, encrypted),
        "root_on_volume": has_row(
            disk, disk.boot_index == 0, disk.destination_type == "volume"
        ),
        "ports": has_row(
            cache, cache.network_info.like('%"vnic_type": "accelerator-%')
        ),
    }
    if hasattr(extra, "trusted_certs"):
        tests["trusted_certificates"] = has_row(
            extra, extra.trusted_certs.like('%"ids"%')
        )
    if hasattr(models, "ShareMapping"):
        tests["share"] = has_row(models.ShareMapping)
    return tests
