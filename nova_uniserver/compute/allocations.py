"""Returns to a server the allocation that its failed migration still holds."""

from typing import Any

from nova_uniserver.compat import records as compat
from nova_uniserver.exception import Unreachable


def give_back(placement: Any, context: Any, migration: Any) -> bool:
    """False if it held none. Nova's own way takes an outage for nothing to do."""
    holder, server = compat.holder(migration), migration.instance_uuid
    try:
        held = placement.get_allocs_for_consumer(context, holder)["allocations"]
        moved = held and placement.move_allocations(context, holder, server)
    except Exception as error:
        raise Unreachable(f"placement: {error}") from error
    if held and not moved:
        raise Unreachable("placement does not give it its allocation back")
    return bool(held)
