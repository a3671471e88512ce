"""Tells a host that has lost its power whether `fence test` has cut it."""

import time
from typing import Any

from nova import objects

from nova_uniserver.cloud import marks
from nova_uniserver.compat import abilities
from nova_uniserver.reporting import events


def under_way(placement: Any, context: Any, host: str) -> bool:
    """Return whether a test holds the host's room. The client is Nova's own."""
    try:
        return abilities.CLAIMS and any(
            _is_a_tests_hold(placement.get_allocs_for_consumer(context, consumer))
            for node in objects.ComputeNodeList.get_all_by_host(context, host)
            for consumer in placement.get_allocations_for_resource_provider(
                context, node.uuid
            ).allocations
            if marks.looks_ours(consumer)
        )
    except Exception:
        events.LOG.exception("Cannot look for a fence test, so this counts as a crash.")
        return False


def _is_a_tests_hold(claim: Any) -> bool:
    note = marks.hold_note(claim["project_id"], claim["user_id"])
    return bool(
        note and note.newcomer == marks.FENCE_TEST and note.expires > time.time()
    )
