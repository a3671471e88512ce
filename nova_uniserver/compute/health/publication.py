"""Publishes a change of the host's state at once, between Nova's own reports.

Such a report would do, but it measures each disk and reads each server, and the drain
would wait seconds for it.
"""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from nova import exception, objects

from nova_uniserver.cloud import marks, records
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.compat import compute
from nova_uniserver.exception import Unreachable
from nova_uniserver.reporting import events

# Each allocation on the host changes its provider's generation. Nova tries as often.
_ATTEMPTS = 4


def publish(
    tracker: Any,
    context: Any,
    node: str,
    latest: Callable[[], host_summary.HostSummary],
) -> None:
    """The tracker is Nova's resource tracker."""
    if node not in tracker.compute_nodes:
        # The manager's own method hides failures, and ours must be tried again.
        tracker.update_available_resource(context, node)
        return

    @compute.with_the_trackers_lock
    def write() -> None:
        tracked, told = tracker.compute_nodes[node], latest()
        # Or Nova's next claim would bring the old state back.
        tracker.stats[node].update(marks.stats(told.status))
        _mark(tracked, told)
        try:
            if compute.TRAITS:
                _set_traits(tracker.reportclient, context, tracked, told)
        finally:
            # After a report that broke off, the tracker's copy shows an empty host.
            stored = objects.ComputeNode.get_by_id(context, tracked.id)
            _mark(stored, told)
            stored.save()

    write()


def last(context: Any, host: str) -> host_summary.HostSummary | None:
    """Return the bulletin that the host's last service left in Nova's database."""
    try:
        for node in records.nodes(context, host):
            return host_summary.read(json.loads(node.cpu_info or "{}"))
    except Exception:
        events.LOG.exception("Cannot read the published state, so the file must do.")
    return None


def _mark(record: Any, told: host_summary.HostSummary) -> None:
    record.stats = {**(record.stats or {}), **marks.stats(told.status)}
    record.cpu_info = host_summary.attach(record.cpu_info, told)


def _set_traits(
    placement: Any, context: Any, record: Any, told: host_summary.HostSummary
) -> None:
    ours, provider = told.traits, record.uuid
    for _ in range(_ATTEMPTS):
        # The client sets traits only for a provider that it has cached.
        placement.get_provider_tree_and_ensure_root(
            context, provider, name=record.hypervisor_hostname
        )
        found = placement.get_provider_traits(context, provider)
        wanted = (found.traits - marks.HOST_TRAITS) | ours
        with contextlib.suppress(exception.ResourceProviderUpdateConflict):
            placement.set_traits_for_provider(
                context, provider, wanted, generation=found.generation
            )
        # It hides a broken connection, and sends nothing that its cache has already.
        written = placement.get_provider_traits(context, provider)
        if written.traits & marks.HOST_TRAITS == ours:
            return
        placement.invalidate_resource_provider(provider)
    raise Unreachable(f"placement has not taken its traits in {_ATTEMPTS} tries")
