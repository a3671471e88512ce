"""Reads from a request spec who asks for a host, and why."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from nova.scheduler import utils
from nova.virt import hardware
from oslo_config import cfg

from nova_uniserver.cloud import records
from nova_uniserver.compat import cells, scheduler
from nova_uniserver.compat import records as compat
from nova_uniserver.policy import migrations, priority
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.policy.scheduling.victims import Peers
from nova_uniserver.scheduler.dependencies import Identity
from nova_uniserver.scheduler.moves.facts import MoveFacts, runs_our_service

# In the scheduler's own copy of a new flavor, if the server has overrides.
_CARRIES_OVERRIDES = "uniserver:carries_overrides"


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
        elif instance:
            _adopt_overrides(spec.flavor, instance.flavor)


def _adopt_overrides(new: Any, present: Any) -> None:
    """Give the flavor of a resize what an admin has set for the server."""
    if own := priority.overrides(present.extra_specs):
        resized = {_CARRIES_OVERRIDES: "true"} if new.id != present.id else {}
        new.extra_specs = priority.with_overrides(new.extra_specs, own) | resized


def keeping_overrides(hosts: list[Any], spec: Any) -> list[Any]:
    """Return the hosts on which this request cannot erase the server's overrides."""
    if "extra_specs" in spec.flavor and _CARRIES_OVERRIDES in spec.flavor.extra_specs:
        return [h for h in hosts if runs_our_service(h)]
    return hosts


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
    """Return whether it is a rebuild. Nova forces its host, which no tenant can."""
    return bool(utils.request_is_rebuild(spec) and spec.force_hosts)


def purpose(spec: Any, identity: Identity) -> Purpose:
    """Return why the server needs a host, from records that no tenant can forge."""
    if (mapping := cells.of(spec)) is None:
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


def state(spec: Any, servers: Sequence[str]) -> object:
    """Return a value that changes once Nova no longer waits for the answer."""
    if (mapping := cells.of(spec)) is None:
        return any(map(cells.awaits_its_build, servers))
    with cells.as_admin(mapping) as context:
        instance = records.instance(context, spec.instance_uuid)
        if instance is None:
            return None
        last = records.newest_migration(context, spec.instance_uuid)
    if last and last.status in migrations.STARTING:
        return instance.task_state, last.id
    return instance.task_state


def peers(spec: Any, servers: Collection[str]) -> Peers:
    """Return the other servers whose hosts decide where these may go."""
    group = spec.instance_group
    hints = (spec.scheduler_hints if "scheduler_hints" in spec else None) or {}

    def named(hint: str, heeded_by: str) -> frozenset[str]:
        # Nova's default filters heed neither hint.
        heeded = heeded_by in cfg.CONF.filter_scheduler.enabled_filters
        return frozenset(hints.get(hint, ()) if heeded else ())

    apart = scheduler.group_policy(spec) == "anti-affinity"
    return Peers(
        frozenset(group.members if group else ()).difference(servers),
        scheduler.most_per_host(group) if apart else math.inf,
        named("same_host", "SameHostFilter"),
        named("different_host", "DifferentHostFilter"),
    )
