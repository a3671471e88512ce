"""Keeps members of an anti-affinity group apart when they move at once.

Nova's filter sees a member only once it has arrived, and its late check on the
destination is off in the split conductor layout. Placement knows of a member
from the moment that it is scheduled, so we claim first and then look there.
"""

from collections.abc import Callable
from typing import Any

from nova import exception
from nova.scheduler import utils

from nova_uniserver.compat import cells, scheduler
from nova_uniserver.compat.turns import Turns
from nova_uniserver.policy.scheduling import affinity, refusals
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.scheduler import refusal, request

_OUTAGE = Outage(
    "The scheduler", "check a move against its server group", reason="group_check"
)
_TURNS = Turns(affinity.TURN_TIME)


def applies(spec: Any) -> bool:
    """Return whether the request moves a member of an anti-affinity group."""
    group = spec.instance_group if "instance_group" in spec else None
    # A rebuild claims nothing, so there would be nothing but its own to give back.
    if utils.request_is_rebuild(spec):
        return False
    return bool(scheduler.policy(group) == "anti-affinity" and cells.of(spec))


def select_apart(
    select: Callable[[Any], Any], placement: Any, context: Any, spec: Any
) -> Any:
    """Call select, which claims a host or raises, until the host is free of peers.

    Of two workers that claim one host, at least the later sees the other. The
    turn only spares requests in one worker from both giving way.
    """
    ignored = list(spec.ignore_hosts or [])
    with _TURNS.take(spec.instance_group.uuid):
        while True:
            # Nova's request filters write into the spec.
            attempt = spec.obj_clone()
            attempt.ignore_hosts = ignored
            try:
                selections = select(attempt)
            except refusal.REFUSALS:
                if ignored != list(spec.ignore_hosts or []):
                    raise refusal.because(refusals.ANTI_AFFINITY) from None
                raise
            chosen = selections[0][0]
            if not give_way(placement, context, spec, chosen.compute_node_uuid):
                return selections
            ignored.append(chosen.service_host)


def give_way(placement: Any, context: Any, spec: Any, provider: str) -> bool:
    """Undo the server's claim if its peers have claimed that host too."""
    if not _crowded(placement, context, spec, provider):
        return False
    if not placement.remove_provider_tree_from_instance_allocation(
        context, spec.instance_uuid, provider
    ):
        # The conductor then puts the allocation back as it was.
        raise exception.NoValidHost(reason="A claim could not be undone.")
    return True


def _crowded(placement: Any, context: Any, spec: Any, provider: str) -> bool:
    try:
        found = placement.get_allocations_for_resource_provider(context, provider)
    except Exception as error:
        _OUTAGE.failed(error)
        return False
    _OUTAGE.worked()
    return not request.peers(spec, [spec.instance_uuid]).slots(found.allocations)
