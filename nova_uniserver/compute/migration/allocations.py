"""Gives back or releases the allocation that a migration holds on its source."""

from typing import Any

from nova_uniserver.cloud import records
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


def release(placement: Any, context: Any, migration: Any) -> None:
    """Free the room of a migration whose server no longer needs it on the source."""
    placement.delete_allocation_for_instance(
        context, compat.holder(migration), consumer_type="migration", force=False
    )


def holders(placement: Any, context: Any, host: str) -> list[Any]:
    """Return the live migrations that hold room on the host, deleted ones too."""
    consumers = [
        consumer
        for node in records.nodes(context, host)
        for consumer in placement.get_allocations_for_resource_provider(
            context, node.uuid
        ).allocations
    ]
    if not consumers:
        return []
    return records.migrations(
        context.elevated(read_deleted="yes"),
        uuid=consumers,
        source_compute=host,
        migration_type="live-migration",
    )
