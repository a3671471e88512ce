"""Publishes a change of the host's state at once, between Nova's own reports.

Such a report would do, but it measures each disk and reads each server, and the drain
would wait seconds for it.
"""

from collections.abc import Callable
from typing import Any

from nova import exception

from nova_uniserver.cloud import bulletin, marks
from nova_uniserver.compat import compute

# Each allocation on the host changes its provider's generation. Nova tries as often.
_ATTEMPTS = 4


def publish(
    tracker: Any, context: Any, node: str, latest: Callable[[], bulletin.Bulletin]
) -> None:
    """The tracker is Nova's, and what it remembers is kept in step."""
    if node not in tracker.compute_nodes:
        # The manager's own method hides failures, and ours must be tried again.
        tracker.update_available_resource(context, node)
        return

    @compute.with_the_trackers_lock
    def write() -> None:
        record, told = tracker.compute_nodes[node], latest()
        tracker.stats[node].update(marks.stats(told.status))
        record.stats = tracker.stats[node]
        record.cpu_info = bulletin.attach(record.cpu_info, told)
        if compute.TRAITS:
            _set_traits(tracker.reportclient, context, record, told)
        record.save()

    write()


def _set_traits(
    placement: Any, context: Any, record: Any, told: bulletin.Bulletin
) -> None:
    # The client sets traits only for a provider that it has cached.
    placement.get_provider_tree_and_ensure_root(
        context, record.uuid, name=record.hypervisor_hostname
    )
    for attempt in range(1, _ATTEMPTS + 1):
        found = placement.get_provider_traits(context, record.uuid)
        wanted = (found.traits - marks.HOST_TRAITS) | marks.traits(told.status)
        try:
            placement.set_traits_for_provider(
                context, record.uuid, wanted, generation=found.generation
            )
        except exception.ResourceProviderUpdateConflict:
            if attempt == _ATTEMPTS:
                raise
        else:
            return
