"""Publishes the host's state, and reads what the cloud knows about its last run.

A change is published at once. Nova's own report measures each disk and reads each
server, and the drain would wait seconds for it.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Set
from typing import Any

from nova import exception, objects, utils

from nova_uniserver import clock
from nova_uniserver.cloud import marks, records
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.compat import abilities, compute
from nova_uniserver.compute.collaborator import logging_failure
from nova_uniserver.compute.migration import allocations
from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.health.storage import StorageReport
from nova_uniserver.policy.scheduling.placement import StoragePath

# Each allocation on the host changes its provider's generation. Nova tries as often.
_ATTEMPTS = 4
# Both publishers read a record and write it back. Neither touches a store meanwhile.
_one_at_a_time = utils.synchronized("uniserver-publication")


def publish(manager: Any, latest: Callable[[], host_summary.HostSummary]) -> None:
    """Write the latest summary to each of the host's nodes, and to placement."""
    # In a reboot libvirt may stop first, and the driver needs it for the names.
    for node in list(manager.rt.compute_nodes) or manager.driver.get_available_nodes():
        _publish(manager.rt, manager.admin_context, node, latest)


def _publish(
    tracker: Any,
    context: Any,
    node: str,
    latest: Callable[[], host_summary.HostSummary],
) -> None:
    if node not in tracker.compute_nodes:
        # The manager's own method hides failures, and ours must be tried again.
        tracker.update_available_resource(context, node)
        return

    @compute.with_the_trackers_lock
    @_one_at_a_time
    def write() -> None:
        tracked, summary = tracker.compute_nodes[node], latest()
        # Or Nova's next claim would bring the old state back.
        tracker.stats[node].update(marks.stats(summary.status))
        _mark(tracked, summary)
        try:
            if compute.TRAITS:
                placement = tracker.reportclient
                _set_traits(
                    placement, context, tracked, summary.traits, marks.HOST_TRAITS
                )
        finally:
            # After a report that broke off, the tracker's copy shows an empty host.
            stored = objects.ComputeNode.get_by_id(context, tracked.id)
            _mark(stored, summary)
            stored.save()

    write()


@_one_at_a_time
def publish_storage(manager: Any, path: StoragePath, report: StorageReport) -> None:
    """Change only the storage in what the host has published.

    Nova's periodic report may hang on the lost store while it holds the tracker's lock,
    so this does not take that lock.
    """
    context, trait = manager.admin_context, {marks.STORAGE_LOST}
    for node in records.nodes(context, manager.host):
        if not (summary := host_summary.read(json.loads(node.cpu_info or "{}"))):
            continue
        status = dataclasses.replace(summary.status, storage=path)
        _mark(node, dataclasses.replace(summary, status=status, storage=report))
        node.save()
        if compute.TRAITS:
            wanted = marks.traits(status) & trait
            _set_traits(manager.reportclient, context, node, wanted, trait)


def last(context: Any, host: str) -> host_summary.HostSummary | None:
    """Return the summary that the host's last service left in Nova's database."""
    with logging_failure("read the published state, so the file must do"):
        for node in records.nodes(context, host):
            return host_summary.read(json.loads(node.cpu_info or "{}"))
    return None


def in_fence_test(manager: Any) -> bool:
    """Return whether `fence test` holds this host's room, and so has cut its power."""
    placement, context = manager.reportclient, manager.admin_context
    with logging_failure("look for a fence test, so this counts as a crash"):
        for consumer in allocations.consumers(manager) if abilities.CLAIMS else ():
            if marks.is_hold_id(consumer):
                claim = placement.get_allocs_for_consumer(context, consumer)
                note = marks.hold_note(claim["project_id"], claim["user_id"])
                if (
                    note
                    and note.newcomer == marks.FENCE_TEST
                    and note.expires > clock.now()
                ):
                    return True
    return False


def _mark(record: Any, summary: host_summary.HostSummary) -> None:
    record.stats = {**(record.stats or {}), **marks.stats(summary.status)}
    record.cpu_info = host_summary.attach(record.cpu_info, summary)


def _set_traits(
    placement: Any, context: Any, record: Any, ours: Set[str], among: Set[str]
) -> None:
    """Give the node our traits, and take the others among these off."""
    provider = record.uuid
    for _ in range(_ATTEMPTS):
        # The client sets traits only for a provider that it has cached.
        placement.get_provider_tree_and_ensure_root(
            context, provider, name=record.hypervisor_hostname
        )
        found = placement.get_provider_traits(context, provider)
        wanted = (found.traits - among) | ours
        with contextlib.suppress(exception.ResourceProviderUpdateConflict):
            placement.set_traits_for_provider(
                context, provider, wanted, generation=found.generation
            )
        # It hides a broken connection, and sends nothing that its cache has already.
        written = placement.get_provider_traits(context, provider)
        if written.traits & among == ours:
            return
        placement.invalidate_resource_provider(provider)
    raise Unreachable(f"placement has not taken its traits in {_ATTEMPTS} tries")
