"""Settles a live migration whose source service was killed.

Nova only clears the server's task. The allocation then stays on the
destination, which makes the next migration put the server into ERROR. And if
the guest got through while the service was away, Nova takes it for stopped
here and lets it be started a second time.

Nothing here destroys a guest or a disk.
"""

import contextlib
import time
from typing import Any

from nova import objects
from nova.compute import power_state

from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

# Seconds for which a guest may stay paused in its switchover, and between looks.
SWITCHOVER_TIMEOUT, SWITCHOVER_POLL = 60.0, 0.5


def settle(manager: Any, context: Any, instance: Any) -> bool:
    """Returns whether the server is still this host's for Nova to start up."""
    found = objects.MigrationList.get_by_filters(
        context,
        {"instance_uuid": instance.uuid, "source_compute": manager.host},
        sort_keys=["id"],
        sort_dirs=["desc"],
        limit=1,
    )
    # An accepted one has not reached this host yet, and may still do so.
    if not found or found[0].status not in ("queued", "preparing", "running"):
        return True
    migration = found[0]
    subject = (
        f"the interrupted migration of "
        f"{events.server_label(instance.display_name, instance.uuid)} "
        f"to {migration.dest_compute}"
    )
    try:
        stayed = migration.status != "running" or _stop(manager, instance)
        (_undo if stayed else _finish)(manager, context, instance, migration)
    except Exception as error:
        kind, stayed = Kind.STRANDED, False
        sentence = (
            f"cannot settle {subject}, and leaves it MIGRATING so that nobody starts "
            f"a second copy: {error}"
        )
    else:
        kind = Kind.LEFTOVERS
        verb, where, other = (
            ("undid", "is still here", migration.dest_compute)
            if stayed
            else ("finished", "runs there", manager.host)
        )
        sentence = (
            f"{verb} {subject}, because the guest {where}; {other} may keep copies "
            "of its local disks and attachments of its volumes"
        )
    events.emit(
        kind, f"Host {manager.host} {sentence}", host=manager.host, server=instance.uuid
    )
    return stayed


def _stop(manager: Any, instance: Any) -> bool:
    """Abort the copy, which outlives the service. True if the guest stays here."""
    # It fails if the copy is over, one way or the other.
    with contextlib.suppress(Exception):
        manager.driver.live_migration_abort(instance)
    deadline = time.monotonic() + SWITCHOVER_TIMEOUT
    while time.monotonic() < deadline:
        state = manager._get_power_state(instance)
        if state != power_state.PAUSED or instance.vm_state == "paused":
            return bool(state != power_state.NOSTATE)
        time.sleep(SWITCHOVER_POLL)
    raise TimeoutError("the guest stays paused, as in a switchover or in post-copy")


def _undo(manager: Any, context: Any, instance: Any, migration: Any) -> None:
    manager._revert_allocation(context, instance, migration)
    manager.network_api.setup_networks_on_host(
        context, instance, host=migration.dest_compute, teardown=True
    )
    instance.drop_migration_context()
    migration.status = "error"
    migration.save()
    instance.task_state = None
    instance.save()


def _finish(manager: Any, context: Any, instance: Any, migration: Any) -> None:
    there = instance.obj_clone()
    there.host = migration.dest_compute
    # The destination refuses this unless the guest runs there.
    manager.compute_rpcapi.get_instance_diagnostics(context, there)
    manager.network_api.migrate_instance_start(context, instance, migration)
    manager.compute_rpcapi.post_live_migration_at_destination(
        context, instance, False, migration.dest_compute
    )
    manager._delete_allocation_after_move(context, instance, migration)
    migration.status = "completed"
    migration.save()
